"""A tenant's calls for its reports."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from sordino.app.protocol.errors import invalid, ledger_errors
from sordino.app.serving.path import RequestPath
from sordino.app.serving.reports import budget_report, isolation_report
from sordino.app.tenancy.exposure import ceiling_bits
from sordino.app.tenancy.policy import TenantPolicy
from sordino.app.tenancy.usage import Row, Span
from sordino.app.tenancy.visibility import visibility_now
from sordino.metering.bound.call import Call
from sordino.metering.names import public_name
from sordino.metering.usage import UsageQuery

_T = TypeVar("_T")

_MOST_USAGE_DAYS = 93
_USAGE_WORK = 2  # a stored byte takes as long as this many of a request


@dataclass(frozen=True)
class Enquiry:
    path: RequestPath
    tenant: TenantPolicy
    call: Call

    async def budget(self) -> dict[str, Any]:
        remaining = await self._read(partial(self.path.meter.remaining, self.tenant.account))
        return budget_report(self.tenant, remaining)

    async def usage(self, write: Callable[[Span, list[Row]], _T], **asked: str) -> _T:
        def written() -> _T:
            return write(span, [row | {"tenant": public_name(name)} for row in span.rows(page)])

        name = self.tenant.name
        span = Span.of(self.path.ledger.time_at(self.call.report_time_s()), **asked)
        if len(span.hours) > 24 * _MOST_USAGE_DAYS:
            raise invalid("since", f"one call covers at most {_MOST_USAGE_DAYS} days")
        query = UsageQuery(span.hours, name, self.tenant.generation)
        page = await self._read(partial(self.path.meter.usage, query))
        self.call.allow_for_report(size_bytes := _USAGE_WORK * page.size_bytes)
        if page.is_cut:
            raise invalid("since", "that is too much for one call, so ask for fewer days")
        return await self.path.offload.report(name, size_bytes, written)

    async def isolation(self, model: str | None = None) -> dict[str, Any]:
        arrival_s, registry = self.call.arrival_s(), self.path.access.registry
        tenant, level = self.tenant.asking_for(model), None
        mode, pools = self.path.pools.mode_of(tenant), self.path.pools.policies
        ceiling = ceiling_bits(registry, tenant.pool)
        visibility = visibility_now(registry, pools, tenant, ceiling)
        if mode.pool.config.level_bits:
            level = mode.published(await mode.level_at(arrival_s))
        return isolation_report(
            tenant,
            mode.pool,
            ceiling_bits=ceiling,
            granted_microbits=registry.directory.granted_microbits,
            level=level,
            visibility=visibility,
        )

    async def _read(self, fetch: Callable[[float | None], Awaitable[_T]]) -> _T:
        with ledger_errors():
            return await self.call.read_ledger(self.tenant, fetch, is_gated=self.tenant.hides_times)


@contextlib.asynccontextmanager
async def enquiry(
    path: RequestPath, headers: Mapping[str, str], call: Call
) -> AsyncIterator[Enquiry]:
    """Surround a call for a report. Reports are free, so they have a rate limit of their own."""
    tenant = await path.intake.tenant(headers)
    call.clock = path.pools.slowest_clock(tenant)
    async with call.permitted((tenant.name, "reports")):
        yield Enquiry(path, tenant, call)
