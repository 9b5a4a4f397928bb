"""`sordino.v1.InferenceService`, as an adapter over the request path."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from sordino.app.api.grpc.errors import usage_message
from sordino.app.api.grpc.intake import GrpcExchange, Method
from sordino.app.api.grpc.proto_input import read_proto
from sordino.app.api.grpc.requests import read_embed_request, read_request
from sordino.app.protocol.errors import ApiError, invalid
from sordino.app.protocol.frames import Frame, by_choice
from sordino.app.protocol.limits import SMALL_BYTES
from sordino.app.protocol.request import Request
from sordino.app.release.padding import Padding, writing_bytes
from sordino.app.serving.enquiries import enquiry
from sordino.app.serving.handler import ReplyWriter, Route, WholeReply, handle
from sordino.app.serving.path import RequestPath
from sordino.replicas.protocol.tokens import Logprob
from sordino.v1 import inference_pb2 as pb

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["InferenceService"].full_name
# This many bytes of vectors take as long to write as one byte of another reply.
_VECTOR_BYTES = 16


def inference_methods(path: RequestPath) -> dict[str, Method]:
    """Build the service's methods, by name."""
    return {
        "Generate": partial(handle, _Generate, path),
        "Complete": partial(_handle_unary, _Complete, path),
        "Embed": partial(_handle_unary, _Embed, path),
        "GetBudget": partial(_budget, path),
        "GetIsolation": partial(_isolation, path),
    }


class _Generate(Route[GrpcExchange]):
    def parse(self, body: bytes, most_values: int) -> Request:
        return read_request(body, most_values)

    def writer(self, request: Request) -> ReplyWriter:
        return _StreamWriter(self)


class _Complete(_Generate):
    def writer(self, request: Request) -> ReplyWriter:
        request_id, padding = self.ctx.request_id, self.ctx.padding
        return WholeReply(
            self,
            work_bytes=lambda frames: writing_bytes(frames, padding),
            render=lambda frames: _response(frames, request_id, padding, is_whole=True),
            send=self.exchange.send,
            send_headers=self.exchange.send_request_id,
        )


class _Embed(Route[GrpcExchange]):
    def parse(self, body: bytes, most_values: int) -> Request:
        request = read_embed_request(body, most_values)
        self._inputs = len(request.inputs)
        return request

    def writer(self, request: Request) -> ReplyWriter:
        return WholeReply(
            self,
            work_bytes=lambda frames: len(frames[0].tokens[0].vectors) // _VECTOR_BYTES,
            render=lambda frames: _embeddings(frames[0], self._inputs, self.ctx.request_id),
            send=self.exchange.send,
            send_headers=self.exchange.send_request_id,
        )


class _StreamWriter:
    """Writes each frame as one message of a gRPC stream."""

    def __init__(self, route: _Generate) -> None:
        self._offload, self._ctx, self._exchange = route.path.offload, route.ctx, route.exchange

    async def begin(self) -> None:
        await self._exchange.send_request_id()

    async def write(self, frame: Frame) -> None:
        ctx = self._ctx
        respond = partial(_response, [frame], ctx.request_id, ctx.padding)
        size_bytes = writing_bytes([frame], ctx.padding)
        await self._exchange.send(await self._offload.answer(ctx, size_bytes, respond))

    async def fail(self, failure: Exception) -> bool:
        return False  # the call's status tells of it

    async def end(self) -> None:
        """Send nothing: gRPC ends the stream when its handler returns."""


async def _handle_unary(
    kind: type[Route[GrpcExchange]], path: RequestPath, exchange: GrpcExchange
) -> None:
    try:
        await handle(kind, path, exchange)
    except ApiError:
        await exchange.send_request_id()  # a refusal has the id too
        raise


async def _budget(path: RequestPath, exchange: GrpcExchange) -> pb.Budget:
    async with enquiry(path, exchange.headers, exchange.call) as asked:
        await exchange.receive()
        return pb.Budget(**await asked.budget())


async def _isolation(path: RequestPath, exchange: GrpcExchange) -> pb.Isolation:
    async with enquiry(path, exchange.headers, exchange.call) as asked:
        if len(data := await exchange.receive()) > SMALL_BYTES:
            raise invalid("request", f"has more than {SMALL_BYTES} bytes")
        model = read_proto(pb.GetIsolationRequest, data).model
        return pb.Isolation(**await asked.isolation(model))


def _response(
    frames: Sequence[Frame], request_id: str, padding: Padding | None, is_whole: bool = False
) -> pb.GenerateResponse:
    """Build one message from frames: their choices, any final usage, and the padding."""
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
    """Build the message for one choice's frame, without usage or padding."""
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
