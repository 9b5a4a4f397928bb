"""Lets requests into a server that takes them in order of arrival. Times are arguments.

Such a server cannot be told to pause a stream or a prompt. So a prompt waits here until every
stream has the slack to sit through it, and a long one goes in slices: each is a call for one token
that leaves more of the prompt in the server's cache.
"""

import math
from collections import Counter
from typing import NamedTuple

from sordino.replicas.protocol.deadlines import Load
from sordino.replicas.protocol.request import BLOCK_TOKENS, EngineRequest
from sordino.replicas.scheduler.costs import Work
from sordino.replicas.scheduler.forecast import Capacity, Pending, forecast
from sordino.replicas.scheduler.observed_costs import ObservedCosts
from sordino.replicas.scheduler.policy import TRANSIT_S, longest_step_s, rank_by_due
from sordino.replicas.scheduler.prompt_clock import charge_prompt
from sordino.replicas.scheduler.request_table import RequestTable
from sordino.replicas.scheduler.sequence import SequenceState
from sordino.replicas.scheduler.shares import mark_shares

# Nothing is pre-empted, so room is kept for newcomers: a party may hold this many times what is
# free. Alone, that is four fifths of the server. All flex work together may hold half.
_HELD_FOR_FREE, _FLEX_HELD_FOR_FREE = 4, 1
_STEPS_AHEAD = 2  # of unpaced prompts, so that the server never waits for the next
_RELAXED_SLACK = 0.5  # the part of the streams' slack that work in no hurry may use up
_URGENT = 2  # times a request's `notice_s`
_SPARE_ROWS_GAP = 0.85  # rows beyond a share may lengthen a step to this part of the gap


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
        self._parts: dict[SequenceState, _Part] = {}  # that the server is computing
        self._streams: dict[SequenceState, None] = {}
        self._turns, self._abandoned_s = 0, 0.0
        self._chat_gap_s = math.inf  # of the latest request that was not flex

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
        """What to send now: each request, and where its part ends. The last part is all of it."""
        released, room = [], _Room(self.limits, self.answers.tokens, list(self.placed))
        if not (self._parts or self._streams):
            self.estimate.restart(now)
        is_full = False  # then nobody may overtake, but those who have room must go on to free it
        for seq in self._in_order(room, now):
            if seq not in self.placed:
                if not (room.is_within_share(seq) and self._leaves_time_for_rows(seq, room)):
                    continue
                if is_full := is_full or not room.fits(seq):
                    continue
            if not (end := self._next_end(seq, now)):
                break
            if seq not in self.placed:
                room.take(seq)
                self._turns = seq.party.last_turn = self._turns + 1
            del self.waiting[seq]
            self.placed[seq], self._parts[seq] = None, _Part(end, self._part_s(seq, end), now)
            released.append((seq, end))
        return released

    def part_done(self, seq: SequenceState, now: float) -> None:
        """A slice is in the cache, or the answer has begun."""
        end, start, self._abandoned_s = self._parts.pop(seq).end, seq.computed, 0.0
        # Beside streams, their tokens count the passes.
        passes = 0 if self._streams else math.ceil((end - start) / self.limits.max_step_tokens)
        self.estimate.note(Work.of([(start, end - start, 1)], passes))
        seq.computed, seq.charged_tokens = end, len(seq.tokens) - end
        (self.waiting if seq.pending else self._streams)[seq] = None
        if not self._parts or now - min(p.sent_at for p in self._parts.values()) < self._step_s():
            self.estimate.settle(now, at_once=True)

    def note_token(self, seq: SequenceState, token: int, now: float) -> None:
        if seq.decoding:
            context = len(seq.tokens)
            self.estimate.note(Work(1 / len(self._streams), 1, 1, context, context))
            if not self._parts:
                self.estimate.settle(now, at_once=False)
        seq.computed = len(seq.tokens)
        seq.append(token, now)

    def remove(self, seq: SequenceState) -> None:
        if part := self._parts.get(seq):
            self._abandoned_s = max(self._abandoned_s, self._cold_s(part))
        for each in (self.waiting, self.placed, self._parts, self._streams):
            each.pop(seq, None)
        self.delete(seq)

    def load(self, now: float) -> Load:
        costs, pending, blocking_s = self.estimate.costs, [], 0.0
        for seq in (each for each in self.seqs if each.request.deadlines):
            prompt_s = 0.0
            if seq not in self._streams:
                part = self._parts.get(seq)
                done_s = min(now - part.sent_at, part.seconds) if part else 0
                prompt_s = max(self._part_s(seq, len(seq.tokens)) - done_s, 1e-3)
                if part or not seq.standing:
                    least_s = part.seconds if part else self._part_s(seq, self._least_end(seq))
                    blocking_s = max(blocking_s, least_s - done_s)
            sizes = len(seq.tokens), seq.generated, prompt_s, costs.chunk_s(len(seq.tokens), 1)
            pending.append(Pending(seq.request, seq.timetable, *sizes))
        flex_s = sum(costs.chunk_s(len(s.tokens), 1) for s in self._streams if s.is_flex)
        usual = costs.step_s + flex_s, self.limits.max_rows, self.answers.tokens
        capacity = Capacity(*usual, self.estimate.noise, pauses_streams=False)
        # Whatever falls due may first have to sit through a part that cannot be stopped.
        blocked_s = blocking_s * self.estimate.noise * (len(pending) > 1)
        load, self.greedy_party = forecast(pending, capacity, now + blocked_s)
        return load

    def _in_order(self, room: "_Room", now: float) -> list[SequenceState]:
        paced = [seq for seq in self.seqs if seq.request.deadlines]
        if paced:
            blocks = int(min(self.limits.kv_cache_tokens, 2**40)) // BLOCK_TOKENS
            mark_shares(self.sharing_parties(), self.estimate.costs, blocks, self.greedy_party)
        for seq in paced:
            seq.timetable.pass_time(now)
            if not seq.is_flex:
                self._chat_gap_s = seq.timetable.gap_s
        rank, _ = rank_by_due(paced, self.estimate.costs, now)
        rows = Counter(seq.party for seq in room.holders)
        turn = dict.fromkeys(self.waiting, 0)
        # Unpaced work goes by the rows that its party holds, and parties that hold none take turns.
        for seq in (each for each in self.waiting if each not in rank):
            rank[seq], turn[seq] = rows[seq.party] / seq.party.weight, seq.party.last_turn
            rows[seq.party] += 1
        return sorted(
            self.waiting, key=lambda s: (s.standing, rank[s], s.request.tier != "priority", turn[s])
        )

    def _leaves_time_for_rows(self, seq: SequenceState, room: "_Room") -> bool:
        """A row lengthens every step. Within its share, levels make the time if there are any."""
        due = seq.request.deadlines
        if not (due and room.holders) or (due.adapts and not seq.standing):
            return True
        rows = [*room.holders, seq]
        step_s = self.estimate.costs.decode_s(len(rows), room.tokens // len(rows) + 1)
        gap_s = min(self._chat_gap_s, seq.timetable.gap_s)
        return step_s <= gap_s * (_SPARE_ROWS_GAP if seq.standing else 1)

    def _next_end(self, seq: SequenceState, now: float) -> int:
        """0 if it must wait."""
        whole, timetable = len(seq.tokens), seq.timetable
        if not seq.request.deadlines:
            ahead = sum(part.end - each.computed for each, part in self._parts.items())
            return whole * (ahead < _STEPS_AHEAD * self.limits.max_step_tokens)
        ending = (each for each, part in self._parts.items() if part.end == len(each.tokens))
        # A stream that another replica began is late until it has caught up, whatever waits.
        streams = (each for each in self._streams if each.decoding)
        dues = (s.timetable.promised for s in (*streams, *ending) if s.standing <= seq.standing)
        slack_s = (min(dues, default=math.inf) - now - TRANSIT_S) / self.estimate.noise
        slack_s -= self._step_s() + self.busy_s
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


class _Room:
    """Who holds the server's rows and its cache."""

    def __init__(self, limits: ServerLimits, answer: float, holders: list[SequenceState]) -> None:
        self._limits, self._answer_tokens = limits, int(answer)
        self.holders: list[SequenceState] = []
        self.tokens = 0
        self._rows: Counter[object] = Counter()
        self._tokens: Counter[object] = Counter()
        for seq in holders:
            self.take(seq)

    def take(self, seq: SequenceState) -> None:
        self.holders.append(seq)
        self.tokens += (tokens := self._size(seq))
        self._rows[_sharer(seq)] += 1
        self._tokens[_sharer(seq)] += tokens

    def fits(self, seq: SequenceState) -> bool:
        has_cache = self.tokens + self._size(seq) <= self._limits.kv_cache_tokens
        return not self.holders or (has_cache and len(self.holders) < self._limits.max_rows)

    def is_within_share(self, seq: SequenceState) -> bool:
        times = _FLEX_HELD_FOR_FREE if seq.is_flex else _HELD_FOR_FREE * seq.party.weight
        free_rows = self._limits.max_rows - len(self.holders)
        free_tokens = self._limits.kv_cache_tokens - self.tokens
        rows, tokens = self._rows[_sharer(seq)], self._tokens[_sharer(seq)]
        return not rows or (rows < times * free_rows and tokens < times * free_tokens)

    def _size(self, seq: SequenceState) -> int:
        left = seq.request.sampling.max_tokens - seq.generated
        return len(seq.tokens) + min(left, self._answer_tokens)


def _sharer(seq: SequenceState) -> object:
    return "flex" if seq.is_flex else seq.party
