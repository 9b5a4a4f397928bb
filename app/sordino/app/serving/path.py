"""The one request path. Both transports call it, so that no route can miss a control."""

import asyncio
import contextlib
import json
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import replace
from typing import Any, Protocol, TypeVar

from sordino.app.admission.checks import check_capabilities, check_choices, checked_sampling
from sordino.app.admission.pool_levels import PoolLevels
from sordino.app.admission.processed_request import ProcessedRequest
from sordino.app.admission.rate_limiter import Permit, RateLimiter
from sordino.app.inputs.prefixes import cache_scope
from sordino.app.inputs.structured_output import StructuredOutput
from sordino.app.inputs.tenant_executor import TenantExecutor
from sordino.app.inputs.tool_calls import CallReader
from sordino.app.protocol import limits
from sordino.app.protocol.errors import ApiError, Kind, exhausted, ledger_errors, ledger_unavailable
from sordino.app.protocol.frames import Writer
from sordino.app.protocol.request import Request
from sordino.app.release.hold import Hold
from sordino.app.release.outbox import SleepUntil
from sordino.app.release.padding import Padding
from sordino.app.release.release import Release
from sordino.app.release.summary import ReleaseSummary
from sordino.app.serving.context import RequestContext
from sordino.app.serving.reports import budget_report, isolation_report, recorded_isolation
from sordino.app.serving.tasks import spawn
from sordino.app.telemetry.events import RequestEnded
from sordino.app.telemetry.recorder import Recorder
from sordino.app.tenancy.access import Access, SuspendedError
from sordino.app.tenancy.exposure import ceiling_bits
from sordino.app.tenancy.policy import PoolPolicy, TenantPolicy
from sordino.metering.budget import (
    Admission,
    Amounts,
    Claim,
    LedgerUnavailableError,
    Meter,
    Refusal,
    Settlement,
)
from sordino.replicas.protocol.outputs import Outputs
from sordino.replicas.protocol.request import EngineRequest

_T = TypeVar("_T")

_SMALL_BYTES = 4096
_SETTLE_WAIT_S = 2
_SETTLE_PAUSES_S = (0.25, 1, 2, 4, 8, 12, 0)


class Encoder(Protocol):
    longest_token_bytes: int

    async def encode(self, request: Request, party: str, context_tokens: int) -> list[int]: ...

    async def structure(self, request: Request, party: str) -> StructuredOutput: ...


class Replicas(Protocol):
    def generate(self, request: EngineRequest) -> Outputs: ...


