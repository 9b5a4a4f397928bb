"""`sordino.v1.InferenceService`, as an adapter over the request path."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial

from sordino.app.api.grpc.errors import Rpc, usage_message
from sordino.app.api.grpc.intake import Headers, Method, receive, send_request_id
from sordino.app.api.grpc.requests import read_request
from sordino.app.protocol.frames import Collector, Frame, answer_bytes, by_choice, joined_call
from sordino.app.protocol.request import Request
from sordino.app.release.padding import Padding
from sordino.app.serving.choices import generate_choices
from sordino.app.serving.context import RequestContext
from sordino.app.serving.path import RequestPath
from sordino.replicas.protocol.tokens import Logprob
from sordino.v1 import inference_pb2 as pb

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["InferenceService"].full_name


class InferenceService:
    def __init__(self, path: RequestPath) -> None:
        self._path = path
        self.methods: dict[str, Method] = {
            "Generate": self._generate,
            "Complete": self._complete,
            "GetBudget": self._budget,
            "GetIsolation": self._isolation,
        }

    async def _generate(self, headers: Headers, rpc: Rpc) -> None:
        async with self._path.open(headers) as ctx:
            request = await self._read(ctx, rpc)
            writer = _StreamWriter(rpc, ctx.request_id, self._path.padding(ctx, request))
            await generate_choices(self._path, ctx, request, writer)

    async def _complete(self, headers: Headers, rpc: Rpc) -> pb.GenerateResponse:
        async with self._path.open(headers) as ctx:
            await send_request_id(rpc, ctx.request_id)
            request, collector = await self._read(ctx, rpc), Collector()
            await generate_choices(self._path, ctx, request, collector)
        padding = self._path.padding(ctx, request)
        respond = partial(_response, collector.frames, ctx.request_id, padding)
        return await self._path.offload(ctx, answer_bytes(collector.frames), respond)

    async def _budget(self, headers: Headers, rpc: Rpc) -> pb.Budget:
        async with self._path.enquiry(headers) as (tenant, permit):
            permit.size_bytes = len(await receive(rpc))
            return pb.Budget(**await self._path.budget(tenant))

    async def _isolation(self, headers: Headers, rpc: Rpc) -> pb.Isolation:
        async with self._path.enquiry(headers) as (tenant, permit):
            permit.size_bytes = len(await receive(rpc))
            return pb.Isolation(**await self._path.isolation(tenant))

    async def _read(self, ctx: RequestContext, rpc: Rpc) -> Request:
        data = await receive(rpc)
        ctx.permit.size_bytes = len(data)
        return await self._path.read(ctx, partial(read_request, data))


class _StreamWriter:
    def __init__(self, rpc: Rpc, request_id: str, padding: Padding | None) -> None:
        self._context = rpc
        self._request_id = request_id
        self._padding = padding

    async def begin(self) -> None:
        await send_request_id(self._context, self._request_id)

    async def write(self, frame: Frame) -> None:
        await self._context.write(_response([frame], self._request_id, self._padding))


def _response(
    frames: Sequence[Frame], request_id: str, padding: Padding | None
) -> pb.GenerateResponse:
    response, *others = map(_choice, by_choice(frames))
    response.other_choices.extend(others)
    if usage := frames[-1].usage:
        response.id = request_id
        response.usage.CopyFrom(usage_message(usage))
    if padding:
        padding.fill_proto(response, len(frames))
    return response


def _choice(frames: Sequence[Frame]) -> pb.GenerateResponse:
    call = joined_call(frames)
    return pb.GenerateResponse(
        index=frames[0].index,
        text="".join(frame.text for frame in frames),
        finish_reason=frames[-1].finish_reason or "",
        tool_calls=[pb.ToolCall(**asdict(call))] if call else [],
        logprobs=[
            pb.TokenLogprobs(
                chosen=_logprob(frame.logprob), alternatives=map(_logprob, frame.alternatives)
            )
            for frame in frames
            if frame.logprob
        ],
    )


def _logprob(logprob: Logprob) -> pb.Logprob:
    return pb.Logprob(token=logprob.utf8, logprob=logprob.logprob)
