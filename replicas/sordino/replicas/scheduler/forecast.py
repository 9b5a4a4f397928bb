"""The lowest level at which a replica could keep all its due times, with the work that it has.

For each level it adds up the work that falls due as time goes on, and checks that it never
outgrows the time. Requests yet to come are due later than a rise takes, so they need no guess.

Heavy parties may raise that level only so far. If they need more, they are greedy, and get only
what the others leave.
"""

import math
from collections.abc import Container, Sequence
from typing import NamedTuple

from sordino.metering.bound.schedule import LEVELS, SLOWEST_SERVING
from sordino.replicas.protocol.deadlines import Load
from sordino.replicas.scheduler.costs import LEAST_NOISE
from sordino.replicas.scheduler.sequence import SequenceState
from sordino.replicas.scheduler.usage import Ranking

LOAD_EVERY_S = 0.03
FLEX_LEVEL = 3  # the most that flex work may ask for, or else one more than the rest needs

_USABLE = 0.97  # of the engine's time
_GUARD_S = 0.05  # for transit, and the step in progress
_NOISY_STEPS = 2  # of slack that a request keeps in hand, for each unit of noise above the least
_LEAST_ANSWER_TOKENS = 16
_LEAST_HORIZON_S = 0.15  # no rise comes soon enough for what is due before this
_NEAR_PART = 0.25  # of a typical answer. A later rise can make the time for the rest of it
_FLEX_SOON_S = 2
_MOST_FLEX_LEVEL = SLOWEST_SERVING - 1


class Pending(NamedTuple):
    """The engine time that one request still needs."""

    seq: SequenceState
    prompt_s: float  # that is left
    row_s: float  # what each token of its answer adds to a step
    has_context: bool = True  # its tokens so far widen its gap


class Capacity(NamedTuple):
    """What the forecast needs to know of the engine."""

    step_s: float
    max_rows: int
    answer_tokens: float
    noise: float = LEAST_NOISE
    pauses_streams: bool = True  # else those that are far ahead take their rows too


class TypicalAnswer:
    """A running mean of the answers' lengths.

    Nobody knows when an answer will end, so each is taken to have a typical one ahead of it.
    """

    def __init__(self) -> None:
        self.tokens = 64.0

    def note(self, tokens: int) -> None:
        self.tokens += (max(tokens, _LEAST_ANSWER_TOKENS) - self.tokens) / 32


class _Verdict(NamedTuple):
    level: int
    others_need: int  # the level that would do without the greedy
    greedy: tuple[str, ...] = ()  # heaviest first


def forecast(
    pending: Sequence[Pending], ranking: Ranking, capacity: Capacity, now_s: float
) -> tuple[Load, tuple[str, ...]]:
    """Return the load, and the parties that need more than their share of the level gives them."""
    chats = [each for each in pending if not each.seq.is_flex]
    verdict = _verdict_on(chats, ranking, capacity, now_s)
    # Flex work gives way, so it never counts as busy, and asks for a level only as a last resort.
    soon_s = now_s + _FLEX_SOON_S
    soon = [each for each in pending if each.seq.is_flex and each.seq.timetable.due_s < soon_s]
    need, most = verdict.level, min(max(FLEX_LEVEL, verdict.others_need + 1), _MOST_FLEX_LEVEL)
    if soon and most > need:
        need = max(need, _Outlook(chats + soon, capacity, now_s).lowest_level(most))
    need_now = _need_now(chats + soon, need, capacity, now_s)
    if (greedy := verdict.greedy) and _is_clearing_an_overload(chats, need, capacity, now_s):
        greedy = ()
    elif greedy and need == verdict.level:  # a rise goes one level further than is asked
        need_now = min(need_now, max(verdict.others_need, need - 1, 1))
    return Load(need, _busy_s(chats, capacity), need_now), greedy


def _is_clearing_an_overload(
    chats: Sequence[Pending], level: int, capacity: Capacity, now_s: float
) -> bool:
    """Say whether the pool was refusing requests, and those that it took can all be in time.

    The parties that still have some look heavy then, but serving them last would make them slip.
    """
    if all(each.seq.timetable.deadlines.level <= SLOWEST_SERVING for each in chats):
        return False
    return _Outlook(chats, capacity, now_s, keeps_time=True).keeps_up(level)


def _need_now(pending: Sequence[Pending], need: int, capacity: Capacity, now_s: float) -> int:
    """Return the lowest level that would do if each request kept the time that it has been given.

    That only matters from the level to which the pool will next come down, so it looks no lower.
    """
    if not need:
        return 0
    lowest = max(0, max(each.seq.timetable.level for each in pending) - 1)
    capacity = capacity._replace(answer_tokens=_NEAR_PART * capacity.answer_tokens)
    outlook = _Outlook(pending, capacity, now_s, keeps_time=True)
    return next((level for level in range(lowest, need) if outlook.keeps_up(level)), need)


