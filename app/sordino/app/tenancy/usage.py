"""Usage for billing, as rows. The command and the route both give these."""

import csv
import io
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Self

from sordino.app.config.times import moment
from sordino.app.protocol.errors import invalid
from sordino.app.tenancy.policy import TenancySpec, TenantPolicy
from sordino.app.tenancy.registry import Registry
from sordino.metering.bound.look import MICROBITS_PER_BIT
from sordino.metering.usage import (
    GROUP_GENERATION,
    HOUR_S,
    KEPT_DAYS,
    MICROSHARES_PER_SHARE,
    RESERVED_TIER,
    Counts,
    Reserved,
    UsageKey,
    UsagePage,
)

Row = dict[str, Any]

# The counts that a row gives in a larger unit: each one's column, and how many make that unit.
_UNITS = {
    "microbits": ("bits", MICROBITS_PER_BIT),
    "microshare_minutes": ("reserved_share_hours", 60 * MICROSHARES_PER_SHARE),
}
_COUNTED = tuple(_UNITS[name][0] if name in _UNITS else name for name in Counts._fields)
COLUMNS = ("tenant", "model", "tier", "period", *_COUNTED)

_PERIODS = {"hour": "%Y-%m-%dT%H:00Z", "day": "%Y-%m-%d", "month": "%Y-%m", "total": ""}
_FORMULA_STARTS = tuple("=+-@'")  # and the mark itself, so that dropping one always restores a name


@dataclass(frozen=True)
class Span:
    hours: range
    period: str

    @classmethod
    def of(cls, now_s: float, since: str = "", until: str = "", period: str = "") -> Self:
        """Read a span. Both ends round down to the hour, so spans that meet share no usage."""

        def hour(field: str, text: str) -> int:
            try:
                return math.floor(moment(text, now).timestamp() / HOUR_S)
            except ValueError as error:
                raise invalid(field, str(error)) from None

        now, this_hour = datetime.fromtimestamp(now_s, UTC), int(now_s // HOUR_S)
        end = min(hour("until", until), this_hour + 1) if until else this_hour + 1
        if end <= (oldest := this_hour - 24 * KEPT_DAYS):
            raise invalid("until", f"is over {KEPT_DAYS} days ago, and no older usage is kept")
        first = hour("since", since or f"{_start(end - 1):%Y-%m}-01")
        if first >= end:
            raise invalid("since", "must be in an hour before `until`, and not in the future")
        if period and period not in _PERIODS:
            raise invalid("period", f"must be one of {', '.join(_PERIODS)}")
        return cls(range(max(first, oldest), end), period or "total")

    @property
    def ends(self) -> dict[str, str]:
        hours = {"since": self.hours.start, "until": self.hours.stop}
        return {name: _start(hour).isoformat() for name, hour in hours.items()}

    def rows(self, page: UsagePage) -> list[Row]:
        groups: defaultdict[tuple[str, ...], list[Counts]] = defaultdict(list)
        for key, hour, counts in page.hours():
            if hour in self.hours:
                period = _start(hour).strftime(_PERIODS[self.period])
                groups[key.tenant, key.model, key.tier, period].append(counts)
        rows = []
        for names, each in sorted(groups.items()):
            values = (*(name or None for name in names), *map(sum, zip(*each, strict=True)))
            row: Row = dict(zip(COLUMNS, values, strict=True))
            rows.append(row | {column: row[column] / unit for column, unit in _UNITS.values()})
        return rows


def reserved_members(tenancy: TenancySpec) -> list[TenantPolicy]:
    """Return one tenant of each reserved party for each of its pools, as it is seated there."""
    members = [*tenancy.tenants.values(), *(each.tenant("") for each in tenancy.templates.values())]
    seated = {
        (each.party, seat.pool): each.at(seat)
        for each in members
        for seat in each.seats
        if seat.reserved_share
    }
    return list(seated.values())


def reserved_shares(tenancy: TenancySpec) -> dict[str, dict[str, float]]:
    """Return each party's share, in each pool that has any."""
    shares: dict[str, dict[str, float]] = {}
    for member in reserved_members(tenancy):
        shares.setdefault(member.pool, {})[member.party] = member.seat.reserved_share
    return shares


async def billed_reservations(
    registry: Registry, members: Iterable[TenantPolicy], models: Mapping[str, str]
) -> list[Reserved]:
    """Work out whom each reservation is billed to. `models` has each pool's.

    A share counts once in a pool, since the number of replicas follows other tenants' load.
    """
    billed = []
    for member in members:
        name, generation = member.party, GROUP_GENERATION
        if not member.group:
            entry = await registry.entry(member.name)
            name, generation = member.name, entry.generation if entry else ""
        key = UsageKey(name, generation, models[member.pool], RESERVED_TIER)
        microshares = round(member.seat.reserved_share * MICROSHARES_PER_SHARE)
        billed.append(Reserved(key, member.pool, microshares))
    return billed


def as_csv(rows: Iterable[Row]) -> str:
    """Write rows as CSV, marking each name that a spreadsheet would run as a formula."""

    def cell(value: object) -> object:
        is_formula = isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS)
        return f"'{value}" if is_formula else value

    csv.writer(text := io.StringIO()).writerow(COLUMNS)
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows(map(cell, row.values()) for row in rows)
    return text.getvalue()


def _start(hour: int) -> datetime:
    return datetime.fromtimestamp(hour * HOUR_S, UTC)
