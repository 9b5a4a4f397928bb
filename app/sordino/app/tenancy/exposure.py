"""The sum of the budgets of a pool's observers, and its ceiling.

The tenants of any pool that may run on its machines are its observers too. Each such pool's
levels count once, however many watch them. Tenants that skip a pool's pace are not in the sum,
since no budget limits what they learn. visibility.py says when there are any.
"""

import time

from sordino.app.protocol.errors import SetupError
from sordino.app.tenancy.policy import TenancySpec, TenantPolicy
from sordino.app.tenancy.registry import KnownSum, Registry
from sordino.metering.bound.budget import NO_LIMIT, Account
from sordino.metering.bound.look import MICROBITS_PER_BIT
from sordino.metering.directory.totals import Totals

# Whoever takes over a budget starts with a full bucket, so the old one counts for this long yet.
HOUR_S = 3600


def own_bits(tenant: TenantPolicy) -> float:
    """Return what a tenant adds to its pools' sums.

    A group that limits bits counts in place of its members.
    """
    return 0 if tenant.skips_pace or _limiting_group(tenant) else _hourly_bits(tenant.account)


def exposure_bits(tenancy: TenancySpec, pool: str, totals: Totals | None = None) -> float:
    """Sum the hourly bits of a pool's observers. `totals` must leave out the config's tenants."""
    pools = set(tenancy.meeting[pool])
    tenants = [tenant for tenant in tenancy.tenants.values() if pools & {*tenant.pools}]
    templates = {n: t for n, t in tenancy.templates.items() if pools & {s.pool for s in t.seats}}
    members = [*tenants, *(template.tenant("") for template in templates.values())]
    members = [each for each in members if not each.skips_pace]
    bits = sum(map(_hourly_bits, set(filter(None, map(_limiting_group, members)))))
    bits += sum(map(own_bits, tenants)) + sum(tenancy.level_bits.get(each, 0) for each in pools)
    if totals is None:
        return bits
    for shape, count in totals.shapes.items():
        if shape.template in templates:
            own = {n: v for n, v in (("bits", shape.bits), ("per", shape.per)) if v is not None}
            bits += count * own_bits(templates[shape.template].tenant("", own))
    now_s = time.time()
    for budget, count in totals.retiring.items():
        if budget.until_s > now_s and budget.pools & pools:
            bits += count * budget.bits
    return bits


def ceiling_bits(registry: Registry, pool: str) -> float | None:
    """Return the ceiling, or the sum if a sign-up raced a new config and took it higher."""
    if (ceiling := registry.spec.ceilings.get(pool)) is None:
        return None
    # Every request asks, and the sum goes over all of the config's tenants.
    spec, totals = registry.spec, registry.recent_totals
    state = totals and totals.revision, time.time() // 60
    known = registry.sums.get(pool)
    if known is None or known.spec is not spec or known.state != state:
        known = registry.sums[pool] = KnownSum(spec, state, exposure_bits(spec, pool, totals))
    return max(ceiling, known.bits)


def check_ceilings(tenancy: TenancySpec, totals: Totals | None = None) -> None:
    for pool, ceiling in tenancy.ceilings.items():
        if (bits := exposure_bits(tenancy, pool, totals)) > ceiling:
            whose = "its tenants, with those made at run time," if totals else "its tenants"
            if others := [each for each in tenancy.meeting[pool] if each != pool]:
                whose += f" and those of {', '.join(others)}, which may share its machines,"
            if any(map(tenancy.level_bits.get, tenancy.meeting[pool])):
                whose = whose.rstrip(",") + ", with adapt_bits,"
            raise SetupError(
                f"pools.{pool}.max_exposure_bits: the budgets of {whose} add up to {bits:.12g} "
                f"bits an hour, which is over {ceiling:.12g}. Lower them, or put the tenants in a "
                "budget group that sets bits."
            )


def _limiting_group(tenant: TenantPolicy) -> Account | None:
    return tenant.group if tenant.group and tenant.group.limits.microbits != NO_LIMIT else None


def _hourly_bits(account: Account) -> float:
    """Return the larger of its bucket and an hour's refill."""
    return account.limits.microbits / MICROBITS_PER_BIT * max(1, HOUR_S / account.per_s)
