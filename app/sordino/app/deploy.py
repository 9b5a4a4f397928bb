"""Puts the application on a running Ray, and waits until it serves."""

import asyncio
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle

from sordino.app.errors import SetupError
from sordino.app.gpus import gpu_shares
from sordino.app.hosting.application import APPLICATION, Assembly, Site, assemble
from sordino.app.path import Plan
from sordino.app.ports import Addresses
from sordino.app.preflight import Prepared
from sordino.app.tenancy.exposure import check_ceilings
from sordino.app.tenancy.roster import Rules
from sordino.metering.directory import Directory
from sordino.metering.keyring import ensure_keyring
from sordino.metering.store import Scripts, connect

Handle = DeploymentHandle[Any]
Progress = Callable[[str], None]


@dataclass(frozen=True)
class Service:
    ingresses: list[Addresses]
    plan: Plan
    rules: Rules
    pools: dict[str, Handle]
    redis_url: str = field(repr=False)

    @property
    def grpc_address(self) -> str:
        return self.ingresses[0].grpc_address

    @property
    def http_url(self) -> str:
        return self.ingresses[0].http_url


@contextmanager
def deployed(prepared: Prepared, redis_url: str, progress: Progress) -> Iterator[Service]:
    """On this machine's own Ray, for as long as the block lasts."""
    gpus = gpu_shares(prepared.config, ray.cluster_resources().get("GPU", 0))
    assembly = checked_assembly(prepared, Site(redis_url, secrets.token_hex(16), gpus, {}))
    for name, pool in prepared.config.pools.items():
        calibrating = ", and calibrating unless a pace is stored" * (pool.pace == "auto")
        progress(f"Starting pool {name}: loading and checking the model{calibrating}")
    service = run(assembly, redis_url)
    try:
        yield service
    finally:
        # First, while the pools and the Meter still answer.
        with suppress(Exception):
            _handle(assembly.ingress).broadcast("drain").results()
        serve.delete(APPLICATION)


def checked_assembly(prepared: Prepared, site: Site) -> Assembly:
    async def check_with_the_directory() -> None:
        async with connect(site.redis_url) as redis:
            await (directory := Directory(Scripts(redis))).refresh()
        check_ceilings(prepared.rules, directory)

    if prepared.rules.ceilings:
        asyncio.run(check_with_the_directory())
    ensure_keyring(prepared.config.secrets_path)
    return assemble(prepared, site)


def run(assembly: Assembly, redis_url: str) -> Service:
    try:
        serve.run(assembly.application, name=APPLICATION, route_prefix=None)
    except RuntimeError:
        raise SetupError(_why_it_failed()) from None
    ingress, blueprint = _handle(assembly.ingress), assembly.blueprint
    while True:
        answers = ingress.broadcast("describe").results(return_exceptions=True)
        adopted = [a for a in answers if isinstance(a, tuple) and a[0] == blueprint.id]
        if len(adopted) == blueprint.prepared.config.ingress_replicas:
            pools = {name: _handle(each) for name, (each, _) in blueprint.pools.items()}
            return Service(
                [addresses for *_, addresses in adopted],
                adopted[0][1],
                blueprint.prepared.rules,
                pools,
                redis_url,
            )
        if failed_deployments():
            raise SetupError(_why_it_failed())
        time.sleep(0.2)


def _handle(deployment: str) -> Handle:
    handle = serve.get_deployment_handle(deployment, APPLICATION)
    # Replicas route on their own event loop, and this process has none.
    if not handle.is_initialized:
        handle._init(_run_router_in_separate_loop=True)
    return handle


def failed_deployments() -> dict[str, str]:
    """With Serve's message for each."""
    application = serve.status().applications.get(APPLICATION)
    deployments = application.deployments.items() if application else ()
    return {
        name: each.message for name, each in deployments if each.status.value == "DEPLOY_FAILED"
    }


def _why_it_failed() -> str:
    for name, message in failed_deployments().items():
        # It ends with the replica's traceback, whose last line names the cause.
        cause = message.strip().rpartition("\n")[2].split("Error: ", 1)[-1]
        return f"The {name} deployment did not start: {cause}"
    return f"The application did not start: {serve.status().applications[APPLICATION].message}"
