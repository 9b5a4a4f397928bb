"""Plays a trace at a pool's size, unpaced and paced, and works out the settings that it needs."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, get_args

from sordino.app.config.schema import Template, TenantBudget
from sordino.app.planning.figures import Figures
from sordino.app.planning.runs import Arrival, Run, Served, SimulatedPool
from sordino.app.planning.simulation import simulate_pool
from sordino.app.planning.trace import CostSheet, busy_replicas
from sordino.app.protocol.errors import SetupError
from sordino.app.protocol.limits import FLEX_PLACES_A_SLOT
from sordino.metering.bound.look import MICROBITS_PER_BIT
from sordino.metering.bound.schedule import Schedule, Tier

GOOD_BITS_PER_MILLION, GOOD_SLOWDOWN = 300, 2.2

_LANE_PART = 0.125  # of a replica, which a lane allows at any level
_SPARE = 1.25
_BUSY_LEVEL = 4  # at which flex work should still get its turn in time


@dataclass(frozen=True)
class Option:
    """One size of pool, with what came of the trace there."""

    replicas: int
    load: float  # the mean, of the replicas' capacity
    # These two leave out flex requests, and the tenants who are not on the pool's pace.
    unpaced: Figures
    paced: Figures
    apart: Collection[str]  # those tenants
    run: Run
    unpaced_run: Run

    @property
    def tiers(self) -> dict[str, Figures]:
        """The paced figures of each tier that had a request served."""
        runs = {tier: self.run.of(tier) for tier in get_args(Tier)}
        return {tier: Figures.of(run) for tier, run in runs.items() if run.served}

    def apart_in(self, run: Run) -> dict[str, Figures]:
        """Return the figures of each tenant that is not on the pool's pace, and was served."""
        runs = {tenant: run.of_tenants([tenant]) for tenant in self.apart}
        return {tenant: Figures.of(own) for tenant, own in runs.items() if own.served}

    @property
    def slowdown(self) -> float:
        return self.paced.median_request_s / self.unpaced.median_request_s

    @property
    def is_good(self) -> bool:
        is_cheap = self.paced.bits_per_million_tokens <= GOOD_BITS_PER_MILLION
        refused = self.run.without(self.apart).refused  # no size of pool would mend the rest
        return is_cheap and self.slowdown <= GOOD_SLOWDOWN and not refused


def try_pool(pool: SimulatedPool, sheet: CostSheet, trace: Sequence[Arrival]) -> Option:
    """Play the trace against a pool, paced and unpaced."""
    run = simulate_pool(pool, trace)
    unpaced_run = simulate_pool(replace(pool, tariff=None, adapt_bits=0), trace)
    if not run.served:
        raise SetupError("This pool would refuse every request. Do they fit its kv_cache_tokens?")
    left_out = pool.own_terms.keys() if run.without(pool.own_terms).served else ()
    return Option(
        replicas=pool.replicas,
        load=busy_replicas(trace, sheet) / pool.replicas,
        unpaced=Figures.of(unpaced_run.without(left_out).interactive),
        paced=Figures.of(run.without(left_out).interactive),
        apart=sorted(pool.own_terms),
        run=run,
        unpaced_run=unpaced_run,
    )


def lanes_for(
    trace: Sequence[Arrival], sheet: CostSheet, flex_wait_s: float = SimulatedPool.flex_wait_s
) -> dict[str, int]:
    """Return the prompt lanes that each tenant needs in its busiest minute.

    Flex work is spread over the time that it may wait.
    """
    spans_s = defaultdict(lambda: min(60, trace[-1].at_s), flex=flex_wait_s)
    work_s: defaultdict[tuple[str, str, float], float] = defaultdict(float)
    for each in trace:
        period = each.at_s // max(60, spans_s[each.tier])
        work_s[each.tenant, each.tier, period] += sheet.work_s(each)
    lanes: Counter[str] = Counter()
    for (tenant, tier, _), seconds in work_s.items():
        lanes[tenant] = max(lanes[tenant], math.ceil(seconds / spans_s[tier] / _LANE_PART))
    return dict(lanes)


