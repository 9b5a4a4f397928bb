"""The one request path. Both transports call it, so that no route can miss a control."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Coroutine, Mapping
from contextvars import Context
from dataclasses import dataclass, field
from typing import Any, Protocol

from sordino.app.errors import ApiError, Kind, exhausted, ledger_errors, ledger_unavailable
from sordino.app.frames import Writer
from sordino.app.order import Order
from sordino.app.order_checks import check_choices, checked_sampling
from sordino.app.outbox import SleepUntil
from sordino.app.padding import Padding
from sordino.app.policy import PoolPolicy, TenantPolicy
from sordino.app.prefixes import cache_scope
from sordino.app.release import Release, Tokens
from sordino.app.reports import budget_report, isolation_report
from sordino.app.request import Request
from sordino.app.shaping import Shape
from sordino.app.telemetry.witness import Call, Witness
from sordino.app.tenancy.access import Access, SuspendedError
from sordino.app.tenancy.exposure import ceiling_bits
from sordino.app.tool_calls import CallReader
from sordino.metering.budget import (
    Admission,
    Amounts,
    Claim,
    LedgerUnavailableError,
    Meter,
    Refusal,
    Settlement,
)
from sordino.metering.hold import Hold
from sordino.replicas.job import Job

_SETTLE_WAIT_S = 2
_SETTLE_PAUSES_S = (0.25, 1, 2, 4, 8, 12, 0)


class Encoder(Protocol):
    async def encode(self, request: Request, party: str, context_tokens: int) -> list[int]: ...

    async def shape(self, request: Request, party: str) -> Shape: ...


class Engines(Protocol):
    def generate(self, job: Job) -> Tokens: ...


@dataclass(frozen=True)
class Plan:
    """What an ingress works from, tenants apart. A new config replaces it whole."""

    model: str
    pools: Mapping[str, PoolPolicy]
    scope_secret: bytes = field(repr=False)
    longest_token_bytes: int
    lease_s: float = 30

    def scope(self, tenant: TenantPolicy, cache_salt: str) -> bytes:
        """With the pool's id, so that no prefix history outlives the caches that it describes."""
        secret = self.scope_secret + self.pools[tenant.pool].id.encode()
        return cache_scope(secret, tenant, cache_salt)


