"""Every use of a private or experimental part of Ray. Check each of them when Ray is upgraded.

No other module may use such a part, and tests/test_structure.py holds it so.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import grpc
import ray
from ray import serve
from ray._common.tls_utils import add_port_to_grpc_server
from ray._common.utils import try_to_create_directory
from ray._private import node, utils
from ray._private.authentication import authentication_utils
from ray.experimental.internal_kv import internal_kv_get_gcs_client
from ray.serve._private import replica
from ray.serve._private.long_poll import LongPollClient, LongPollNamespace
from ray.serve.context import _get_global_client
from ray.serve.handle import DeploymentHandle

from sordino.app.api.ports import address


def is_token_auth_enabled() -> bool:
    return bool(authentication_utils.is_token_auth_enabled())


def init_in(folder: str, **options: Any) -> None:
    """Start Ray with its sockets and other temporary files in `folder`.

    It starts none of the processes that one machine has no use for, since each takes a second or
    two: the autoscaler, the one that copies logs to the driver, and the dashboard's head, which
    would otherwise run for usage reports alone. The node's agent runs as in a minimal install of
    Ray, without Ray's own metrics. `ray.init` has no settings for any of this.
    """
    with (
        mock.patch.object(node.Node, "start_monitor"),
        mock.patch.object(node.Node, "start_log_monitor"),
        mock.patch.object(node.Node, "start_api_server"),
        mock.patch.object(utils, "get_dashboard_dependency_error", return_value=ImportError()),
    ):
        ray.init(_temp_dir=folder, **options)


@contextmanager
def linking_logs_to(target: Path) -> Iterator[None]:
    """Make the folder of logs, of a Ray that starts within the block, a link to `target`.

    Ray has no setting for it, and names that folder's parent only as it makes it.
    """

    def create(folder: str) -> None:
        if Path(folder).name == "logs" and not Path(folder).exists():
            Path(folder).symlink_to(target)
        else:
            try_to_create_directory(folder)

    with mock.patch.object(node, "try_to_create_directory", create):
        yield


async def put_key(key: bytes, *, namespace: bytes, timeout_s: float) -> None:
    """Add a key to Ray's own key-value store."""
    await internal_kv_get_gcs_client().async_internal_kv_put(
        key, b"1", True, namespace=namespace, timeout=timeout_s
    )


async def list_keys(*, namespace: bytes, timeout_s: float) -> list[bytes]:
    """Return a namespace's keys in Ray's own key-value store."""
    keys: list[bytes] = await internal_kv_get_gcs_client().async_internal_kv_keys(
        b"", namespace=namespace, timeout=timeout_s
    )
    return keys


def bind_serves_port_to_the_node() -> None:
    """Make the port that Serve opens in each replica listen only on the node's address.

    That port runs whatever a holder of Ray's token sends it. Serve binds every interface, and has
    no setting for that. Its callers use the node's address, which on one machine is loopback.
    """
    replica.add_port_to_grpc_server = _add_port  # type: ignore[attr-defined]


def _add_port(server: grpc.aio.Server, _every_interface: str) -> int:
    return int(add_port_to_grpc_server(server, address(ray.util.get_node_ip_address(), 0)))


def versioned_deployment(replica_class: type, *, version: str, **options: Any) -> Any:
    """Make a deployment whose replicas Serve keeps for as long as `version` stays the same."""
    return serve.deployment(replica_class).options(version=version, _internal=True, **options)


def unchecked_handle(deployment: str) -> DeploymentHandle[Any]:
    """Return the handle of a deployment in this application, which need not exist yet."""
    return serve.get_deployment_handle(deployment, _check_exists=False)


def handle_outside_replicas(deployment: str, application: str) -> DeploymentHandle[Any]:
    """Return a handle that routes on an event loop of its own, for a process that has none."""
    handle = serve.get_deployment_handle(deployment, application)
    if not handle.is_initialized:
        handle._init(_run_router_in_separate_loop=True)
    return handle


async def ask_controller_for_pid() -> int:
    return int(await _controller().get_pid.remote())


@dataclass(frozen=True)
class ListedReplica:
    """A running replica, as Serve's controller lists it."""

    id: str
    node_id: str
    metadata: dict[str, Any]  # what its `record_replica_metadata` returned


def watch_replicas(
    handle: DeploymentHandle[Any], watcher: str, on_change: Callable[[list[ListedReplica]], None]
) -> object:
    """Call `on_change` with a deployment's running replicas, at first and whenever they change.

    The caller must keep what this returns.
    """

    def convert(targets: Any) -> None:
        listed = [
            ListedReplica(each.replica_id.unique_id, each.node_id, each.replica_metadata)
            for each in targets.running_replicas
        ]
        on_change(listed)

    return LongPollClient(
        _controller(),
        {(LongPollNamespace.DEPLOYMENT_TARGETS, handle.deployment_id): convert},  # type: ignore[dict-item]
        asyncio.get_running_loop(),
        f"{watcher}:{handle.deployment_name}",
    )


def _controller() -> Any:
    return _get_global_client()._controller  # type: ignore[union-attr]
