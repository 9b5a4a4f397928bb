"""`sordino.v1.InferenceService`, as an adapter over the request path."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from datetime import timedelta
from typing import Any

import grpc
from google.protobuf import any_pb2
from google.protobuf.message import Message
from google.rpc import error_details_pb2 as details_pb
from google.rpc import status_pb2
from grpc_status import rpc_status

from sordino.app.errors import ApiError, Kind, as_api_error, invalid
from sordino.app.frames import Collector, Frame, Usage
from sordino.app.padding import Padding
from sordino.app.path import RequestPath
from sordino.app.policy import TenantPolicy
from sordino.app.reports import budget_report, isolation_report
from sordino.app.request import Request, parse
from sordino.replicas.job import Logprob
from sordino.v1 import inference_pb2 as pb

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["InferenceService"].full_name

Context = grpc.aio.ServicerContext[Any, Any]

_CODES = {
    Kind.INVALID: grpc.StatusCode.INVALID_ARGUMENT,
    Kind.TOO_LARGE: grpc.StatusCode.INVALID_ARGUMENT,
    Kind.NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    Kind.UNAUTHENTICATED: grpc.StatusCode.UNAUTHENTICATED,
    Kind.FORBIDDEN: grpc.StatusCode.PERMISSION_DENIED,
    Kind.EXHAUSTED: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Kind.UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
    Kind.INTERNAL: grpc.StatusCode.INTERNAL,
}
_WIRE_NAMES = {name: f"sampling.{name}" for name in pb.Sampling.DESCRIPTOR.fields_by_name}


class InferenceService:
    def __init__(self, path: RequestPath) -> None:
        self._path = path

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:
        async with self._call(context) as tenant:
            parsed = _request(request)
            writer = _StreamWriter(context, self._path.padding(tenant, parsed))
            await self._path.generate(tenant, parsed, writer)

    async def Complete(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        async with self._call(context) as tenant:
            await self._path.generate(tenant, parsed := _request(request), collector := Collector())
            return _response(collector.frames, self._path.padding(tenant, parsed))

    async def GetBudget(self, _: pb.GetBudgetRequest, context: Context) -> pb.Budget:
        async with self._call(context) as tenant:
            return pb.Budget(**budget_report(tenant, await self._path.remaining(tenant)))

    async def GetIsolation(self, _: pb.GetIsolationRequest, context: Context) -> pb.Isolation:
        async with self._call(context) as tenant:
            return pb.Isolation(**isolation_report(tenant, self._path.plan.pools[tenant.pool]))

    @asynccontextmanager
    async def _call(self, context: Context) -> AsyncIterator[TenantPolicy]:
        try:
            metadata = {name: str(value) for name, value in context.invocation_metadata() or ()}
            yield self._path.authenticate(metadata)
        except Exception as error:
            if context.done():
                raise  # the client has gone, and gRPC is only saying so
            await context.abort_with_status(rpc_status.to_status(_status(as_api_error(error))))


class _StreamWriter:
    def __init__(self, context: Context, padding: Padding | None) -> None:
        self._context = context
        self._padding = padding

    async def begin(self) -> None:
        await self._context.send_initial_metadata(())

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
        usage=_usage(last.usage) if last.usage else None,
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


def _usage(usage: Usage) -> pb.Usage:
    return pb.Usage(
        prompt_tokens=usage.prompt_tokens,
        completion_tokens=usage.completion_tokens,
        total_tokens=usage.total_tokens,
        cached_tokens=usage.cached_tokens,
        leakage=pb.Leakage(
            bits_charged=usage.bits_charged, slips=usage.slips, bounded=usage.bounded
        ),
    )


def _status(error: ApiError) -> status_pb2.Status:
    details: list[Message] = [details_pb.ErrorInfo(reason=error.reason.upper(), domain="sordino")]
    if error.field:
        violation = {"field": error.field, "description": error.message}
        details.append(details_pb.BadRequest(field_violations=[violation]))
    if error.resource:
        violation = {"subject": error.resource, "description": error.message}
        details.append(details_pb.QuotaFailure(violations=[violation]))
    if error.retry_after_s is not None:
        details.append(details_pb.RetryInfo(retry_delay=timedelta(seconds=error.retry_after_s)))
    if error.usage:
        details.append(_usage(error.usage))
    status = status_pb2.Status(code=_CODES[error.kind].value[0], message=error.message)
    for detail in details:
        packed = any_pb2.Any()
        packed.Pack(detail)
        status.details.append(packed)
    return status
