"""The directory's sums over all tenants, which a ceiling is checked against."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self


class Shape(NamedTuple):
    """All that a tenant's bits depend on, apart from the config. None: as the template has it."""

    template: str
    bits: float | None
    per: float | None


class Retiring(NamedTuple):
    until_s: float  # rounded up to a minute
    bits: float
    pools: frozenset[str]


@dataclass(frozen=True)
class Room:
    """The room that a change found under one ceiling.

    The change goes through unless others have since added more than it left spare.
    """

    pools: Sequence[str]
    spare_bits: int
    revision: int  # this and the next are as the sum was read
    added_bits: int


@dataclass(frozen=True)
class Totals:
    revision: int
    shapes: Counter[Shape]  # of the tenants that stand on a template
    retiring: Counter[Retiring]
    added_bits: Mapping[str, int]  # by pool. They only ever rise

    @classmethod
    def of(cls, reply: Sequence[Any]) -> Self:
        revision, shapes, left_out, retiring, added = reply
        standing = Counter(dict(_counts(shapes))) - Counter(left_out)
        budgets: Counter[Retiring] = Counter()
        for text, count in _counts(retiring):
            until_s, bits, pools = json.loads(text)
            budgets[Retiring(until_s, bits, frozenset(pools))] += count
        by_shape = Counter({Shape._make(json.loads(text)): n for text, n in standing.items()})
        return cls(revision, by_shape, budgets, dict(_counts(added)))

    def room(self, pools: Sequence[str], spare_bits: float) -> Room:
        added_bits = sum(self.added_bits.get(pool, 0) for pool in pools)
        return Room(pools, int(spare_bits), self.revision, added_bits)


def _counts(flat: Sequence[str]) -> Iterator[tuple[str, int]]:
    return zip(flat[::2], map(int, flat[1::2]), strict=True)