def _verdict_on(
    chats: Sequence[Pending], ranking: Ranking, capacity: Capacity, now_s: float
) -> _Verdict:
    """Choose the level for all but flex work, and the parties that must give way at it."""
    adapts = bool(chats) and chats[-1].seq.timetable.schedule.adapts
    if not (adapts or ranking.very_heavy):  # then nothing hangs on whether it keeps up
        return _Verdict(0, 0)
    outlook = _Outlook(chats, capacity, now_s)
    if outlook.keeps_up(0):
        return _Verdict(0, 0)
    return _shared_level(outlook, ranking) if adapts else _Verdict(0, 0, ranking.very_heavy)


def _busy_s(pending: Sequence[Pending], capacity: Capacity) -> float:
    """Estimate the work that a new request would compete with until its first token."""
    if not pending:
        return 0
    timetable = pending[-1].seq.timetable
    steps = timetable.schedule.first_s(timetable.level) / timetable.gap_s
    tokens = min(steps, capacity.answer_tokens)
    return sum(each.prompt_s + each.row_s * tokens for each in pending)


def _shared_level(outlook: "_Outlook", ranking: Ranking) -> _Verdict:
    """Find the level that all need, unless heavy parties may not ask for so much."""
    need = outlook.lowest_level()
    verdict = _Verdict(need, need)

    def level_within(gap: float) -> int:
        return max(level for level in range(need + 1) if LEVELS[level].gap <= gap)

    # Of the groups that may ask for the same level, the largest has the most effect.
    groups = {level_within(group.stretch): group for group in ranking.heavy}
    for least_allowed, group in groups.items():
        if least_allowed >= verdict.level:
            continue
        if not outlook.keeps_up(verdict.level - 1, without=(names := frozenset(group.names))):
            continue
        others_need = outlook.lowest_level(verdict.level - 1, without=names)
        allowed = max(others_need, level_within(group.widest_gap(LEVELS[others_need].gap)))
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
    """Whether a replica would keep up, at any level and without any of its parties."""

    def __init__(
        self, pending: Sequence[Pending], capacity: Capacity, now_s: float, keeps_time: bool = False
    ) -> None:
        """With `keeps_time`, no level brings forward a due time that a request already has."""
        # In a rollout, requests with levels may run beside those at a fixed pace, which none helps.
        adapting = [each for each in pending if each.seq.timetable.schedule.adapts]
        self._pending = adapting or pending
        self._top_level = len(LEVELS) - 1 if adapting else 0
        self._capacity, self._now_s, self._keeps_time = capacity, now_s, keeps_time
        self._guard_s = _GUARD_S + (capacity.noise - LEAST_NOISE) * _NOISY_STEPS * capacity.step_s
        self._rows: dict[int, list[_Row]] = {}  # by level

    def lowest_level(self, most: int = len(LEVELS), without: Container[str] = ()) -> int:
        """Return the lowest level at which it keeps up, or `most` if no lower one will do."""
        fits, fails = min(self._top_level, most), -1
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
        rows = self._rows[level]
        if without:
            rows = [row for row in rows if row.party not in without]
        if any(row.due_s < 0 and row.prompt_s for row in rows):
            return False
        return not rows or _has_time(rows, self._capacity)

    def _row(self, each: Pending, level: int) -> _Row:
        seq, timetable = each.seq, each.seq.timetable
        gap_s = timetable.schedule.gap_s(len(seq.tokens) if each.has_context else 0, level)
        due_s = _due_s(each, level, gap_s, self._now_s)
        if self._keeps_time:
            due_s = max(due_s, timetable.promised_s if each.prompt_s else timetable.due_s)
        return _Row(
            due_s - self._now_s - self._guard_s, gap_s, each.prompt_s, each.row_s, seq.party.name
        )


def _has_time(rows: Sequence[_Row], capacity: Capacity) -> bool:
    """Say whether the work that falls due never outgrows the time that there is for it."""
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
    max_rows, pass_rate = capacity.max_rows, capacity.step_s / shortest_gap_s
    for at_s, prompt_s, rate, more in events:
        passes = streams / max_rows if streams > max_rows else min(streams, 1)
        work_s += (at_s - last_s) * (rows_rate + passes * pass_rate) + prompt_s
        if work_s > _USABLE * at_s and (prompt_s or at_s >= _LEAST_HORIZON_S):
            return False
        last_s, rows_rate, streams = at_s, rows_rate + rate, streams + more
    return True


def _due_s(each: Pending, level: int, gap_s: float, now_s: float) -> float:
    """Return when a request's next token would be due at that level."""
    timetable, generated = each.seq.timetable, each.seq.generated
    if each.prompt_s and generated:  # it is resumed, and late through no fault of the level's
        return max(timetable.due_s, now_s + timetable.schedule.first_s(level) + 2 * each.prompt_s)
    first_due_s = timetable.first_due_at(level)
    if each.prompt_s:
        return first_due_s + timetable.promised_s - timetable.due_s
    latest_s = timetable.due_s
    if timetable.first_due_s > now_s + _LEAST_HORIZON_S:  # a rise would come in time to put it off
        latest_s += max(0, first_due_s - timetable.first_due_s)
    return min(first_due_s + generated * gap_s, latest_s)
