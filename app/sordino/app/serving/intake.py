"""Takes a call from its headers to its pool, and records it if it is never admitted."""

import contextlib
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from functools import partial
from typing import TypeVar

from sordino.app.admission.modes import usage_key
from sordino.app.protocol import limits
from sordino.app.protocol.errors import ApiError, crowded
from sordino.app.protocol.request import Request
from sordino.app.serving.context import RequestContext
from sordino.app.serving.encoders import AdapterEncoders
from sordino.app.serving.offload import Offload
from sordino.app.serving.pools import ServedPools
from sordino.app.serving.settling import record
from sordino.app.telemetry.recorder import Recorder
from sordino.app.tenancy.access import Access, credentials_of
from sordino.app.tenancy.policy import TenantPolicy
from sordino.metering.bound.call import Call
from sordino.metering.bound.permits import RateLimiter
from sordino.metering.bound.turns import LedgerCalls
from sordino.metering.usage import UsageKey

_T = TypeVar("_T")


class Intake:
    def __init__(
        self,
        *,
        access: Access,
        pools: ServedPools,
        ledger: LedgerCalls,
        recorder: Recorder,
        offload: Offload,
        adapter_encoders: AdapterEncoders,
    ) -> None:
        # Calls that generate, with refused ones, since those are tokenised too. A calibration waits
        # for this count to stand still, so it leaves out reserved parties.
        self.opened = 0
        self._access, self._pools, self._ledger = access, pools, ledger
        self._recorder, self._offload, self._adapter_encoders = recorder, offload, adapter_encoders
        self._rate_limiter = RateLimiter(crowded)

    def new_call(self) -> Call:
        """Start a call's clock. A transport does this first, and writes only through the call."""
        return Call(self._pools.strangers_clock, self._ledger, self._rate_limiter)

    async def tenant(self, headers: Mapping[str, str]) -> TenantPolicy:
        caller = await self._access.identify(headers)
        return await self._access.tenant(caller, headers, self._pools.shortest_front_s)

    @contextlib.asynccontextmanager
    async def open(
        self,
        headers: Mapping[str, str],
        call: Call,
        id_prefix: str = "",
        first_choice: RequestContext | None = None,
    ) -> AsyncIterator[RequestContext]:
        """Surround the whole handling of a request, so that it has a permit and a record."""
        caller = await self._access.identify(headers)
        ctx = RequestContext(caller, headers, call, self._recorder, id_prefix)
        if first_choice:
            ctx.facts["choice_of"] = first_choice.request_id
        try:
            ctx.belongs_to(await self._access.tenant(caller, headers, self._pools.shortest_front_s))
            if not ctx.tenant.is_reserved:
                self.opened += 1
            call.clock = self._pools.slowest_clock(ctx.tenant)
            async with call.permitted(ctx.tenant.name):
                yield ctx
        except Exception as error:
            if not call.was_admitted:
                ctx.refused(error)
            raise
        finally:
            if not call.was_admitted:  # else it is recorded with its charge
                ctx.facts["ended_s"] = call.refused_at_s()
                record(ctx)
            if first_choice:
                first_choice.is_refused |= ctx.is_refused
            elif ctx.is_refused and ctx.known_tenant:
                self._count_refusal(ctx)

    async def read(self, ctx: RequestContext, parse: Callable[[int], _T]) -> _T:
        """Parse a body that has come. `parse` is given the most values that it may hold."""
        self.arrive(ctx)
        work = partial(parse, limits.VALUES + self._pools.longest_context(ctx.tenant))
        if ctx.call.size_bytes <= limits.SMALL_BYTES:
            return work()
        return await ctx.call.defer_cancel_until_headers(self._offload.request(ctx, work))

    def arrive(self, ctx: RequestContext) -> None:
        tenant = ctx.tenant
        context_tokens = self._pools.longest_context(tenant)
        ctx.call.arrive(tenant, is_gated=tenant.hides_times, context_tokens=context_tokens)

    def choose_pool(self, ctx: RequestContext, request: Request) -> None:
        """Pick the pool that a request asks for, which fixes its clock and its padding."""
        tenant, call = ctx.tenant.asking_for(request.model, request.task), ctx.call
        ctx.belongs_to(tenant)
        later_s = 0.0
        if tenant.adapter:  # a chat arrives only once its adapter's template counts as learnt
            base = self._pools.encoder_of(tenant)
            later_s = self._adapter_encoders.allowance_s(base, tenant, request, call.from_s)
        clock = self._pools.clock_at(tenant.seat)
        call.choose_pool(tenant, clock, is_gated=tenant.seat.hides_times, later_s=later_s)
        ctx.transport_terms = self._pools.transport_terms(tenant, request)
        ctx.padding = self._pools.padding(tenant, request)

    async def refuse(self, call: Call, error: ApiError, headers: Iterable[tuple[str, str]]) -> None:
        """Count a refusal, and wait until it may leave."""
        self.count_error(error.reason, call)
        await call.refuse(error, credentials_of(headers))

    def count_error(self, reason: str, call: Call | None = None) -> None:
        """Count an error that a transport gives its caller, under the pool whose time it keeps."""
        self._recorder.metrics.count_error(call.clock.pool if call else "", reason)

    def _count_refusal(self, ctx: RequestContext) -> None:
        key = UsageKey(ctx.tenant.name, ctx.tenant.generation)
        if tier := ctx.facts.get("tier"):
            key = usage_key(ctx.tenant, self._pools.policies[ctx.tenant.pool], tier)
        self._recorder.journal.count_refusal(key, ctx.call.refused_at_s())