class RequestPath:
    def __init__(
        self,
        plan: Plan,
        access: Access,
        encoder: Encoder,
        meter: Meter,
        engines: Mapping[str, Engines],
        witness: Witness,
        sleep_until: SleepUntil,
    ) -> None:
        self.plan = plan
        self.access = access
        self.engines = engines
        self._encoder = encoder
        self._meter = meter
        self._witness = witness
        self._sleep_until = sleep_until
        self._running: dict[Release, TenantPolicy] = {}
        self._tasks: set[asyncio.Task[Any]] = set()

    @contextlib.asynccontextmanager
    async def call(self, headers: Mapping[str, str]) -> AsyncIterator[Call]:
        """Surrounds a transport's whole handling of a generation, so that each is recorded."""
        caller = await self.access.identify(headers)
        with self._witness.watching(caller, headers) as call:
            call.belongs_to(await self.access.tenant(caller, headers))
            yield call

    async def generate(self, call: Call, request: Request, writer: Writer) -> None:
        """Cancelling this cancels the work, charges what was used and frees the rest."""
        now = asyncio.get_running_loop().time
        arrival_s = now()
        # Again, since a client can hold its body back until after its key is revoked.
        call.belongs_to(await self._tenant(call.headers))
        engines = self.engines[call.tenant.pool]
        order = await self._check(call, request, arrival_s)
        claim = call.claiming(order, order.claim(self.plan.lease_s))
        check_choices(request.n, claim)
        hold = Hold(self._meter, claim, asked_at_s=now())
        admission = await self._admit(claim, len(order.prompt))
        order = order.admitted_at(now())
        job = order.job(admission, now(), call.traceparent)
        release = order.release(admission, job.route)
        beside = [self._spawn(release.run(engines.generate(job), hold)), self._spawn(hold.keep())]
        call.admitted(admission, release, job.route)
        writer = CallReader(writer, order.shape.calls) if order.shape.calls else writer
        self._running[release] = call.tenant
        if not self.access.is_current(call.tenant):
            release.outbox.put(SuspendedError(call.tenant.name))
        try:
            await writer.begin()
            await release.outbox.deliver(writer, self._sleep_until)
            call.outcome = "served"
        except ApiError as error:
            error.usage, call.outcome, call.reason = release.usage(), "failed", error.reason
            raise
        finally:
            for task in beside:
                task.cancel()
            del self._running[release]
            # Waiting lets the caller's next request find its slot free and its history written.
            settling = self._spawn(self._close(call, order.settlement(admission, release, now())))
            await asyncio.wait([settling], timeout=_SETTLE_WAIT_S)

    async def budget(self, headers: Mapping[str, str]) -> dict[str, Any]:
        tenant = await self._tenant(headers)
        with ledger_errors():
            return budget_report(tenant, await self._meter.remaining(tenant.account))

    async def isolation(self, headers: Mapping[str, str]) -> dict[str, Any]:
        tenant = await self._tenant(headers)
        roster, pool = self.access.roster, self.plan.pools[tenant.pool]
        ceiling = ceiling_bits(roster, tenant.pool)
        return isolation_report(tenant, pool, ceiling, roster.directory.granted_microbits)

    def padding(self, call: Call, request: Request) -> Padding | None:
        return Padding.of(request, self.plan.longest_token_bytes) if call.tenant.sensitive else None

    def end_streams(self, tenant: str) -> None:
        for release, policy in self._running.items():
            if policy.name == tenant:
                release.outbox.put(SuspendedError(tenant))

    async def finish_settling(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SETTLE_WAIT_S):
                while self._tasks:  # a request that is being cancelled has yet to start its Settle
                    await asyncio.wait(self._tasks)

    async def _tenant(self, headers: Mapping[str, str]) -> TenantPolicy:
        return await self.access.tenant(await self.access.identify(headers), headers)

    async def _check(self, call: Call, request: Request, arrival_s: float) -> Order:
        plan, tenant = self.plan, call.tenant
        if request.model and request.model != plan.model:
            message = f"model: this server has only {plan.model}"
            raise ApiError(Kind.NOT_FOUND, "model_not_found", message, field="model")
        request.check()
        pool = plan.pools[tenant.pool]
        context_tokens = min(pool.context_tokens, tenant.cache_room_tokens)
        prompt = await self._encoder.encode(request, tenant.party, context_tokens)
        shape = await self._encoder.shape(request, tenant.party) if request.is_shaped else Shape()
        sampling = checked_sampling(request, len(prompt), context_tokens, pool, shape)
        scope = plan.scope(tenant, request.cache_salt)
        return Order(
            tenant, pool, arrival_s, tuple(prompt), sampling, scope, request, call.request_id, shape
        )

    async def _admit(self, claim: Claim, prompt_tokens: int) -> Admission:
        """If this is cut short the hold may exist, or be about to, so it is settled."""
        try:
            answer = await self._meter.admit(claim)
        except LedgerUnavailableError:
            self._spawn(self._settle(Settlement(claim.request_id, Amounts())))
            raise ledger_unavailable() from None
        except asyncio.CancelledError:
            self._spawn(self._settle(Settlement(claim.request_id, Amounts(1, prompt_tokens))))
            raise
        if isinstance(answer, Refusal):
            raise exhausted(answer)
        return answer

    async def _close(self, call: Call, settlement: Settlement) -> None:
        self._witness.settled(call, await self._settle(call.settling(settlement)))

    async def _settle(self, settlement: Settlement) -> int | None:
        """Tries for about as long as a lease lasts. After that, the hold is charged in full."""
        for pause_s in _SETTLE_PAUSES_S:
            try:
                return await self._meter.settle(settlement)
            except LedgerUnavailableError:
                await asyncio.sleep(pause_s)
        return None

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        # Serve mixes up concurrent calls that share a request context.
        task = asyncio.create_task(work, context=Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
