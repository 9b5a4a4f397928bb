"""The one request path. Both transports call it, so that no route can miss a control."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from sordino.app import limits
from sordino.app.doors import Doors, Visit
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
from sordino.app.tasks import spawn
from sordino.app.telemetry.witness import Call, Witness
from sordino.app.tenancy.access import Access, SuspendedError
from sordino.app.tenancy.exposure import ceiling_bits
from sordino.app.tool_calls import CallReader
from sordino.app.turns import Turns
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

_T = TypeVar("_T")

_SMALL_BYTES = 4096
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
        self.doors = Doors()
        self._turns = Turns("read")
        self._running: dict[Release, TenantPolicy] = {}
        self._tasks: set[asyncio.Task[Any]] = set()

    @contextlib.asynccontextmanager
    async def call(
        self, headers: Mapping[str, str], beside: Call | None = None
    ) -> AsyncIterator[Call]:
        """Surrounds a transport's whole handling of a generation, so that each is recorded."""
        caller = await self.access.identify(headers)
        with self._witness.watching(caller, headers) as call:
            call.belongs_to(await self.access.tenant(caller, headers))
            visit = beside.visit.companion() if beside else await self.doors.visit(call.tenant.name)
            with visit as call.visit:
                yield call

    async def read(self, call: Call, parse: Callable[[int], _T]) -> _T:
        """`parse` is given the most values that the request may hold."""
        most_values = limits.VALUES + self._context_tokens(call.tenant)
        return await self.aside(call, call.visit.size_bytes, lambda: parse(most_values))

    async def aside(self, call: Call, size_bytes: int, work: Callable[[], _T]) -> _T:
        """Work on anything large leaves the loop, which every tenant's gate needs."""
        if size_bytes <= _SMALL_BYTES:
            return work()
        return await self._turns.run(call.tenant.party, work)

    async def generate(self, call: Call, request: Request, writer: Writer) -> None:
        """Cancelling this cancels the work, charges what was used and frees the rest."""
        now = asyncio.get_running_loop().time
        arrival_s = now()
        # Again, since a client can hold its body back until after its key is revoked.
        call.belongs_to(await self._tenant(call.headers))
        engines = self.engines[call.tenant.pool]
        order, claim = await self._check(call, request, arrival_s)
        call.visit.free_place()
        hold = Hold(self._meter, claim, asked_at_s=now())
        admission = await self._admit(claim, len(order.prompt))
        order = order.admitted_at(now())
        job = order.job(admission, now(), call.traceparent)
        release = order.release(admission, job.route)
        work = release.run(engines.generate(job), hold), hold.keep()
        beside = [spawn(self._tasks, each) for each in work]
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
            closing = self._close(call, order.settlement(admission, release, now()))
            await asyncio.wait([spawn(self._tasks, closing)], timeout=_SETTLE_WAIT_S)

    @contextlib.asynccontextmanager
    async def enquiry(
        self, headers: Mapping[str, str]
    ) -> AsyncIterator[tuple[TenantPolicy, Visit]]:
        """Surrounds a call for a report. Those are free, so they have a door of their own."""
        tenant = await self._tenant(headers)
        with await self.doors.visit((tenant.name, "reports")) as visit:
            yield tenant, visit

    async def budget(self, tenant: TenantPolicy) -> dict[str, Any]:
        with ledger_errors():
            return budget_report(tenant, await self._meter.remaining(tenant.account))

    def isolation(self, tenant: TenantPolicy) -> dict[str, Any]:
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

    async def _check(self, call: Call, request: Request, arrival_s: float) -> tuple[Order, Claim]:
        plan, tenant, size_bytes = self.plan, call.tenant, call.visit.size_bytes
        if request.model and request.model != plan.model:
            message = f"model: this server has only {plan.model}"
            raise ApiError(Kind.NOT_FOUND, "model_not_found", message, field="model")
        await self.aside(call, size_bytes, request.check)
        pool, context_tokens = plan.pools[tenant.pool], self._context_tokens(tenant)
        prompt = await self._encoder.encode(request, tenant.party, context_tokens)
        shape = await self._encoder.shape(request, tenant.party) if request.is_shaped else Shape()
        sampling = checked_sampling(request, len(prompt), context_tokens, pool, shape)
        scope = plan.scope(tenant, request.cache_salt)
        order = Order(
            tenant, pool, arrival_s, tuple(prompt), sampling, scope, request, call.request_id, shape
        )
        claim = await self.aside(
            call, size_bytes, lambda: call.claiming(order, order.claim(plan.lease_s))
        )
        check_choices(request.n, claim)
        return order, claim

    def _context_tokens(self, tenant: TenantPolicy) -> int:
        return min(self.plan.pools[tenant.pool].context_tokens, tenant.cache_room_tokens)

    async def _admit(self, claim: Claim, prompt_tokens: int) -> Admission:
        """If this is cut short the hold may exist, or be about to, so it is settled."""
        try:
            answer = await self._meter.admit(claim)
        except LedgerUnavailableError:
            spawn(self._tasks, self._settle(Settlement(claim.request_id, Amounts())))
            raise ledger_unavailable() from None
        except asyncio.CancelledError:
            spawn(
                self._tasks, self._settle(Settlement(claim.request_id, Amounts(1, prompt_tokens)))
            )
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