class RequestPath:
    # A new config replaces these three.
    model: str
    pools: Mapping[str, PoolPolicy]
    replicas: Mapping[str, Replicas]

    def __init__(
        self,
        access: Access,
        encoder: Encoder,
        meter: Meter,
        recorder: Recorder,
        scope_secret: bytes,
        sleep_until: SleepUntil,
    ) -> None:
        self.access, self.rate_limiter, self.pools = access, RateLimiter(), {}
        self._encoder, self._meter, self._recorder = encoder, meter, recorder
        self._scope_secret, self._sleep_until = scope_secret, sleep_until
        self._executor = TenantExecutor("read")
        self.levels: defaultdict[str, PoolLevels] = defaultdict(PoolLevels)  # by pool
        self._running: dict[Release, TenantPolicy] = {}
        self._served = 0
        self._tasks: set[asyncio.Task[Any]] = set()

    @contextlib.asynccontextmanager
    async def open(
        self, headers: Mapping[str, str], id_prefix: str = "", beside: RequestContext | None = None
    ) -> AsyncIterator[RequestContext]:
        """Surrounds a transport's whole handling of a generation, so that each is recorded."""
        caller = await self.access.identify(headers)
        self._served += 1  # a refused one is tokenised too
        ctx = RequestContext(caller, headers, self._recorder, id_prefix)
        if beside:
            ctx.facts["choice_of"] = beside.request_id
        try:
            ctx.belongs_to(await self.access.tenant(caller, headers))
            permit = beside and beside.permit.companion()
            with permit or await self.rate_limiter.acquire(ctx.tenant.name) as ctx.permit:
                yield ctx
        except Exception as error:
            if ctx.usage is None:
                ctx.refused(error)
            raise
        finally:
            if ctx.usage is None:  # else it is recorded with its charge
                self._record(ctx)

    async def read(self, ctx: RequestContext, parse: Callable[[int], _T]) -> _T:
        """`parse` is given the most values that the request may hold."""
        most_values = limits.VALUES + self._context_tokens(ctx.tenant)
        return await self.offload(ctx, ctx.permit.size_bytes, lambda: parse(most_values))

    async def offload(self, ctx: RequestContext, size_bytes: int, work: Callable[[], _T]) -> _T:
        """Work on anything large leaves the loop, which every tenant's gate needs."""
        if size_bytes <= _SMALL_BYTES:
            return work()
        return await self._executor.run(ctx.tenant.party, work)

    async def generate(self, ctx: RequestContext, request: Request, writer: Writer) -> None:
        """Cancelling this cancels the work, charges what was used and frees the rest."""
        now = asyncio.get_running_loop().time
        arrival_s = now()
        # Again, since a client can hold its body back until after its key is revoked.
        ctx.belongs_to(await self._tenant(ctx.headers))
        replicas = self.replicas[ctx.tenant.pool]
        processed, claim = await self._check(ctx, request, arrival_s)
        ctx.permit.free_place()
        asked_at_s = now()
        admission = await self._admit(claim, len(processed.prompt))
        hold = Hold(self._meter, claim, admission, asked_at_s)
        processed = processed.admitted_at(now())
        engine_request = processed.engine_request(admission, now(), ctx.traceparent)
        route, pool = engine_request.route, processed.pool
        route.current_promise = lambda: pool.promise_after(self.pools[processed.tenant.pool])
        release = processed.release(admission, route)
        work = release.run(replicas.generate(engine_request), hold), hold.keep()
        beside = [spawn(self._tasks, each) for each in work]
        ctx.remaining, ctx.usage = admission.remaining, release.usage
        ctx.permit.excuse()
        writer = CallReader(writer, calls) if (calls := processed.structure.calls) else writer
        self._running[release] = ctx.tenant
        if not self.access.is_current(ctx.tenant):
            release.outbox.put(SuspendedError(ctx.tenant.name))
        try:
            await writer.begin()
            await release.outbox.deliver(writer, self._sleep_until)
            ctx.outcome["event"] = "served"
        except ApiError as error:
            error.usage, ctx.outcome = release.usage(), {"event": "failed", "reason": error.reason}
            raise
        finally:
            for task in beside:
                task.cancel()
            del self._running[release]
            processed.note_end(len(release.outputs), now())
            summary = release.summary(processed.arrival_s, route)
            # Waiting lets the caller's next request find its slot free and its history written.
            closing = self._close(ctx, processed.settlement(admission, release, now()), summary)
            await asyncio.wait([spawn(self._tasks, closing)], timeout=_SETTLE_WAIT_S)

    @contextlib.asynccontextmanager
    async def enquiry(
        self, headers: Mapping[str, str]
    ) -> AsyncIterator[tuple[TenantPolicy, Permit]]:
        """Surrounds a call for a report. Those are free, so they have a limit of their own."""
        tenant = await self._tenant(headers)
        with await self.rate_limiter.acquire((tenant.name, "reports")) as permit:
            yield tenant, permit

    async def budget(self, tenant: TenantPolicy) -> dict[str, Any]:
        with ledger_errors():
            return budget_report(tenant, await self._meter.remaining(tenant.account))

    async def isolation(self, tenant: TenantPolicy) -> dict[str, Any]:
        registry, pool, level = self.access.registry, self.pools[tenant.pool], None
        if pool.config.level_bits:
            level = await self.levels[tenant.pool].at(asyncio.get_running_loop().time())
        ceiling = ceiling_bits(registry, tenant.pool)
        return isolation_report(tenant, pool, ceiling, registry.directory.granted_microbits, level)

    def padding(self, ctx: RequestContext, request: Request) -> Padding | None:
        longest = self._encoder.longest_token_bytes
        return Padding.of(request, longest) if ctx.tenant.sensitive else None

    def traffic(self) -> dict[str, int]:
        return {"streams": len(self._running), "served": self._served}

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

    async def _check(
        self, ctx: RequestContext, request: Request, arrival_s: float
    ) -> tuple[ProcessedRequest, Claim]:
        def claim() -> Claim:
            ctx.checked(processed, model, recorded_isolation(tenant, pool, ceiling))
            return replace(processed.claim(), facts=json.dumps(ctx.facts), trace=ctx.traceparent)

        model, tenant, pool = self.model, ctx.tenant, self.pools[ctx.tenant.pool]
        ceiling = ceiling_bits(self.access.registry, tenant.pool)
        if request.model and request.model != model:
            message = f"model: this server has only {model}"
            raise ApiError(Kind.NOT_FOUND, "model_not_found", message, field="model")
        await self.offload(ctx, ctx.permit.size_bytes, request.check)
        levels, level = self.levels[tenant.pool] if pool.config.adapts else None, None
        if levels:
            level = await levels.at(arrival_s)
            if pool.config.is_gated:
                levels.check_not_shed(self._scope_secret, tenant.name, level, arrival_s)
        context_tokens, structure = self._context_tokens(tenant), StructuredOutput()
        prompt = tuple(await self._encoder.encode(request, tenant.party, context_tokens))
        if request.is_structured:
            structure = await self._encoder.structure(request, tenant.party)
        sampling = checked_sampling(request, len(prompt), context_tokens, structure)
        check_capabilities(request, pool.capabilities)
        # With the pool's id, so that no prefix history outlives the caches that it describes.
        scope = cache_scope(self._scope_secret + pool.id.encode(), tenant, request.cache_salt)
        own = prompt, sampling, scope, request, ctx.request_id, structure
        processed = ProcessedRequest(tenant, pool, arrival_s, *own, levels, level)
        check_choices(request.n, made := await self.offload(ctx, ctx.permit.size_bytes, claim))
        return processed, made

    def _context_tokens(self, tenant: TenantPolicy) -> int:
        return min(self.pools[tenant.pool].context_tokens, tenant.cache_room_tokens)

    async def _admit(self, claim: Claim, prompt_tokens: int) -> Admission:
        """If this is cut short the hold may exist, or be about to, so it is settled."""
        try:
            answer = await self._meter.admit(claim)
        except LedgerUnavailableError:
            spawn(self._tasks, self._settle(Settlement(claim.request_id, Amounts())))
            raise ledger_unavailable() from None
        except asyncio.CancelledError:
            used = Amounts(1, prompt_tokens)
            spawn(self._tasks, self._settle(Settlement(claim.request_id, used)))
            raise
        if isinstance(answer, Refusal):
            raise exhausted(answer)
        return answer

    async def _close(self, ctx: RequestContext, used: Settlement, summary: ReleaseSummary) -> None:
        ctx.answered(summary.usage, "".join(each.token.text for each in summary.outputs))
        used = replace(used, outcome=json.dumps(ctx.outcome), trace=ctx.traceparent)
        self._record(ctx, summary, await self._settle(used))

    def _record(
        self, ctx: RequestContext, summary: ReleaseSummary | None = None, unspent: int | None = None
    ) -> None:
        record, tenant = ctx.facts | ctx.outcome, getattr(ctx, "tenant", None)
        self._recorder.record(ctx.span, RequestEnded(record, tenant, ctx.asked, summary, unspent))

    async def _settle(self, settlement: Settlement) -> int | None:
        """Tries for about as long as a lease lasts. After that, the hold is charged in full."""
        for pause_s in _SETTLE_PAUSES_S:
            try:
                return await self._meter.settle(settlement)
            except LedgerUnavailableError:
                await asyncio.sleep(pause_s)
        return None
