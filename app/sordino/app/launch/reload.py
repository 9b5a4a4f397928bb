"""Puts a changed config in force on this machine, if no running process has to restart for it."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import ray

from sordino.app.config.schema import Config
from sordino.app.hosting.application import assemble, pool_spec_of
from sordino.app.hosting.specs import ClusterSpec, ServiceSpec
from sordino.app.launch.deploy import RunningService, checked_application, run
from sordino.app.launch.gpus import gpu_shares
from sordino.app.launch.preflight import prepare_again
from sordino.app.protocol.errors import SetupError

_POOLS_FACTS = {
    "model": "model",
    "gpus": "engine.gpus",
    "public_prefixes": "public_prefixes",
    "adapters": "adapters",
    "passes": "pace, which is calibrated for its number of sensitive tenants",
}


def reloaded(
    service: RunningService, old: Config, new: Config, base: Path, environ: Mapping[str, str]
) -> RunningService:
    """`old` and `new` are as their files gave them. If it raises, the old one is in force."""
    kept = old.pools.keys() & new.pools.keys()
    fixed = _fixed_settings(old), _fixed_settings(new)
    changed = [name for name in fixed[0] if fixed[0][name] != fixed[1][name]]
    # At once, since finding a model may mean a long download.
    _refuse(changed + [f"pools.{n}.model" for n in kept if old.model_of(n) != new.model_of(n)])
    spec = prepare_again(new, base, environ, service.spec)
    gpus = gpu_shares(spec.config, ray.cluster_resources().get("GPU", 0))
    cluster = replace(service.cluster, gpus=gpus)
    _refuse([each for name in kept for each in _pools_changes(name, service, spec, cluster)])
    if old.pools.keys() - kept and new.pools.keys() - kept:
        raise SetupError("pools: add the new ones first, and remove the old in a second reload.")
    application, spec = checked_application(spec, cluster)
    try:
        return run(application, spec, cluster)
    except SetupError:
        run(*assemble(service.spec, service.cluster), service.cluster)
        raise


def _fixed_settings(config: Config) -> dict[str, object]:
    tls = config.listen.tls
    return {f"listen.{name}": value for name, value in config.listen if name != "tls"} | {
        "listen.tls, on or off": bool(tls),
        "listen.tls.client_ca_file, on or off": bool(tls and tls.client_ca_file),
        "redis": config.redis,
        "state_dir": config.state_dir,
        "secrets_file": config.secrets_path,
        "drain_s": config.drain_s,
    }


def _pools_changes(
    name: str, service: RunningService, spec: ServiceSpec, cluster: ClusterSpec
) -> Iterator[str]:
    old, new = pool_spec_of(service.spec, name, service.cluster), pool_spec_of(spec, name, cluster)
    for setting, value in old.pool:
        if value != getattr(new.pool, setting):
            yield f"pools.{name}.{setting}"
    for fact, setting in _POOLS_FACTS.items():
        if getattr(old, fact) != getattr(new, fact):
            yield f"pools.{name}.{setting}"


def _refuse(settings: list[str]) -> None:
    if settings:
        raise SetupError("These need a restart:" + "".join(f"\n  {s}" for s in sorted(settings)))
