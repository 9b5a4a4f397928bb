"""Puts a changed config in force on this machine, if no running process has to restart for it."""

import asyncio
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import ray

from sordino.app.config.schema import Config
from sordino.app.hosting.application import assemble, pool_spec_of
from sordino.app.hosting.specs import ClusterSpec, ServiceSpec
from sordino.app.launch.deploy import RunningService, adopted, checked_application, update
from sordino.app.launch.gpus import gpu_shares
from sordino.app.launch.preflight import prepare_again
from sordino.app.protocol.errors import SetupError
from sordino.metering.directory.directory import Directory
from sordino.metering.store import Scripts, connect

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
    """Put `new` in force in place of `old`, and return the service as it then runs.

    Both are as their files gave them. If this raises, `old` is in force.
    """
    kept = old.pools.keys() & new.pools.keys()
    fixed = _fixed_settings(old), _fixed_settings(new)
    changed = [name for name in fixed[0] if fixed[0][name] != fixed[1][name]]
    # At once, since finding a model may mean a long download.
    _refuse(changed + [f"pools.{n}.model" for n in kept if old.model_of(n) != new.model_of(n)])
    spec = prepare_again(new, base, environ, service.spec)
    gpus = gpu_shares(spec.config, ray.cluster_resources().get("GPU", 0))
    cluster = replace(service.cluster, gpus=gpus)
    _refuse([each for name in kept for each in _pools_changes(name, service, spec, cluster)])
    added = new.pools.keys() - kept
    if added and (old.pools.keys() - kept or old.log != new.log):  # which could not be taken back
        raise SetupError("Add pools first. Remove others, or change `log`, in a second reload.")
    asyncio.run(_check_no_orphans(service, spec))
    application, spec = checked_application(spec, cluster)
    try:
        # Serve's controller keeps some memory for each update, so an unchanged file makes none.
        unchanged = adopted(spec, cluster) if spec.id == service.spec.id else None
        return unchanged or update(application, spec, cluster, added)
    except SetupError as error:
        try:
            update(*assemble(service.spec, service.cluster), service.cluster, ())
        except SetupError:
            raise SetupError(f"{error} The last config will be in force once it answers.") from None
        raise


async def _check_no_orphans(service: RunningService, spec: ServiceSpec) -> None:
    """Refuse to drop a template that tenants still stand on."""
    dropped = service.spec.tenancy.templates.keys() - spec.tenancy.templates.keys()
    async with connect(service.redis_url) as redis:
        totals = await Directory(Scripts(redis)).totals(without=spec.tenancy.tenants)
    if used := dropped & {shape.template for shape in totals.shapes}:
        raise SetupError(
            f"Tenants still stand on the template {min(used) or 'of all defaults'}, which would "
            "go. Move them with `sordino tenant set`, or remove them."
        )


def _fixed_settings(config: Config) -> dict[str, object]:
    """Return the settings that only a restart can change, apart from the pools'."""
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
    """Yield each changed setting for which the pool's replicas would have to restart."""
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