def flex_slots_for(trace: Sequence[Arrival], pool: SimulatedPool) -> dict[str, int]:
    """Return the slots that each tenant needs for its flex work.

    They are enough for all that it sends within one wait to find a place, and to be served.
    """
    if pool.tariff is None:
        return {}
    flex = Schedule(pool.tariff.pace, "flex", bool(pool.adapt_bits))
    level = _BUSY_LEVEL if pool.adapt_bits else 0
    needs: defaultdict[tuple[str, float], float] = defaultdict(float)
    for at_s, prompt, output, tenant, tier in trace:
        if tier == "flex":
            held_s = flex.first_s(level) + flex.work_s(prompt) + output * flex.gap_s(prompt, level)
            part = max(held_s / pool.flex_wait_s, 1 / FLEX_PLACES_A_SLOT)
            needs[tenant, at_s // pool.flex_wait_s] += part
    slots: dict[str, int] = {}
    for (tenant, _), need in needs.items():
        slots[tenant] = max(slots.get(tenant, TenantBudget().concurrent), _round_up(need * _SPARE))
    return slots


def tenant_settings(run: Run, pool: SimulatedPool) -> dict[str, Any]:
    """Return the settings of the tenants that the defaults would not suit."""
    by_tenant: defaultdict[str, list[Served]] = defaultdict(list)
    for each in run.served:
        by_tenant[each.arrival.tenant].append(each)
    settings, hours = {}, max(run.seconds / 3600, 1 / 60)
    for tenant, served in sorted(by_tenant.items()):
        needed, lanes = _budget(served, pool, hours), pool.lanes[tenant]
        if policy := pool.own_terms.get(tenant):
            lanes = 1  # it was played with the config's own
            if pool.tariff and policy.seat.reserved_share and policy.seat.is_gated:
                del needed["concurrent"]  # more would slow its pace
        budget = {name: n for name, n in needed.items() if n > getattr(TenantBudget(), name)}
        own: dict[str, object] = {"prompt_lanes": lanes if lanes > 1 else None, "budget": budget}
        if any(each.arrival.tier == "priority" for each in served):
            own["tiers"] = ["priority", *Template().tiers]
        if own := {name: value for name, value in own.items() if value}:
            settings[tenant] = own
    return settings


def _budget(served: list[Served], pool: SimulatedPool, hours: float) -> dict[str, int]:
    """Return the hourly budget that one tenant's requests need, with some to spare."""
    tenant = served[0].arrival.tenant
    policy, flex_slots = pool.own_terms.get(tenant), pool.flex_slots.get(tenant, 0)
    priority, default = _most_at_once(served, "priority"), _most_at_once(served, "default")
    if pool.tariff is None or (policy and policy.seat.skips_pace):
        microbits = len(served) / hours * pool.query_bits * MICROBITS_PER_BIT
    else:
        # Flex leaves as many bits again for the default tier's slots.
        covers = priority + max(default, flex_slots / _SPARE) + flex_slots / _SPARE
        microbits = covers * pool.tariff.cover_microbits + sum(s.microbits for s in served) / hours
    needed = {
        "queries": len(served) / hours,
        "tokens": sum(s.arrival.prompt_tokens + s.arrival.output_tokens for s in served) / hours,
        "bits": microbits / MICROBITS_PER_BIT,
        "concurrent": max(priority, default),
    }
    budget = {name: _round_up(amount * _SPARE) for name, amount in needed.items()}
    return budget | {"concurrent": max(budget["concurrent"], flex_slots)}


def _most_at_once(served: list[Served], tier: Tier) -> int:
    own = [each for each in served if each.arrival.tier == tier]
    starts = [(each.arrival.at_s, 1) for each in own]
    ends = [(each.arrival.at_s + each.request_s, -1) for each in own]
    return max(accumulate(change for _, change in sorted(starts + ends)), default=0)


def _round_up(amount: float) -> int:
    """Round up to two significant digits."""
    unit: int = 10 ** max(0, len(str(int(amount))) - 2)
    return math.ceil(amount / unit) * unit
