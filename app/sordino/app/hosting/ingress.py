"""The ingress as a Ray Serve deployment: the methods that Serve and the commands call.

adoption.py takes on each config, front.py serves calls under it, and chores.py keeps up the
background work.
"""

import asyncio
import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ray.serve.handle import DeploymentHandle

from sordino.app.api.ports import Addresses, free_ports
from sordino.app.config.listen import Listen
from sordino.app.hosting.adoption import ConfigAdopter
from sordino.app.hosting.chores import Chores
from sordino.app.hosting.peers import Peers
from sordino.app.hosting.pool_clients import PoolClients
from sordino.app.hosting.process import IngressProcess
from sordino.app.hosting.scrapes import SharedScrapes
from sordino.app.hosting.specs import ServiceSpec
from sordino.app.protocol.errors import SetupError
from sordino.app.tenancy.policy import PoolPolicy
from sordino.metering.client import MeterClient
from sordino.metering.log.keyring import load_keyring
from sordino.metering.store import check_format, connect

_PORT_PATIENCE_S = 15  # for the ingress that this one replaces
_ADOPTION_PATIENCE_S = 10


class Ingress:
    """One ingress process. Its arguments are fixed, and each config comes by `reconfigure`."""

    _is_constructed = False  # Serve calls `__del__` even if `__init__` failed

    async def __init__(  # type: ignore[misc]  # Serve awaits it
        self,
        listen: Listen,
        drain_s: float,
        secrets_file: Path,
        redis_url: str,
        meter: DeploymentHandle[Any],
        _pools: Sequence[DeploymentHandle[Any]],  # only so that Serve deploys them
    ) -> None:
        keyring = load_keyring(secrets_file)
        redis, meter_client = connect(redis_url), MeterClient(Peers(meter))
        await check_format(redis)
        self._process = IngressProcess(
            listen=await _wait_for_ports(listen),
            drain_s=drain_s,
            secrets_file=secrets_file,
            keyring=keyring,
            redis=redis,
            meter=meter_client,
            pool_clients=PoolClients(redis),
            scrapes=SharedScrapes() if listen.processes > 1 else None,
        )
        self._chores = Chores(self._process)
        self._adopter = ConfigAdopter(self._process, on_listening=self._chores.start)
        self._is_constructed = True
        if self._process.scrapes:
            await self._process.scrapes.start()

    async def reconfigure(self, packed: str) -> None:
        """Take on a config. Serve calls this at the start, and with each new one.

        It waits only a while: Serve sends no further config until it returns, and a pool that
        never starts must not keep out the config that mends it.
        """
        adopting = self._adopter.begin(ServiceSpec.unpack(packed))
        await asyncio.wait([adopting], timeout=_ADOPTION_PATIENCE_S)
        await self.check_health()

    async def check_health(self) -> None:
        self._adopter.raise_if_failed()

    async def describe(self) -> tuple[str, dict[str, PoolPolicy], Addresses] | None:
        """Return the id of the config in force, its pools and this process's addresses."""
        front = self._adopter.front
        if front is None:
            return None
        # The request path also keeps the pools that have left, for calls that were under way.
        pools = {name: front.path.pools.policies[name] for name in front.spec.config.pools}
        return front.spec.id, pools, front.addresses

    async def renew_certificates(self) -> str:
        """Read the certificates' files again. Return why that failed, or "" if it did not."""
        front = self._adopter.front
        return await self._chores.renew_certificates(front) if front else ""

    async def record_replica_metadata(self) -> dict[str, Any]:
        scrapes = self._process.scrapes
        return await scrapes.record_replica_metadata() if scrapes else {}

    async def drain(self) -> None:
        """Stop taking calls, let those that run finish, and write their last records."""
        front = self._adopter.withdraw_front()
        if front is None:
            return
        await asyncio.gather(front.listeners.drain(), self._chores.stop_heartbeats())
        await front.path.ledger.finish()
        for task in self._process.tasks:
            task.cancel()
        await self._chores.write_last_records(front)
        await asyncio.to_thread(front.recorder.tracing.close)

    async def __del__(self) -> None:
        """Drain the process. Serve awaits this when it stops the replica."""
        if self._is_constructed:
            await self.drain()


async def _wait_for_ports(listen: Listen) -> Listen:
    for _ in range(_PORT_PATIENCE_S):
        with contextlib.suppress(SetupError):
            return free_ports(listen)
        await asyncio.sleep(1)
    return free_ports(listen)
