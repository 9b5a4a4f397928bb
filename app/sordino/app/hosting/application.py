"""The whole service as one Ray Serve application."""

import hashlib
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from typing import Any

from ray import serve
from ray.serve import Application
from ray.serve.config import AutoscalingConfig, AutoscalingPolicy, RequestRouterConfig

from sordino.app.config import Pool, Replicas
from sordino.app.hosting.blueprint import Blueprint
from sordino.app.hosting.ingress import Footing, Ingress
from sordino.app.hosting.meter import MeterReplica
from sordino.app.hosting.pool import Recipe, Replica
from sordino.app.layout import NODE_LABEL, Layout
from sordino.app.preflight import Prepared
from sordino.metering.log import Retention

APPLICATION = "sordino"

# The ledger and the scheduler do the limiting. Serve's own queue is first come, first served.
_NEVER_QUEUE = 1_000_000
_SETTLING_S = 10
# Serve drops a replica after three such silences in a row, so a busy machine does not trip it.
_HEALTH_TIMEOUT_S = 10


@dataclass(frozen=True)
class Site:
    """Where the application is to run."""

    redis_url: str
    epoch: str  # part of every deployment's version, so a new one replaces every replica
    gpus: Mapping[str, float]  # for one replica of each pool
    environment: Mapping[str, str]  # for the replicas, beyond their node's
    start_attempts: int = 1
    # How often each deployment has been found failed. Serve tries again only with a new version.
    failures: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Assembly:
    application: Application
    blueprint: Blueprint
    ingress: str


def assemble(prepared: Prepared, site: Site) -> Assembly:
    config, parts = prepared.config, _Parts(site)
    # The model is in the names, so a new one gets new deployments, and no stream can cross over.
    model = prepared.model.id[:8]
    pools, bound = {}, []
    for name, pool in config.pools.items():
        deployment = pool_deployment_name(name, model)
        recipe = _recipe(prepared, name, site)
        pools[name] = deployment, (pool_id := parts.fingerprint(recipe, pool.nodes))
        options = _size(pool.size) | {
            "request_router_config": RequestRouterConfig(
                request_router_class="sordino.replicas.router:TenantRouter"  # type: ignore[arg-type]
            ),
            "graceful_shutdown_timeout_s": max(config.drain_s, 1),
            # A new replica may need the very GPU, or the rank, that an old one holds.
            "max_surge_percent": 0 if recipe.gpus or pool.upstream else 100,
        }
        made = parts.deployment(Replica, deployment, pool_id, pool.nodes, recipe.gpus, **options)
        bound.append(made.bind(recipe, pool_id))
    args = site.redis_url, config.secrets_path, Retention(config.log.retain, config.log.max_records)
    meter = parts.deployment(
        MeterReplica,
        "meter",
        parts.fingerprint(*args, config.front_nodes),
        config.front_nodes,
        num_replicas=config.meter_replicas,
        max_surge_percent=100,
    )
    # Serve shows this to anyone who can read its dashboard, so it goes without Redis's password.
    shown = Layout(config.model_copy(update={"redis": None}), prepared.layout.hosts)
    settings = parts.fingerprint(shown.config, prepared.rules.keys, pools, _sorted_hosts(shown))
    blueprint = Blueprint(settings, replace(prepared, layout=shown), pools)
    footing = Footing(
        prepared.model, config.listen, config.drain_s, config.secrets_path, site.redis_url
    )
    ingress = parts.deployment(
        Ingress,
        f"ingress-{model}",
        parts.fingerprint(footing, config.front_nodes),
        config.front_nodes,
        num_replicas=config.ingress_replicas,
        max_replicas_per_node=1,
        user_config=blueprint.pack(),
        graceful_shutdown_timeout_s=config.drain_s + _SETTLING_S,
    )
    application = ingress.bind(footing, meter.bind(*args), bound)
    return Assembly(application, blueprint, ingress.name)


def pool_deployment_name(pool: str, model: str) -> str:
    """Short and plain, since Serve puts it in a file's name and in its log's format string."""
    tag = hashlib.sha256(f"{model} {pool}".encode()).hexdigest()[:12]
    return f"pool-{re.sub('[^A-Za-z0-9]+', '-', pool)[:40]}-{tag}"


class _Parts:
    def __init__(self, site: Site) -> None:
        self._site = site

    def fingerprint(self, *facts: object) -> str:
        everything = version("sordino"), self._site.epoch, self._site.redis_url, facts
        return hashlib.sha256(repr(everything).encode()).hexdigest()

    def deployment(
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
        if self._site.environment:
            actor["runtime_env"] = {"env_vars": dict(self._site.environment)}
        return serve.deployment(replica_class).options(
            name=name,
            # Serve keeps the replicas of a deployment whose version is the same.
            version=fingerprint + self._site.failures.get(name, ""),
            _internal=True,
            ray_actor_options=actor,
            max_ongoing_requests=_NEVER_QUEUE,
            max_constructor_retry_count=self._site.start_attempts,
            graceful_shutdown_wait_loop_s=0.1,
            health_check_period_s=2,
            health_check_timeout_s=_HEALTH_TIMEOUT_S,
            logging_config={"enable_access_log": False},
            **options,
        )


def _recipe(prepared: Prepared, name: str, site: Site) -> Recipe:
    pool = prepared.config.pools[name]
    is_calibrated, upstream = pool.pace == "auto", pool.upstream
    if upstream:
        model = upstream.model or prepared.config.model_name
        upstream = upstream.model_copy(update={"model": model, "exclusive": False})
    return Recipe(
        name,
        Pool(
            pace="auto" if is_calibrated else "none",
            engine=pool.engine,
            speculation=pool.speculation,
            upstream=upstream,
        ),
        prepared.model,
        site.gpus[name],
        prepared.public_prefixes[name],
        prepared.context_tokens(name),
        prepared.config.passes(name) if is_calibrated else 1,
        site.redis_url,
    )


def _size(replicas: Replicas) -> dict[str, Any]:
    if replicas.most == replicas.min:
        return {"num_replicas": replicas.min}
    policy = AutoscalingPolicy(
        policy_function="sordino.replicas.scaling:DemandPolicy",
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


def _sorted_hosts(layout: Layout) -> list[tuple[str, list[str]]]:
    return sorted((label, sorted(hosts)) for label, hosts in layout.hosts.items())
