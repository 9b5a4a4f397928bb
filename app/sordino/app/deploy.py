"""Puts the Meter, the pools and the ingress on a running Ray, and takes them off in order."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle

from sordino.app.errors import SetupError
from sordino.app.gpus import gpu_shares
from sordino.app.ingress import Ingress
from sordino.app.path import Plan
from sordino.app.policy import PoolPolicy, exposed_neighbours
from sordino.app.ports import address
from sordino.app.preflight import Prepared
from sordino.app.vetting import Findings, Vetting, engine_settings
from sordino.metering.deployment import MeterReplica
from sordino.replicas.deployment import Replica
from sordino.replicas.text import Vocabulary

Handle = DeploymentHandle[Any]
Progress = Callable[[str], None]

# The ledger and the scheduler do the limiting. Serve's own queue is first come, first served.
_NEVER_QUEUE = 1_000_000
_SETTLING_S = 10


@dataclass(frozen=True)
class Service:
    grpc_address: str
    http_url: str
    plan: Plan
    pools: dict[str, Handle]
    redis_url: str = field(repr=False)


@contextmanager
def deployed(prepared: Prepared, redis_url: str, progress: Progress) -> Iterator[Service]:
    config = prepared.config
    # Last in, first out: the ingress drains while the pools and the Meter still answer.
    with ExitStack() as running:
        progress("Starting the Meter")
        meter = running.enter_context(
            _application("meter", MeterReplica, [redis_url], num_replicas=config.meter_replicas)
        )
        handles, pools = {}, {}
        # One at a time, so that nothing else is loading while an engine is measured.
        for name, pool in config.pools.items():
            calibrating = ", and calibrating unless a pace is stored" * (pool.pace == "auto")
            progress(f"Starting pool {name}: loading and checking the model{calibrating}")
            handles[name] = running.enter_context(_pool(prepared, name, redis_url))
            findings: Findings = handles[name].findings.remote().result()
            pools[name] = PoolPolicy(
                pool,
                findings.pace,
                findings.invariant,
                prepared.context_tokens(name),
                exposed_neighbours(config, name),
                prepared.public_prefixes[name],
            )
        progress("Starting the ingress")
        longest = Vocabulary(Path(prepared.model.folder, "tokenizer.json")).longest_token_bytes()
        plan = Plan(config.model, prepared.tenants, pools, secrets.token_bytes(32), longest)
        running.enter_context(
            _application(
                "ingress",
                Ingress,
                [plan, prepared.model, config.listen, config.drain_s, meter, handles],
                graceful_shutdown_timeout_s=config.drain_s + _SETTLING_S,
            )
        )
        host = config.listen.host
        yield Service(
            address(host, config.listen.grpc_port),
            f"http://{address(host, config.listen.http_port)}",
            plan,
            handles,
            redis_url,
        )


@contextmanager
def _pool(prepared: Prepared, name: str, redis_url: str) -> Iterator[Handle]:
    pool = prepared.config.pools[name]
    gpus = gpu_shares(prepared.config, ray.cluster_resources().get("GPU", 0))[name]
    settings = replace(
        engine_settings(pool, prepared.model.folder),
        gpu_share=gpus or 1.0,
        public_prefixes=prepared.public_prefixes[name],
    )
    context_tokens, passes = prepared.context_tokens(name), prepared.config.passes(name)
    vet = Vetting(secrets.token_hex(16), pool, settings, context_tokens, redis_url, passes)
    size: dict[str, Any] = {"num_replicas": pool.replicas.min}
    if pool.replicas.most > pool.replicas.min:
        scaling = {"min_replicas": pool.replicas.min, "max_replicas": pool.replicas.most}
        busy = max(1, pool.engine.max_rows // 4)
        size = {"autoscaling_config": scaling | {"target_ongoing_requests": busy}}
    with _application(f"pool-{name}", Replica, [settings, vet], gpus=gpus, **size) as handle:
        yield handle


@contextmanager
def _application(
    name: str, replica_class: type, args: list[Any], gpus: float = 0, **options: Any
) -> Iterator[Handle]:
    deployment = serve.deployment(replica_class).options(
        ray_actor_options={"num_cpus": 0, "num_gpus": gpus},
        max_ongoing_requests=_NEVER_QUEUE,
        max_constructor_retry_count=1,
        graceful_shutdown_wait_loop_s=0.1,
        logging_config={"enable_access_log": False},
        **options,
    )
    application = quote(name, safe="")
    try:
        handle = serve.run(deployment.bind(*args), name=application, route_prefix=None)
    except RuntimeError:
        # The status ends with the replica's traceback, whose last line names the cause.
        (status,) = serve.status().applications[application].deployments.values()
        cause = status.message.strip().rpartition("\n")[2].split("Error: ", 1)[-1]
        raise SetupError(f"The {name} deployment did not start: {cause}") from None
    try:
        # Replicas route on their own event loop, and this process has none.
        if not handle.is_initialized:
            handle._init(_run_router_in_separate_loop=True)
        yield handle
    finally:
        serve.delete(application)
