"""The application for a Ray cluster: `sordino.app.cluster:build` is the builder to name."""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ray
from ray.serve import Application

from sordino.app.config.loading import load_config, read_config
from sordino.app.config.placement import NODE_LABEL
from sordino.app.config.schema import Config
from sordino.app.hosting.ray_internals import is_token_auth_enabled
from sordino.app.hosting.specs import ClusterSpec, ServiceSpec
from sordino.app.launch.console import warn, warn_of_open_channels
from sordino.app.launch.deploy import checked_application
from sordino.app.launch.gpus import cluster_gpu_share
from sordino.app.launch.ledger_store import check_external, external_url
from sordino.app.launch.local_ray import REPLICA_ENVIRONMENT
from sordino.app.launch.preflight import prepare_for_cluster
from sordino.app.protocol.errors import SetupError
from sordino.metering.store import KEY_PREFIX, connect

Node = dict[str, Any]

_START_ATTEMPTS = 3


def build(args: dict[str, Any]) -> Application:
    """Build the application from `config`: the config itself, or its path on this node."""
    if set(args) != {"config"}:
        raise SetupError("The builder takes one argument, config: a config, or its file's path.")
    if isinstance(args["config"], str):
        path = Path(args["config"])
        return assemble_for_cluster(load_config(path), path.absolute().parent)[0]
    config = read_config(args["config"], Path.cwd(), "args.config")
    return assemble_for_cluster(config, Path.cwd())[0]


def assemble_for_cluster(
    config: Config, base: Path, failed: Sequence[str] = ()
) -> tuple[Application, ServiceSpec, ClusterSpec]:
    ports = config.listen.grpc_port, config.listen.http_port, config.listen.metrics_port
    if config.listen.processes > 1 and 0 in ports:
        raise SetupError(
            "listen.processes: on a cluster, they can share only ports that are stated."
        )
    check_external(redis_url := external_url(config))
    _require_rays_token()
    nodes = [node for node in ray.nodes() if node["Alive"]]
    hosts: dict[str, frozenset[str]] = {}
    for node in nodes:
        label = node["Labels"].get(NODE_LABEL, "")
        hosts[label] = hosts.get(label, frozenset()) | {node["NodeManagerHostname"]}
    spec = prepare_for_cluster(config, hosts, base)
    warn_of_open_channels(config, hosts)
    gpus = {}
    for name, pool in config.pools.items():
        own = _labelled(nodes, pool.nodes, f"pool {name}", 1)
        is_stated = pool.engine.is_on_cpu or pool.engine.device == "cuda" or pool.engine.gpus
        if not (own or pool.upstream or is_stated):
            raise SetupError(
                f"pools.{name}.engine.device: set cpu or cuda, since no node shows which."
            )
        gpus[name] = cluster_gpu_share(pool, any(node["Resources"].get("GPU") for node in own))
    _labelled(nodes, config.front_nodes, "the ingress", config.ingress_replicas)
    epoch = ray.get_runtime_context().get_session_name()
    failures = asyncio.run(_count_failures(redis_url, failed))
    cluster = ClusterSpec(
        redis_url=redis_url,
        epoch=epoch,
        gpus=gpus,
        environment=REPLICA_ENVIRONMENT,
        start_attempts=_START_ATTEMPTS,
        failures=failures,
    )
    return *checked_application(spec, cluster), cluster


def _require_rays_token() -> None:
    """Refuse a cluster that asks for no token.

    This process's mode is the cluster's, since Ray connects no client whose mode differs.
    """
    if not is_token_auth_enabled():
        raise SetupError(
            "This Ray cluster asks for no token, so whoever reaches a node's ports can run code "
            "there and read every tenant's prompts. Start each node with RAY_AUTH_MODE=token and "
            "the same RAY_AUTH_TOKEN, and set both here. For KubeRay, write "
            "`authOptions: {mode: token}`."
        )


async def _count_failures(redis_url: str, deployments: Sequence[str]) -> dict[str, str]:
    async with connect(redis_url) as redis:
        for name in deployments:
            await redis.hincrby(f"{KEY_PREFIX}failures", name, 1)
        counts = await redis.hgetall(f"{KEY_PREFIX}failures")
    return {str(name): str(count) for name, count in counts.items()}


def _labelled(nodes: list[Node], label: str | None, user: str, needed: int) -> list[Node]:
    found = [node for node in nodes if label in (None, node["Labels"].get(NODE_LABEL))]
    if len(found) < needed:
        kind = f" labelled {NODE_LABEL}={label}" if label else ""
        warn(
            f"{user} needs {needed} nodes{kind}, and there are {len(found)}. It will wait for them."
        )
    return found
