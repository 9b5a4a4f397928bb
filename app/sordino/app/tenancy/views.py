"""A tenant as its operator sees it, in the shape of `sordino.v1.Tenant`."""

from typing import Any

from sordino.app.tenancy.registry import Registry
from sordino.app.tenancy.tenants import look_up
from sordino.metering.bound.budget import Amounts
from sordino.metering.bound.look import MICROBITS_PER_BIT
from sordino.metering.directory.entries import TenantEntry
from sordino.metering.ledger import Ledger


def tenant_summary(registry: Registry, name: str, entry: TenantEntry) -> dict[str, Any]:
    is_configured = name in registry.spec.tenants
    view = {
        "name": name,
        "state": entry.state,
        "source": "config" if is_configured else "runtime",
        "template": None if is_configured else entry.template,
        "granted_bits": entry.granted_microbits / MICROBITS_PER_BIT,
    }
    if (tenant := registry.policy(name, entry)) is None:
        return view | {"state": "orphaned"}
    account = tenant.account
    limits = {"per_s": account.per_s, "concurrent": account.slots}
    if tenant.party_weight:
        limits["weight"] = tenant.party_weight
    return view | {
        "pool": tenant.pool,
        "pools": tenant.pools,
        "budget_group": tenant.group.name if tenant.group else None,
        "settings": amounts(account.limits) | limits | {"prompt_lanes": tenant.prompt_lanes},
    }


async def tenant_details(registry: Registry, ledger: Ledger, name: str) -> dict[str, Any]:
    view = tenant_summary(registry, name, entry := await look_up(registry, name))
    if tenant := registry.policy(name, entry):
        view["remaining"] = amounts(await ledger.remaining(tenant.account))
        if tenant.group:
            statement = await ledger.statement(tenant.group, "group")
            view["group_remaining"] = amounts(statement.remaining)
    causes = (+await ledger.causes(name)).most_common()
    return view | {"bits_by_cause": {cause: n / MICROBITS_PER_BIT for cause, n in causes}}


def amounts(each: Amounts) -> dict[str, float]:
    return {
        "queries": each.queries,
        "tokens": each.tokens,
        "bits": each.microbits / MICROBITS_PER_BIT,
    }
