"""Errors as gRPC statuses, with `google.rpc` details."""

from datetime import timedelta
from typing import Any

import grpc
from google.protobuf import any_pb2
from google.protobuf.message import Message
from google.rpc import error_details_pb2 as details_pb
from google.rpc import status_pb2
from grpc_status import rpc_status

from sordino.app.protocol.errors import ApiError, Kind
from sordino.app.protocol.frames import Usage
from sordino.v1 import inference_pb2 as pb

Rpc = grpc.aio.ServicerContext[Any, Any]

_CODES = {
    Kind.INVALID: grpc.StatusCode.INVALID_ARGUMENT,
    Kind.TOO_LARGE: grpc.StatusCode.INVALID_ARGUMENT,
    Kind.NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    Kind.UNAUTHENTICATED: grpc.StatusCode.UNAUTHENTICATED,
    Kind.FORBIDDEN: grpc.StatusCode.PERMISSION_DENIED,
    Kind.CONFLICT: grpc.StatusCode.ALREADY_EXISTS,
    Kind.EXHAUSTED: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Kind.UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
    Kind.INTERNAL: grpc.StatusCode.INTERNAL,
}


async def abort(rpc: Rpc, error: ApiError) -> None:
    """End the call with the status and details that describe `error`."""
    await rpc.abort_with_status(rpc_status.to_status(_status(error)))


def usage_message(usage: Usage) -> pb.Usage:
    leakage = pb.Leakage(bits_charged=usage.bits_charged, slips=usage.slips, bounded=usage.bounded)
    return pb.Usage(
        prompt_tokens=usage.prompt_tokens,
        completion_tokens=usage.completion_tokens,
        total_tokens=usage.total_tokens,
        cached_tokens=usage.cached_tokens,
        reasoning_tokens=usage.reasoning_tokens,
        leakage=leakage,
        service_tier=usage.tier,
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
        details.append(usage_message(error.usage))
    status = status_pb2.Status(code=_CODES[error.kind].value[0], message=error.message)
    for detail in details:
        packed = any_pb2.Any()
        packed.Pack(detail)
        status.details.append(packed)
    return status
