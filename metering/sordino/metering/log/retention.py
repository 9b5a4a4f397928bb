"""Which records leave the log, and when.

Past `max_records`, the largest party loses the oldest record of its longest chain. A party is a
tenant of the config, all the tenants of one template, the operator, or the flags together with the
calls that named no tenant. So a chain is sure of a share that nobody's traffic changes, and may use
whatever room the others leave. A signed gap takes the place of what is removed, so that the
operator's chain still shows any other loss.
"""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from sordino.evidence.records import GAP, BrokenLogError, Record, authentic, line_hash
from sordino.metering.log.keyring import LogKey
from sordino.metering.log.records import signed_line
from sordino.metering.store import Scripts


@dataclass(frozen=True)
class Retention:
    retain_s: float
    max_records: int


class Share(NamedTuple):
    """What the log is sure to have of one tenant's chain."""

    holder: int  # of its name
    total: int  # of its records so far, kept or not
    records: int  # the size of its share
    beyond_seq: int  # this record and all before it are kept only while there is room
    oldest_ms: int  # records before this time may have gone


class _Doomed(NamedTuple):
    id: str
    line: str
    gaps: str  # the lines that stand before it
    next_id: str
    next_gaps: str


async def trim(scripts: Scripts, key: LogKey, retention: Retention) -> None:
    """Remove what is past retention. Any number of Meters may do so at once."""
    limits = {"retain_ms": round(1000 * retention.retain_s), "max_records": retention.max_records}
    while True:
        is_done, removals, count, found = await scripts.run("room", {"step": "choose"} | limits)
        if count:
            doomed = [_Doomed._make(each) for each in found]
            removal = {"ids": [each.id for each in doomed], "gaps": _gaps_for(doomed, key)}
            grounds = {"removals": removals, "doomed": count}
            await scripts.run("room", {"step": "remove"} | removal | grounds)
        elif is_done:
            return


def seq_of(entry_id: str) -> int:
    return int(entry_id.partition("-")[2])


def _gaps_for(doomed: Iterable[_Doomed], key: LogKey) -> dict[str, str]:
    """Sign the gaps that each following entry is to have, by its id."""
    gaps: dict[str, list[Record | str]] = {}
    for each in sorted(doomed, key=lambda each: seq_of(each.id)):
        before = gaps.pop(each.id, None) or _read_gaps(each.gaps, key)
        gaps[each.next_id] = _joined([*before, _gap_of(each), *_read_gaps(each.next_gaps, key)])
    return {
        entry_id: "\n".join(gap if isinstance(gap, str) else signed_line(gap, key) for gap in run)
        for entry_id, run in gaps.items()
    }


def _gap_of(entry: _Doomed) -> Record:
    previous, seq = "", seq_of(entry.id)
    with suppress(ValueError, LookupError, TypeError):  # a damaged line leaves the chain broken
        previous = json.loads(entry.line)["previous"]
    ends = {"previous": previous, "last_seq": seq, "last_sha256": line_hash(entry.line)}
    return {"event": GAP, "tenant": None, "seq": seq} | ends


def _read_gaps(text: str, key: LogKey) -> list[Record | str]:
    """Parse the gaps that this key signed. Any other stays a line, and is never signed anew."""

    def read(line: str) -> Record | str:
        with suppress(BrokenLogError):
            if (gap := authentic(line, {key.id: key.public_key}))["event"] == GAP:
                return {name: value for name, value in gap.items() if name != "signature"}
        return line

    return [read(line) for line in text.splitlines()]


def _joined(gaps: Sequence[Record | str]) -> list[Record | str]:
    """Make one gap of any that follow each other in the chain."""
    joined = [gaps[0]]
    for gap in gaps[1:]:
        last = joined[-1]
        if isinstance(last, str) or isinstance(gap, str) or gap["previous"] != last["last_sha256"]:
            joined.append(gap)
        else:
            joined[-1] = last | {"last_seq": gap["last_seq"], "last_sha256": gap["last_sha256"]}
    return joined
