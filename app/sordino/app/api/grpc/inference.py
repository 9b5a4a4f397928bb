"""`sordino.v1.InferenceService`, as an adapter over the request path."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from sordino.app.api.grpc.errors import Rpc, usage_message
from sordino.app.api.grpc.intake import Headers, Method, receive, send, send_request_id
from sordino.app.api.grpc.proto_input import read_proto
from sordino.app.api.grpc.requests import read_embed_request, read_request
from sordino.app.protocol.errors import ApiError, invalid
from sordino.app.protocol.frames import Collector, Frame, by_choice
from sordino.app.protocol.limits import SMALL_BYTES
from sordino.app.protocol.request import Request
from sordino.app.release.front_clock import AnswerTimer
from sordino.app.release.padding import Padding, writing_bytes
from sordino.app.serving.choices import generate_choices
from sordino.app.serving.context import RequestContext
from sordino.app.serving.enquiries import enquiry
from sordino.app.serving.path import RequestPath
from sordino.replicas.protocol.tokens import Logprob
from sordino.v1 import inference_pb2 as pb

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["InferenceService"].full_name
_VECTOR_BYTES = 16  # take as long to write as one byte of another reply

_R = TypeVar("_R", bound=Request)


class InferenceService:
    def __init__(self, path: RequestPath) -> None:
        self._path = path
        self.methods: dict[str, Method] = {
            "Generate": self._generate,
            "Complete": self._complete,
            "Embed": self._embed,
            "GetBudget": self._budget,
            "GetIsolation": self._isolation,
        }

    async def _generate(self, headers: Headers, rpc: Rpc, timer: AnswerTimer) -> None:
        async with self._path.open(headers, timer) as ctx:
            request = await self._read(ctx, rpc, read_request)
            writer = _StreamWriter(self._path, ctx, rpc, self._path.route(ctx, request))
            await generate_choices(self._path, ctx, request, writer)

    async def _complete(
        self, headers: Headers, rpc: Rpc, timer: AnswerTimer
    ) -> pb.GenerateResponse:
        ctx, _, padding, collector = await self._unary(headers, rpc, timer, read_request)
        respond = partial(_response, collector.frames, ctx.request_id, padding, is_whole=True)
        return await self._path.reply(ctx, writing_bytes(collector.frames, padding), respond)

    async def _embed(self, headers: Headers, rpc: Rpc, timer: AnswerTimer) -> pb.EmbedResponse:
        ctx, request, _, collector = await self._unary(headers, rpc, timer, read_embed_request)
        respond = partial(
            _embeddings, frame := collector.frames[0], len(request.inputs), ctx.request_id
        )
        return await self._path.reply(ctx, len(frame.tokens[0].vectors) // _VECTOR_BYTES, respond)

    async def _unary(
        self, headers: Headers, rpc: Rpc, timer: AnswerTimer, read: Callable[[bytes, int], _R]
    ) -> tuple[RequestContext, _R, Padding | None, Collector]:
        async with self._path.open(headers, timer) as ctx:
            collector = _IdSender(rpc, ctx.request_id)
            try:
                request = await self._read(ctx, rpc, read)
                padding = self._path.route(ctx, request)
                await generate_choices(self._path, ctx, request, collector)
            except ApiError:
                await timer.wait()
                await collector.begin()  # a refusal has the id too
                raise
        return ctx, request, padding, collector

    async def _budget(self, headers: Headers, rpc: Rpc, timer: AnswerTimer) -> pb.Budget:
        async with enquiry(self._path, headers, timer) as asked:
            asked.permit.size_bytes = len(await receive(rpc))
            return pb.Budget(**await asked.budget())

    async def _isolation(self, headers: Headers, rpc: Rpc, timer: AnswerTimer) -> pb.Isolation:
        async with enquiry(self._path, headers, timer) as asked:
            asked.permit.size_bytes = len(data := await receive(rpc))
            if len(data) > SMALL_BYTES:
                raise invalid("request", f"has more than {SMALL_BYTES} bytes")
            model = read_proto(pb.GetIsolationRequest, data).model
            return pb.Isolation(**await asked.isolation(model))

    async def _read(self, ctx: RequestContext, rpc: Rpc, read: Callable[[bytes, int], _R]) -> _R:
        data = await receive(rpc)
        ctx.permit.size_bytes = len(data)
        return await self._path.read(ctx, partial(read, data))


class _IdSender(Collector):
    def __init__(self, rpc: Rpc, request_id: str) -> None:
        super().__init__()
        self._rpc, self._unsent_id = rpc, request_id

    async def begin(self) -> None:
        if request_id := self._unsent_id:
            self._unsent_id = ""
            await send_request_id(self._rpc, request_id)


class _StreamWriter:
    def __init__(
        self, path: RequestPath, ctx: RequestContext, rpc: Rpc, padding: Padding | None
    ) -> None:
        self._path, self._ctx, self._rpc, self._padding = path, ctx, rpc, padding

    async def begin(self) -> None:
        await send_request_id(self._rpc, self._ctx.request_id)

    async def write(self, frame: Frame) -> None:
        respond = partial(_response, [frame], self._ctx.request_id, self._padding)
        size_bytes = writing_bytes([frame], self._padding)
        await send(self._rpc, await self._path.offload.answer(self._ctx, size_bytes, respond))


def _response(
    frames: Sequence[Frame], request_id: str, padding: Padding | None, is_whole: bool = False
) -> pb.GenerateResponse:
    response, *others = map(_choice, by_choice(frames))
    if others:
        response.other_choices.extend(others)
    if usage := frames[-1].usage:
        response.id, response.service_tier = request_id, usage.tier
        response.usage.CopyFrom(usage_message(usage))
    if padding:
        landmarks = sum(frame.is_landmark for frame in frames)
        padding.fill_proto(
            response, landmarks, frames if is_whole or frames[0].carries_more else ()
        )
    return response


def _embeddings(frame: Frame, inputs: int, request_id: str) -> pb.EmbedResponse:
    response = pb.EmbedResponse(id=request_id)
    for row in np.frombuffer(frame.tokens[0].vectors, "<f4").reshape(inputs, -1):
        response.embeddings.add(values=row.tolist())
    if usage := frame.usage:
        response.service_tier = usage.tier
        response.usage.CopyFrom(usage_message(usage))
    return response


def _choice(frame: Frame) -> pb.GenerateResponse:
    response = pb.GenerateResponse(
        index=frame.index,
        text=frame.text,
        finish_reason=frame.finish_reason or "",
        reasoning=frame.reasoning,
    )
    for call in frame.tool_calls:
        response.tool_calls.add(
            id=call.id,
            name=call.name,
            arguments=call.arguments,
            index=call.index,
            broken=call.is_broken,
        )
    scored = frame.prompt if frame.tokens[0].prompt_scores else ()
    for tokens, listed in ((frame.tokens, response.logprobs), (scored, response.prompt_logprobs)):
        for token in tokens:
            if token.logprob:
                alternatives = map(_logprob, token.alternatives)
                listed.add(chosen=_logprob(token.logprob), alternatives=alternatives)
    return response


def _logprob(logprob: Logprob) -> pb.Logprob:
    return pb.Logprob(token=logprob.utf8, logprob=logprob.logprob)
