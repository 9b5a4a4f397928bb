"""`sordino serve`: runs the service until it is told to stop."""

import asyncio
import itertools
import json
import os
import shlex
import signal
import threading
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from sordino.app.cli.service.init import key_variable
from sordino.app.cli.service.reload import Reloader
from sordino.app.config.loading import load_config
from sordino.app.config.schema import Config
from sordino.app.launch.console import describe_exceptions, describe_pace, err, out, progress, warn
from sordino.app.launch.control import control_socket
from sordino.app.launch.local import local_service
from sordino.app.launch.local_ray import RayLostError
from sordino.app.release.shadow import describe_shadow, tally_name
from sordino.metering.bound.budget import LedgerUnavailableError
from sordino.metering.ledger import Ledger
from sordino.metering.store import connect

if TYPE_CHECKING:
    from sordino.app.launch.deploy import RunningService

_CHECKS_A_REPORT = 5


def serve(path: Path) -> None:
    hung_up = threading.Event()  # one that comes during the start waits for its end
    signal.signal(signal.SIGHUP, lambda *_: hung_up.set())
    # Ray's processes inherit this, so a signal to the whole group does not end them.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    config = load_config(path)
    try:
        with local_service(config, path.parent, progress) as service:
            try:
                _supervise(config, Reloader(path, config, service), hung_up)
            except KeyboardInterrupt:
                progress(f"Stopping: requests in flight have {config.drain_s:g} s to finish")
    except RayLostError as error:
        try:
            err.print(f"Error: {error}", style="red")
        finally:
            os._exit(1)  # Ray's exit handlers would wait for it
    progress("Stopped")


def _supervise(config: Config, reloader: Reloader, hung_up: threading.Event) -> None:
    """Announce the service, and then watch it and take reloads until an exception ends it."""
    from sordino.app.launch.watchdog import CHECK_EVERY_S, Watchdog  # imports Ray

    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])
    reported: dict[str, dict[str, int]] = {}
    with (
        closing(Watchdog(config, reloader.service.redis_url)) as watchdog,
        control_socket(config.state_dir, reloader.answer),
    ):
        _announce(config, reloader.service)
        for checks in itertools.count():
            time.sleep(CHECK_EVERY_S)
            watchdog.check()
            if hung_up.is_set():
                hung_up.clear()
                threading.Thread(target=reloader.answer, args=[{}], daemon=True).start()
            if not checks % _CHECKS_A_REPORT:
                _report_shadows(reloader.service, reported)


def announce_pools(service: "RunningService") -> None:
    for name, pool in service.policies.items():
        pace = describe_pace(pool.pace) if pool.pace else "none"
        if pool.config.shadow:
            pace += ", in shadow"
        out.print(f"Pool {name}: pace {pace}")
        for line in describe_exceptions(service.spec.config, name):
            out.print(f"Pool {name}: {line}")
        if context := pool.capabilities.context_tokens:
            out.print(f"Pool {name}: its server's context holds {context} tokens")
        if not (pool.config.is_queued or pool.capabilities.is_builtin):
            warn(
                f"pool {name}'s vLLM cannot run Sordino's scheduler class, so requests wait in a "
                "queue, which is slower when paced and guarantees no cache. The replica's log "
                "says why."
            )
        if pool.config.upstream and pool.capabilities.prefix_cache == "off":
            out.print(f"Pool {name}: its server caches no prompts")
        if pool.config.replicas.min and not pool.capabilities.invariant:
            withheld = "" if pool.config.task == "embed" else ", and withholds logprobs"
            warn(
                f"outputs in pool {name} may depend on the batch, so it reports no bound{withheld}."
            )


def _announce(config: Config, service: "RunningService") -> None:
    announce_pools(service)
    metrics = f"Metrics  {url}\n" if (url := service.ingresses[0].metrics_url) else ""
    out.print(
        f"\ngRPC  {service.grpc_address}\nHTTP  {service.http_url}/v1\n{metrics}\n"
        f"{example_call(config, service.http_url)}\n\nSordino is ready. Ctrl-C stops it."
    )


def example_call(config: Config, http_url: str) -> str:
    """Return a curl command that calls as one of the config's tenants, or else as its backend."""
    variable, header, pools = "YOUR_KEY", "", next(iter(config.members.values()))[1]
    if config.tenants:
        name, tenant = min(config.tenants.items(), key=lambda each: not each[1].key_env)
        variable, pools = tenant.key_env or key_variable(name), config.pools_of(tenant, name)
    elif config.service_keys:
        name, key = next(iter(config.service_keys.items()))
        variable, header = key.key_env or key_variable(name), "-H 'sordino-tenant: example' "
        pools = config.pools_of(config.templates[key.templates[0]])
    route, body = "completions", {"prompt": "The capital of France is", "max_tokens": 8}
    if config.pools[pools[0]].task == "embed":
        route, body = "embeddings", {"input": "Paris"}
    body = {"model": config.model_name(pools[0])} | body
    return (
        f'curl {http_url}/v1/{route} -H "authorization: Bearer ${variable}" {header}'
        f"-H 'content-type: application/json' -d {shlex.quote(json.dumps(body))}"
    )


def _report_shadows(service: "RunningService", reported: dict[str, dict[str, int]]) -> None:
    for name, pool in service.policies.items():
        if pool.config.shadow:
            tally = asyncio.run(_read_tally(service.redis_url, tally_name(name, pool)))
            if tally and tally != reported.get(name):
                reported[name] = tally
                out.print(f"Shadow of pool {name}: {describe_shadow(tally)}.")


async def _read_tally(redis_url: str, name: str) -> dict[str, int]:
    with suppress(LedgerUnavailableError):
        async with connect(redis_url) as redis:
            return await Ledger(redis).tally(name)
    return {}
