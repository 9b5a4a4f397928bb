"""Plays a trace at a pool's size, unpaced and paced, and works out the settings that it needs."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, get_args

from sordino.app.config.schema import Template, TenantBudget
from sordino.app.planning.figures import Figures
from sordino.app.planning.prompts import still_cached
from sordino.app.planning.refill import Played, simulate_within_refill
from sordino.app.planning.runs import Arrival, Run, Served, SimulatedPool
from sordino.app.planning.simulation import Progress, simulate_pool
from sordino.app.planning.targets import ENOUGH, LatencyTargets, judged
from sordino.app.planning.trace import CostSheet, busy_replicas
from sordino.app.protocol.errors import SetupError
from sordino.app.protocol.limits import FLEX_PLACES_A_SLOT
from sordino.metering.bound.look import EARLY_MICROBITS, MICROBITS_PER_BIT
from sordino.metering.bound.schedule import Schedule, Tier
from sordino.replicas.protocol.request import BLOCK_TOKENS

GOOD_BITS_PER_MILLION, GOOD_SLOWDOWN = 300, 2.2

_LANE_PART = 0.125  # of a replica, which a lane allows at any level
_BURST_S = 10  # a prompt clock takes a shorter burst without delay
_SPARE = 1.25
_BUSY_LEVEL = 4  # at which flex work should still get its turn in time


@dataclass(frozen=True)
class Option:
    """One size of pool, with what came of the trace there."""

    load: float  # the mean, of the replicas' capacity
    # These two leave out flex requests, and the tenants who are not on the pool's pace.
    unpaced: Figures
    paced: Figures
    apart: Collection[str]  # those tenants
    played: Played
    unpaced_run: Run

    @property
    def run(self) -> Run:
        return self.played.run

    @property
    def pool(self) -> SimulatedPool:
        return self.played.pool

    @property
    def replicas(self) -> int:
        return self.pool.replicas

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

    def inside(self, targets: LatencyTargets) -> float:
        return targets.part_inside(judged(self.run, self.pool))

    def will_do(self, targets: LatencyTargets | None) -> bool:
        """Say whether it meets the targets or, if there are none, is cheap and quick enough."""
        if targets:
            return self.inside(targets) >= ENOUGH
        # Early looks follow the cache, and a tenant that is short of bits does without them.
        bits = self.paced.bits_per_million_tokens - self.paced.early_bits_per_million_tokens
        is_cheap = bits <= GOOD_BITS_PER_MILLION
        refused = self.run.without(self.apart).refused  # no size of pool would mend the rest
        return is_cheap and self.slowdown <= GOOD_SLOWDOWN and not refused


def try_pool(
    pool: SimulatedPool,
    sheet: CostSheet,
    trace: Sequence[Arrival],
    targets: LatencyTargets | None = None,
    progress: Progress | None = None,
) -> Option:
    """Play the trace against a pool, paced and unpaced.

    Its levels keep within their refill, unless it misses the targets even with more to spend.
    """

    def misses(run: Run) -> bool:
        return targets is not None and targets.part_inside(judged(run, pool)) < ENOUGH

    played = simulate_within_refill(pool, trace, progress, is_hopeless=misses)
    run, unpaced = played.run, replace(pool, tariff=None, adapt_bits=0)
    unpaced_run = simulate_pool(unpaced, played.trace, progress=progress)
    if not run.served:
        raise SetupError("This pool would refuse every request. Do they fit its kv_cache_tokens?")
    left_out = pool.own_terms.keys() if run.without(pool.own_terms).served else ()
    return Option(
        load=busy_replicas(trace, sheet, pool.replicas) / pool.replicas,
        unpaced=Figures.of(unpaced_run.without(left_out).interactive),
        paced=Figures.of(run.without(left_out).interactive),
        apart=sorted(pool.own_terms),
        played=played,
        unpaced_run=unpaced_run,
    )


def lanes_for(
    trace: Sequence[Arrival],
    sheet: CostSheet,
    flex_wait_s: float = SimulatedPool.flex_wait_s,
    guaranteed_blocks: Mapping[str, int] | None = None,
) -> dict[str, int]:
    """Return the prompt lanes that each tenant needs in its busiest minute, and in its bursts.

    Flex work is spread over the time that it may wait. Cached tokens save lanes only as far as
    the tenant's guarantee would hold them.
    """
    by_tenant: defaultdict[str, list[Arrival]] = defaultdict(list)
    for each in trace:
        by_tenant[each.tenant].append(each)
    spans_s = defaultdict(lambda: min(60, trace[-1].at_s), flex=flex_wait_s)
    lanes = {}
    for tenant, own in by_tenant.items():
        work_s: defaultdict[tuple[str, float], float] = defaultdict(float)
        burst_work_s: defaultdict[tuple[str, float], float] = defaultdict(float)
        for each in still_cached(own, (guaranteed_blocks or {}).get(tenant, 0) * BLOCK_TOKENS):
            work_s[each.tier, each.at_s // max(60, spans_s[each.tier])] += sheet.work_s(each)
            if each.tier != "flex":
                burst_work_s[each.tier, each.at_s // _BURST_S] += sheet.work_s(each)
        parts = [seconds / spans_s[tier] for (tier, _), seconds in work_s.items()]
        parts += [seconds / _BURST_S for seconds in burst_work_s.values()]
        lanes[tenant] = math.ceil(max(parts) / _LANE_PART)
    return lanes


def flex_slots_for(trace: Sequence[Arrival], pool: SimulatedPool) -> dict[str, int]:
    """Return the slots that each tenant needs for its flex work.

    They are enough for all that it sends within one wait to find a place, and to be served.
    """
    if pool.tariff is None:
        return {}
    flex = Schedule(pool.tariff.pace, "flex", bool(pool.adapt_bits))
    level = _BUSY_LEVEL if pool.adapt_bits else 0
    needs: defaultdict[tuple[str, float], float] = defaultdict(float)
    for at_s, prompt, output, tenant, tier, *_ in trace:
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
        cover_microbits = pool.tariff.cover_microbits
        if any(each.early_microbits for each in served if each.arrival.tier != "flex"):
            cover_microbits += EARLY_MICROBITS
        microbits = covers * cover_microbits + sum(s.microbits for s in served) / hours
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
