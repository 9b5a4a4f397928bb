"""Lets requests into a server that takes them in order of arrival. Times are arguments.

Such a server cannot be told to pause a stream or a prompt. So a prompt waits here until every
stream has the slack to sit through it, and a long one goes in slices: each is a call for one token
that leaves more of the prompt in the server's cache. A request beyond its party's share can
still be pre-empted: its call is closed, and it waits here to be taken up again.
"""

import math
from collections import Counter
from typing import NamedTuple

from sordino.replicas.protocol.deadlines import Load
from sordino.replicas.protocol.request import EngineRequest
from sordino.replicas.scheduler.costs import Work
from sordino.replicas.scheduler.forecast import FLEX_LEVEL, Capacity, Pending
from sordino.replicas.scheduler.observed_costs import ObservedCosts
from sordino.replicas.scheduler.policy import KEPT_SLACK, TRANSIT_S, longest_step_s, rank_by_due
from sordino.replicas.scheduler.prompt_clock import charge_prompt
from sordino.replicas.scheduler.request_table import FORECAST_STANDS_S, RequestTable
from sordino.replicas.scheduler.sequence import SequenceState, Standing
from sordino.replicas.scheduler.server_room import ServerRoom

_STEPS_AHEAD = 2  # of unpaced prompts, so that the server never waits for the next
_UNPACED_SLICE_STEPS = 4
_RELAXED_SLACK = 0.5  # the part of the streams' slack that work in no hurry may use up
_OVERDUE = 1.5  # times the worst that a part was expected to take
_URGENT = 2  # times a request's `notice_s`
_SPARE_ROWS_GAP = 0.85  # rows beyond a share may lengthen a step to this part of the gap
# A greedy party's rows may start while a step is within the first part of the gap, and are
# pre-empted once it passes the second. The rest of the gap is for the others' prompts.
_GREEDY_ROWS_GAP, _MOST_GREEDY_ROWS_GAP = 0.6, 0.75


class ServerLimits(NamedTuple):
    max_rows: int
    max_step_tokens: int
    kv_cache_tokens: float = math.inf
    block_tokens: int = 0  # of its prefix cache. With 0, prompts go whole


class _Part(NamedTuple):
    end: int
    seconds: float
    sent_at: float


