"""The whole service as one Ray Serve application."""

import hashlib
import re
import warnings
from dataclasses import replace
from importlib.metadata import version
from typing import Any

from ray.serve import Application
from ray.serve.config import AutoscalingConfig, AutoscalingPolicy
from ray.serve.handle import DeploymentHandle

from sordino.app.config.placement import NODE_LABEL
from sordino.app.config.schema import Pool, Replicas
from sordino.app.hosting.ingress import Ingress
from sordino.app.hosting.meter import MeterReplica
from sordino.app.hosting.pool import Replica
from sordino.app.hosting.ray_internals import handle_outside_replicas, versioned_deployment
from sordino.app.hosting.specs import ClusterSpec, PoolSpec, ServiceSpec, upstream_of
from sordino.metering.levels.prices import LEAST_ADAPT_BITS
from sordino.metering.log.retention import Retention

APPLICATION, INGRESS = "sordino", "ingress"

# The ledger and the scheduler do the limiting. Serve's own queue is first come, first served.
_NEVER_QUEUE = 1_000_000
_SETTLING_S = 10
# Serve drops a replica after three such silences in a row, so a busy machine does not trip it.
_HEALTH_TIMEOUT_S = 10


def assemble(spec: ServiceSpec, cluster: ClusterSpec) -> tuple[Application, ServiceSpec]:
    """Build the application. Return it, and the spec with its id and deployments filled in."""
    config, deployments = spec.config, _Deployments(cluster)
    pools, bound = {}, []
    for name, pool in config.pools.items():
        # The model is in the name, so a new one gets a new deployment, and no stream crosses over.
        deployment = pool_deployment_name(name, f"{spec.models[name].id[:8]} {pool.task}")
        pool_spec = pool_spec_of(spec, name, cluster)
        pools[name] = deployment, (pool_id := deployments.fingerprint(pool_spec, pool.nodes))
        options = _size(pool.size) | {
            "graceful_shutdown_timeout_s": max(config.drain_s, 1),
            # A new replica may need the very GPU, or the rank, that an old one holds.
            "max_surge_percent": 0 if pool_spec.gpus or pool.upstream else 100,
        }
        made = deployments.make(Replica, deployment, pool_id, pool.nodes, pool_spec.gpus, **options)
        bound.append(made.bind(pool_spec, pool_id))
    args = (
        cluster.redis_url,
        config.secrets_path,
        Retention(config.log.retain, config.log.max_records),
    )
    meter = deployments.make(
        MeterReplica,
        "meter",
        deployments.fingerprint(*args, config.front_nodes),
        config.front_nodes,
        num_replicas=config.meter_replicas,
        max_surge_percent=100,
    )
    # Serve shows this to anyone who can read its dashboard, so it goes without Redis's password.
    shown = config.model_copy(update={"redis": None})
    hosts = sorted((label, sorted(each)) for label, each in spec.hosts.items())
    adapters = [tenant.adapters for tenant in spec.tenancy.tenants.values()]
    keys = spec.tenancy.keys, config.listen.metrics_token_sha256
    spec_id = deployments.fingerprint(shown, keys, pools, hosts, adapters)
    spec = replace(spec, config=shown, id=spec_id, deployments=pools)
    # Its certificates come with the config, so that they can change while it runs.
    tls, listen = config.listen.tls, config.listen.model_copy(update={"tls": None})
    fixed = listen, config.drain_s, config.secrets_path, cluster.redis_url
    guards = tls and bool(tls.client_ca_file), listen.metrics_token_sha256
    ingress = deployments.make(
        Ingress,
        INGRESS,
        deployments.fingerprint(*fixed, config.front_nodes, *guards),
        config.front_nodes,
        num_replicas=config.ingress_processes,
        max_replicas_per_node=config.listen.processes,
        user_config=spec.pack(),
        graceful_shutdown_timeout_s=config.drain_s + _SETTLING_S,
    )
    return ingress.bind(*fixed, meter.bind(*args), bound), spec


