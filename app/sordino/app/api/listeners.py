"""The ingress's own gRPC and HTTP servers.

Serve's proxies are not used: the gRPC one binds every interface and drops error details, and
either would add a hop that all tenants share after the gate.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import grpc
import uvicorn
from starlette.types import ASGIApp

from sordino.app.api.grpc.admin import ADMIN_SERVICE_NAME
from sordino.app.api.grpc.inference import SERVICE_NAME, inference_methods
from sordino.app.api.grpc.intake import Method, add_service
from sordino.app.api.grpc.standard import add_standard_services
from sordino.app.api.http.connections import connection_class
from sordino.app.api.operator import operator_api
from sordino.app.api.ports import address, bind
from sordino.app.api.routes import HttpApi
from sordino.app.api.tls import Certificates
from sordino.app.config.listen import Listen
from sordino.app.protocol import limits
from sordino.app.serving.path import RequestPath


class _HttpServer(uvicorn.Server):
    def __init__(
        self, app: ASGIApp, http: type[asyncio.Protocol], drain_s: float, **options: Any
    ) -> None:
        config = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            log_level="error",  # else each malformed request is a line
            http=http,
            timeout_keep_alive=limits.IDLE_S,
            timeout_graceful_shutdown=round(drain_s),
            **options,
        )
        super().__init__(config)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the process's signals are Ray's


def _grpc_options(listen: Listen) -> list[tuple[str, int]]:
    return [
        ("grpc.so_reuseport", int(listen.processes > 1)),  # else a stranger could share the port
        ("grpc.max_receive_message_length", limits.REQUEST_BYTES),
        ("grpc.max_allowed_incoming_connections", listen.max_connections),
        ("grpc.max_concurrent_streams", limits.STREAMS_IN_A_CONNECTION),
        ("grpc.server_handshake_timeout_ms", limits.SEND_S * 1000),
        ("grpc.max_connection_idle_ms", limits.IDLE_S * 1000),
        ("grpc.keepalive_time_ms", limits.IDLE_S * 1000),
        # A call that has not been read yet then holds 64 kB, and not its whole request.
        ("grpc.http2.bdp_probe", 0),
    ]


class Listeners:
    """The gRPC server, the HTTP server and the operator's port, started and drained together."""

    def __init__(
        self,
        path: RequestPath,
        admin: Mapping[str, Method],
        scrape: Callable[[], Awaitable[bytes]],
        listen: Listen,
        drain_s: float,
    ) -> None:
        self._listen = listen
        self._drain_s = drain_s
        self._healthy = False
        self._grpc = grpc.aio.server(options=_grpc_options(listen))
        add_service(self._grpc, SERVICE_NAME, inference_methods(path), path)
        add_service(self._grpc, ADMIN_SERVICE_NAME, admin, path)
        services = [SERVICE_NAME, ADMIN_SERVICE_NAME]
        self._health = add_standard_services(self._grpc, services, path.intake)
        api = HttpApi(path, lambda: self._healthy)
        http = partial(connection_class, listen.max_connections, path.access.key_of)
        self.certificates = certificates = Certificates(listen.tls) if listen.tls else None
        context = certificates and (lambda *_: certificates.http_context())
        self._http = {
            "http_port": _HttpServer(
                api, http(path.intake.count_error), drain_s, ssl_context_factory=context
            )
        }
        if listen.metrics_port is not None:
            operator = operator_api(listen, scrape, lambda: self._healthy)
            own_context = certificates and (lambda *_: certificates.http_context(for_operator=True))
            self._http["metrics_port"] = _HttpServer(
                operator,
                http(),
                drain_s=1,
                ssl_context_factory=own_context if listen.metrics_use_tls else None,
            )

    async def start(self) -> None:
        await self.set_healthy(True)
        self._serving_http = [
            asyncio.create_task(server.serve([bind(self._listen, setting)]))
            for setting, server in self._http.items()
        ]
        grpc_address = address(self._listen.host, self._listen.grpc_port)
        if self.certificates:
            self._grpc.add_secure_port(grpc_address, self.certificates.grpc_credentials())
        else:
            self._grpc.add_insecure_port(grpc_address)
        await self._grpc.start()

    async def set_healthy(self, healthy: bool) -> None:
        if healthy == self._healthy:
            return
        self._healthy = healthy
        await self._health.set_serving(healthy)

    async def drain(self) -> None:
        """Stop taking calls, and cancel those that are still running after `drain_s`."""
        await self._health.enter_graceful_shutdown()
        for server in self._http.values():
            server.should_exit = True
        await asyncio.gather(self._grpc.stop(self._drain_s), *self._serving_http)
