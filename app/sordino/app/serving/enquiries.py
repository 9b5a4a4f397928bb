"""A tenant's calls for its reports."""

import contextlib
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from typing import Any

from sordino.app.admission.rate_limiter import Permit
from sordino.app.protocol.errors import ledger_errors
from sordino.app.release.front_clock import AnswerTimer
from sordino.app.serving.path import RequestPath
from sordino.app.serving.reports import budget_report, isolation_report
from sordino.app.tenancy.exposure import ceiling_bits
from sordino.app.tenancy.policy import TenantPolicy


@dataclass(frozen=True)
class Enquiry:
    path: RequestPath
    tenant: TenantPolicy
    permit: Permit
    timer: AnswerTimer

    async def budget(self) -> dict[str, Any]:
        self.timer.resume()
        # With the answer's own dither, or a refilling bucket would give the arrival without any.
        at_s = self.timer.from_s + self.timer.dither_s - self.timer.clock.answer_dither_s
        with ledger_errors(), self.path.ledger_turn(self.tenant, at_s) as turn:
            return budget_report(self.tenant, await turn.remaining())

    async def isolation(self, model: str | None = None) -> dict[str, Any]:
        self.timer.resume()
        tenant, registry, level = self.tenant.asking_for(model), self.path.access.registry, None
        if (pool := self.path.pools[tenant.pool]).config.level_bits:
            level = await self.path.levels[tenant.pool].at(self.timer.from_s)
        ceiling = ceiling_bits(registry, tenant.pool)
        return isolation_report(tenant, pool, ceiling, registry.directory.granted_microbits, level)


@contextlib.asynccontextmanager
async def enquiry(
    path: RequestPath, headers: Mapping[str, str], timer: AnswerTimer
) -> AsyncIterator[Enquiry]:
    """Reports are free, so they have a limit of their own."""
    tenant = await path.tenant(headers)
    timer.clock = path.clock_of(tenant)
    async with path.permit((tenant.name, "reports"), timer) as permit:
        yield Enquiry(path, tenant, permit, timer)
