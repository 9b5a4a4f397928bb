"""Reads an operator's record of requests."""

import random
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import cast, get_args

from sordino.app.planning.runs import Arrival
from sordino.app.protocol.csv_input import Row, read_table
from sordino.app.protocol.errors import SetupError
from sordino.metering.bound.schedule import Tier

_NEEDED = ("arrival_s", "prompt_tokens", "output_tokens")
_CACHED = ("cached_tokens", "reused_tokens")  # two names for one column
_KNOWN = (*_NEEDED, "tenant", "service_tier", "session", *_CACHED)

_FINEST_TICK_S = 0.05  # times that are rounded more finely than this are good enough
_LEAST_SHARED_TIMES = 10  # fewer are taken for real bursts
_TICK_TOLERANCE = 0.05


def read_trace(
    path: Path,
    tenants: int,
    *,
    keep_times: bool = False,
    warn: Callable[[str], None] = lambda _: None,
) -> list[Arrival]:
    """Read a trace in order of time. Rows that name no tenant are dealt among `tenants`.

    Times that were rounded to a coarse tick are spread over it, unless `keep_times` is set.
    `warn` is told of that, and of columns that mean nothing here.
    """

    def parse(row: Row) -> Arrival:
        columns.update(row.cells)
        return _arrival(row)

    columns: set[str] = set()
    trace = sorted(_dealt(read_table(path, _NEEDED, parse), tenants), key=lambda each: each.at_s)
    if not trace or trace[0].at_s == trace[-1].at_s:
        raise SetupError(f"{path}: needs requests at two different times, at least.")
    if columns.issuperset(_CACHED):
        raise SetupError(f"{path}: {' and '.join(_CACHED)} mean the same, so keep only one.")
    if unknown := sorted(columns.difference(_KNOWN, [""])):
        warn(
            f"{path}: these columns are ignored: {', '.join(map(repr, unknown))}. "
            f"A trace can have {', '.join(_KNOWN)}."
        )
    if not keep_times and (tick_s := _tick_s(trace)):
        warn(
            f"{path}: its times fall on ticks {tick_s:.3g} s apart, so each tick's requests are "
            "spread over it at random. If they really came at once, add --keep-times."
        )
        trace = _spread(trace, tick_s)
    return _with_turns(trace)


def _arrival(row: Row) -> Arrival:
    at_s = row.number("arrival_s", below=1e11)  # Unix times will do, in seconds
    prompt_tokens, cached_tokens = max(1, row.count("prompt_tokens")), 0
    if column := next(filter(row.cells.get, _CACHED), None):
        cached_tokens = row.count(column)
    if cached_tokens > prompt_tokens:
        raise ValueError(f"line {row.line}: {column} is above prompt_tokens, which must include it")
    tier = row.choice("service_tier", ("", "auto", *get_args(Tier)))
    return Arrival(
        at_s=at_s,
        prompt_tokens=prompt_tokens,
        output_tokens=max(1, row.count("output_tokens")),
        tenant=unicodedata.normalize("NFC", row.cells.get("tenant", "")),
        tier="default" if tier in ("", "auto") else cast(Tier, tier),
        cached_tokens=min(cached_tokens, prompt_tokens - 1),  # the last is always computed
        session=row.cells.get("session", ""),
    )


def _dealt(trace: Sequence[Arrival], tenants: int) -> list[Arrival]:
    """Give a tenant to each request that has none. A session stays with one."""

    def draw() -> str:
        return f"tenant-{deal.randrange(tenants) + 1}"

    deal, of_session = random.Random(0), defaultdict[str, str](draw)
    return [
        each._replace(tenant=each.tenant or (of_session[each.session] if each.session else draw()))
        for each in trace
    ]


def _tick_s(trace: Sequence[Arrival]) -> float | None:
    """Return the tick to which a trace's times were rounded, if that makes false bursts."""
    counts = Counter(each.at_s for each in trace)
    if sum(count > 1 for count in counts.values()) < _LEAST_SHARED_TIMES:
        return None
    gaps_s = [later - earlier for earlier, later in pairwise(counts)]
    shortest_s = min(gaps_s)
    tick_s = median(gap_s for gap_s in gaps_s if gap_s < 1.5 * shortest_s)
    on_ticks = all(abs(s / tick_s - round(s / tick_s)) < _TICK_TOLERANCE for s in gaps_s)
    return tick_s if on_ticks and tick_s >= _FINEST_TICK_S else None


def _spread(trace: Sequence[Arrival], tick_s: float) -> list[Arrival]:
    """Move each request to a random time within its tick, and keep their order."""
    draw = random.Random(0)
    times_s = sorted(each.at_s + draw.uniform(0, tick_s) for each in trace)
    return [each._replace(at_s=at_s) for each, at_s in zip(trace, times_s, strict=True)]


def _with_turns(trace: Sequence[Arrival]) -> list[Arrival]:
    turns: Counter[tuple[str, str]] = Counter()
    numbered = []
    for each in trace:
        numbered.append(each._replace(turn=turns[each.tenant, each.session]))
        turns[each.tenant, each.session] += bool(each.session)
    return numbered
