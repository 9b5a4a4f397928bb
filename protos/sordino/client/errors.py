"""A failed call, with its google.rpc details unpacked."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import grpc
from google.rpc import error_details_pb2
from grpc_status import rpc_status

from sordino.v1.inference_pb2 import Usage


class SordinoError(Exception):
    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message
        self.field: str | None = None  # the bad field
        self.resource: str | None = None  # the spent budget
        self.retry_after_s: float | None = None
        self.usage: Usage | None = None  # set if the request had been admitted

    def __str__(self) -> str:
        return f"{self.code.name}: {self.message}"


@contextmanager
def translated_errors() -> Iterator[None]:
    """Turn a gRPC error into a `SordinoError`."""
    try:
        yield
    except grpc.RpcError as failure:
        raise _translate(failure) from None


def _translate(call: Any) -> SordinoError:
    error = SordinoError(call.code(), call.details() or "")
    status = rpc_status.from_call(call)
    for detail in status.details if status else ():
        if detail.Unpack(bad := error_details_pb2.BadRequest()):
            error.field = bad.field_violations[0].field
        elif detail.Unpack(quota := error_details_pb2.QuotaFailure()):
            error.resource = quota.violations[0].subject
        elif detail.Unpack(retry := error_details_pb2.RetryInfo()):
            error.retry_after_s = retry.retry_delay.ToTimedelta().total_seconds()
        elif detail.Unpack(usage := Usage()):
            error.usage = usage
    return error
