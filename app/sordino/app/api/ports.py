"""The addresses that the ingress listens on."""

import socket
from collections import deque
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Self

from sordino.app.config.listen import Listen
from sordino.app.protocol.errors import SetupError

_MOST_RESERVED = 12  # a service has three ports at most
_reservations: deque[ExitStack] = deque()


@dataclass(frozen=True)
class Addresses:
    grpc_address: str
    http_url: str
    metrics_url: str | None

    @classmethod
    def of(cls, listen: Listen) -> Self:
        scheme, metrics = "https" if listen.tls else "http", listen.metrics_port
        metrics_scheme = "https" if listen.metrics_use_tls else "http"
        return cls(
            grpc_address=address(listen.host, listen.grpc_port),
            http_url=f"{scheme}://{address(listen.host, listen.http_port)}",
            metrics_url=f"{metrics_scheme}://{address(listen.metrics_host, metrics)}/metrics"
            if metrics
            else None,
        )


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def bind(listen: Listen, setting: str) -> socket.socket:
    """Open a listening socket on the port that `setting` names.

    If there are several processes, they share the port, and the kernel deals connections among
    them.
    """
    host = listen.metrics_host if setting == "metrics_port" else listen.host
    port, family = getattr(listen, setting), socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, reuse_port=listen.processes > 1)
    except OSError as error:
        cause = (error.strerror or "").partition(" (")[0]
        raise SetupError(
            f"Cannot listen on {address(host, port)} (listen.{setting}): {cause}."
        ) from None


def free_ports(listen: Listen) -> Listen:
    """Return the settings with each port 0 replaced by a real one.

    It also refuses a port that is in use, before the slow start-up begins.
    """
    settings = ["grpc_port", "http_port"]
    if listen.metrics_port is not None:
        settings.append("metrics_port")
    with ExitStack() as held:
        servers = {name: held.enter_context(bind(listen, name)) for name in settings}
        ports = {name: getattr(listen, name) or _reserve(each) for name, each in servers.items()}
    return listen.model_copy(update=ports)


def _reserve(server: socket.socket) -> int:
    """Keep a socket's port from being handed to anyone else, and return it.

    This process keeps a connection open on the port, so the kernel skips it however long a start
    takes. A server that names the port can still listen on it. Only the latest ports are kept.
    """
    _reservations.append(both_ends := ExitStack())
    both_ends.enter_context(socket.create_connection(own := server.getsockname()[:2]))
    both_ends.enter_context(server.accept()[0])
    if len(_reservations) > _MOST_RESERVED:
        _reservations.popleft().close()
    return int(own[1])
