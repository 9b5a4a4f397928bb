"""`sordino.v1.InferenceService`, as an adapter over the request path."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial

from sordino.app.choices import generate_choices
from sordino.app.frames import Collector, Frame, answer_bytes, by_choice, joined_call
from sordino.app.grpc_errors import Context, usage_message
from sordino.app.grpc_intake import Headers, Method, receive, send_request_id
from sordino.app.grpc_requests import read_request
from sordino.app.padding import Padding
from sordino.app.path import RequestPath
from sordino.app.request import Request
from sordino.app.telemetry.witness import Call
from sordino.replicas.job import Logprob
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

    async def _generate(self, headers: Headers, context: Context) -> None:
        async with self._path.call(headers) as call:
            request = await self._read(call, context)
            writer = _StreamWriter(context, call.request_id, self._path.padding(call, request))
            await generate_choices(self._path, call, request, writer)

    async def _complete(self, headers: Headers, context: Context) -> pb.GenerateResponse:
        async with self._path.call(headers) as call:
            await send_request_id(context, call.request_id)
            request, collector = await self._read(call, context), Collector()
            await generate_choices(self._path, call, request, collector)
        respond = partial(_response, collector.frames, self._path.padding(call, request))
        return await self._path.aside(call, answer_bytes(collector.frames), respond)

    async def _budget(self, headers: Headers, context: Context) -> pb.Budget:
        async with self._path.enquiry(headers) as (tenant, visit):
            visit.size_bytes = len(await receive(context))
            return pb.Budget(**await self._path.budget(tenant))

    async def _isolation(self, headers: Headers, context: Context) -> pb.Isolation:
        async with self._path.enquiry(headers) as (tenant, visit):
            visit.size_bytes = len(await receive(context))
            return pb.Isolation(**self._path.isolation(tenant))

    async def _read(self, call: Call, context: Context) -> Request:
        data = await receive(context)
        call.visit.size_bytes = len(data)
        return await self._path.read(call, partial(read_request, data))


class _StreamWriter:
    def __init__(self, context: Context, request_id: str, padding: Padding | None) -> None:
        self._context = context
        self._request_id = request_id
        self._padding = padding

    async def begin(self) -> None:
        await send_request_id(self._context, self._request_id)

    async def write(self, frame: Frame) -> None:
        await self._context.write(_response([frame], self._padding))


def _response(frames: Sequence[Frame], padding: Padding | None) -> pb.GenerateResponse:
    response, *others = map(_choice, by_choice(frames))
    response.other_choices.extend(others)
    if usage := frames[-1].usage:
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
