"""The two clients. They differ only in how they wait."""

import copy
import json
from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from typing import Any, Self, TypedDict, Unpack
from urllib.parse import quote

import grpc

from sordino.client.errors import translated_errors
from sordino.v1 import inference_pb2 as pb
from sordino.v1.inference_pb2_grpc import InferenceServiceStub

# A prompt as raw text, as token ids, or as a chat: mappings with the fields of `Message`.
Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]


class Options(TypedDict, total=False):
    model: str
    cache_salt: str
    max_tokens: int
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    seed: int
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    min_tokens: int
    logit_bias: Mapping[int, float] | Mapping[str, float]  # by token id
    ignore_eos: bool
    logprobs: int
    frequency_penalty: float
    presence_penalty: float
    repetition_penalty: float
    echo: bool
    n: int
    json_schema: Mapping[str, Any]  # {"type": "object"} asks for any object
    structured_outputs: Mapping[str, Any]  # with json, json_object, regex, choice or grammar
    tools: Sequence[Mapping[str, Any]]  # each with a name, a description, parameters and strict
    tool_choice: str
    parallel_tool_calls: bool
    chat_template_kwargs: Mapping[str, Any]
    reasoning_effort: str
    continue_final_message: bool
    add_generation_prompt: bool
    add_special_tokens: bool
    include_obfuscation: bool  # False turns padding off
    service_tier: str  # priority, default or flex


class EmbedOptions(TypedDict, total=False):
    model: str
    input_type: str  # one of the model's own prompts, such as query or document
    dimensions: int | None
    truncate_prompt_tokens: int | None
    service_tier: str


# A long answer with logprobs or padding can pass gRPC's default of 4 MiB.
_CHANNEL_OPTIONS = (("grpc.max_receive_message_length", -1),)


def _request(prompt: Prompt, options: Options) -> pb.GenerateRequest:
    """Build a `GenerateRequest`. This uses up `options`."""
    model, cache_salt = options.pop("model", ""), options.pop("cache_salt", "")
    if isinstance(stop := options.get("stop"), str):
        options["stop"] = [stop]
    request = pb.GenerateRequest(
        model=model,
        cache_salt=cache_salt,
        parallel_tool_calls=options.pop("parallel_tool_calls", None),
        reasoning_effort=options.pop("reasoning_effort", ""),
        continue_final_message=options.pop("continue_final_message", False),
        add_generation_prompt=options.pop("add_generation_prompt", None),
        add_special_tokens=options.pop("add_special_tokens", None),
        include_obfuscation=options.pop("include_obfuscation", None),
    )
    if variables := options.pop("chat_template_kwargs", None):
        request.chat_template_kwargs = json.dumps(variables)
    request.tool_choice = options.pop("tool_choice", "")
    request.service_tier = options.pop("service_tier", "")
    if (schema := options.pop("json_schema", None)) is not None:
        request.response_format.json_schema = json.dumps(schema)
    if (wanted := options.pop("structured_outputs", None)) is not None:
        request.structured_outputs.CopyFrom(_structured_outputs(wanted))
    biases = options.pop("logit_bias", None) or {}
    for tool in options.pop("tools", ()):
        parameters = json.dumps(tool["parameters"]) if "parameters" in tool else ""
        request.tools.add(**{**tool, "parameters": parameters})
    settings: dict[str, Any] = dict(options)  # all that is left
    request.sampling.CopyFrom(pb.Sampling(**settings))
    request.sampling.logit_bias.update({int(token): bias for token, bias in biases.items()})
    if isinstance(prompt, str):
        request.prompt = prompt
    else:
        request.prompt_token_ids.extend(each for each in prompt if isinstance(each, int))
        request.messages.extend(pb.Message(**each) for each in prompt if not isinstance(each, int))
    return request


def _structured_outputs(wanted: Mapping[str, Any]) -> pb.StructuredOutputs:
    fields = dict(wanted)
    if isinstance(schema := fields.get("json"), Mapping):
        fields["json"] = json.dumps(schema)
    return pb.StructuredOutputs(**fields)


def _embed_request(inputs: str | Sequence[str], options: EmbedOptions) -> pb.EmbedRequest:
    return pb.EmbedRequest(input=[inputs] if isinstance(inputs, str) else inputs, **options)


class _Caller:
    def __init__(self, key: str) -> None:
        self._metadata: tuple[tuple[str, str], ...] = (("authorization", f"Bearer {key}"),)

    def for_tenant(self, tenant: str) -> Self:
        """Return a client that acts for `tenant` over the same channel. It needs a service key."""
        acting = copy.copy(self)
        acting._metadata = (self._metadata[0], ("sordino-tenant", quote(tenant, safe="")))
        return acting


