"""A scheduler for each reserved party, and one for everyone else. They share nothing.

Each has its own rows, tokens and blocks, and lends none. The unreserved one alone sets a step's
length, and is never told what the others hold.
"""

import math
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from sordino.replicas.protocol.request import EngineRequest
from sordino.replicas.protocol.settings import EngineSettings
from sordino.replicas.reservations.terms import ClockTerms, SliceTerms, unreserved_part
from sordino.replicas.scheduler.builder import ScheduleBuilder
from sordino.replicas.scheduler.costs import CostEstimate, StepCosts, Work
from sordino.replicas.scheduler.kv_cache_manager import KVCacheManager
from sordino.replicas.scheduler.scheduler import Scheduler
from sordino.replicas.scheduler.sequence import Filler, ScheduledChunk, SequenceState

# Estimates of the engine's own work in Python, which no measured pass includes. A tenant can choose
# to cause each of them, so the model must price it.
_STEERED_ROW_S, _STEERED_TOKEN_S = 2e-4, 5e-8  # for penalties, biases and masks
_WAITING_REQUEST_S = 5e-5  # in each step, for each request beyond the rows
_ENTRY_S, _ENTRY_TOKEN_S = 1e-4, 4e-7
_MOST_OVERHEAD_PART = 0.5  # of the longest step, or a long queue would leave no time to shorten it
_QUEUE_PART = 0.25  # of the longest step, which the requests in the scheduler may cost


def entry_s(request: EngineRequest) -> float:
    """Return the modelled cost of taking a request in."""
    return _ENTRY_S + _ENTRY_TOKEN_S * (len(request.prompt) + len(request.produced))


class FrozenCosts(CostEstimate):
    """An estimate that learns nothing."""

    def observe(self, work: Work, seconds: float) -> None:
        pass


class _ModelledStep(ScheduleBuilder):
    """A step that has a limit whatever its policy wants, and that prices every option."""

    def __init__(
        self,
        settings: EngineSettings,
        kv_cache: KVCacheManager,
        costs: StepCosts,
        now_s: float,
        *,
        most_s: float,
        draw_part: float,
    ) -> None:
        super().__init__(settings, kv_cache, costs, now_s)
        self._most_s, self._draw_s = most_s, draw_part * costs.sample_s
        self._compartments.add(None)  # every step has a shared pass, whoever is in it

    def add(self, seq: SequenceState, limit_s: float = math.inf) -> ScheduledChunk | None:
        return super().add(seq, min(limit_s, self._most_s))

    def add_drafts(self, limit_s: float = math.inf) -> None:
        super().add_drafts(min(limit_s, self._most_s))

    def _overhead_s(self, seq: SequenceState) -> float:
        overhead_s, sampling = super()._overhead_s(seq), seq.request.sampling
        if sampling.temperature == 0:
            overhead_s -= self._draw_s
        elif sampling.top_p == 1 and sampling.top_k <= 0:  # nothing is sorted
            overhead_s -= self._draw_s / 2
        if sampling.logprobs is not None:
            overhead_s += self.costs.sample_s
        if sampling.needs_logits_processor:
            overhead_s += _STEERED_ROW_S + _STEERED_TOKEN_S * len(seq.tokens)
        return overhead_s


class Slice(Scheduler):
    """One reserved party's scheduler. It does exactly its share of work, real or dummy."""

    def __init__(
        self,
        terms: SliceTerms,
        settings: EngineSettings,
        secret: bytes,
        clock: ClockTerms,
        blocks: range,
    ) -> None:
        own = replace(
            settings, max_rows=terms.rows, max_step_tokens=terms.step_tokens, speculation=False
        )
        super().__init__(own, secret, FrozenCosts(clock.costs), blocks)
        self.terms, self._draw_part = terms, clock.draw_part
        self.credit_s = 0.0  # below zero, it has worked ahead of its share
        self.given_s = self.used_s = 0.0  # since the start, for the operator

    def add(self, request: EngineRequest, received_s: float) -> SequenceState:
        self.credit_s -= entry_s(request)
        if self.terms.reservation.has_own_pass:
            request = replace(request, sensitive=True)
        return super().add(request, received_s)

    @property
    def may_enter(self) -> bool:
        """Whether it can afford to take another input in."""
        return self.credit_s > -self.terms.turn_s

    def earn(self, given_s: float) -> None:
        """Take its part of the coming step, for its inputs and then for its turn."""
        self.credit_s += given_s
        self.given_s += given_s

    def take_turn(
        self, now_s: float, unready: Container[object]
    ) -> tuple[list[ScheduledChunk], Filler | None]:
        """Plan its part of a step. Time that it does not use goes to dummy tokens."""
        if self.credit_s <= 0:
            return [], None
        builder = self._fill(now_s, unready)
        used_s = builder.duration_s - builder.costs.step_s
        self.credit_s -= used_s
        self.used_s += used_s
        chunks = list(builder.chunks.values())
        filler = self._filler(chunks)
        self.credit_s = min(self.credit_s, 0)  # nothing is saved up
        return chunks, filler

    def _fill(self, now_s: float, unready: Container[object]) -> ScheduleBuilder:
        """Serve the earliest due first. With no due times, streams go before prompts."""

        def order(seq: SequenceState) -> tuple[bool, float, bool, bool, int]:
            is_usual = seq.request.tier != "priority"
            return seq.is_flex, seq.timetable.due_s, not seq.decoding, is_usual, seq.arrival

        costs = self.estimate.costs
        ready = [seq for seq in self.seqs if seq not in unready]
        rows_s = sum(costs.chunk_s(seq.computed, 1) for seq in ready)
        most_s = costs.step_s + max(self.credit_s, self.terms.turn_for(rows_s, costs))
        for seq in ready:
            seq.timetable.pass_time(now_s)
        while True:
            builder = _ModelledStep(
                self._settings,
                self._kv_cache,
                costs,
                now_s,
                most_s=most_s,
                draw_part=self._draw_part,
            )
            for seq in sorted(ready, key=order):
                builder.add(seq)
            if not builder.reordered or builder.chunks:
                return builder

    def _filler(self, chunks: Sequence[ScheduledChunk]) -> Filler | None:
        costs, has_own_pass = self.estimate.costs, self.terms.reservation.has_own_pass
        most = self.terms.step_tokens - sum(chunk.tokens for chunk in chunks)
        if self.credit_s <= 0 or most < 1 or len(chunks) == self.terms.rows:
            return None
        if has_own_pass:
            self.credit_s -= costs.step_s
        tokens = max(1, costs.tokens_within(0, self.credit_s, most))
        self.credit_s -= costs.chunk_s(0, tokens)
        return Filler(tokens, has_own_pass)


