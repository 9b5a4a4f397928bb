"""gRPC's own services, and its answer to an unknown method, on the front's clock."""

from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2_grpc

from sordino.app.api.grpc.errors import Rpc
from sordino.app.release.front_clock import AnswerTimer

NewTimer = Callable[[], AnswerTimer]
CountError = Callable[[str], None]  # by its reason


class Health(health.aio.HealthServicer):  # type: ignore[misc]
    def __init__(
        self, watched: Iterable[str], new_timer: NewTimer, count_error: CountError
    ) -> None:
        super().__init__()
        self._watched, self._new_timer = tuple(watched), new_timer
        self._count_error = count_error

    async def set_serving(self, is_serving: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for service in self._watched:
            await self.set(service, statuses.SERVING if is_serving else statuses.NOT_SERVING)

    async def Check(self, request: Any, context: Rpc) -> Any:
        await self._wait_and_refuse_unknown(request.service, context)
        return await super().Check(request, context)

    async def Watch(self, request: Any, context: Rpc) -> None:
        # Its own would hold any name, however long, for a caller with no key.
        await self._wait_and_refuse_unknown(request.service, context)
        await super().Watch(request, context)

    async def _wait_and_refuse_unknown(self, service: str, rpc: Rpc) -> None:
        await self._new_timer().wait()
        if service not in self._watched:
            self._count_error("unknown_route")
            await rpc.abort(grpc.StatusCode.NOT_FOUND, "No such service.")


class _Reflection(reflection.aio.ReflectionServicer):  # type: ignore[misc]
    def __init__(self, services: Iterable[str], new_timer: NewTimer) -> None:
        super().__init__(services)
        self._new_timer = new_timer

    async def ServerReflectionInfo(self, requests: Any, context: Rpc) -> AsyncIterator[Any]:
        async def each_in_its_time() -> AsyncIterator[Any]:
            async for request in requests:
                await self._new_timer().wait()
                yield request

        async for response in super().ServerReflectionInfo(each_in_its_time(), context):
            yield response


class _Unknown(grpc.GenericRpcHandler):
    def __init__(self, new_timer: NewTimer, count_error: CountError) -> None:
        self._new_timer, self._count_error = new_timer, count_error

    def service(self, handler_call_details: Any) -> "grpc.RpcMethodHandler[Any, Any]":
        return grpc.stream_stream_rpc_method_handler(self._refuse)

    async def _refuse(self, _: object, rpc: Rpc) -> None:
        await self._new_timer().wait()
        self._count_error("unknown_route")
        await rpc.abort(grpc.StatusCode.UNIMPLEMENTED, "Method not found!")


def add_standard_services(
    server: grpc.aio.Server, own: list[str], new_timer: NewTimer, count_error: CountError
) -> Health:
    """After all others. Health answers for the server, and for the first of its `own` services."""
    servicer = Health(["", own[0]], new_timer, count_error)
    health_pb2_grpc.add_HealthServicer_to_server(servicer, server)
    names = [*own, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection_pb2_grpc.add_ServerReflectionServicer_to_server(
        _Reflection(names, new_timer), server
    )
    server.add_generic_rpc_handlers([_Unknown(new_timer, count_error)])
    return servicer
