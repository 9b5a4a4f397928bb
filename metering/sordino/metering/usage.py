"""Usage for billing, as the ledger sums it by hour. It outlives the log."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from sordino.metering.names import former_name

HOUR_S = 3600
BLOCK_HOURS = 768  # in one index of tenants. lua/common.lua has these too
KEPT_DAYS = 400
REFUSAL_SLOT_S = 5
# A reservation is billed in rows of its own. lua/common.lua has these too.
RESERVED_TIER, GROUP_GENERATION = "reserved", "group"
MICROSHARES_PER_SHARE = 10**6


class UsageKey(NamedTuple):
    tenant: str
    generation: str  # so that whoever takes a name next sees none of it
    model: str = ""  # this and the next are empty for a call that was refused before it was read
    tier: str = ""


class Counts(NamedTuple):
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    microbits: int = 0
    refusals: int = 0
    unsettled: int = 0
    microshare_minutes: int = 0  # stored only in a reservation's rows


class Reserved(NamedTuple):
    """One party's reservation in one pool, as it is billed."""

    key: UsageKey
    pool: str
    microshares: int


@dataclass(frozen=True)
class UsageQuery:
    hours: range  # since 1970, in UTC
    tenant: str | None = None  # None: a page of all, from the one that follows `after`
    generation: str | None = None  # set for the tenant's own view
    after: str = ""

    @property
    def blocks(self) -> range:
        return range(self.hours.start // BLOCK_HOURS, (self.hours.stop - 1) // BLOCK_HOURS + 1)


@dataclass(frozen=True)
class UsagePage:
    """Whole days, left as text, so that only whoever asked pays to parse them."""

    packed: list[tuple[str, str]]  # each with its tenant
    next_after: str | None = None
    is_cut: bool = False  # a tenant's own view gets one read, which keeps its place in the order

    @property
    def size_bytes(self) -> int:
        return sum(len(text) for _, text in self.packed)

    def hours(self) -> Iterator[tuple[UsageKey, int, Counts]]:
        for tenant, packed in self.packed:
            fields = json.loads(packed)
            former = fields.pop("former", {})  # the holder's number, by generation
            for field, counts in fields.items():
                hour, generation, tier, model = field.split(" ", 3)
                name = former_name(tenant, former[generation]) if generation in former else tenant
                key = UsageKey(name, generation, model, tier)
                stored = dict(zip(Counts._fields, map(int, counts.split()), strict=False))
                yield key, int(hour), Counts(**stored)
