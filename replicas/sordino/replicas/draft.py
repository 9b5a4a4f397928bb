"""A step while it is being planned: the rows, tokens, time and blocks that it has taken so far."""

import math

from sordino.replicas.costs import StepCosts
from sordino.replicas.job import BLOCK_TOKENS
from sordino.replicas.memory import Memory
from sordino.replicas.prompt_clock import charge_prompt
from sordino.replicas.requests import Request, Span
from sordino.replicas.settings import EngineSettings
from sordino.replicas.speculation import MOST_GUESSES


class Draft:
    def __init__(
        self, settings: EngineSettings, memory: Memory, costs: StepCosts, now: float
    ) -> None:
        self.costs = costs
        self.now = now
        self.spans: dict[Request, Span] = {}
        self.duration_s = costs.step_s
        self.reordered = False  # a request's place in the queue changed while planning
        self._memory = memory
        self._rows_left = settings.max_rows
        self._tokens_left = settings.max_step_tokens
        self._admitting = True
        self._compartments: set[str | None] = set()  # each costs a pass

    @property
    def full(self) -> bool:
        return not (self._rows_left and self._tokens_left)

    def add(self, request: Request, limit_s: float = math.inf) -> Span | None:
        """Adds as much of a request as keeps the step within `limit_s`, if it can have blocks."""
        if self.full or (self.spans and self.duration_s >= limit_s):
            return None
        tokens = self._resume(request, limit_s) if request.blocks else self._admit(request, limit_s)
        if not tokens:
            return None
        span = Span(request, request.computed, tokens, tokens == request.pending)
        self.spans[request] = span
        self.duration_s += self._new_pass_s(request) + self.costs.chunk_s(span.start, tokens)
        self._compartments.add(request.compartment)
        self._rows_left -= 1
        self._tokens_left -= tokens
        return span

    def add_guesses(self, limit_s: float = math.inf) -> None:
        """Adds those that are likely to save more time than they take. Call it last."""
        # A right guess spares its stream a row, and the row's part of a pass.
        part_of_pass_s = self.costs.step_s * len(self._compartments) / max(1, len(self.spans))
        for request, span in self.spans.items():
            if not (request.lookup and request.decoding) or request.beyond_share:
                continue
            guess_s = self.costs.guess_s(span.start)
            saved_s = part_of_pass_s + self.costs.chunk_s(span.start, 1)
            wanted = request.job.sampling.max_tokens - request.generated - 1
            count = sum(
                request.lookup.hit_rate**n * saved_s > guess_s
                and self.duration_s + n * guess_s <= limit_s
                for n in range(1, min(MOST_GUESSES, wanted, self._tokens_left) + 1)
            )
            guesses = request.lookup.guesses(count)
            guesses = guesses[: self._memory.room_for_guesses(request, len(guesses))]
            self.spans[request] = span._replace(guesses=guesses)
            self.duration_s += len(guesses) * guess_s
            self._tokens_left -= len(guesses)

    def _new_pass_s(self, request: Request) -> float:
        is_paid = not self._compartments or request.compartment in self._compartments
        return 0.0 if is_paid else self.costs.step_s

    def _resume(self, request: Request, limit_s: float) -> int:
        tokens = self._affordable(request, request.computed, limit_s)
        if tokens and not self._memory.grow(request, self.spans):
            self._admitting = False
            return 0
        return tokens

    def _admit(self, request: Request, limit_s: float) -> int:
        if not self._admitting:
            return 0
        hits = self._memory.hits(request)
        start = len(hits) * BLOCK_TOKENS
        if charge_prompt(request, len(request.tokens) - start, self.now):
            self.reordered = True
            return 0
        tokens = self._affordable(request, start, limit_s)
        # Nobody overtakes a request that waits, or small ones could starve a large one.
        self._admitting = bool(tokens) and self._memory.admit(request, hits, self.spans)
        return tokens if self._admitting else 0

    def _affordable(self, request: Request, start: int, limit_s: float) -> int:
        most = min(len(request.tokens) - start, self._tokens_left)
        tokens = self.costs.tokens_within(
            start, limit_s - self.duration_s - self._new_pass_s(request), most
        )
        return tokens if self.spans else max(tokens, 1)  # however tight the limit, make progress