def handle_of(deployment: str) -> DeploymentHandle[Any]:
    """Return the handle by which a command calls one of the application's deployments."""
    return handle_outside_replicas(deployment, APPLICATION)


def pool_deployment_name(pool: str, model: str) -> str:
    """Name a pool's deployment.

    The name is short and plain, since Serve puts it in a file's name and its log's format string.
    """
    tag = hashlib.sha256(f"{model} {pool}".encode()).hexdigest()[:12]
    return f"pool-{re.sub('[^A-Za-z0-9]+', '-', pool)[:40]}-{tag}"


class _Deployments:
    def __init__(self, cluster: ClusterSpec) -> None:
        self._cluster = cluster

    def fingerprint(self, *facts: object) -> str:
        """Hash what a deployment is made from. The hash means nothing on another Ray cluster."""
        everything = version("sordino"), self._cluster.epoch, self._cluster.redis_url, facts
        return hashlib.sha256(repr(everything).encode()).hexdigest()

    def make(
        self,
        replica_class: type,
        name: str,
        fingerprint: str,
        nodes: str | None,
        gpus: float = 0,
        **options: Any,
    ) -> Any:
        actor: dict[str, Any] = {"num_cpus": 0, "num_gpus": gpus}
        if nodes:
            actor["label_selector"] = {NODE_LABEL: nodes}
        if self._cluster.environment:
            actor["runtime_env"] = {"env_vars": dict(self._cluster.environment)}
        return versioned_deployment(
            replica_class,
            name=name,
            version=fingerprint + self._cluster.failures.get(name, ""),
            ray_actor_options=actor,
            max_ongoing_requests=_NEVER_QUEUE,
            max_constructor_retry_count=self._cluster.start_attempts,
            graceful_shutdown_wait_loop_s=0.1,
            health_check_period_s=2,
            health_check_timeout_s=_HEALTH_TIMEOUT_S,
            logging_config={"enable_access_log": False},
            **options,
        )


def pool_spec_of(spec: ServiceSpec, name: str, cluster: ClusterSpec) -> PoolSpec:
    """Pick out what a pool's replicas are made from, so that no other change restarts them."""
    pool = spec.config.pools[name]
    is_calibrated = pool.pace == "auto"
    engine = pool.engine.on_gpus() if cluster.gpus[name] else pool.engine
    return PoolSpec(
        name=name,
        pool=Pool(
            task=pool.task,
            pace="auto" if is_calibrated else "none",
            # It changes how a pace is calibrated. Its amount is no reason to restart a replica.
            adapt_bits=LEAST_ADAPT_BITS if is_calibrated and pool.adapts else 0,
            engine=engine,
            speculation=pool.speculation,
            upstream=upstream_of(spec.config, name),
        ),
        model=spec.models[name],
        gpus=cluster.gpus[name],
        public_prefixes=spec.public_prefixes[name],
        context_tokens=spec.context_tokens(name),
        passes=spec.config.passes(name) if is_calibrated else 1,
        redis_url=cluster.redis_url,
        adapters=spec.tenancy.adapter_limits(name),
        reservations=spec.config.reservations(name),
        class_needs=spec.config.class_needs(name),
    )


def _size(replicas: Replicas) -> dict[str, Any]:
    if replicas.most == replicas.min:
        return {"num_replicas": replicas.min}
    policy = AutoscalingPolicy(
        policy_function="sordino.replicas.pool.scaling:DemandPolicy",
        policy_kwargs={"target_streams": replicas.target_streams},
    )
    with warnings.catch_warnings(action="ignore"):  # of metrics_interval_s, which still rules
        scaling = AutoscalingConfig(
            min_replicas=replicas.min,
            max_replicas=replicas.most,
            metrics_interval_s=1,
            look_back_period_s=3,
            upscale_delay_s=replicas.grow_after,
            downscale_delay_s=replicas.shrink_after,
            policy=policy,
        )
    return {"autoscaling_config": scaling}
