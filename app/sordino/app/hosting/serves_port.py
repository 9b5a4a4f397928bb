"""The port that Serve opens in each replica, which runs what a holder of Ray's token sends it."""

import grpc
import ray
from ray._common.tls_utils import add_port_to_grpc_server
from ray.serve._private import replica

from sordino.app.api.ports import address


def bind_serves_port_to_the_node() -> None:
    """Make it listen only on the node's address, which on one machine is loopback.

    Serve binds every interface, and has no setting for that. Its callers use the node's address.
    """
    replica.add_port_to_grpc_server = _add_port  # type: ignore[attr-defined]


def _add_port(server: grpc.aio.Server, _every_interface: str) -> int:
    return int(add_port_to_grpc_server(server, address(ray.util.get_node_ip_address(), 0)))
