"""Plans steps and applies their results. It has no tensors and no clock: times are arguments.

There are no prefill and decode phases. Each request's computed count chases its token count, and a
chunk that catches up samples the next token.
"""

from collections.abc import Container, Mapping, Sequence

from sordino.replicas.protocol.request import EngineRequest, blocks_for
from sordino.replicas.protocol.settings import EngineSettings
from sordino.replicas.scheduler.block_pool import BlockPool
from sordino.replicas.scheduler.builder import ScheduleBuilder
from sordino.replicas.scheduler.costs import CostEstimate
from sordino.replicas.scheduler.forecast import Capacity, Pending
from sordino.replicas.scheduler.kv_cache_manager import KVCacheManager
from sordino.replicas.scheduler.mixed_steps import StepMixer
from sordino.replicas.scheduler.ngram_proposer import NgramProposer
from sordino.replicas.scheduler.policy import fill_paced, fill_unpaced
from sordino.replicas.scheduler.request_queue import EngineStats, RequestQueue, Workload
from sordino.replicas.scheduler.sequence import (
    Party,
    ScheduledChunk,
    SequenceState,
    passes_of,
    work_of,
)
from sordino.replicas.scheduler.shares import rooms_of


class InvalidRequestError(ValueError):
    """The request could never run on this engine."""