class Client(_Caller):
    """A blocking client. `target` is `host:port`. Failed calls raise `SordinoError`.

    For TLS, pass `grpc.ssl_channel_credentials(...)`.
    """

    def __init__(
        self, target: str, key: str, credentials: grpc.ChannelCredentials | None = None
    ) -> None:
        super().__init__(key)
        self._channel = (
            grpc.secure_channel(target, credentials, _CHANNEL_OPTIONS)
            if credentials
            else grpc.insecure_channel(target, _CHANNEL_OPTIONS)
        )
        self._stub = InferenceServiceStub(self._channel)

    def generate(
        self, prompt: Prompt, *, timeout_s: float | None = None, **options: Unpack[Options]
    ) -> Generator[pb.GenerateResponse, None, None]:
        """Stream an answer, one response for each frame. Closing the generator cancels it."""
        request = _request(prompt, options)
        call = self._stub.Generate(request, timeout=timeout_s, metadata=self._metadata)
        try:
            with translated_errors():
                yield from call
        finally:
            call.cancel()

    def complete(
        self, prompt: Prompt, *, timeout_s: float | None = None, **options: Unpack[Options]
    ) -> pb.GenerateResponse:
        """Wait for the whole answer, and return it as one response."""
        request = _request(prompt, options)
        with translated_errors():
            return self._stub.Complete(request, timeout=timeout_s, metadata=self._metadata)

    def embed(
        self,
        inputs: str | Sequence[str],
        *,
        timeout_s: float | None = None,
        **options: Unpack[EmbedOptions],
    ) -> pb.EmbedResponse:
        """Return one embedding for each input."""
        request = _embed_request(inputs, options)
        with translated_errors():
            return self._stub.Embed(request, timeout=timeout_s, metadata=self._metadata)

    def budget(self, *, timeout_s: float | None = None) -> pb.Budget:
        """Return the tenant's budget, and what is left of it."""
        with translated_errors():
            return self._stub.GetBudget(
                pb.GetBudgetRequest(), timeout=timeout_s, metadata=self._metadata
            )

    def isolation(self, *, model: str = "", timeout_s: float | None = None) -> pb.Isolation:
        """Return the report on how the tenant is isolated when it uses `model`."""
        with translated_errors():
            return self._stub.GetIsolation(
                pb.GetIsolationRequest(model=model), timeout=timeout_s, metadata=self._metadata
            )

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


class AsyncClient(_Caller):
    """The same as `Client`, for asyncio. Make it inside the loop that will use it."""

    def __init__(
        self, target: str, key: str, credentials: grpc.ChannelCredentials | None = None
    ) -> None:
        super().__init__(key)
        self._channel = (
            grpc.aio.secure_channel(target, credentials, _CHANNEL_OPTIONS)
            if credentials
            else grpc.aio.insecure_channel(target, _CHANNEL_OPTIONS)
        )
        self._stub = InferenceServiceStub(self._channel)

    async def generate(
        self, prompt: Prompt, *, timeout_s: float | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[pb.GenerateResponse, None]:
        request = _request(prompt, options)
        call = self._stub.Generate(request, timeout=timeout_s, metadata=self._metadata)
        try:
            with translated_errors():
                async for response in call:
                    yield response
        finally:
            call.cancel()

    async def complete(
        self, prompt: Prompt, *, timeout_s: float | None = None, **options: Unpack[Options]
    ) -> pb.GenerateResponse:
        request = _request(prompt, options)
        with translated_errors():
            return await self._stub.Complete(request, timeout=timeout_s, metadata=self._metadata)

    async def embed(
        self,
        inputs: str | Sequence[str],
        *,
        timeout_s: float | None = None,
        **options: Unpack[EmbedOptions],
    ) -> pb.EmbedResponse:
        request = _embed_request(inputs, options)
        with translated_errors():
            return await self._stub.Embed(request, timeout=timeout_s, metadata=self._metadata)

    async def budget(self, *, timeout_s: float | None = None) -> pb.Budget:
        with translated_errors():
            return await self._stub.GetBudget(
                pb.GetBudgetRequest(), timeout=timeout_s, metadata=self._metadata
            )

    async def isolation(self, *, model: str = "", timeout_s: float | None = None) -> pb.Isolation:
        with translated_errors():
            return await self._stub.GetIsolation(
                pb.GetIsolationRequest(model=model), timeout=timeout_s, metadata=self._metadata
            )

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()
