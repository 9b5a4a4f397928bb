"""Puts the application on a running Ray, and waits until it serves."""

import asyncio
import secrets
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import ray
from ray import serve
from ray.serve import Application
from ray.serve.handle import DeploymentHandle

from sordino.app.api.ports import Addresses
from sordino.app.hosting.application import APPLICATION, INGRESS, assemble, handle_of
from sordino.app.hosting.specs import ClusterSpec, ServiceSpec
from sordino.app.launch.console import warn_of_full_templates
from sordino.app.launch.gpus import gpu_shares
from sordino.app.launch.ledger_store import last_signer
from sordino.app.launch.local_ray import RayLostError
from sordino.app.protocol.errors import SetupError
from sordino.app.tenancy.exposure import check_ceilings
from sordino.app.tenancy.policy import PoolPolicy
from sordino.app.tenancy.roster import check_names
from sordino.metering.directory.directory import Directory
from sordino.metering.log.keyring import ensure_keyring
from sordino.metering.store import Scripts, connect

Handle = DeploymentHandle[Any]
Progress = Callable[[str], None]

_STOPPING_S = 60  # beyond drain_s
_ADOPTION_S, _NEW_POOL_S = 120, 1800


@dataclass(frozen=True)
class RunningService:
    spec: ServiceSpec
    ingresses: list[Addresses]
    policies: dict[str, PoolPolicy]
    pools: dict[str, Handle]
    cluster: ClusterSpec = field(repr=False)

    @property
    def redis_url(self) -> str:
        return self.cluster.redis_url

    @property
    def grpc_address(self) -> str:
        return self.ingresses[0].grpc_address

    @property
    def http_url(self) -> str:
        return self.ingresses[0].http_url


@contextmanager
def deployed(spec: ServiceSpec, redis_url: str, progress: Progress) -> Iterator[RunningService]:
    """Run the service on this machine's own Ray, for as long as the block lasts."""
    gpus = gpu_shares(spec.config, ray.cluster_resources().get("GPU", 0))
    cluster = ClusterSpec(redis_url, secrets.token_hex(16), gpus, {})
    application, spec = checked_application(spec, cluster)
    for name, pool in spec.config.pools.items():
        step = f"Starting pool {name}: loading and checking the model"
        if pool.pace == "auto":
            step += ", and calibrating unless a pace is stored"
        progress(step)
    service, is_lost = run(application, spec, cluster), False
    try:
        yield service
    except RayLostError:
        is_lost = True
        raise
    finally:
        if not is_lost:
            _stop(spec.config.drain_s)


def _stop(drain_s: float) -> None:
    """Drain the ingress, and then delete the application."""

    def stop() -> None:
        # First, while the pools and the Meter still answer.
        with suppress(Exception):
            handle_of(INGRESS).broadcast("drain").results(timeout_s=drain_s + _STOPPING_S / 4)
        with suppress(Exception):
            serve.delete(APPLICATION)

    # On a thread, since a call to a Ray that hangs never returns.
    (stopping := threading.Thread(target=stop, daemon=True)).start()
    stopping.join(drain_s + _STOPPING_S)
    if stopping.is_alive():
        raise RayLostError("Ray did not stop the service in time, so its processes were killed.")


def checked_application(spec: ServiceSpec, cluster: ClusterSpec) -> tuple[Application, ServiceSpec]:
    """Build the application, unless the config conflicts with the tenants made at run time."""

    async def check_with_the_directory() -> None:
        async with connect(cluster.redis_url) as redis:
            await (directory := Directory(Scripts(redis))).refresh()  # builds any missing indexes
            await check_names(directory, spec.tenancy)
            totals = await directory.totals(without=spec.tenancy.tenants)
        check_ceilings(spec.tenancy, totals)
        warn_of_full_templates(spec.config, totals)

    asyncio.run(check_with_the_directory())
    if last_signer(cluster.redis_url) is None:  # else each Meter checks the file on its own node
        ensure_keyring(spec.config.secrets_path)
    return assemble(spec, cluster)


def run(application: Application, spec: ServiceSpec, cluster: ClusterSpec) -> RunningService:
    """Deploy the application, and wait until every deployment serves."""
    try:
        serve.run(application, name=APPLICATION, route_prefix=None)
    except RuntimeError:
        raise SetupError(_why_it_failed()) from None
    while not (service := adopted(spec, cluster)):
        if failed_deployments():
            raise SetupError(_why_it_failed())
        time.sleep(0.2)
    return service


def update(
    application: Application, spec: ServiceSpec, cluster: ClusterSpec, new_pools: Collection[str]
) -> RunningService:
    """Put a new config in force, and wait for the ingress and for the new pools.

    It waits for no other pool, since one that is down must not keep a removed key alive.
    """
    target = serve.RunTarget(application, APPLICATION, route_prefix=None)
    serve.run_many([target], wait_for_applications_running=False)
    awaited = {spec.deployments[name][0] for name in new_pools}
    give_up_s = time.monotonic() + (patience_s := _NEW_POOL_S if new_pools else _ADOPTION_S)
    while not (service := adopted(spec, cluster)):
        if failed := awaited & failed_deployments().keys():
            raise SetupError(_why_it_failed(failed))
        if time.monotonic() > give_up_s:
            raise SetupError(f"The ingress did not take on the config within {patience_s} s.")
        time.sleep(0.2)
    return service


def adopted(spec: ServiceSpec, cluster: ClusterSpec) -> RunningService | None:
    """Return the running service if every ingress has taken on this spec, or else None."""
    ingresses: list[Addresses] = []
    policies: dict[str, PoolPolicy] = {}
    for answer in _ask_ingresses("describe"):
        if isinstance(answer, tuple):  # one that has not started gives None or an error
            spec_id, its_policies, addresses = answer
            if spec_id == spec.id:
                ingresses.append(addresses)
                policies = policies or its_policies
    if len(ingresses) != spec.config.ingress_processes:
        return None
    for fault in _ask_ingresses("renew_certificates"):
        if fault and isinstance(fault, str):
            raise SetupError(f"The last certificates stay in force, since {fault}")
    pools = {name: handle_of(each) for name, (each, _) in spec.deployments.items()}
    return RunningService(
        spec=spec, ingresses=ingresses, policies=policies, pools=pools, cluster=cluster
    )


def _ask_ingresses(method: str) -> list[Any]:
    with suppress(Exception):  # Serve raises when there are none
        return handle_of(INGRESS).broadcast(method).results(timeout_s=10, return_exceptions=True)
    return []


def failed_deployments() -> dict[str, str]:
    """Return Serve's message for each deployment that has failed, by its name."""
    application = serve.status().applications.get(APPLICATION)
    deployments = application.deployments.items() if application else ()
    return {name: d.message for name, d in deployments if d.status.value == "DEPLOY_FAILED"}


def _why_it_failed(among: Collection[str] = ()) -> str:
    for name, message in failed_deployments().items():
        if among and name not in among:
            continue
        # It ends with the replica's traceback, whose last line names the cause.
        cause = message.strip().rpartition("\n")[2].split("Error: ", 1)[-1]
        return f"The {name} deployment did not start: {cause}"
    return f"The application did not start: {serve.status().applications[APPLICATION].message}"