class ServerQueue(RequestTable):
    def __init__(self, limits: ServerLimits) -> None:
        super().__init__()
        self.limits, self.estimate = limits, ObservedCosts()
        self.waiting: dict[SequenceState, None] = {}  # for their first part, or their next
        self.placed: dict[SequenceState, None] = {}  # each has a row, from its first part on
        self.preempted: dict[SequenceState, None] = {}  # whose calls have yet to be closed
        self._maybe_cached: dict[SequenceState, int] = {}  # tokens computed before pre-emption
        self._parts: dict[SequenceState, _Part] = {}  # that the server is computing
        self._streams: dict[SequenceState, None] = {}
        self._turns, self._abandoned_s = 0, 0.0
        # Of the latest request that was not flex: its gap now, and at the level for flex work.
        self._chat_gap_s = self._flex_level_gap_s = math.inf

    @property
    def needs_looks(self) -> bool:
        """Whether `release` may have anything to do: to let a request in, or to pre-empt one."""
        return bool(self.waiting) or len(self.sharing_parties()) > 1

    @property
    def busy_s(self) -> float:
        return sum(part.seconds for part in self._parts.values())

    @property
    def most_silence_s(self) -> float:
        """Its cache may have lost any part's beginning, and it may finish one whose caller left."""
        return self._abandoned_s + sum(self._cold_s(part) for part in self._parts.values())

    def add(self, request: EngineRequest, now: float) -> SequenceState:
        self.waiting[seq := self.insert(request, now, self._turns)] = None
        if (due := request.deadlines) and not request.produced:
            block = self.limits.block_tokens or 1
            seq.computed = min(due.cached_tokens, len(seq.tokens) - 1) // block * block
            seq.timetable.aim_early(seq.computed)
        charge_prompt(seq, seq.pending, now)
        self.catch_up(seq)
        return seq

    def release(self, now: float) -> list[tuple[SequenceState, int]]:
        """What to send now: each request, and where its part ends. The last part is all of it.

        It may also add to `preempted`.
        """
        released, room = [], self._room()
        if not (self._parts or self._streams):
            self.estimate.restart(now)
        self._mark_shares(room, now)
        self._preempt_for_time(room, now)
        self._preempt_misses(room, now)
        is_full = False  # then nobody may overtake, but those who have room must go on to free it
        for seq in self._in_order(room, now):
            if seq in self.preempted:
                continue
            if seq not in self.placed:
                if seq.has_yielded:  # its prefix has had time to be evicted
                    self._start_over(seq)
                if not self._may_start(seq, room):
                    continue
                if is_full := is_full or not self._make_room(seq, room, now):
                    continue
            if not (end := self._next_end(seq, now)):
                break
            if seq.is_greedy and not (end := self._greedy_end(seq, end)):
                continue
            if seq not in self.placed:
                room.take(seq)
                self._turns = seq.party.last_turn = self._turns + 1
            del self.waiting[seq]
            self.placed[seq], self._parts[seq] = None, _Part(end, self._part_s(seq, end), now)
            self.accrue(seq, self._parts[seq].seconds, now)
            released.append((seq, end))
        return released

    def requeue(self, seq: SequenceState) -> None:
        """Lets a pre-empted request wait for room again, now that its call is closed."""
        del self.preempted[seq]
        self._start_over(seq)
        self.waiting[seq] = None

    def part_done(self, seq: SequenceState, now: float) -> None:
        """A slice is in the cache, or the answer has begun."""
        if seq in self.preempted:
            return
        end, start, self._abandoned_s = self._parts.pop(seq).end, seq.computed, 0.0
        # Beside streams, their tokens count the passes.
        passes = 0 if self._streams else math.ceil((end - start) / self.limits.max_step_tokens)
        self.estimate.note(Work.of([(start, end - start, 1)], passes))
        seq.computed, seq.charged_tokens = end, len(seq.tokens) - end
        (self.waiting if seq.pending else self._streams)[seq] = None
        if start < self._maybe_cached.get(seq, 0):  # then its time says nothing of the costs
            self.estimate.restart(now)
        elif not self._parts or now - min(p.sent_at for p in self._parts.values()) < self._step_s():
            self.estimate.settle(now, at_once=True)

    def note_token(self, seq: SequenceState, token: int, now: float) -> None:
        if seq.decoding and seq in self._streams:
            context = len(seq.tokens)
            self.accrue(seq, self.estimate.costs.chunk_s(context, 1), now)
            self.estimate.note(Work(1 / len(self._streams), 1, 1, context, context))
            if not self._parts:
                self.estimate.settle(now, at_once=False)
        seq.computed = len(seq.tokens)
        seq.append(token, now)

    def remove(self, seq: SequenceState) -> None:
        self._take_off(seq)
        self.preempted.pop(seq, None)
        self._maybe_cached.pop(seq, None)
        self.delete(seq)

    def load(self, now: float) -> Load:
        costs, pending, blocking_s = self.estimate.costs, {}, 0.0
        for seq in self.seqs:
            prompt_s = 0.0
            if seq not in self._streams:
                part = self._parts.get(seq)
                done_s = min(now - part.sent_at, part.seconds) if part else 0
                prompt_s = max(self._part_s(seq, len(seq.tokens)) - done_s, 1e-3)
                if part or not seq.standing:
                    least_s = part.seconds if part else self._part_s(seq, self._least_end(seq))
                    blocking_s = max(blocking_s, least_s - done_s)
            sizes = len(seq.tokens), seq.generated, prompt_s, costs.chunk_s(len(seq.tokens), 1)
            pending[seq] = Pending(seq.request, seq.timetable, *sizes)
        flex_s = sum(costs.chunk_s(len(s.tokens), 1) for s in self._streams if s.is_flex)
        usual = costs.step_s + flex_s, self.limits.max_rows, self.answers.tokens
        capacity = Capacity(*usual, self.estimate.noise, pauses_streams=False)
        # Whatever falls due may first have to sit through a part that cannot be stopped.
        blocked_s = blocking_s * self.estimate.noise * (len(pending) > 1)
        return self.forecast(pending, self._rooms(self._room()), capacity, now + blocked_s)

    def _room(self) -> ServerRoom:
        limits = self.limits
        return ServerRoom(limits.max_rows, limits.kv_cache_tokens, self.answers.tokens, self.placed)

    def _rooms(self, room: ServerRoom) -> dict[SequenceState, float]:
        return {seq: room.part_of(seq) for seq in self.seqs if not seq.is_flex}

    def _mark_shares(self, room: ServerRoom, now: float) -> None:
        if now - self.forecast_at_s >= FORECAST_STANDS_S:
            self.load(now)
        if now >= self.shares_stand_until_s:
            self.mark_shares(self.estimate.costs, self._rooms(room), now)

    def _may_start(self, seq: SequenceState, room: ServerRoom) -> bool:
        """Room that can be taken back from a request of a worse standing is as good as free."""
        can_preempt = not seq.standing and any(each.standing for each in room.holders)
        has_room = can_preempt or room.leaves_room_for_newcomers(seq)
        return has_room and self._leaves_time_for_rows(seq, room)

    def _make_room(self, seq: SequenceState, room: ServerRoom, now: float) -> bool:
        """Pre-empts requests of a worse standing until it fits. Returns whether it does."""
        while not room.fits(seq):
            victim = max(room.holders, key=lambda each: each.seniority)
            if victim.standing <= seq.standing:
                return False
            self._preempt(victim, room, now)
        return True

    def _preempt_for_time(self, room: ServerRoom, now: float) -> None:
        """Stops a greedy party's work where it would make the others' tokens late."""
        others = self._protected()
        greedy = [each for each in room.holders if each.is_greedy]
        if not (others and greedy):
            return
        longest_s = _MOST_GREEDY_ROWS_GAP * min(each.timetable.gap_s for each in others)
        notice_s = min(each.timetable.notice_s for each in others)
        for seq in sorted(greedy, key=lambda each: each.seniority, reverse=True):
            part = self._parts.get(seq)
            blocks_others = part and part.sent_at + part.seconds > now + notice_s
            if blocks_others or (seq in self._streams and self._step_s() > longest_s):
                self._preempt(seq, room, now)

    def _protected(self) -> list[SequenceState]:
        """Returns the requests whose due times a greedy party's work must not endanger."""
        return [s for s in self.seqs if s.request.deadlines and s.standing < Standing.GREEDY]

    def _greedy_end(self, seq: SequenceState, end: int) -> int:
        """Shortens a part that `_preempt_for_time` would stop at once. 0 if no part would do."""
        notice_s = min((each.timetable.notice_s for each in self._protected()), default=math.inf)
        ends = end, self._least_end(seq)
        return next((each for each in ends if self._part_s(seq, each) <= notice_s), 0)

    def _preempt_misses(self, room: ServerRoom, now: float) -> None:
        """Stops a part that is overdue because the cache has lost its beginning.

        The server would compute all of that in one go, while the others wait. A request starts over
        only once, or it might never end on a server that keeps losing its cache.
        """
        expected_s = _OVERDUE * self.estimate.noise * (self.busy_s + self._step_s())
        for seq, part in list(self._parts.items()):
            is_long = self._cold_s(part) > 2 * (waited_s := now - part.sent_at)
            has_others = len(seq.party.seqs) < len(self.seqs)
            may_stop = seq.computed > 0 and seq not in self._maybe_cached and has_others
            if may_stop and is_long and waited_s > expected_s + TRANSIT_S:
                self.accrue(seq, waited_s, now)
                self._preempt(seq, room, now)

    def _start_over(self, seq: SequenceState) -> None:
        """Gives up on the cache, so that its slices are small enough to be computed anew."""
        self._maybe_cached[seq] = max(seq.computed, self._maybe_cached.get(seq, 0))
        seq.computed, seq.charged_tokens = 0, len(seq.tokens)

    def _preempt(self, seq: SequenceState, room: ServerRoom, now: float) -> None:
        self.estimate.restart(now)
        room.give_back(seq)
        self._take_off(seq)
        self.preempted[seq], seq.has_yielded = None, True

    def _take_off(self, seq: SequenceState) -> None:
        if part := self._parts.get(seq):
            self._abandoned_s = max(self._abandoned_s, self._cold_s(part))
            self.estimate.discard_next()
        for each in (self.waiting, self.placed, self._parts, self._streams):
            each.pop(seq, None)

    def _in_order(self, room: ServerRoom, now: float) -> list[SequenceState]:
        paced = [seq for seq in self.seqs if seq.request.deadlines]
        for seq in paced:
            seq.timetable.pass_time(now)
            if not seq.is_flex:
                self._chat_gap_s = seq.timetable.gap_s
                self._flex_level_gap_s = seq.timetable.deadlines.gap_at(FLEX_LEVEL)
        rank, _ = rank_by_due(paced, self.estimate.costs, now)
        rows = Counter(seq.party for seq in room.holders)
        turn = dict.fromkeys(self.waiting, 0)
        # Unpaced work goes by the rows that its party holds, and parties that hold none take turns.
        for seq in (each for each in self.waiting if each not in rank):
            rank[seq], turn[seq] = rows[seq.party] / seq.party.weight, seq.party.last_turn
            rows[seq.party] += 1
        return sorted(
            self.waiting,
            key=lambda s: (
                s.standing,
                s.party.greed,
                rank[s],
                s.request.tier != "priority",
                turn[s],
            ),
        )

    def _leaves_time_for_rows(self, seq: SequenceState, room: ServerRoom) -> bool:
        """A row lengthens every step. Within its share, levels make the time if there are any."""
        due = seq.request.deadlines
        if not (due and room.holders) or (due.adapts and not seq.standing):
            return True
        rows = [*room.holders, seq]
        step_s = self.estimate.costs.decode_s(len(rows), room.tokens // len(rows) + 1)
        gap_s = min(self._chat_gap_s, seq.timetable.gap_s)
        if seq.is_flex and due.adapts:
            # Its rows make the chats ask for a slower level, which must not let in more of them.
            longest_s = _GREEDY_ROWS_GAP * self._flex_level_gap_s
            return step_s <= min(longest_s, gap_s * _SPARE_ROWS_GAP)
        if seq.is_greedy:
            return step_s <= gap_s * _GREEDY_ROWS_GAP
        return step_s <= gap_s * (_SPARE_ROWS_GAP if seq.standing else 1)

    def _next_end(self, seq: SequenceState, now: float) -> int:
        """0 if it must wait."""
        whole, timetable = len(seq.tokens), seq.timetable
        if not seq.request.deadlines:
            ahead = sum(part.end - each.computed for each, part in self._parts.items())
            if ahead >= _STEPS_AHEAD * self.limits.max_step_tokens:
                return 0
            return self._unpaced_end(seq)
        ending = (each for each, part in self._parts.items() if part.end == len(each.tokens))
        # A stream that another replica began is late until it has caught up, whatever waits.
        streams = (each for each in self._streams if each.decoding)
        dues = (s.timetable.promised for s in (*streams, *ending) if s.standing <= seq.standing)
        slack_s = (min(dues, default=math.inf) - now - TRANSIT_S) / self.estimate.noise
        slack_s -= self._step_s() + self.busy_s
        if seq.is_greedy:
            slack_s -= KEPT_SLACK * timetable.notice_s
        is_urgent = timetable.promised - now < _URGENT * timetable.notice_s + seq.prefill_s(
            costs := self.estimate.costs
        )
        if seq.standing or not is_urgent:
            slack_s *= _RELAXED_SLACK
        cap_s = longest_step_s(timetable.notice_s, costs) - self.busy_s
        fitting = seq.computed + costs.tokens_within(seq.computed, min(slack_s, cap_s), seq.pending)
        if fitting == whole:
            return whole
        least = self._least_end(seq)
        if self._parts or self._part_s(seq, least) - self._step_s() > slack_s:
            return 0
        block = self.limits.block_tokens or 1
        return max(least, min(fitting, len(seq.request.prompt) - 1) // block * block)

    def _unpaced_end(self, seq: SequenceState) -> int:
        """A very long prompt goes in slices, or every later one would wait for all of it."""
        block, tokens = self.limits.block_tokens, _UNPACED_SLICE_STEPS * self.limits.max_step_tokens
        if not block or seq.computed + 2 * max(tokens, block) > len(seq.request.prompt):
            return len(seq.tokens)
        return math.ceil((seq.computed + tokens) / block) * block

    def _least_end(self, seq: SequenceState) -> int:
        """A slice is whole blocks, and worth the step that it costs."""
        costs, block = self.estimate.costs, self.limits.block_tokens
        worth = max(1, costs.tokens_within(seq.computed, costs.step_s, seq.pending))
        end = math.ceil((seq.computed + worth) / block) * block if block else math.inf
        return int(end) if end + worth < len(seq.request.prompt) else len(seq.tokens)

    def _part_s(self, seq: SequenceState, end: int) -> float:
        costs, tokens = self.estimate.costs, end - seq.computed
        steps = math.ceil(tokens / self.limits.max_step_tokens)
        return costs.chunk_s(seq.computed, tokens) + steps * costs.step_s

    def _cold_s(self, part: _Part) -> float:
        return self.estimate.costs.chunk_s(0, part.end)

    def _step_s(self) -> float:
        """With no prompt in it."""
        rows = len(self._streams)
        context = sum(len(seq.tokens) for seq in self._streams) // max(rows, 1)
        return self.estimate.costs.decode_s(rows, context + 1)
