"""What a request's record says of its tenant's terms. It is the same for each of its requests."""

from dataclasses import asdict
from typing import NamedTuple

from sordino.app.serving.reports import recorded_isolation
from sordino.app.serving.reports.wording import wording_of
from sordino.app.tenancy.policy import PoolPolicy, TenantPolicy
from sordino.app.tenancy.visibility import Visibility
from sordino.evidence.records import Record
from sordino.evidence.report import isolation_digest


class Terms(NamedTuple):
    policy: Record
    isolation: str  # as JSON
    isolation_digest: str


def terms_of(
    pool: PoolPolicy, tenant: TenantPolicy, ceiling: float | None, visibility: Visibility
) -> Terms:
    pace = wording_of(pool, tenant).enforced_pace
    policy: Record = {
        "model": pool.model,
        "pool": tenant.pool,
        "pace": asdict(pace) if pace else None,
        "late_bits": pool.config.late_bits,
        "budget_group": tenant.group.name if tenant.group else None,
        "cache_group": tenant.cache_group,
        "sensitive": tenant.sensitive,
    }
    if tenant.seat.reserved_share:
        policy["reserved_share"] = tenant.seat.reserved_share
    isolation = recorded_isolation(tenant, pool, ceiling, visibility)
    return Terms(policy, isolation, isolation_digest(isolation))
