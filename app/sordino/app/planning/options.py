"""Plays a trace at a pool's size, unpaced and paced, and works out the settings that it needs."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from sordino.app.config.schema import TenantBudget
from sordino.app.planning.figures import Figures
from sordino.app.planning.simulation import Arrival, Run, Served, SimulatedPool, simulate_pool
from sordino.app.planning.trace import CostSheet, busy_replicas
from sordino.metering.budget import MICROBITS_PER_BIT
from sordino.metering.pace import Tariff

GOOD_BITS_PER_MILLION, GOOD_SLOWDOWN = 300, 2.2

_LANE = 0.125  # of a replica, which a lane allows at any level
_SPARE = 1.25


@dataclass(frozen=True)
class Option:
    replicas: int
    load: float  # the mean, of the replicas' capacity
    unpaced: Figures
    paced: Figures
    run: Run
    unpaced_run: Run

    @property
    def slowdown(self) -> float:
        return self.paced.median_request_s / self.unpaced.median_request_s

    @property
    def is_good(self) -> bool:
        is_cheap = self.paced.bits_per_million_tokens <= GOOD_BITS_PER_MILLION
        return is_cheap and self.slowdown <= GOOD_SLOWDOWN and not self.paced.refused


def try_pool(pool: SimulatedPool, sheet: CostSheet, trace: Sequence[Arrival]) -> Option:
    runs = (
        simulate_pool(pool, trace),
        simulate_pool(replace(pool, tariff=None, adapt_bits=0), trace),
    )
    load = busy_replicas(trace, sheet) / pool.replicas
    return Option(pool.replicas, load, Figures.of(runs[1]), Figures.of(runs[0]), *runs)


def lanes_for(trace: Sequence[Arrival], sheet: CostSheet) -> dict[str, int]:
    """By each tenant's busiest minute. Lanes are also its weight when the pool slows down."""
    work_s: defaultdict[tuple[str, float], float] = defaultdict(float)
    for each in trace:
        work_s[each.tenant, each.at_s // 60] += sheet.work_s(each)
    lanes: Counter[str] = Counter()
    for (tenant, _), seconds in work_s.items():
        needed = math.ceil(seconds / min(60, trace[-1].at_s) / _LANE)
        lanes[tenant] = max(lanes[tenant], needed)
    return dict(lanes)


def tenant_settings(run: Run, lanes: dict[str, int], tariff: Tariff) -> dict[str, Any]:
    """For the tenants that the defaults would not do for."""
    by_tenant: defaultdict[str, list[Served]] = defaultdict(list)
    for each in run.served:
        by_tenant[each.arrival.tenant].append(each)
    settings = {}
    for tenant, served in sorted(by_tenant.items()):
        needed = _budget(served, tariff, max(run.seconds / 3600, 1 / 60))
        budget = {name: n for name, n in needed.items() if n > getattr(TenantBudget(), name)}
        own = {"prompt_lanes": lanes[tenant] if lanes[tenant] > 1 else None, "budget": budget}
        if own := {name: value for name, value in own.items() if value}:
            settings[tenant] = own
    return settings


def _budget(served: list[Served], tariff: Tariff, hours: float) -> dict[str, int]:
    starts = [(each.arrival.at_s, 1) for each in served]
    ends = [(each.arrival.at_s + each.request_s, -1) for each in served]
    concurrent = max(accumulate(change for _, change in sorted(starts + ends)))
    microbits = concurrent * tariff.cover_microbits + sum(s.microbits for s in served) / hours
    needed = {
        "queries": len(served) / hours,
        "tokens": sum(s.arrival.prompt_tokens + s.arrival.output_tokens for s in served) / hours,
        "bits": microbits / MICROBITS_PER_BIT,
        "concurrent": concurrent,
    }
    return {name: _round_up(amount * _SPARE) for name, amount in needed.items()}


def _round_up(amount: float) -> int:
    unit: int = 10 ** max(0, len(str(int(amount))) - 2)
    return math.ceil(amount / unit) * unit
