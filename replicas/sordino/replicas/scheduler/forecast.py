"""The lowest level at which a replica could keep all its due times, with the work that it has.

For each level it adds up the work that falls due as time goes on, and checks that it never
outgrows the time. Requests yet to come are due later than a rise takes, so they need no guess.

Heavy parties may raise that level only so far. If they need more, they are greedy, and get only
what the others leave.
"""

import math
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from sordino.replicas.protocol.deadlines import Load
from sordino.replicas.protocol.request import EngineRequest
from sordino.replicas.scheduler.costs import LEAST_NOISE
from sordino.replicas.scheduler.timetable import Timetable
from sordino.replicas.scheduler.usage import Ranking

LOAD_EVERY_S = 0.05
SLOWEST_SERVING = 9  # the levels above it refuse requests
FLEX_LEVEL = 3  # the most that flex work may ask for, or else one more than the rest needs

_USABLE = 0.9  # of the engine's time
_GUARD_S = 0.08  # for transit, and the step in progress
_NOISY_GAPS = 4  # of slack that a stream keeps in hand, for each unit of noise above the least
_LEAST_ANSWER = 16  # tokens
_LEAST_HORIZON_S = 0.3  # no rise comes soon enough for what is due before this
_FLEX_SOON_S = 2
_MOST_FLEX_LEVEL = SLOWEST_SERVING - 1


class Pending(NamedTuple):
    request: EngineRequest
    timetable: Timetable
    context_tokens: int
    generated: int
    prompt_s: float  # that is left
    row_s: float  # what each token of its answer adds to a step


class Capacity(NamedTuple):
    step_s: float
    max_rows: int
    answer_tokens: float
    noise: float = LEAST_NOISE
    pauses_streams: bool = True  # else those that are far ahead take their rows too


class TypicalAnswer:
    """Nobody knows when an answer will end, so each is taken to have a typical one ahead of it."""

    def __init__(self) -> None:
        self.tokens = 64.0

    def note(self, tokens: int) -> None:
        self.tokens += (max(tokens, _LEAST_ANSWER) - self.tokens) / 32


class _Verdict(NamedTuple):
    level: int
    others_need: int  # the level that would do without the greedy
    greedy: tuple[str, ...] = ()  # heaviest first


def forecast(
    pending: Sequence[Pending], ranking: Ranking, capacity: Capacity, now: float
) -> tuple[Load, tuple[str, ...]]:
    """Returns the load, and the parties that need more than their share of the level gives them."""
    chats = [each for each in pending if each.request.tier != "flex"]
    outlook = _Outlook(chats, capacity, now)
    if outlook.keeps_up(0):
        verdict = _Verdict(0, 0)
    elif (deadlines := chats[-1].timetable.deadlines).adapts:
        verdict = _shared_level(outlook, ranking, deadlines.pool_gap_at)
    else:
        verdict = _Verdict(0, 0, ranking.very_heavy)
    # Flex work gives way, so it never counts as busy, and asks for a level only as a last resort.
    soon = [p for p in pending if p.request.tier == "flex" and p.timetable.due < now + _FLEX_SOON_S]
    need, most = verdict.level, min(max(FLEX_LEVEL, verdict.others_need + 1), _MOST_FLEX_LEVEL)
    if soon and most > need:
        need = max(need, _Outlook(chats + soon, capacity, now).lowest_level(most))
    return Load(need, _busy_s(chats, capacity)), verdict.greedy


def _busy_s(pending: Sequence[Pending], capacity: Capacity) -> float:
    if not pending:
        return 0
    timetable = pending[-1].timetable
    steps = timetable.deadlines.first_at(timetable.level) / timetable.gap_s
    return sum(each.prompt_s + each.row_s * min(steps, capacity.answer_tokens) for each in pending)


def _shared_level(
    outlook: "_Outlook", ranking: Ranking, gap_at: Callable[[int], float]
) -> _Verdict:
    """Finds the level that all need, unless heavy parties may not ask for so much."""
    need = outlook.lowest_level()
    verdict = _Verdict(need, need)

    def level_within(gap: float) -> int:
        return max(level for level in range(need + 1) if gap_at(level) <= gap)

    # Of the groups that may ask for the same level, the largest has the most effect.
    groups = {level_within(group.stretch): group for group in ranking.heavy}
    for least_allowed, group in groups.items():
        if least_allowed >= verdict.level:
            continue
        if not outlook.keeps_up(verdict.level - 1, without=(names := frozenset(group.names))):
            continue
        others_need = outlook.lowest_level(verdict.level - 1, without=names)
        allowed = max(others_need, level_within(group.widest_gap(gap_at(others_need))))
        if allowed < verdict.level:
            verdict = _Verdict(allowed, others_need, group.names)
    if verdict.level > SLOWEST_SERVING and ranking.dominant:
        return _Verdict(SLOWEST_SERVING, SLOWEST_SERVING, ranking.dominant)
    return verdict


