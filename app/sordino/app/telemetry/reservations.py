"""The state of a pool's reservations, for the operator: from live notices and from the ledger."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, get_args

from sordino.app.config.schema import Pool
from sordino.metering.bound.budget import Account, Amounts
from sordino.metering.bound.look import MICROBITS_PER_BIT
from sordino.metering.bound.reserved.allowances import Kind
from sordino.metering.ledger import Ledger
from sordino.metering.stall_ledger import bucket_key
from sordino.metering.usage import HOUR_S

Notice = Mapping[str, Any]


def clocks_of(pool: str, notices: Mapping[str, Notice]) -> dict[str, Notice]:
    """Return what each of a pool's replicas says of its model clock, if it keeps one."""
    return {
        name: each["clock"]
        for name, each in notices.items()
        if each.get("pool") == pool and "clock" in each
    }


def count_stalls(pool: str, notices: Mapping[str, Notice]) -> dict[str, int]:
    """Count, by kind, the stalls of a pool's running replicas and ingresses since their starts."""
    counts = Counter(dict.fromkeys(get_args(Kind), 0))
    for clock in clocks_of(pool, notices).values():
        counts.update(clock["stalls"])
    for each in notices.values():
        counts["report"] += each.get("late_reports", {}).get(pool, 0)
    return dict(counts)


async def stall_bits_left(
    ledger: Ledger, name: str, pool: Pool, parties: Iterable[str]
) -> dict[str, float]:
    """Read the balance of each party's bucket, and under "" that of the pool's."""
    size = Account(name, Amounts(microbits=int(pool.all_stall_bits * MICROBITS_PER_BIT)), HOUR_S)
    left = {}
    for party in ("", *parties):
        statement = await ledger.statement_at(bucket_key(name, party), size)
        left[party] = statement.microbits_unspent / MICROBITS_PER_BIT
    return left