class UnreservedPlan(NamedTuple):
    chunks: list[ScheduledChunk]
    filler: Filler | None  # so that the shared pass runs, whatever the slices do
    duration_s: float  # of the whole step, on the model clock


class SlicedScheduler(Scheduler):
    """The unreserved scheduler. To the engine, it also stands for the slices."""

    def __init__(self, terms: ClockTerms, settings: EngineSettings, secret: bytes) -> None:
        reservations, blocks = terms.reservations, settings.blocks
        own = replace(
            settings,
            max_rows=unreserved_part(reservations, settings.max_rows),
            max_step_tokens=unreserved_part(reservations, settings.max_step_tokens),
        )
        first = unreserved_part(reservations, blocks)
        super().__init__(own, secret, FrozenCosts(terms.unreserved_costs), range(first))
        self._terms, self._most_s = terms, terms.longest_step_s
        self._builder: ScheduleBuilder = self._new_builder(0)
        self.slices: dict[str, Slice] = {}
        for each in terms.slices:
            own_blocks = range(first, first := first + each.reservation.part_of(blocks))
            made = Slice(each, settings, secret, terms, own_blocks)
            self.slices[each.reservation.party] = made
        self._pin(settings.public_prefixes)

    @property
    def most_requests(self) -> float:
        """How many unreserved requests it may hold. Each costs every step some time."""
        queue_s = _QUEUE_PART * self._terms.longest_step_s
        return self._settings.max_rows + queue_s / _WAITING_REQUEST_S

    def add(self, request: EngineRequest, received_s: float) -> SequenceState:
        if request.is_reserved:
            return self.slices[request.party].add(request, received_s)
        return super().add(request, received_s)

    def remove(self, seq: SequenceState) -> None:
        if seq.request.is_reserved:
            self.slices[seq.request.party].remove(seq)
        else:
            super().remove(seq)

    def apply(
        self,
        plan: list[ScheduledChunk],
        sampled: Mapping[SequenceState, Sequence[int]],
        started_s: float,
        now_s: float,
    ) -> None:
        by_party: dict[str, list[ScheduledChunk]] = {"": []}
        for chunk in plan:
            request = chunk.seq.request
            by_party.setdefault(request.party if request.is_reserved else "", []).append(chunk)
        super().apply(by_party.pop(""), sampled, started_s, now_s)
        for party, chunks in by_party.items():
            self.slices[party].apply(chunks, sampled, started_s, now_s)

    def purge(self, owner: str) -> list[int]:
        sliced = [block for each in self.slices.values() for block in each.purge(owner)]
        return super().purge(owner) + sliced

    def plan_unreserved(
        self, now_s: float, unready: Container[object], *, stretch: float, entries_s: float
    ) -> UnreservedPlan:
        """Plan everyone else's part of a step, and with that the step's length.

        The longest step is fixed in seconds. So a wider `stretch` leaves unreserved work less room.
        """
        self.estimate.costs = costs = self._terms.costs.times(stretch)
        waiting = max(0, len(self.seqs) - self._settings.max_rows)
        overhead_s = stretch * (entries_s + waiting * _WAITING_REQUEST_S)
        overhead_s = min(overhead_s, _MOST_OVERHEAD_PART * self._terms.longest_step_s)
        self._most_s = self._terms.longest_step_s - overhead_s - costs.chunk_s(0, 1)
        chunks = self.plan(now_s, unready)
        duration_s = self._builder.duration_s + overhead_s
        if any(not chunk.seq.compartment for chunk in chunks):
            return UnreservedPlan(chunks, None, duration_s)
        return UnreservedPlan(chunks, Filler(1), duration_s + costs.chunk_s(0, 1))

    def _new_builder(self, now_s: float) -> ScheduleBuilder:
        self._builder = _ModelledStep(
            self._settings,
            self._kv_cache,
            self.estimate.costs,
            now_s,
            most_s=self._most_s,
            draw_part=self._terms.draw_part,
        )
        return self._builder

    def _pin(self, prefixes: Iterable[Sequence[int]]) -> None:
        """Give every scheduler the public prefixes. They get the blocks that the engine filled."""
        for prefix in prefixes:
            for scheduler in (self, *self.slices.values()):
                scheduler.pool.pin(prefix)
