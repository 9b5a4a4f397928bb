"""A request's mode: unpaced, shadow or gated. All that differs between them on the request path.

`PoolModes` alone chooses it, from the pool's policy and the tenant's. The modes themselves are in
plain_mode.py, scheduled_modes.py and gated_modes.py.
"""

from dataclasses import replace

from sordino.app.admission.gated_modes import GatedMode, ReservedMode
from sordino.app.admission.plain_mode import Admitted, FlexTurn, Mode, usage_key
from sordino.app.admission.scheduled_modes import SCORING_WORK, ShadowMode
from sordino.app.tenancy.policy import PoolPolicy, TenantPolicy
from sordino.metering.bound.levels import LevelHistory
from sordino.metering.bound.schedule import Pace

__all__ = [
    "FLEX_RETRY_S",
    "SCORING_WORK",
    "Admitted",
    "FlexTurn",
    "GatedMode",
    "Mode",
    "PoolModes",
    "usage_key",
]

FLEX_RETRY_S = 0.25  # between a waiting flex request's tries


class PoolModes:
    """A pool's mode, and those of the tenants who have another."""

    def __init__(self, pool: PoolPolicy, levels: LevelHistory) -> None:
        self._pool, self._usual = pool, Mode(pool)
        self._reserved: dict[Pace, Mode] = {}
        if pool.tariff:
            kind = GatedMode if pool.config.is_gated else ShadowMode
            self._usual = kind(pool, pool.tariff, levels if pool.config.adapts else None)

    def of(self, tenant: TenantPolicy) -> "Mode":
        pool = self._pool
        if tenant.seat.skips_pace:
            return Mode(pool.for_tenant(tenant))
        if not tenant.seat.reserved_share:
            return self._usual
        if not (tenant.seat.is_gated and pool.tariff):
            return Mode(pool)
        pace = pool.reserved_pace(tenant) or pool.tariff.pace
        if pace not in self._reserved:
            self._reserved[pace] = ReservedMode(pool, replace(pool.tariff, pace=pace), levels=None)
        return self._reserved[pace]
