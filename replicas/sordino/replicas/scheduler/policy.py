"""Who runs in a step, and how long the step may be. Prefix matches never advance a request."""

import heapq
import math

from sordino.replicas.scheduler.builder import ScheduleBuilder
from sordino.replicas.scheduler.costs import LEAST_NOISE, StepCosts
from sordino.replicas.scheduler.sequence import SequenceState

_Seqs = list[SequenceState]

TRANSIT_S = 0.03  # a token must be ready this long before the gate looks
_SPARE_SLACK = 0.25  # the part of a stream's slack that work in no hurry may use up
_EFFICIENT_STEP = 6  # times a step's fixed cost: no pace caps steps below this
_GREEDY_STEP = 4  # times that cost, which greedy parties may add to others' unpaced step
_ROW_ALLOWANCE = 2  # times a row's cost, which leaves room for the options that it may have

# In units of a request's `notice_s`:
_LONGEST_STEP = 0.25  # a new arrival waits for the step in progress
_LONGEST_OVERLOADED_STEP = 0.6
_URGENT = 2  # a prompt due this soon may use up all the streams' slack
_LONG_PROMPT = 0.5  # with more work left than this, a prompt could make new arrivals late
_YIELDING = 4  # such a prompt, or one beyond its party's lanes, ranks as due no sooner than this
_GRACE = 10  # how far a prompt that will slip anyway steps back for the others
KEPT_SLACK = 0.5  # that greedy parties and flex work leave each of the others, for the next burst


def fill_unpaced(
    builder: ScheduleBuilder,
    seqs: _Seqs,
    rounds: int,
    *,
    most_s: float = math.inf,
    prompts_first: bool = False,
) -> None:
    """Fill a step by dealing rows round the parties.

    As a rule streams go first, and then the parties' prompts take turns. The first request gets a
    token even if that takes the step past `most_s`.
    """

    def order(seq: SequenceState) -> tuple[int, bool, bool, int, int, int]:
        waited = (rounds - seq.party.last_round + 1) * (weight := seq.party.weight)
        goes_second, is_usual = seq.decoding == prompts_first, seq.request.tier != "priority"
        return seq.standing, goes_second, is_usual, -seq.missed_steps, -waited, -weight

    place = {
        seq: (seq.is_flex, index / party.weight, seq.request.tier != "priority", seq.arrival)
        for party in {seq.party for seq in seqs}
        for index, seq in enumerate(party.seqs)
    }
    chosen = sorted(heapq.nsmallest(builder.rows_left, seqs, key=place.__getitem__), key=order)
    most_s = max(most_s, builder.duration_s + _ROW_ALLOWANCE * chosen[0].row_s(builder.costs))
    limit_s = math.inf
    for seq in chosen:
        if seq.is_greedy and builder.chunks and limit_s == math.inf:
            # Always enough for one row, or a very long context would never get a turn.
            allowed_s = _GREEDY_STEP * builder.costs.step_s + seq.row_s(builder.costs)
            limit_s = builder.duration_s + allowed_s
        builder.add(seq, min(limit_s, most_s))
    # Those left out may hold the very blocks that the chosen are waiting for.
    for seq in seqs:
        if seq.blocks and seq not in builder.chunks and not builder.full:
            builder.add(seq, min(limit_s, most_s))
    builder.add_drafts(most_s)


def fill_paced(builder: ScheduleBuilder, seqs: _Seqs, noise: float, drafts: bool = True) -> None:
    """Fill a step, earliest due first. Requests of each standing get what those before leave."""
    by_standing: tuple[_Seqs, ...] = ([], [], [], [], [])
    for seq in seqs:
        by_standing[seq.standing].append(seq)
    within_share, beyond_share, greedy, greedy_beyond_share, flex = by_standing
    notice_s = min(each.timetable.notice_s for each in {s.request.tier: s for s in seqs}.values())
    step = _PacedStep(builder, within_share + beyond_share, notice_s, noise)
    step.serve(within_share)
    step.leave_slack()
    step.serve(beyond_share)
    step.serve_greedy(greedy + greedy_beyond_share)
    step.fill(flex)
    if drafts:
        step.speculate()


def rank_by_due(
    seqs: _Seqs, costs: StepCosts, now_s: float
) -> tuple[dict[SequenceState, float], bool]:
    """Return the due time by which each request is served, and whether the engine is overloaded."""
    rank = {seq: seq.timetable.promised_s for seq in seqs}
    notice_s = {seq: seq.timetable.notice_s for seq in seqs if not seq.decoding}  # of each prompt
    if not notice_s:
        return rank, False
    overdrawn = {p for p in notice_s if p.timetable.promised_s > p.timetable.due_s + notice_s[p]}
    # Where there are levels, they make the time for a backlog or a long prompt.
    fixed = {prompt for prompt in notice_s if not prompt.timetable.schedule.adapts}
    work_s = {prompt: prompt.prefill_s(costs) for prompt in fixed}
    overdue = set()
    for prompt in fixed - overdrawn:
        # Hurrying a lost cause would make the next prompt late as well, and so on down the queue.
        if now_s + work_s[prompt] > prompt.timetable.due_s:
            rank[prompt] += _GRACE * notice_s[prompt]
        if rank[prompt] < now_s:
            overdue.add(prompt)
    # One party's backlog is its own trouble, unless nobody else is here.
    late_parties = {prompt.request.party for prompt in overdue}
    overloaded = len(late_parties) > 1 or all(seq.request.party in late_parties for seq in seqs)
    yielding = overdrawn
    if not overloaded:
        yielding |= overdue | {p for p in fixed if work_s[p] > _LONG_PROMPT * notice_s[p]}
    for prompt in yielding:
        rank[prompt] = max(rank[prompt], now_s + _YIELDING * notice_s[prompt])
    return rank, overloaded


