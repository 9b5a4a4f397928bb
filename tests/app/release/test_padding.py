"""Frame sizes on both transports, through the real listeners."""

import json
from dataclasses import replace

import httpx
import pytest

from sordino.app.protocol.request import Request
from sordino.app.release.padding import Padding
from sordino.client import AsyncClient
from sordino.replicas.protocol.outputs import EngineOutput
from sordino.replicas.protocol.tokens import Logprob, Token
from sordino.v1 import inference_pb2 as pb
from tests.app.front import Front, make_plan

LONGEST = 40
STOP = "\x01" * 200
PIECES = [b"", b"a", " 東京🍕".encode(), b"\xff" * LONGEST, b"\x00" * LONGEST, b'"\n\\']
WORST_LOGPROB = -1.2345678901234567e-100


class Awkward:
    """Tokens from the shortest to the longest, in bytes and in JSON."""

    async def generate(self, request):
        for n in range(request.sampling.max_tokens):
            piece = PIECES[(n + request.sampling.seed) % len(PIECES)]
            text = piece.decode(errors="ignore") + (
                "".join(request.sampling.stop)[1:] if piece else ""
            )
            text = (
                text if n % 3 == 0 else piece.decode(errors="ignore")
            )  # a frame holds back one stop
            if request.sampling.logprobs is None:
                yield EngineOutput(Token(n, text))
                continue
            logprob = Logprob(piece, WORST_LOGPROB if piece else 0.0)
            yield EngineOutput(
                Token(n, text, None, logprob, (logprob,) * request.sampling.logprobs)
            )


def listening(frame_tokens):
    pool = {"frame_tokens": frame_tokens} | {
        "pace": {"first_ms": 1, "prompt_token_ms": 0, "token_ms": 1}
    }
    plan = make_plan(pool, {"quiet": {"sensitive": True}, "plain": {}}, longest_token_bytes=LONGEST)
    return Front(plan, Awkward()).listening()


async def over_grpc(listen, tenant, stream, options):
    options = options | {"include_obfuscation": tenant != "plain"}
    async with AsyncClient(listen.grpc_address, tenant) as client:
        if stream:
            responses = [response async for response in client.generate("hi", **options)]
        else:
            responses = [await client.complete("hi", **options)]
    return {r.ByteSize() for r in responses}, "".join(r.text for r in responses)


async def over_http(listen, tenant, stream, options, chat=False):
    stream_options = {"include_usage": chat, "include_obfuscation": tenant != "plain"}
    body = options | {"stream": stream, "stream_options": stream_options}
    if chat:
        body["messages"] = [{"role": "user", "content": "hi"}]
        if "logprobs" in options:
            body |= {"logprobs": True, "top_logprobs": options["logprobs"]}
    url = f"{listen.http_url}/v1/{'chat/' * chat}completions"
    async with httpx.AsyncClient(headers={"authorization": f"Bearer {tenant}"}) as client:
        response = await client.post(url, json=body if chat else body | {"prompt": "hi"})
    events = response.raise_for_status().content.split(b"\n\n")[: -2 if stream else None]
    choices = [c for event in events for c in json.loads(event.removeprefix(b"data:"))["choices"]]
    texts = [c.get("delta", c.get("message"))["content"] if chat else c["text"] for c in choices]
    return set(map(len, events)), "".join(texts)


async def over_chat(*args):
    return await over_http(*args, chat=True)


@pytest.mark.parametrize("call", [over_grpc, over_http, over_chat])
@pytest.mark.parametrize("options", [{}, {"stop": [STOP]}, {"logprobs": 20}], ids=str)
@pytest.mark.parametrize("frame_tokens", [1, 3])
@pytest.mark.slow
async def test_a_sensitive_tenants_frames_have_one_size(call, options, frame_tokens):
    async with listening(frame_tokens) as listen:

        async def sizes(tenant, stream, max_tokens):
            answers = [
                await call(listen, tenant, stream, options | {"max_tokens": max_tokens, "seed": n})
                for n in range(len(PIECES))
            ]
            return set().union(*(lengths for lengths, _ in answers)), [text for _, text in answers]

        for stream, max_tokens in [(True, 7), (True, 1), (False, 1 if options else 3)]:
            padded, padded_texts = await sizes("quiet", stream, max_tokens)
            plain, plain_texts = await sizes("plain", stream, max_tokens)
            assert len(padded) == 1 and len(plain) > 3
            assert padded_texts == plain_texts


@pytest.mark.parametrize(("frame_tokens", "hides"), [(1, False), (4, True)])
async def test_behind_a_proxy_that_drops_the_padding_sizes_give_no_tokens_length(
    frame_tokens, hides
):
    class Words:
        async def generate(self, request):
            for word in bytes(request.prompt).decode().split():
                yield EngineOutput(Token(1, word))

    async def rewritten_sizes(words):
        """As a proxy does: it parses each event, and writes the fields that it knows."""
        body = {"prompt": words, "max_tokens": 8, "stream": True}
        response = await client.post(f"{listen.http_url}/v1/completions", json=body)
        events = [json.loads(e.removeprefix("data:")) for e in response.text.split("\n\n")[:-2]]
        return [len(json.dumps(event["choices"])) for event in events]

    plan = make_plan({"pace": "none", "frame_tokens": frame_tokens}, {"a": {"sensitive": True}})
    async with (
        Front(plan, Words()).listening() as listen,
        httpx.AsyncClient(headers={"authorization": "Bearer a"}) as client,
    ):
        one = await rewritten_sizes("I have a fever and my head hurts")
        other = await rewritten_sizes("we can go home so it will rain!!")
    assert (one == other) == hides


@pytest.mark.slow
@pytest.mark.parametrize("room", [32, 106, 107, 200, 16_200, 16_300, 17_000])
def test_the_length_prefix_of_the_padding_never_changes_a_frames_size(room):
    def size(text_bytes):
        padding = replace(Padding.usual(Request(), 1), text_bytes=room)
        padding.fill_proto(response := pb.GenerateResponse(text="x" * text_bytes), landmarks=0)
        return response.ByteSize()

    assert len({size(text_bytes) for text_bytes in range(room + 1)}) == 1
    assert size(room + 20) > size(0)
