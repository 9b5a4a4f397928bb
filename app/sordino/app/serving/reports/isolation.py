"""The isolation report: what protects a tenant in one pool, and what does not."""

import json
from dataclasses import asdict
from typing import Any

from sordino.app.config.schema import Pool
from sordino.app.serving.reports.gaps import gaps_of
from sordino.app.serving.reports.layers import (
    batch_isolation,
    cache_scope,
    ceiling,
    frames,
    prefix_sharing,
    quota,
    speculation,
)
from sordino.app.serving.reports.visibility import visibility_report
from sordino.app.serving.reports.wording import Wording, wording_of
from sordino.app.tenancy.policy import PoolPolicy, TenantPolicy
from sordino.app.tenancy.visibility import Visibility
from sordino.metering.bound.look import MICROBITS_PER_BIT
from sordino.metering.bound.schedule import LEVELS, Schedule, Tier
from sordino.metering.names import public_name


def isolation_report(
    tenant: TenantPolicy,
    pool: PoolPolicy,
    ceiling_bits: float | None = None,
    granted_microbits: int | None = 0,
    level: int | None = None,
    visibility: Visibility | None = None,
) -> dict[str, Any]:
    """Build the report, in the shape of `sordino.v1.Isolation`."""
    pool = pool.for_tenant(tenant)
    wording = wording_of(pool, tenant)
    described = {
        "cache_scope": cache_scope(tenant, pool),
        "prefix_sharing": prefix_sharing(tenant, pool, wording),
        "batch_isolation": batch_isolation(tenant, pool),
        "ordering": wording.ordering,
        "pacing": wording.pacing(),
        "speculation": speculation(tenant, pool, wording),
        "frames": frames(tenant, pool.config),
        "quota": quota(tenant, pool),
        "bit_budget": wording.bit_budget(),
        "ceiling": ceiling(tenant, pool, ceiling_bits, granted_microbits),
    }
    if pool.adapters:
        described["adapters"] = wording.adapters(pool.adapters)
    pace = wording.enforced_pace
    return {
        "tenant": public_name(tenant.name),
        "pool": tenant.pool,
        "models": [*tenant.seat.names, *(a.name for a in tenant.adapters if a.pool == tenant.pool)],
        "visibility": visibility_report(tenant, pool, visibility) if visibility else None,
        "reserved_share": tenant.seat.reserved_share,
        "bounded": pool.is_bounded_for(tenant),
        "pace": asdict(pace) if pace else None,
        **{name: layer._asdict() for name, layer in described.items()},
        "outside_the_bound": gaps_of(tenant, pool, wording),
        "max_exposure_bits": ceiling_bits,
        "granted_bits": tenant.granted_microbits / MICROBITS_PER_BIT,
        "all_granted_bits": (granted_microbits or 0) / MICROBITS_PER_BIT,
        "queries_per_hour": _queries_per_hour(tenant, pool),
        "levels": _levels(pool, level) if wording.has_levels else None,
        "frame_tokens": pool.config.frame_tokens,
        "tiers": [_tier(each, tenant, wording, level) for each in tenant.tiers],
    }


def recorded_isolation(
    tenant: TenantPolicy,
    pool: PoolPolicy,
    ceiling_bits: float | None,
    visibility: Visibility | None = None,
) -> str:
    """Return what a request's record vouches for, as JSON.

    It changes only when this tenant's terms do, or what the config lets others learn of it.
    """
    report = isolation_report(
        tenant, pool, ceiling_bits, granted_microbits=None, visibility=visibility
    )
    del report["tenant"], report["models"], report["all_granted_bits"]
    bits = tenant.account.limits.microbits / MICROBITS_PER_BIT
    budget = {"bits": bits, "per_s": tenant.account.per_s}
    return json.dumps(report | {"budget": budget, "unmet": pool.bound.unmet_assumptions})


def level_terms(pool: Pool) -> dict[str, float] | None:
    return {"adapt_bits": pool.adapt_bits, "bits": pool.level_bits} if pool.level_bits else None


def _levels(pool: PoolPolicy, level: int | None) -> dict[str, float] | None:
    if (terms := level_terms(pool.config)) is None or level is None:
        return terms
    names = "first_factor", "prompt_factor", "gap_factor", "refusal_chance"
    return terms | {"level": level, **dict(zip(names, LEVELS[level], strict=True))}


def _tier(tier: Tier, tenant: TenantPolicy, wording: Wording, level: int | None) -> dict[str, Any]:
    pool = wording.pool
    terms: dict[str, Any] = {"name": tier, "pace": None, "slots": tenant.account.slots}
    if tier == "flex":
        terms |= {"waiting_places": tenant.flex_places, "most_wait_s": pool.config.flex_wait_s}
    if pace := wording.enforced_pace:
        schedule = Schedule(pace, tier, wording.has_levels)
        terms["pace"] = asdict(schedule.pace) | {"first_ms": round(1000 * schedule.first_s(), 3)}
        if level is not None:
            terms |= {
                "first_ms": round(1000 * schedule.first_s(level), 3),
                "token_ms": round(1000 * schedule.gap_s(0, level), 3),
                "refusal_chance": schedule.ladder[level].refusal,
            }
    return terms


def _queries_per_hour(tenant: TenantPolicy, pool: PoolPolicy) -> float:
    accounts = [account for account in (tenant.account, tenant.group) if account]
    rates = [account.limits.queries / account.per_s for account in accounts]
    if price := pool.query_microbits:
        rates += [account.limits.microbits / price / account.per_s for account in accounts]
    return 3600 * min(rates)