def longest_step_s(notice_s: float, costs: StepCosts, overloaded: bool = False) -> float:
    """Return how long a step may last, given that a new arrival has to wait for it."""
    longest = _LONGEST_OVERLOADED_STEP if overloaded else _LONGEST_STEP
    return max(notice_s * longest, costs.step_s * _EFFICIENT_STEP)


class _PacedStep:
    """A paced step while it is filled, with the limits that its streams set on its length."""

    def __init__(
        self, builder: ScheduleBuilder, seqs: _Seqs, notice_s: float, noise: float
    ) -> None:
        self._builder, self._noise = builder, noise
        self._rank, self._overloaded = rank_by_due(seqs, builder.costs, builder.now_s)
        self._cap_s = longest_step_s(notice_s, builder.costs, self._overloaded)
        self._cap_s *= LEAST_NOISE / noise
        # How long the step may be for urgent work, and for work that can wait.
        self._limit_s = self._relaxed_limit_s = self._cap_s
        self._stream_limit_s = math.inf  # binds only streams beyond their share

    def serve(self, seqs: _Seqs) -> None:
        """Add these requests in order of due time, as far as the step's limits allow."""
        if not seqs:
            return
        builder = self._builder
        seqs.sort(key=lambda seq: (self._rank[seq], seq.timetable.promised_s))
        for seq in seqs:
            if seq.decoding:
                self._protect(seq)
        # A stream that cannot sit out this step and wait for the next goes before any prompt.
        horizon_s = 2 * self._cap_s
        for seq in seqs:
            if seq.decoding and self._time_left_s(seq) < horizon_s:
                builder.add(seq, self._stream_limit_s)
        for seq in seqs:
            if seq in builder.chunks:
                continue
            was_decoding = seq.decoding
            urgent = was_decoding or self._is_urgent(seq, self._rank[seq])
            chunk = builder.add(seq, self._limit_s if urgent else self._relaxed_limit_s)
            if chunk and chunk.samples and not was_decoding:
                self._finish_in_time(seq)

    def leave_slack(self) -> None:
        """Keep whatever is added from here on from eating into the slack of those served so far."""
        self._limit_s = self._stream_limit_s = self._relaxed_limit_s

    def serve_greedy(self, seqs: _Seqs) -> None:
        """Serve the lightest party first, and only while all the others have slack to spare."""
        if not seqs:
            return
        limit_s = self._spare_limit_s()
        for seq in sorted(seqs, key=lambda s: (s.standing, s.party.greed, s.timetable.promised_s)):
            if not self._add_in_turn(seq, limit_s):
                return

    def fill(self, flex: _Seqs) -> None:
        """Add flex work. It lengthens a step only while all the others have slack to spare."""
        if not flex:
            return
        spare_limit_s = self._spare_limit_s()
        urgent = {seq for seq in flex if self._is_urgent(seq, seq.timetable.promised_s)}
        # Streams finish before new prompts start, so that a backlog shows in first tokens.
        for seq in sorted(
            flex, key=lambda s: (s not in urgent, not s.decoding, s.timetable.promised_s)
        ):
            limit_s = self._relaxed_limit_s if seq in urgent else spare_limit_s
            if not self._add_in_turn(seq, limit_s):
                return

    def speculate(self) -> None:
        self._builder.add_drafts(self._relaxed_limit_s)

    def _spare_limit_s(self) -> float:
        """Return how long the step may be for work that must leave the others their slack."""
        kept_s = (s.timetable.promised_s - KEPT_SLACK * s.timetable.notice_s for s in self._rank)
        spare_s = (min(kept_s, default=math.inf) - self._builder.now_s) * _SPARE_SLACK
        return min(self._relaxed_limit_s, spare_s)

    def _add_in_turn(self, seq: SequenceState, limit_s: float) -> bool:
        """Add what fits of a request. Return whether those after it may still try."""
        builder = self._builder
        is_added = builder.add(seq, limit_s) is not None
        return is_added or not (builder.chunks and (seq.blocks or builder.full))

    def _is_urgent(self, seq: SequenceState, due_s: float) -> bool:
        return due_s - self._builder.now_s < _URGENT * seq.timetable.notice_s

    def _time_left_s(self, seq: SequenceState) -> float:
        return (seq.timetable.promised_s - self._builder.now_s - TRANSIT_S) / self._noise

    def _protect(self, stream: SequenceState) -> None:
        """Shorten the step so that this stream's next token is in time."""
        # Under overload, short steps for streams that have already slipped deepen the backlog.
        if self._overloaded and stream.timetable.slipped:
            return
        if stream.timetable.promised_s - self._builder.now_s > self._builder.costs.step_s:
            time_left_s = self._time_left_s(stream)
            self._limit_s = min(self._limit_s, time_left_s)
            self._relaxed_limit_s = min(
                self._relaxed_limit_s, time_left_s * self._noise * _SPARE_SLACK
            )

    def _finish_in_time(self, prompt: SequenceState) -> None:
        """Shorten the step so that the first token of a prompt that ends in it is in time."""
        if prompt.timetable.due_s - self._builder.now_s > self._builder.duration_s:
            self._limit_s = min(self._limit_s, self._time_left_s(prompt))
            self._relaxed_limit_s = min(self._relaxed_limit_s, self._limit_s)
