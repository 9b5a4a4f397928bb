"""gRPC's own services, and its answer to an unknown method, on the front's clock."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2_grpc

from sordino.app.api.grpc.errors import Rpc
from sordino.app.serving.intake import Intake


class Health(health.aio.HealthServicer):  # type: ignore[misc]
    """gRPC's health service, limited to the names in `watched`."""

    def __init__(self, watched: Iterable[str], intake: Intake) -> None:
        super().__init__()
        self._watched, self._intake = tuple(watched), intake

    async def set_serving(self, is_serving: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for service in self._watched:
            await self.set(service, statuses.SERVING if is_serving else statuses.NOT_SERVING)

    async def Check(self, request: Any, context: Rpc) -> Any:
        return await self._answer(super().Check, request, context)

    async def Watch(self, request: Any, context: Rpc) -> None:
        await self._answer(super().Watch, request, context)

    async def _answer(self, method: Any, request: Any, rpc: Rpc) -> Any:
        # The library's own Watch would hold any name, however long, for a caller with no key.
        if request.service not in self._watched:
            await _refuse(self._intake, rpc, grpc.StatusCode.NOT_FOUND, "No such service.")
        return await self._intake.new_call().guard(method)(request, rpc)


class _Reflection(reflection.aio.ReflectionServicer):  # type: ignore[misc]
    def __init__(self, services: Iterable[str], intake: Intake) -> None:
        super().__init__(services)
        self._intake = intake

    async def ServerReflectionInfo(self, requests: Any, context: Rpc) -> None:
        """Answer each request of the stream as a call of its own, and its end as another."""
        async for request in requests:
            write = self._intake.new_call().guard(context.write)
            async for response in super().ServerReflectionInfo(_only(request), context):
                await write(response)
        # gRPC sends the status when this returns.
        await self._intake.new_call().guard(asyncio.sleep)(0)


class _Unknown(grpc.GenericRpcHandler):
    """Refuses every method that no other handler serves."""

    def __init__(self, intake: Intake) -> None:
        self._intake = intake

    def service(self, handler_call_details: Any) -> "grpc.RpcMethodHandler[Any, Any]":
        return grpc.stream_stream_rpc_method_handler(self._handle)

    async def _handle(self, _: object, rpc: Rpc) -> None:
        await _refuse(self._intake, rpc, grpc.StatusCode.UNIMPLEMENTED, "Method not found!")


def add_standard_services(server: grpc.aio.Server, own: list[str], intake: Intake) -> Health:
    """Add health, reflection and the refusal of unknown methods, and return the health service.

    Call this after every other service has been added. Health answers for the whole server, and for
    the first service in `own`.
    """
    servicer = Health(["", own[0]], intake)
    health_pb2_grpc.add_HealthServicer_to_server(servicer, server)
    names = [*own, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection_pb2_grpc.add_ServerReflectionServicer_to_server(_Reflection(names, intake), server)
    server.add_generic_rpc_handlers([_Unknown(intake)])
    return servicer


async def _refuse(intake: Intake, rpc: Rpc, code: grpc.StatusCode, message: str) -> None:
    abort = intake.new_call().guard(rpc.abort)
    intake.count_error("unknown_route")
    await abort(code, message)


async def _only(request: Any) -> AsyncIterator[Any]:
    yield request
