"""A tenant's calls for its reports."""

import contextlib
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from sordino.app.admission.rate_limiter import BYTE_S, Permit
from sordino.app.protocol.errors import invalid, ledger_errors
from sordino.app.release.front_clock import AnswerTimer
from sordino.app.serving.path import RequestPath
from sordino.app.serving.reports import budget_report, isolation_report
from sordino.app.tenancy.exposure import ceiling_bits
from sordino.app.tenancy.policy import TenantPolicy
from sordino.app.tenancy.usage import Row, Span
from sordino.metering.names import public_name
from sordino.metering.usage import UsageQuery

_T = TypeVar("_T")

_MOST_USAGE_DAYS = 93
_USAGE_WORK = 2  # a stored byte takes as long as this many of a request


@dataclass(frozen=True)
class Enquiry:
    path: RequestPath
    tenant: TenantPolicy
    permit: Permit
    timer: AnswerTimer

    async def budget(self) -> dict[str, Any]:
        with ledger_errors(), self.path.ledger_turn(self.tenant, self._arrive()) as turn:
            return budget_report(self.tenant, await turn.remaining())

    async def usage(self, write: Callable[[Span, list[Row]], _T], **asked: str) -> _T:
        def written() -> _T:
            return write(span, [row | {"tenant": public_name(name)} for row in span.rows(page)])

        name, at_s = self.tenant.name, self._arrive()
        span = Span.of(self.path.ledger.time_at(at_s), **asked)
        if len(span.hours) > 24 * _MOST_USAGE_DAYS:
            raise invalid("since", f"one call covers at most {_MOST_USAGE_DAYS} days")
        with ledger_errors(), self.path.ledger_turn(self.tenant, at_s) as turn:
            page = await turn.usage(UsageQuery(span.hours, name, self.tenant.generation))
        self.permit.size_bytes = size_bytes = _USAGE_WORK * page.size_bytes
        self.timer.from_s += size_bytes * BYTE_S
        if page.is_cut:
            raise invalid("since", "that is too much for one call, so ask for fewer days")
        return await self.path.offload.report(name, size_bytes, written)

    async def isolation(self, model: str | None = None) -> dict[str, Any]:
        self.timer.resume()
        tenant, registry, level = self.tenant.asking_for(model), self.path.access.registry, None
        if (pool := self.path.pools[tenant.pool]).config.level_bits:
            level = await self.path.levels[tenant.pool].at(self.timer.from_s)
        ceiling = ceiling_bits(registry, tenant.pool)
        return isolation_report(tenant, pool, ceiling, registry.directory.granted_microbits, level)

    def _arrive(self) -> float:
        """With the answer's own dither, or a refilling bucket would give the bare arrival."""
        self.timer.resume()
        return self.timer.from_s + self.timer.dither_s - self.timer.clock.answer_dither_s


@contextlib.asynccontextmanager
async def enquiry(
    path: RequestPath, headers: Mapping[str, str], timer: AnswerTimer
) -> AsyncIterator[Enquiry]:
    """Reports are free, so they have a limit of their own."""
    tenant = await path.tenant(headers)
    timer.clock = path.clock_of(tenant)
    async with path.permit((tenant.name, "reports"), timer) as permit:
        yield Enquiry(path, tenant, permit, timer)
