"""Plans steps and applies their results. It has no tensors and no clock: times are arguments.

There are no prefill and decode phases. Each request's computed count chases its token count, and a
chunk that catches up samples the next token.
"""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

from sordino.replicas.protocol.deadlines import Load
from sordino.replicas.protocol.request import BLOCK_TOKENS, EngineRequest, blocks_for
from sordino.replicas.protocol.settings import EngineSettings
from sordino.replicas.scheduler.block_pool import BlockPool
from sordino.replicas.scheduler.builder import ScheduleBuilder
from sordino.replicas.scheduler.costs import CostEstimate
from sordino.replicas.scheduler.forecast import Capacity, Pending
from sordino.replicas.scheduler.kv_cache_manager import KVCacheManager
from sordino.replicas.scheduler.ngram_proposer import NgramProposer
from sordino.replicas.scheduler.policy import fill_paced, fill_unpaced
from sordino.replicas.scheduler.prompt_clock import charge_prompt
from sordino.replicas.scheduler.request_table import RequestTable
from sordino.replicas.scheduler.sequence import ScheduledChunk, SequenceState, passes_of, work_of
from sordino.replicas.scheduler.shares import rooms_of


class InvalidRequestError(ValueError):
    """The request could never run on this engine."""


@dataclass(frozen=True, slots=True)
class EngineStats:
    running: int  # requests that hold blocks
    waiting: int
    free_blocks: int
    cached_blocks: int
    used_blocks: int
    preemptions: int  # this and the next two since the start
    guesses: int  # draft tokens, under the name that `sordino status --json` gives them
    right_guesses: int


class Scheduler(RequestTable):
    def __init__(self, settings: EngineSettings, secret: bytes, estimate: CostEstimate) -> None:
        if min(settings.max_rows, settings.max_step_tokens) < 1:
            raise ValueError("max_rows and max_step_tokens must be at least 1")
        if settings.kv_cache_tokens < BLOCK_TOKENS:
            raise ValueError(f"kv_cache_tokens must be at least {BLOCK_TOKENS}")
        super().__init__()
        self.estimate = estimate
        self.pool = BlockPool(settings.kv_cache_tokens // BLOCK_TOKENS, secret, settings.model_dir)
        self._settings = settings
        self._kv_cache = KVCacheManager(self.pool)
        self._steps = 0
        self._drafts = self._accepted = 0

    @property
    def idle(self) -> bool:
        return not self.seqs

    def stats(self) -> EngineStats:
        running, pool = len(self._kv_cache.holders), self.pool
        waiting = len(self.seqs) - running
        totals = self._kv_cache.preemptions, self._drafts, self._accepted
        return EngineStats(running, waiting, pool.free, pool.cached, pool.used, *totals)

    def longest_step_s(self) -> float:
        context = max((len(seq.tokens) for seq in self.seqs), default=0)
        costs = self.estimate.costs
        return costs.step_s + costs.chunk_s(context, self._settings.max_step_tokens)

    def add(self, request: EngineRequest, received: float) -> SequenceState:
        self._check(request)
        seq = self.insert(request, received, self._steps)
        tokens, timetable = seq.tokens, seq.timetable
        is_plain = not (request.sensitive or request.sampling.needs_logits_processor)
        if self._settings.speculation and is_plain:
            seq.proposer = NgramProposer(tuple(tokens))
        hits = self._kv_cache.hits(seq)
        seq.public_blocks = sum(map(self.pool.is_pinned, hits))
        timetable.aim_early(len(hits) * BLOCK_TOKENS)
        charge_prompt(seq, len(tokens) - len(hits) * BLOCK_TOKENS, received)
        self.catch_up(seq)
        return seq

    def load(self, now: float) -> Load:
        """It also decides whose requests must make do with what is left of each step."""
        costs = self.estimate.costs
        # A step's fixed cost is paid again for each of a prompt's chunks.
        token_s = costs.step_s / self._settings.max_step_tokens
        pending = {
            seq: Pending(
                seq.request,
                seq.timetable,
                len(seq.tokens),
                seq.generated,
                0 if seq.decoding else seq.prefill_s(costs) + seq.uncomputed * token_s,
                seq.row_s(costs),
            )
            for seq in self.seqs
        }
        capacity = Capacity(
            costs.step_s, self._settings.max_rows, self.answers.tokens, self.estimate.noise
        )
        return self.forecast(pending, self._rooms(), capacity, now)

    def remove(self, seq: SequenceState) -> None:
        """Ends a request, finished or not. Its whole blocks stay in the cache."""
        self._kv_cache.release(seq)
        self.delete(seq)

    def plan(self, now: float, unready: Container[object] = ()) -> list[ScheduledChunk]:
        """The next step, empty only if idle or some are unready. Apply it before any other call."""
        costs = self.estimate.costs
        if now >= self.shares_stand_until_s:
            self.mark_shares(costs, self._rooms(), now)
        ready = [seq for seq in self.seqs if seq not in unready]
        paced = [seq for seq in ready if seq.request.deadlines]
        unpaced = [seq for seq in ready if not seq.request.deadlines]
        for seq in paced:
            seq.timetable.pass_time(now)
        while True:
            builder = ScheduleBuilder(self._settings, self._kv_cache, costs, now)
            if paced:
                fill_paced(builder, paced, self.estimate.noise)
            if unpaced and not builder.chunks:
                fill_unpaced(builder, unpaced, self._settings.max_rows, self._steps)
            if builder.chunks or not builder.reordered:
                return list(builder.chunks.values())

    def apply(
        self,
        plan: list[ScheduledChunk],
        sampled: Mapping[SequenceState, Sequence[int]],
        started: float,
        now: float,
    ) -> None:
        """Records that a plan ran from `started` until `now`, and the tokens that it gave."""
        self._steps += 1
        self._accrue_step(plan, now)
        self.estimate.observe(work_of(plan), now - started)
        for chunk in plan:
            seq, tokens = chunk.seq, sampled.get(chunk.seq, ())
            if not seq.decoding:
                seq.party.last_turn = self._steps
            for token in tokens:
                seq.append(token, now)
            # A wrong draft's keys and values are never counted, and the next step overwrites them.
            accepted = max(0, len(tokens) - 1)
            self._kv_cache.advance(seq, chunk.tokens + accepted)
            self._drafts += len(chunk.drafts)
            self._accepted += accepted

    def _rooms(self) -> dict[SequenceState, float]:
        return rooms_of(self.sharing_parties(), self.pool.size, self.pool.guaranteed())

    def _accrue_step(self, plan: list[ScheduledChunk], now: float) -> None:
        """Counts each chunk against its party, and a sensitive tenant's pass against its own."""
        costs = self.estimate.costs
        for chunks in passes_of(plan):
            if chunks[0].seq.compartment:
                self.accrue(chunks[0].seq, costs.step_s, now)
            for chunk in chunks:
                work_s = costs.chunk_s(chunk.start, chunk.tokens) + costs.sample_s * chunk.scored
                self.accrue(chunk.seq, work_s, now)

    def _check(self, request: EngineRequest) -> None:
        if not request.prompt or request.sampling.max_tokens <= len(request.produced):
            raise InvalidRequestError("a request needs a prompt and max_tokens of at least 1")
        if request.deadlines and request.deadlines.prompt_lanes <= 0:
            raise InvalidRequestError("prompt_lanes must be above 0")
        # The last token is sampled but never computed.
        if blocks_for(len(request.prompt) + request.sampling.max_tokens - 1) > self.pool.size:
            raise InvalidRequestError("the prompt and max_tokens exceed kv_cache_tokens")
