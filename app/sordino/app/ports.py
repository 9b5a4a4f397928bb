"""The addresses that the ingress listens on."""

import socket

from sordino.app.config import Listen
from sordino.app.errors import SetupError


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def bind(listen: Listen, setting: str) -> socket.socket:
    port = getattr(listen, setting)
    family = socket.AF_INET6 if ":" in listen.host else socket.AF_INET
    try:
        return socket.create_server((listen.host, port), family=family)
    except OSError as error:
        cause = (error.strerror or "").partition(" (")[0]
        raise SetupError(
            f"Cannot listen on {address(listen.host, port)} (listen.{setting}): {cause}."
        ) from None


def free_ports(listen: Listen) -> Listen:
    """Refuses a port in use before the slow start-up, and turns port 0 into a real one."""
    with bind(listen, "grpc_port") as grpc, bind(listen, "http_port") as http:
        ports = {"grpc_port": grpc.getsockname()[1], "http_port": http.getsockname()[1]}
    return listen.model_copy(update=ports)
