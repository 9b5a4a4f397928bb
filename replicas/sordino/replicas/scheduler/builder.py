"""A step while it is being planned: the rows, tokens, time and blocks that it has taken so far."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from sordino.replicas.protocol.settings import MOST_DRAFTS, EngineSettings
from sordino.replicas.scheduler.costs import StepCosts
from sordino.replicas.scheduler.kv_cache_manager import KVCacheManager
from sordino.replicas.scheduler.prompt_clock import charge_prompt
from sordino.replicas.scheduler.sequence import ScheduledChunk, SequenceState


class ScheduleBuilder:
    def __init__(
        self, settings: EngineSettings, kv_cache: KVCacheManager, costs: StepCosts, now_s: float
    ) -> None:
        self.costs = costs
        self.now_s = now_s
        self.chunks: dict[SequenceState, ScheduledChunk] = {}
        self.duration_s = costs.step_s
        self.reordered = False  # a request's place in the queue changed while planning
        self._kv_cache = kv_cache
        self._rows_left = self._scores_left = settings.max_rows  # each takes a row of logits
        self._tokens_left = settings.max_step_tokens
        self._admitting = True
        self._compartments: set[str | None] = set()  # each costs a pass
        self._part, self._ceiling_s = 1.0, math.inf  # see `confined`

    @property
    def rows_left(self) -> int:
        return self._rows_left

    @property
    def full(self) -> bool:
        return not (self._rows_left and self._tokens_left)

    @contextmanager
    def confined(self, part: float, most_s: float) -> Iterator[None]:
        """Give what is added meanwhile only this part of the rows, the tokens and any limit.

        The step also stays within `most_s`. Whoever is left waiting holds up no later request.
        """
        rows = self._rows_left - max(1, int(part * self._rows_left))
        tokens = self._tokens_left - max(1, int(part * self._tokens_left))
        self._widen(-rows, -tokens)
        self._part, self._ceiling_s = part, most_s
        yield
        self._widen(rows, tokens)
        self._part, self._ceiling_s, self._admitting = 1.0, math.inf, True

    def add(self, seq: SequenceState, limit_s: float = math.inf) -> ScheduledChunk | None:
        """Add as much of a request as keeps the step within `limit_s`, if it can have blocks."""
        limit_s = min(limit_s * self._part, self._ceiling_s)
        if self.full or (self.chunks and self.duration_s >= limit_s):
            return None
        tokens = self._resume(seq, limit_s) if seq.blocks else self._admit(seq, limit_s)
        if not tokens:
            return None
        samples = tokens == seq.pending
        scored = 0
        if seq.is_scoring:
            scored = tokens - 1 if samples else tokens
        chunk = ScheduledChunk(seq, seq.computed, tokens, samples, scored=scored)
        self.chunks[seq] = chunk
        self.duration_s += self._overhead_s(seq) + self.costs.chunk_s(chunk.start, tokens)
        self.duration_s += chunk.scored * self.costs.sample_s
        self._compartments.add(seq.compartment)
        self._rows_left -= 1
        self._scores_left -= chunk.scored
        self._tokens_left -= tokens
        return chunk

    def add_drafts(self, limit_s: float = math.inf) -> None:
        """Add the drafts that are likely to save more time than they take. Call it last."""
        # An accepted draft spares its stream a row, and the row's part of a pass.
        part_of_pass_s = self.costs.step_s * len(self._compartments) / max(1, len(self.chunks))
        for seq, chunk in self.chunks.items():
            if not (seq.proposer and seq.decoding) or seq.standing:
                continue
            draft_s = self.costs.draft_s(chunk.start)
            saved_s = part_of_pass_s + self.costs.chunk_s(chunk.start, 1)
            wanted = seq.request.sampling.max_tokens - seq.generated - 1
            count = sum(
                seq.proposer.hit_rate**n * saved_s > draft_s
                and self.duration_s + n * draft_s <= limit_s
                for n in range(1, min(MOST_DRAFTS, wanted, self._tokens_left) + 1)
            )
            drafts = seq.proposer.propose(count)
            drafts = drafts[: self._kv_cache.room_for_drafts(seq, len(drafts))]
            self.chunks[seq] = chunk._replace(drafts=drafts)
            self.duration_s += len(drafts) * draft_s
            self._tokens_left -= len(drafts)

    def _widen(self, rows: int, tokens: int) -> None:
        self._rows_left += rows
        self._scores_left += rows
        self._tokens_left += tokens

    def _overhead_s(self, seq: SequenceState) -> float:
        """Return what a request adds beside its tokens: a further pass, if it needs one."""
        is_paid = not self._compartments or seq.compartment in self._compartments
        return 0.0 if is_paid else self.costs.step_s

    def _resume(self, seq: SequenceState, limit_s: float) -> int:
        """Find room for a request that holds blocks. Return how many of its tokens can run."""
        tokens = self._affordable(seq, seq.computed, limit_s)
        if tokens and not self._kv_cache.grow(seq, self.chunks):
            self._admitting = False
            return 0
        return tokens

    def _admit(self, seq: SequenceState, limit_s: float) -> int:
        """Give a waiting request its blocks. Return how many of its tokens can run."""
        if not self._admitting:
            return 0
        hits = self._kv_cache.hits(seq)
        start = len(hits) * self._kv_cache.block_tokens
        if charge_prompt(seq, len(seq.tokens) - start, self.now_s):
            self.reordered = True
            return 0
        tokens = self._affordable(seq, start, limit_s)
        # Nobody overtakes a request that waits, or small ones could starve a large one.
        self._admitting = bool(tokens) and self._kv_cache.admit(seq, hits, self.chunks)
        return tokens if self._admitting else 0

    def _affordable(self, seq: SequenceState, start: int, limit_s: float) -> int:
        """Count the tokens from `start` on that fit in what is left of the step."""
        most = min(len(seq.tokens) - start, self._tokens_left)
        left_s = limit_s - self.duration_s - self._overhead_s(seq)
        costs = self.costs
        if seq.is_scoring:
            most = min(most, self._scores_left)
            costs = replace(costs, token_s=costs.token_s + costs.sample_s)
        tokens = costs.tokens_within(start, left_s, most)
        return tokens if self.chunks else max(tokens, 1)  # however tight the limit, make progress
