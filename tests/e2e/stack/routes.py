"""Each way to ask for a completion, through its real client, with one shape of answer."""

from dataclasses import dataclass

import openai

from sordino.client import Client
from tests.replicas.models import SMOLLM
from tests.server import key_of

ROUTES = [
    f"{transport} {form} {delivery}"
    for transport in ("grpc", "http")
    for form in ("prompt", "chat")
    for delivery in ("unary", "stream")
]


@dataclass
class Answer:
    pieces: list
    finish_reason: str
    completion_tokens: int
    cached_tokens: int
    leakage: dict

    @property
    def text(self):
        return "".join(self.pieces)


def grpc_client(service, tenant):
    return Client(service.grpc_address, key_of(tenant))


def openai_client(service, tenant):
    return openai.OpenAI(base_url=f"{service.http_url}/v1", api_key=key_of(tenant), max_retries=0)


def bearer(tenant):
    return {"authorization": f"Bearer {key_of(tenant)}"}


def ask(service, route, tenant, text, **options):
    options = {"max_tokens": 1, "temperature": 0} | options
    prompt = [{"role": "user", "content": text}] if "chat" in route else text
    over = _grpc if "grpc" in route else _http
    return over(service, tenant, prompt, "stream" in route, options)


def _grpc(service, tenant, prompt, stream, options):
    with grpc_client(service, tenant) as client:
        call = client.generate if stream else lambda *a, **k: [client.complete(*a, **k)]
        responses = list(call(prompt, **options))
    usage = responses[-1].usage
    return Answer(
        [response.text for response in responses],
        responses[-1].finish_reason,
        usage.completion_tokens,
        usage.cached_tokens,
        {name: getattr(usage.leakage, name) for name in ("bits_charged", "slips", "bounded")},
    )


def _http(service, tenant, prompt, stream, options):
    with openai_client(service, tenant) as client:
        common = {"model": SMOLLM, "stream": stream, "extra_body": options}
        if isinstance(prompt, str):
            reply = client.completions.create(prompt=prompt, **common)
        else:
            reply = client.chat.completions.create(messages=prompt, **common)
        chunks = list(reply) if stream else [reply]
    choices, usage = [chunk.choices[0] for chunk in chunks], chunks[-1].usage
    return Answer(
        [
            c.text if isinstance(prompt, str) else (c.delta if stream else c.message).content
            for c in choices
        ],
        choices[-1].finish_reason,
        usage.completion_tokens,
        usage.prompt_tokens_details.cached_tokens,
        usage.leakage,
    )
