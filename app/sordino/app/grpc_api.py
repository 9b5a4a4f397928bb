"""`sordino.v1.InferenceService`, as an adapter over the request path."""

from collections.abc import Sequence

from sordino.app.errors import invalid
from sordino.app.frames import Collector, Frame
from sordino.app.grpc_errors import Context, answering, usage_message
from sordino.app.padding import Padding
from sordino.app.path import RequestPath
from sordino.app.request import Request, parse
from sordino.replicas.job import Logprob
from sordino.v1 import inference_pb2 as pb

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["InferenceService"].full_name

_WIRE_NAMES = {name: f"sampling.{name}" for name in pb.Sampling.DESCRIPTOR.fields_by_name}


class InferenceService:
    def __init__(self, path: RequestPath) -> None:
        self._path = path

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:
        async with answering(context) as headers, self._path.call(headers) as call:
            parsed = _request(request)
            writer = _StreamWriter(context, call.request_id, self._path.padding(call, parsed))
            await self._path.generate(call, parsed, writer)

    async def Complete(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        async with answering(context) as headers, self._path.call(headers) as call:
            await context.send_initial_metadata((("x-request-id", call.request_id),))
            await self._path.generate(call, parsed := _request(request), collector := Collector())
            return _response(collector.frames, self._path.padding(call, parsed))

    async def GetBudget(self, _: pb.GetBudgetRequest, context: Context) -> pb.Budget:
        async with answering(context) as headers:
            return pb.Budget(**await self._path.budget(headers))

    async def GetIsolation(self, _: pb.GetIsolationRequest, context: Context) -> pb.Isolation:
        async with answering(context) as headers:
            return pb.Isolation(**await self._path.isolation(headers))


class _StreamWriter:
    def __init__(self, context: Context, request_id: str, padding: Padding | None) -> None:
        self._context = context
        self._request_id = request_id
        self._padding = padding

    async def begin(self) -> None:
        await self._context.send_initial_metadata((("x-request-id", self._request_id),))

    async def write(self, frame: Frame) -> None:
        await self._context.write(_response([frame], self._padding))


def _request(request: pb.GenerateRequest) -> Request:
    if bool(request.prompt) == bool(request.messages):
        raise invalid("prompt", "send exactly one of prompt and messages")
    fields = {field.name: value for field, value in request.sampling.ListFields()} | {
        "stop": list(request.sampling.stop),
        "model": request.model,
        "cache_salt": request.cache_salt,
        "prompt": request.prompt or None,
        "messages": [{"role": m.role, "content": m.content} for m in request.messages] or None,
    }
    return parse(Request, fields, _WIRE_NAMES)


def _response(frames: Sequence[Frame], padding: Padding | None) -> pb.GenerateResponse:
    last = frames[-1]
    response = pb.GenerateResponse(
        text="".join(frame.text for frame in frames),
        finish_reason=last.finish_reason or "",
        usage=usage_message(last.usage) if last.usage else None,
        logprobs=[
            pb.TokenLogprobs(
                chosen=_logprob(frame.logprob), alternatives=map(_logprob, frame.alternatives)
            )
            for frame in frames
            if frame.logprob
        ],
    )
    if padding:
        padding.fill_proto(response, len(frames))
    return response


def _logprob(logprob: Logprob) -> pb.Logprob:
    return pb.Logprob(token=logprob.utf8, logprob=logprob.logprob)
