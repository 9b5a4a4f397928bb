"""The Meter as a Ray Serve deployment."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress
from pathlib import Path
from typing import Any

from sordino.app.hosting.heartbeat import Heartbeat
from sordino.app.hosting.peers import Peer
from sordino.app.serving.tasks import repeating
from sordino.app.telemetry.tracing import Tracing, configured_exporter
from sordino.metering.bound.budget import (
    Admission,
    Claim,
    LedgerUnavailableError,
    Refusal,
    Settlement,
)
from sordino.metering.bound.look import MICROBITS_PER_BIT
from sordino.metering.durability import DurabilityWatch
from sordino.metering.ledger import Ledger
from sordino.metering.log.keyring import check_signer, load_keyring
from sordino.metering.log.retention import Retention
from sordino.metering.log.signed_log import Log
from sordino.metering.store import connect

_SWEEP_EVERY_S = 1.0


class MeterReplica(Ledger, Peer):
    """One Meter. It keeps no state outside Redis, so any number may run."""

    _is_constructed = False  # Serve calls `__del__` even if `__init__` failed

    async def __init__(self, redis_url: str, secrets_file: Path, retention: Retention) -> None:  # type: ignore[misc]  # Serve awaits it
        super().__init__(redis := connect(redis_url))
        log = Log(redis)
        with suppress(LedgerUnavailableError):
            check_signer(secrets_file, (await log.head()).signer)
        load_keyring(secrets_file)
        self._tracing = Tracing("meter", configured_exporter())

        async def seal() -> None:
            # The file is read each time, so that a rotation needs no restart.
            await log.seal(load_keyring(secrets_file).current, retention, in_order=True)

        self._chores = [repeating(_SWEEP_EVERY_S, chore) for chore in (self.expire, seal)]
        self._durability = DurabilityWatch(redis)
        await self._durability.check()
        self._chores.append(repeating(_SWEEP_EVERY_S, self._durability.check))
        await self._serve_links(self._answer)
        self._heartbeat = Heartbeat(redis, "meter")
        self._is_constructed = True

    async def _answer(self, request: tuple[Any, ...]) -> AsyncGenerator[tuple[Any, bool], None]:
        """Answer a call over a link, which is a method's name and then its arguments."""
        yield await getattr(self, request[0])(*request[1:]), False

    async def ping(self) -> float:
        self._durability.require()
        return await super().ping()

    async def admit(self, claim: Claim) -> Admission | Refusal:
        self._durability.require()
        held = {"sordino.bits.held": claim.hold.microbits / MICROBITS_PER_BIT}
        with self._tracing.under(claim.trace, "meter admit", held) as span:
            answer = await super().admit(claim)
            if isinstance(answer, Refusal):
                span.set_attribute("sordino.refused_for", answer.resource)
            else:
                span.set_attribute("sordino.prompt_clock_ms", 1000 * answer.delay_s)
            return answer

    async def settle(self, settlement: Settlement) -> int | None:
        charged = {"sordino.bits.charged": settlement.used.microbits / MICROBITS_PER_BIT}
        with self._tracing.under(settlement.trace, "meter settle", charged):
            return await super().settle(settlement)

    async def __del__(self) -> None:
        """Finish the calls that are running. Serve awaits this when it stops the replica."""
        if self._is_constructed:
            await self._heartbeat.stop()
            await self._links.drain()
            await asyncio.to_thread(self._tracing.close)
