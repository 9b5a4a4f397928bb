"""Plans steps and applies their results. It has no tensors and no clock: times are arguments.

There are no prefill and decode phases. Each request's computed count chases its token count, and a
span that catches up samples the next token.
"""

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

from sordino.replicas.blocks import BlockPool, blocks_for
from sordino.replicas.costs import CostEstimate
from sordino.replicas.draft import Draft
from sordino.replicas.job import BLOCK_TOKENS, Job
from sordino.replicas.memory import Memory
from sordino.replicas.policy import fill_paced, fill_unpaced
from sordino.replicas.prompt_clock import charge_prompt
from sordino.replicas.requests import Party, Request, Span, work_of
from sordino.replicas.settings import EngineSettings
from sordino.replicas.shares import mark_shares
from sordino.replicas.speculation import Lookup


class InvalidJobError(ValueError):
    """The job could never run on this engine."""


@dataclass(frozen=True, slots=True)
class EngineStats:
    running: int  # jobs that hold blocks
    waiting: int
    free_blocks: int
    cached_blocks: int
    used_blocks: int
    preemptions: int  # this and the next two since the start
    guesses: int
    right_guesses: int


class Scheduler:
    def __init__(self, settings: EngineSettings, secret: bytes, estimate: CostEstimate) -> None:
        if min(settings.max_rows, settings.max_step_tokens) < 1:
            raise ValueError("max_rows and max_step_tokens must be at least 1")
        if settings.kv_cache_tokens < BLOCK_TOKENS:
            raise ValueError(f"kv_cache_tokens must be at least {BLOCK_TOKENS}")
        self.estimate = estimate
        self.pool = BlockPool(settings.kv_cache_tokens // BLOCK_TOKENS, secret, settings.model_dir)
        self._settings = settings
        self._memory = Memory(self.pool)
        self._requests: dict[Request, None] = {}
        self._parties: dict[str, Party] = {}
        self._arrivals = 0
        self._steps = 0
        self._guesses = self._right_guesses = 0

    @property
    def idle(self) -> bool:
        return not self._requests

    def stats(self) -> EngineStats:
        running, pool = len(self._memory.holders), self.pool
        waiting = len(self._requests) - running
        totals = self._memory.preemptions, self._guesses, self._right_guesses
        return EngineStats(running, waiting, pool.free, pool.cached, pool.used, *totals)

    def add(self, job: Job, received: float) -> Request:
        self._check(job)
        party = self._parties.setdefault(job.party, Party(last_turn=self._steps))
        due = received + job.deadlines.first_due_s if job.deadlines else math.inf
        self._arrivals += 1
        tokens = [*job.prompt, *job.produced]
        request = Request(job, party, self._arrivals, tokens, due, promised=due)
        if self._settings.speculation and not (job.sensitive or job.sampling.is_steered):
            request.lookup = Lookup(tuple(tokens))
        self._requests[request] = party.requests[request] = None
        hits = self._memory.hits(request)
        request.public_blocks = sum(map(self.pool.is_pinned, hits))
        charge_prompt(request, len(tokens) - len(hits) * BLOCK_TOKENS, received)
        return request

    def remove(self, request: Request) -> None:
        """Ends a request, finished or not. Its whole blocks stay in the cache."""
        self._memory.release(request)
        del self._requests[request], request.party.requests[request]
        if not request.party.requests:
            del self._parties[request.job.party]

    def plan(self, now: float, unready: Container[object] = ()) -> list[Span]:
        """The next step, empty only if idle or some are unready. Apply it before any other call."""
        costs = self.estimate.costs
        mark_shares(self._parties.values(), costs, self.pool.size)
        ready = [request for request in self._requests if request not in unready]
        paced = [request for request in ready if request.job.deadlines]
        unpaced = [request for request in ready if not request.job.deadlines]
        while True:
            draft = Draft(self._settings, self._memory, costs, now)
            if paced and (pace := paced[0].job.deadlines):  # a pool has one pace
                fill_paced(draft, paced, pace)
            if unpaced and not draft.spans:
                fill_unpaced(draft, unpaced, self._settings.max_rows)
            if draft.spans or not draft.reordered:
                return list(draft.spans.values())

    def apply(
        self, plan: list[Span], sampled: Mapping[Request, Sequence[int]], started: float, now: float
    ) -> None:
        """Records that a plan ran from `started` until `now`, and the tokens that it gave."""
        self._steps += 1
        self.estimate.observe(work_of(plan), now - started)
        for span in plan:
            request, tokens = span.request, sampled.get(span.request, ())
            if not request.decoding:
                request.party.last_turn = self._steps
            for token in tokens:
                request.append(token, now)
            # A wrong guess's keys and values are never counted, and the next step overwrites them.
            right_guesses = max(0, len(tokens) - 1)
            self._memory.advance(request, span.tokens + right_guesses)
            self._guesses += len(span.guesses)
            self._right_guesses += right_guesses

    def _check(self, job: Job) -> None:
        if not job.prompt or job.sampling.max_tokens <= len(job.produced):
            raise InvalidJobError("a job needs a prompt and max_tokens of at least 1")
        if job.deadlines and job.deadlines.prompt_lanes < 1:
            raise InvalidJobError("prompt_lanes must be at least 1")
        # The last token is sampled but never computed.
        if blocks_for(len(job.prompt) + job.sampling.max_tokens - 1) > self.pool.size:
            raise InvalidJobError("the prompt and max_tokens exceed kv_cache_tokens")