class Scheduler(RequestQueue):
    """The queue of the built-in engine, which calls `plan` and then `apply` for each step."""

    def __init__(
        self,
        settings: EngineSettings,
        secret: bytes,
        estimate: CostEstimate,
        own_blocks: range | None = None,
    ) -> None:
        """Use the whole cache, or only `own_blocks` if other schedulers have the rest."""
        if min(settings.max_rows, settings.max_step_tokens) < 1:
            raise ValueError("max_rows and max_step_tokens must be at least 1")
        if not settings.blocks:
            raise ValueError(f"kv_cache_tokens must be at least {settings.block_tokens}")
        super().__init__(estimate)
        self.pool = BlockPool(
            settings.blocks, secret, settings.model_dir, own_blocks, settings.block_tokens
        )
        self._settings = settings
        self._kv_cache = KVCacheManager(self.pool)
        self._drafts = self._accepted = 0
        self._mixer = StepMixer()

    def stats(self) -> EngineStats:
        running = len(self._kv_cache.holders)
        return EngineStats(
            running=running,
            waiting=len(self.seqs) - running,
            free_blocks=self.pool.free,
            cached_blocks=self.pool.cached,
            used_blocks=self.pool.used,
            preemptions=self._kv_cache.preemptions,
            guesses=self._drafts,
            right_guesses=self._accepted,
            block_tokens=self.pool.block_tokens,
        )

    def longest_step_s(self) -> float:
        """Estimate the longest that a step could take with the requests that it has."""
        context = max((len(seq.tokens) for seq in self.seqs), default=0)
        costs = self.estimate.costs
        return costs.step_s + costs.chunk_s(context, self._settings.max_step_tokens)

    def add(self, request: EngineRequest, received_s: float) -> SequenceState:
        """Queue a request, or raise InvalidRequestError if it could never run here."""
        self._check(request)
        return super().add(request, received_s)

    def plan(self, now_s: float, unready: Container[object] = ()) -> list[ScheduledChunk]:
        """Choose the next step's chunks. Apply the plan before any other call.

        It is empty only if the queue is idle or some of its requests are `unready`.
        """
        self._refresh_shares(now_s)
        ready = [seq for seq in self.seqs if seq not in unready]
        paced = [seq for seq in ready if seq.request.deadlines]
        unpaced = [seq for seq in ready if not seq.request.deadlines]
        for seq in paced:
            seq.timetable.pass_time(now_s)
        while True:
            builder = self._new_builder(now_s)
            self._fill_step(builder, paced, unpaced)
            if builder.chunks or not builder.reordered:
                return list(builder.chunks.values())

    def apply(
        self,
        plan: list[ScheduledChunk],
        sampled: Mapping[SequenceState, Sequence[int]],
        started_s: float,
        now_s: float,
    ) -> None:
        """Record that a plan ran from `started_s` until `now_s`, and the tokens that it gave."""
        self._rounds += 1
        self._accrue_step(plan, now_s)
        self.estimate.observe(work_of(plan), now_s - started_s)
        for chunk in plan:
            seq, tokens = chunk.seq, sampled.get(chunk.seq, ())
            if not seq.decoding:
                seq.party.last_round = self._rounds
            for token in tokens:
                seq.append(token, now_s)
            # A wrong draft's keys and values are never counted, and the next step overwrites them.
            accepted = max(0, len(tokens) - 1)
            self._kv_cache.advance(seq, chunk.tokens + accepted)
            self._drafts += len(chunk.drafts)
            self._accepted += accepted

    def purge(self, owner: str) -> list[int]:
        """Free an owner's cached blocks, and return them."""
        return self.pool.purge(owner)

    def _new_builder(self, now_s: float) -> ScheduleBuilder:
        return ScheduleBuilder(self._settings, self._kv_cache, self.estimate.costs, now_s)

    def _fill_step(
        self, builder: ScheduleBuilder, paced: list[SequenceState], unpaced: list[SequenceState]
    ) -> None:
        noise, rounds = self.estimate.noise, self._rounds
        if self.share:
            self._mixer.fill(builder, self.share, paced, unpaced, noise=noise, rounds=rounds)
            return
        if paced:
            fill_paced(builder, paced, noise)
        if unpaced and not builder.chunks:  # both are here only while a pool's pace changes
            fill_unpaced(builder, unpaced, rounds)

    def _take_in(self, seq: SequenceState) -> int:
        is_plain = not (seq.request.sensitive or seq.request.sampling.needs_logits_processor)
        if self._settings.speculation and is_plain:
            seq.proposer = NgramProposer(tuple(seq.tokens))
        hits = self._kv_cache.hits(seq)
        seq.public_blocks = sum(map(self.pool.is_pinned, hits))
        return len(hits) * self.pool.block_tokens

    def _let_go(self, seq: SequenceState) -> None:
        """Release a request's blocks. The whole ones stay in the cache."""
        self._kv_cache.release(seq)

    def _workload(self, seqs: Sequence[SequenceState], now_s: float) -> Workload:
        costs, pending = self.estimate.costs, {}
        # A step's fixed cost is paid again for each of a prompt's chunks.
        token_s = costs.step_s / self._settings.max_step_tokens
        for seq in seqs:
            prompt_s = 0 if seq.decoding else seq.prefill_s(costs) + seq.uncomputed * token_s
            pending[seq] = Pending(seq, prompt_s, seq.row_s(costs))
        capacity = Capacity(
            step_s=costs.step_s,
            max_rows=self._settings.max_rows,
            answer_tokens=self._answers.tokens,
            noise=self.estimate.noise,
        )
        return Workload(pending, capacity)

    def _rooms(self, parties: Sequence[Party]) -> dict[SequenceState, float]:
        return rooms_of(parties, self.pool)

    def _accrue_step(self, plan: list[ScheduledChunk], now_s: float) -> None:
        """Count each chunk against its party, and a sensitive tenant's pass against its own."""
        costs = self.estimate.costs
        for chunks in passes_of(plan):
            if chunks[0].seq.compartment:
                self._accrue(chunks[0].seq, costs.step_s, now_s)
            for chunk in chunks:
                work_s = costs.chunk_s(chunk.start, chunk.tokens) + costs.sample_s * chunk.scored
                self._accrue(chunk.seq, work_s, now_s)

    def _check(self, request: EngineRequest) -> None:
        if not request.prompt or request.sampling.max_tokens <= len(request.produced):
            raise InvalidRequestError("a request needs a prompt and max_tokens of at least 1")
        if request.deadlines and request.deadlines.prompt_lanes <= 0:
            raise InvalidRequestError("prompt_lanes must be above 0")
        # The last token is sampled but never computed.
        tokens = len(request.prompt) + request.sampling.max_tokens - 1
        if blocks_for(tokens, self.pool.block_tokens) > self.pool.size:
            raise InvalidRequestError("the prompt and max_tokens exceed kv_cache_tokens")
