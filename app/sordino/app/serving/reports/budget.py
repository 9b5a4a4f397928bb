"""The budget report: a tenant's limits, and what it has left."""

from typing import Any

from sordino.app.tenancy.policy import TenantPolicy
from sordino.metering.bound.budget import Amounts
from sordino.metering.bound.look import MICROBITS_PER_BIT


def budget_report(tenant: TenantPolicy, remaining: Amounts) -> dict[str, Any]:
    """Build the report, in the shape of `sordino.v1.Budget`."""
    limits = tenant.account.limits
    return {
        "queries": {"limit": limits.queries, "remaining": remaining.queries},
        "tokens": {"limit": limits.tokens, "remaining": remaining.tokens},
        "bits": {
            "limit": limits.microbits / MICROBITS_PER_BIT,
            "remaining": remaining.microbits / MICROBITS_PER_BIT,
        },
    }