class _Row(NamedTuple):
    """One request, as it would stand at some level."""

    due_s: float  # from now, less a guard
    gap_s: float
    prompt_s: float
    row_s: float
    party: str


class _Outlook:
    """Answers whether a replica would keep up, at any level and without any of its parties."""

    def __init__(self, pending: Sequence[Pending], capacity: Capacity, now: float) -> None:
        # In a rollout, requests with levels may run beside those at a fixed pace, which none helps.
        self._pending = [each for each in pending if each.timetable.deadlines.adapts] or pending
        self._capacity, self._now = capacity, now
        self._rows: dict[int, list[_Row]] = {}  # by level

    def lowest_level(self, most: int = 2**16, without: Container[str] = ()) -> int:
        ladders = (each.timetable.deadlines.levels for each in self._pending)
        fits, fails = min(max(map(len, ladders), default=1) - 1, most), -1
        while fits - fails > 1:
            level = (fits + fails) // 2 if fails >= 0 else 0  # most of the time, 0 will do
            if self.keeps_up(level, without):
                fits = level
            else:
                fails = level
        return fits

    def keeps_up(self, level: int, without: Container[str] = ()) -> bool:
        if level not in self._rows:
            self._rows[level] = [self._row(each, level) for each in self._pending]
        rows = [row for row in self._rows[level] if row.party not in without]
        if any(row.due_s < 0 and row.prompt_s for row in rows):
            return False
        return not rows or _has_time(rows, self._capacity)

    def _row(self, each: Pending, level: int) -> _Row:
        gap_s = each.timetable.deadlines.gap_at(level, each.context_tokens)
        guard_s = _GUARD_S + (self._capacity.noise - LEAST_NOISE) * _NOISY_GAPS * gap_s
        due_s = _due(each, level, gap_s, self._now) - self._now - guard_s
        return _Row(due_s, gap_s, each.prompt_s, each.row_s, each.request.party)


def _has_time(rows: Sequence[_Row], capacity: Capacity) -> bool:
    # When, the work that falls due at once, the part of the engine that rows take from then on,
    # and the change in the number of streams.
    events = [(_LEAST_HORIZON_S, 0.0, 0.0, 0)]
    shortest_gap_s = min(row.gap_s for row in rows)
    first_s = math.inf if capacity.pauses_streams else min(row.due_s for row in rows)
    for due_s, gap_s, prompt_s, row_s, _ in rows:
        due_s, rate = max(0, due_s if prompt_s else min(due_s, first_s)), row_s / gap_s
        events.append((due_s, prompt_s, rate, 1))
        events.append((due_s + capacity.answer_tokens * gap_s, 0, -rate, -1))
    events.sort()
    last_s = work_s = rows_rate = 0.0
    streams = 0
    for at_s, prompt_s, rate, more in events:
        passes = streams and max(1, streams / capacity.max_rows)
        work_s += (at_s - last_s) * (rows_rate + passes * capacity.step_s / shortest_gap_s)
        work_s += prompt_s
        if work_s > _USABLE * at_s and (prompt_s or at_s >= _LEAST_HORIZON_S):
            return False
        last_s, rows_rate, streams = at_s, rows_rate + rate, streams + more
    return True


def _due(each: Pending, level: int, gap_s: float, now: float) -> float:
    timetable = each.timetable
    first_due = timetable.first_due_at(level)
    if each.prompt_s and each.generated:  # it is resumed, and late through no fault of the level's
        return max(timetable.due, now + timetable.deadlines.first_at(level) + 2 * each.prompt_s)
    if each.prompt_s:
        return first_due + timetable.promised - timetable.due
    put_off_s = (
        first_due - timetable.first_due if timetable.first_due > now + _LEAST_HORIZON_S else 0
    )
    return min(first_due + each.generated * gap_s, timetable.due + max(0, put_off_s))
