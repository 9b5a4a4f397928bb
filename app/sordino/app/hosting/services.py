"""The two ways in which a replica serves its links: as requests come, or on a model clock."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future
from contextlib import aclosing
from dataclasses import asdict
from typing import Any, Protocol, cast

from redis.asyncio import Redis

from sordino.app.hosting.backends import generator_of
from sordino.app.hosting.interpreter import shorten_interpreter_pauses
from sordino.app.hosting.levels import LoadPoster
from sordino.app.hosting.specs import PoolSpec
from sordino.app.hosting.startup_checks import Promise
from sordino.app.telemetry.spans import engine_attributes
from sordino.app.telemetry.tracing import Tracing, configured_exporter
from sordino.metering.levels.board import LevelBoard
from sordino.metering.stall_ledger import StallLedger
from sordino.replicas.backends.base import Backend
from sordino.replicas.pool.client import in_frames
from sordino.replicas.pool.scaling import REPORTED_TENANTS, Demand
from sordino.replicas.protocol.outputs import Outputs
from sordino.replicas.protocol.request import EngineRequest
from sordino.replicas.reservations.host import FeedHost
from sordino.replicas.reservations.messages import Input, OpenFeed

_PAUSED = "its pool's stall_bits are spent, so its model clock has stopped"

Answers = AsyncGenerator[tuple[Any, bool], None]


class Service(Protocol):
    def answer(self, call: Any) -> Answers:
        """Handle one call of a link's."""

    def receive(self, message: Any) -> None:
        """Take a message that has no answer."""

    async def keep_up(self) -> None:
        """Do its work in the background, until cancelled."""

    async def purge(self, owner: str) -> int: ...

    def sample_demand(self) -> dict[str, float]:
        """Return the figures that the autoscaler adds up."""

    def notice(self) -> dict[str, Any]:
        """Return its part of what the replica posts of itself."""

    def drain(self) -> None:
        """Let the links' calls come to an end."""

    async def close(self) -> None: ...


async def service_of(
    spec: PoolSpec, backend: Backend, promise: Promise, redis: Redis, replica: str
) -> Service:
    promise_id = promise.id
    parties = {each.party for each in spec.reservations}

    def accepts(request: EngineRequest) -> bool:
        """Say whether a request is for this kind of replica. In a rollout, two serve at once."""
        if request.promise not in ("", promise_id) or (request.adapter and not spec.adapters):
            return False
        return not request.is_reserved or request.party in parties

    if promise.clock is None:
        return PlainService(spec, backend, accepts, LevelBoard(redis), replica)
    from sordino.replicas.engine.worker import EngineWorker  # these two load torch
    from sordino.replicas.reservations.driver import keep_model_clock

    ledger = StallLedger(redis, spec.name)
    await ledger.set_clock()
    shorten_interpreter_pauses()
    worker = cast(EngineWorker, backend)
    host = await keep_model_clock(worker, promise.clock, ledger, ledger.allowances, accepts)
    return ClockedService(host, ledger)


class PlainService:
    """Gives each request to the backend as it comes, and sends its tokens as they are made."""

    def __init__(
        self,
        spec: PoolSpec,
        backend: Backend,
        accepts: Callable[[EngineRequest], bool],
        board: LevelBoard,
        replica: str,
    ) -> None:
        self._backend, self._accepts, self._board = backend, accepts, board
        self._pool, self._replica = spec.name, replica
        self._outputs_of = generator_of(backend, spec.adapters)
        self._demand = Demand()
        self._poster = LoadPoster(backend, self._demand)
        self._tracing = Tracing("replica", configured_exporter())
        self._served = self._served_at_last_sample = 0

    def answer(self, call: EngineRequest) -> Answers:
        return in_frames(self._generate(call), call)

    def receive(self, message: object) -> None:
        raise TypeError("only a replica on a model clock takes messages")

    async def keep_up(self) -> None:
        await self._poster.run(self._board, self._pool, self._replica)

    async def purge(self, owner: str) -> int:
        return await self._backend.purge(owner)

    def sample_demand(self) -> dict[str, float]:
        figures = self._demand.figures(time.monotonic())
        # A pool whose requests all fall between two samples must not shrink to nothing.
        figures["streams"] = max(figures["streams"], self._served > self._served_at_last_sample)
        self._served_at_last_sample = self._served
        return figures

    def notice(self) -> dict[str, Any]:
        now_s = time.monotonic()
        tenants = dict(self._demand.by_tenant(now_s).most_common(REPORTED_TENANTS))
        return {**self._demand.figures(now_s), "served": self._served, "tenants": tenants}

    def drain(self) -> None:
        """Do nothing: each call ends with its request."""

    async def close(self) -> None:
        await asyncio.to_thread(self._tracing.close)

    async def _generate(self, request: EngineRequest) -> Outputs:
        if not self._accepts(request):
            return
        self._served += 1
        if request.wants_load:
            self._poster.wanted.set()
        stream, made = self._demand.open(request, time.monotonic()), []
        facts = {"sordino.replica": self._replica, "sordino.resumed_at": len(request.produced)}
        with self._tracing.under(request.trace, "replica generate", facts) as span:
            try:
                async with aclosing(self._outputs_of(request)) as outputs:
                    async for output in outputs:
                        is_last = bool(output.token.finish_reason)
                        self._demand.note_token(stream, is_last, time.monotonic())
                        made.append(output)
                        yield output
            finally:
                self._demand.close(stream)
                if span.is_recording():
                    span.set_attributes(engine_attributes(made))
                    span.set_attribute("sordino.tokens.made", len(made))


class ClockedService:
    """Serves through feeds alone. What it says of its load leaves out every reserved party."""

    def __init__(self, host: FeedHost, ledger: StallLedger) -> None:
        self._host, self._ledger = host, ledger

    async def answer(self, call: object) -> Answers:
        if isinstance(call, OpenFeed):
            async with aclosing(self._host.serve(call.feed)) as reports:
                async for report in reports:
                    yield report, False

    def receive(self, message: Input) -> None:
        self._host.receive(message)

    async def keep_up(self) -> None:
        await self._ledger.keep_up()

    async def purge(self, owner: str) -> int:
        purged: Future[int] = Future()
        purged.set_running_or_notify_cancel()  # so that only the engine's thread settles it
        self._host.soon(lambda stepper: purged.set_result(stepper.purge(owner)))
        return await asyncio.wrap_future(purged)

    def sample_demand(self) -> dict[str, float]:
        return self._host.status.figures

    def notice(self) -> dict[str, Any]:
        clock = asdict(self._host.status)
        own = {
            **clock.pop("figures"),
            "served": clock.pop("served"),
            "tenants": clock.pop("tenants"),
        }
        if clock["is_paused"]:
            own["fault"] = _PAUSED
        return own | {"clock": clock}

    def drain(self) -> None:
        self._host.soon(lambda stepper: stepper.drain())

    async def close(self) -> None:
        """Give back the bits for steps and jobs, if every step that anyone saw was paid for."""
        allowances = self._ledger.allowances
        for purse in allowances.purses_of("step", "job") if self._host.has_drained else ():
            await allowances.give_back(purse)
