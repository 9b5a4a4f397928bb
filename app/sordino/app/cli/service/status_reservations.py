"""The part of `sordino status` that is about a pool's reservations."""

from collections.abc import Mapping
from typing import Any

from sordino.app.config.schema import Pool
from sordino.app.launch.console import out, print_table
from sordino.app.telemetry.reservations import Notice, clocks_of, count_stalls, stall_bits_left
from sordino.metering.bound.reserved.stalls import ROOMS
from sordino.metering.ledger import Ledger

Json = dict[str, Any]


async def read_reservations(
    ledger: Ledger,
    name: str,
    pool: Pool,
    shares: Mapping[str, float],
    notices: Mapping[str, Notice],
) -> Json:
    """Sum up a pool's model clocks. Counts are since each running process started."""
    clocks = clocks_of(name, notices)
    bits_left = await stall_bits_left(ledger, name, pool, shares)
    parties = {}
    for party, share in shares.items():
        slices = [each["slices"][party] for each in clocks.values() if party in each["slices"]]
        totals = {
            figure: sum(each[figure] for each in slices)
            for figure in ("streams", "served", "given_s", "used_s", "stalls")
        }
        parties[party] = {"share": share, **totals, "stall_bits_left": bits_left[party]}
    return {
        "stall_bits": pool.all_stall_bits,
        "stall_bits_left": bits_left[""],
        "stalls": count_stalls(name, notices),
        "caution": max((each["caution"] for each in clocks.values()), default=0),
        "paused": [replica for replica, each in clocks.items() if each["is_paused"]],
        "parties": parties,
    }


def print_reservations(found: Json) -> None:
    stalls = ", ".join(f"{count} {kind}" for kind, count in found["stalls"].items())
    out.print(
        f"Model clock: caution {found['caution']} of {len(ROOMS) - 1}; stalls: {stalls}; "
        f"{found['stall_bits_left']:.0f} of {found['stall_bits']:g} stall_bits left"
    )
    if paused := found["paused"]:
        out.print(
            f"Paused until the stall_bits refill, for every tenant: {', '.join(paused)}.",
            style="red",
        )
    rows = [
        each
        | {
            "reserved_for": party,
            "used": f"{each['used_s'] / each['given_s']:.0%}" if each["given_s"] else None,
            "stall_bits_left": round(each["stall_bits_left"]),
        }
        for party, each in found["parties"].items()
    ]
    columns = "reserved_for", "share", "used", "streams", "served", "stalls", "stall_bits_left"
    print_table(rows, *columns)
