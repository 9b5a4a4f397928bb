"""Lets requests into a server that takes them in order of arrival. Times are arguments.

Such a server cannot be told to pause a stream or a prompt. So a prompt waits here until every
stream has the slack to sit through it, and a long one goes in slices: each is a call for one token
that leaves more of the prompt in the server's cache. A request beyond its party's share can
still be pre-empted: its call is closed, and it waits here to be taken up again.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sordino.replicas.scheduler.costs import Work
from sordino.replicas.scheduler.forecast import FLEX_LEVEL, Capacity, Pending
from sordino.replicas.scheduler.mixed_server import ServerMixer, has_time_for_row, outgrown
from sordino.replicas.scheduler.observed_costs import ObservedCosts
from sordino.replicas.scheduler.policy import KEPT_SLACK, TRANSIT_S, longest_step_s, rank_by_due
from sordino.replicas.scheduler.request_queue import EngineStats, RequestQueue, Workload
from sordino.replicas.scheduler.sequence import Party, SequenceState, Standing
from sordino.replicas.scheduler.server_room import ServerRoom

RELEASE_EVERY_S = 0.02  # streams gain slack with each token, which is too often to call `release`

_STEPS_AHEAD = 2  # of unpaced prompts, so that the server never waits for the next
_UNPACED_SLICE_STEPS, _SPARE_SLICE_STEPS = 4, 1
_RELAXED_SLACK = 0.5  # the part of the streams' slack that work in no hurry may use up
_OVERDUE = 1.5  # times the worst that a part was expected to take
_URGENT = 2  # times a request's `notice_s`
_SPARE_ROWS_GAP = 0.85  # rows beyond a share may lengthen a step to this part of the gap
# A greedy party's rows may start while a step is within the first part of the gap, and are
# pre-empted once it passes the second. The rest of the gap is for the others' prompts.
_GREEDY_ROWS_GAP, _MOST_GREEDY_ROWS_GAP = 0.6, 0.75


class ServerLimits(NamedTuple):
    """The sizes of another server."""

    max_rows: int
    max_step_tokens: int
    kv_cache_tokens: float = math.inf
    block_tokens: int = 0  # of its prefix cache. With 0, prompts go whole


class _Part(NamedTuple):
    """A call that the server is computing: a prompt up to `end`, and how long that should take."""

    end: int
    seconds: float
    sent_at_s: float


class ServerQueue(RequestQueue):
    """The queue before another server.

    Its dispatcher calls `release` to learn what to send, and reports back with `part_done`,
    `note_token` and `requeue`.
    """

    estimate: ObservedCosts

    def __init__(self, limits: ServerLimits) -> None:
        super().__init__(ObservedCosts())
        self.limits = limits
        self.waiting: dict[SequenceState, None] = {}  # for their first part, or their next
        self.placed: dict[SequenceState, None] = {}  # each has a row, from its first part on
        self.preempted: dict[SequenceState, None] = {}  # whose calls have yet to be closed
        self._maybe_cached: dict[SequenceState, int] = {}  # tokens computed before pre-emption
        self._parts: dict[SequenceState, _Part] = {}  # that the server is computing
        self._streams: dict[SequenceState, None] = {}
        self._abandoned_s = 0.0  # the most work that closed calls may have left the server with
        # Of the latest request that was not flex: its gap now, and at the level for flex work.
        self._chat_gap_s = self._flex_level_gap_s = math.inf
        self._mixer = ServerMixer()

    @property
    def needs_release(self) -> bool:
        """Whether `release` may have anything to do: to let a request in, or to pre-empt one."""
        sharing = sum(party.tier != "flex" for party in self._parties.values())
        return bool(self.waiting) or sharing > 1

    @property
    def busy_s(self) -> float:
        """The time that the parts which the server has now should take."""
        return sum(part.seconds for part in self._parts.values())

    @property
    def most_silence_s(self) -> float:
        """The longest that a healthy server may now go without making a token.

        Its cache may have lost any part's beginning, and it may finish one whose caller left.
        """
        return self._abandoned_s + sum(self._cold_s(part) for part in self._parts.values())

    def stats(self) -> EngineStats:
        return EngineStats(running=len(self.placed), waiting=len(self.seqs) - len(self.placed))

    def release(self, now_s: float) -> list[tuple[SequenceState, int]]:
        """Return what to send now: each request, and where its part ends.

        A request's last part is all of it. This may also add to `preempted`.
        """
        room, costs = self._room(self.placed), self.estimate.costs
        if not (self._parts or self._streams):
            self.estimate.restart(now_s)
        self._refresh_forecast(now_s)
        self._refresh_shares(now_s)
        self._preempt_for_time(room, now_s)
        self._preempt_misses(room, now_s)
        if not self.share:
            return self._release_in_turn(self._in_order(room, now_s), room, now_s)
        self._mixer.pass_time(self.seqs, self.share, costs, now_s)
        for seq in outgrown(room.holders, self.share, costs, now_s):
            self._preempt(seq, room, now_s)
        waiting, released = self._in_order(room, now_s), []
        for is_paced in (True, False):
            own = [seq for seq in waiting if seq.party.is_paced == is_paced]
            released += self._release_in_turn(own, room, now_s)
        return released

    def _release_in_turn(
        self, seqs: list[SequenceState], room: ServerRoom, now_s: float
    ) -> list[tuple[SequenceState, int]]:
        """Release these requests' next parts, up to the first that must wait for time."""
        released = []
        is_full = False  # then nobody may overtake, but those who have room must go on to free it
        for seq in seqs:
            if seq in self.preempted:
                continue
            if seq not in self.placed:
                if seq.has_yielded:  # its prefix has had time to be evicted
                    self._start_over(seq)
                if not self._may_start(seq, room):
                    continue
                is_full = is_full or not self._make_room(seq, room, now_s)
                if is_full:
                    continue
            if not (end := self._next_end(seq, now_s)):
                break
            if seq.is_greedy and not (end := self._greedy_end(seq, end)):
                continue
            if seq not in self.placed:
                room.take(seq)
                self._rounds = seq.party.last_round = self._rounds + 1
            del self.waiting[seq]
            self.placed[seq] = None
            self._parts[seq] = _Part(end, self._part_s(seq, end), now_s)
            self._accrue(seq, self._parts[seq].seconds, now_s)
            released.append((seq, end))
        return released

    def requeue(self, seq: SequenceState) -> None:
        """Let a pre-empted request wait for room again, now that its call is closed."""
        del self.preempted[seq]
        self._start_over(seq)
        self.waiting[seq] = None

    def part_done(self, seq: SequenceState, now_s: float) -> None:
        """Note that a slice is in the server's cache, or that the answer has begun."""
        if seq in self.preempted:
            return
        start, end = seq.computed, self._parts.pop(seq).end
        self._abandoned_s = 0.0
        # Beside streams, their tokens count the passes.
        passes = 0 if self._streams else math.ceil((end - start) / self.limits.max_step_tokens)
        self.estimate.note(Work.of([(start, end - start, 1)], passes))
        seq.computed, seq.charged_tokens = end, len(seq.tokens) - end
        if seq.pending:
            self.waiting[seq] = None
        else:
            self._streams[seq] = None
        if start < self._maybe_cached.get(seq, 0):  # then its time says nothing of the costs
            self.estimate.restart(now_s)
        elif all(now_s - part.sent_at_s < self._step_s() for part in self._parts.values()):
            self.estimate.settle(now_s, at_once=True)

    def note_token(self, seq: SequenceState, token: int, now_s: float) -> None:
        """Note a token that the server made, and learn its costs from when that came."""
        if seq.decoding and seq in self._streams:
            context, its_part = len(seq.tokens), 1 / len(self._streams)
            self._accrue(seq, self.estimate.costs.chunk_s(context, 1), now_s)
            self.estimate.note(
                Work(passes=its_part, tokens=1, samples=1, keys=context, pairs=context)
            )
            if not self._parts:
                self.estimate.settle(now_s, at_once=False)
        seq.computed = len(seq.tokens)
        seq.append(token, now_s)

    def _take_in(self, seq: SequenceState) -> int:
        """Take the front's word for what is cached, since the server cannot be asked."""
        self.waiting[seq] = None
        if (deadlines := seq.request.deadlines) and not seq.request.produced:
            block = self.limits.block_tokens or 1
            seq.computed = min(deadlines.cached_tokens, len(seq.tokens) - 1) // block * block
        return seq.computed

    def _let_go(self, seq: SequenceState) -> None:
        self._take_off(seq)
        self.preempted.pop(seq, None)
        self._maybe_cached.pop(seq, None)

    def _accrue(self, seq: SequenceState, work_s: float, now_s: float) -> None:
        super()._accrue(seq, work_s, now_s)
        self._mixer.charge(seq, work_s)

    def _workload(self, seqs: Sequence[SequenceState], now_s: float) -> Workload:
        costs, pending, blocking_s = self.estimate.costs, {}, 0.0
        for seq in seqs:
            prompt_s = 0.0
            if seq not in self._streams:
                part = self._parts.get(seq)
                done_s = min(now_s - part.sent_at_s, part.seconds) if part else 0
                prompt_s = max(self._part_s(seq, len(seq.tokens)) - done_s, 1e-3)
                if part or not seq.standing:
                    least_s = part.seconds if part else self._part_s(seq, self._least_end(seq))
                    blocking_s = max(blocking_s, least_s - done_s)
            pending[seq] = Pending(seq, prompt_s, costs.chunk_s(len(seq.tokens), 1))
        flex_s = sum(pending[s].row_s for s in self._streams if s.is_flex and s in pending)
        capacity = Capacity(
            step_s=costs.step_s + flex_s,
            max_rows=self.limits.max_rows,
            answer_tokens=self._answers.tokens,
            noise=self.estimate.noise,
            pauses_streams=False,
        )
        # Whatever falls due may first have to sit through a part that cannot be stopped.
        blocked_s = blocking_s * self.estimate.noise if len(pending) > 1 else 0
        return Workload(pending, capacity, blocked_s)

    def _room(self, holders: Iterable[SequenceState]) -> ServerRoom:
        limits = self.limits
        return ServerRoom(limits.max_rows, limits.kv_cache_tokens, self._answers.tokens, holders)

    def _rooms(self, parties: Sequence[Party]) -> dict[SequenceState, float]:
        empty = self._room(holders=())
        return {seq: empty.part_of(seq) for party in parties for seq in party.seqs}

    def _may_start(self, seq: SequenceState, room: ServerRoom) -> bool:
        """Say whether a request may take a row.

        Room that can be taken back from a request of a worse standing is as good as free.
        """
        can_preempt = not seq.standing and any(map(seq.outranks, room.holders))
        has_room = can_preempt or room.leaves_room_for_newcomers(seq)
        return has_room and self._leaves_time_for_rows(seq, room)

    def _make_room(self, seq: SequenceState, room: ServerRoom, now_s: float) -> bool:
        """Pre-empt requests of a worse standing until this one fits. Return whether it does."""
        while not room.fits(seq):
            victim = max(room.holders, key=lambda each: each.seniority)
            if not seq.outranks(victim):
                return False
            self._preempt(victim, room, now_s)
        return True

    def _preempt_for_time(self, room: ServerRoom, now_s: float) -> None:
        """Stop a greedy party's work where it would make the others' tokens late."""
        greedy = [each for each in room.holders if each.party.greed]
        if not (greedy and (others := self._protected())):
            return
        longest_s = _MOST_GREEDY_ROWS_GAP * min(each.timetable.gap_s for each in others)
        notice_s = min(each.timetable.notice_s for each in others)
        for seq in sorted(greedy, key=lambda each: each.seniority, reverse=True):
            part = self._parts.get(seq)
            blocks_others = part and part.sent_at_s + part.seconds > now_s + notice_s
            if blocks_others or (seq in self._streams and self._step_s() > longest_s):
                self._preempt(seq, room, now_s)

    def _protected(self) -> list[SequenceState]:
        """Return the requests whose due times a greedy party's work must not endanger."""
        return [s for s in self.seqs if s.request.deadlines and s.standing < Standing.GREEDY]

    def _greedy_end(self, seq: SequenceState, end: int) -> int:
        """Shorten a part that `_preempt_for_time` would stop at once. Return 0 if none will do."""
        notice_s = min((each.timetable.notice_s for each in self._protected()), default=math.inf)
        ends = end, self._least_end(seq)
        return next((each for each in ends if self._part_s(seq, each) <= notice_s), 0)

    def _preempt_misses(self, room: ServerRoom, now_s: float) -> None:
        """Stop any part that is overdue because the cache has lost its beginning.

        The server would compute all of that in one go, while the others wait. A request starts over
        only once, or it might never end on a server that keeps losing its cache.
        """
        if not self._parts:
            return
        expected_s = _OVERDUE * self.estimate.noise * (self.busy_s + self._step_s())
        for seq, part in list(self._parts.items()):
            is_long = self._cold_s(part) > 2 * (waited_s := now_s - part.sent_at_s)
            has_others = len(seq.party.seqs) < len(self.seqs)
            may_stop = seq.computed > 0 and seq not in self._maybe_cached and has_others
            if may_stop and is_long and waited_s > expected_s + TRANSIT_S:
                self._accrue(seq, waited_s, now_s)
                self._preempt(seq, room, now_s)

    def _start_over(self, seq: SequenceState) -> None:
        """Give up on a request's cache, so that its slices are small enough to compute anew."""
        self._maybe_cached[seq] = max(seq.computed, self._maybe_cached.get(seq, 0))
        seq.computed, seq.charged_tokens = 0, len(seq.tokens)

    def _preempt(self, seq: SequenceState, room: ServerRoom, now_s: float) -> None:
        self.estimate.restart(now_s)
        room.give_back(seq)
        self._take_off(seq)
        self.preempted[seq] = None
        seq.has_yielded = True

    def _take_off(self, seq: SequenceState) -> None:
        """Forget a request's row and part. The server may still finish that part."""
        if part := self._parts.get(seq):
            self._abandoned_s = max(self._abandoned_s, self._cold_s(part))
            self.estimate.discard_next()
        for each in (self.waiting, self.placed, self._parts, self._streams):
            each.pop(seq, None)

    def _in_order(self, room: ServerRoom, now_s: float) -> list[SequenceState]:
        """Bring the due times up to date, and sort the requests that wait."""
        paced = [seq for seq in self.seqs if seq.request.deadlines]
        for seq in paced:
            seq.timetable.pass_time(now_s)
        if chat := next((seq.timetable for seq in reversed(paced) if not seq.is_flex), None):
            self._chat_gap_s = chat.gap_s
            self._flex_level_gap_s = chat.schedule.gap_s(level=chat.deadlines.level_in(FLEX_LEVEL))
        if not self.waiting:
            return []
        rank, _ = rank_by_due(paced, self.estimate.costs, now_s)
        rows = Counter(seq.party for seq in room.holders)
        last_round = dict.fromkeys(self.waiting, 0)
        # Unpaced work goes by the rows that its party holds, and parties that hold none take turns.
        for seq in (each for each in self.waiting if each not in rank):
            rank[seq], last_round[seq] = rows[seq.party] / seq.party.weight, seq.party.last_round
            rows[seq.party] += 1
        return sorted(
            self.waiting,
            key=lambda s: (
                s.standing,
                s.party.greed,
                rank[s],
                s.request.tier != "priority",
                last_round[s],
            ),
        )

    def _leaves_time_for_rows(self, seq: SequenceState, room: ServerRoom) -> bool:
        """Say whether steps stay short enough with this request's row added.

        For a request within its share, levels make the time if there are any. That goes for a late
        one too, once its party is no longer greedy, or a busy pool would never let it in again.
        """
        if self.share and not seq.party.is_paced:
            return has_time_for_row(seq, room.holders, self.share, self.estimate.costs)
        adapts = seq.timetable.schedule.adapts
        gives_way = seq.party.greed or seq.beyond_share or seq.is_flex
        if not (seq.request.deadlines and room.holders) or (adapts and not gives_way):
            return True
        rows = len(room.holders) + 1
        step_s = self.estimate.costs.decode_s(rows, room.tokens // rows + 1)
        gap_s = min(self._chat_gap_s, seq.timetable.gap_s)
        if seq.is_flex and adapts:
            # Its rows make the chats ask for a slower level, which must not let in more of them.
            longest_s = _GREEDY_ROWS_GAP * self._flex_level_gap_s
            return step_s <= min(longest_s, gap_s * _SPARE_ROWS_GAP)
        if seq.is_greedy:
            return step_s <= gap_s * _GREEDY_ROWS_GAP
        return step_s <= gap_s * (_SPARE_ROWS_GAP if seq.standing else 1)

    def _next_end(self, seq: SequenceState, now_s: float) -> int:
        """Return where a request's next part ends, or 0 if it must wait."""
        costs = self.estimate.costs
        if seq.request.deadlines:
            cap_s = longest_step_s(seq.timetable.notice_s, costs) - self.busy_s
            if self.share:  # no level may make an unpaced request wait longer
                if (room_s := self._mixer.paced_room_s()) <= 0:
                    return 0
                cap_s = min(longest_step_s(self.share.notice_s, costs) - self.busy_s, room_s)
            return self._end_within(seq, self._slack_s(seq, now_s), cap_s)
        ahead = sum(part.end - each.computed for each, part in self._parts.items())
        if ahead >= _STEPS_AHEAD * self.limits.max_step_tokens:
            return 0
        if not self.share:
            return self._unpaced_end(seq)
        running = (each for each in self.placed if each not in self.waiting)
        slack_s = self._mixer.unpaced_slack_s(running, self.waiting, self.share, self.estimate)
        cap_s = longest_step_s(self.share.notice_s, costs)
        end = self._end_within(seq, slack_s - self.busy_s, cap_s - self.busy_s)
        if not (end or self._parts) and self._mixer.owes_unpaced:
            end = self._least_end(seq)
        return min(end, self._unpaced_end(seq))

    def _end_within(self, seq: SequenceState, slack_s: float, cap_s: float) -> int:
        """Return the end of a part that fits both times, or 0. Its least may go over `cap_s`."""
        whole, costs = len(seq.tokens), self.estimate.costs
        fitting = seq.computed + costs.tokens_within(seq.computed, min(slack_s, cap_s), seq.pending)
        if fitting == whole:
            return whole
        least = self._least_end(seq)
        if self._parts or self._part_s(seq, least) - self._step_s() > slack_s:
            return 0
        block = self.limits.block_tokens or 1
        return max(least, min(fitting, len(seq.request.prompt) - 1) // block * block)

    def _slack_s(self, seq: SequenceState, now_s: float) -> float:
        """Return how long a part of this prompt may hold up the streams that it must respect."""
        ending = (each for each, part in self._parts.items() if part.end == len(each.tokens))
        # A stream that another replica began is late until it has caught up, whatever waits.
        streams = (each for each in self._streams if each.decoding)
        dues_s = (s.timetable.promised_s for s in (*streams, *ending) if s.standing <= seq.standing)
        slack_s = (min(dues_s, default=math.inf) - now_s - TRANSIT_S) / self.estimate.noise
        slack_s -= self._step_s() + self.busy_s
        timetable = seq.timetable
        if seq.is_greedy:
            slack_s -= KEPT_SLACK * timetable.notice_s
        urgent_s = _URGENT * timetable.notice_s + seq.prefill_s(self.estimate.costs)
        if seq.standing or timetable.promised_s - now_s >= urgent_s:
            slack_s *= _RELAXED_SLACK
        return slack_s

    def _unpaced_end(self, seq: SequenceState) -> int:
        """Return where an unpaced request's next part ends.

        A very long prompt goes in slices, or every later one would wait for all of it. One that is
        flex, or beyond its party's share, gets shorter slices, since a newcomer waits for each.
        """
        block, tokens = self.limits.block_tokens, _UNPACED_SLICE_STEPS * self.limits.max_step_tokens
        if seq.standing and len(seq.request.prompt) >= 2 * tokens:
            tokens = _SPARE_SLICE_STEPS * self.limits.max_step_tokens
        if not block or seq.computed + 2 * max(tokens, block) > len(seq.request.prompt):
            return len(seq.tokens)
        return math.ceil((seq.computed + tokens) / block) * block

    def _least_end(self, seq: SequenceState) -> int:
        """Return the end of its shortest slice: whole blocks, and worth the step it costs."""
        costs, block = self.estimate.costs, self.limits.block_tokens
        worth = max(1, costs.tokens_within(seq.computed, costs.step_s, seq.pending))
        end = math.ceil((seq.computed + worth) / block) * block if block else math.inf
        return int(end) if end + worth < len(seq.request.prompt) else len(seq.tokens)

    def _part_s(self, seq: SequenceState, end: int) -> float:
        costs, tokens = self.estimate.costs, end - seq.computed
        steps = math.ceil(tokens / self.limits.max_step_tokens)
        return costs.chunk_s(seq.computed, tokens) + steps * costs.step_s

    def _cold_s(self, part: _Part) -> float:
        """Return what a part would take if nothing of it were cached."""
        return self.estimate.costs.chunk_s(0, part.end)

    def _step_s(self) -> float:
        """Return the time of a step with the current streams and no prompt."""
        rows = len(self._streams)
        context = sum(len(seq.tokens) for seq in self._streams) // max(rows, 1)
        return self.estimate.costs.decode_s(rows, context + 1)
