"""The engine's step: plan, run, apply. One thread owns an Engine."""

import logging
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from sordino.replicas.batch import Chunk
from sordino.replicas.checkpoint import inspect_checkpoint
from sordino.replicas.costs import CostEstimate
from sordino.replicas.job import BLOCK_TOKENS, Job, Token
from sordino.replicas.output import Output
from sordino.replicas.requests import Request, Span
from sordino.replicas.runner import Runner
from sordino.replicas.sampling import Choice, Draw, choose
from sordino.replicas.scheduler import InvalidJobError, Scheduler
from sordino.replicas.settings import EngineSettings
from sordino.replicas.text import Vocabulary

_log = logging.getLogger(__name__)


class EngineError(RuntimeError):
    """A job, or the whole engine, failed. Only a cause's type is named: its text may quote data."""


@dataclass(slots=True, eq=False, repr=False)
class Ticket:
    """A job as submitted. Its identity names it, so that request ids may repeat."""

    job: Job
    received: float
    deliver: Callable[[Token | Exception], None]


class Engine:
    def __init__(self, settings: EngineSettings) -> None:
        if settings.threads is not None:
            torch.set_num_threads(settings.threads)
        checkpoint = inspect_checkpoint(settings.model_dir)
        self._vocabulary = Vocabulary(checkpoint.tokenizer_file)
        self.runner = Runner(checkpoint, settings)
        blocks = self.runner.cache_blocks()
        sized = replace(settings, kv_cache_tokens=blocks * BLOCK_TOKENS)
        self.scheduler = Scheduler(sized, secrets.token_bytes(32), CostEstimate())
        self._cache = self.runner.new_cache(blocks)
        self._requests: dict[Ticket, Request] = {}
        self._outputs: dict[Request, tuple[Ticket, Output]] = {}
        self._outbox: list[tuple[Ticket, Token | Exception]] = []
        # A first pass is slow, and would mislead the cost estimate.
        self.runner.run([Chunk([0], 0, [0], logits=1)], self._cache)

    def submit(self, ticket: Ticket) -> None:
        try:
            self._check(ticket.job)
            output = Output(ticket.job, self._vocabulary, self.runner.checkpoint.eos_ids)
            request = self.scheduler.add(ticket.job, ticket.received)
        except Exception as error:
            reason = error if isinstance(error, InvalidJobError) else _failure(ticket, error)
            self._outbox.append((ticket, reason))
        else:
            self._requests[ticket] = request
            self._outputs[request] = (ticket, output)

    def cancel(self, ticket: Ticket) -> None:
        if request := self._requests.pop(ticket, None):
            del self._outputs[request]
            self.scheduler.remove(request)

    def take_results(self) -> list[tuple[Ticket, Token | Exception]]:
        results, self._outbox = self._outbox, []
        return results

    def step(self) -> None:
        started = time.monotonic()
        plan = self.scheduler.plan(started)
        if not plan:
            raise EngineError("the scheduler is stuck")
        plan, choices = self._run(plan)
        sampling = [span.request for span in plan if span.samples]
        results = {r: self._next_token(r, each) for r, each in zip(sampling, choices, strict=True)}
        sampled = {r: result.id for r, result in results.items() if isinstance(result, Token)}
        self.scheduler.apply(plan, sampled, started, time.monotonic())
        for request, result in results.items():
            self._emit(request, result)

    def _run(self, plan: list[Span]) -> tuple[list[Span], list[Choice | None]]:
        """The spans that ran, and their choices. After a failure each span gets a pass alone."""
        try:
            logits = self.runner.run([_chunk(span) for span in plan], self._cache)
            draws = [Draw(s.request.job.sampling, s.start + s.tokens) for s in plan if s.samples]
            return plan, choose(logits, draws)
        except Exception as error:
            if len(plan) == 1:
                request = plan[0].request
                self._emit(request, _failure(self._outputs[request][0], error))
                return [], []
        alone = [self._run([span]) for span in plan]
        return [s for spans, _ in alone for s in spans], [r for _, rows in alone for r in rows]

    def _next_token(self, request: Request, choice: Choice | None) -> Token | Exception:
        ticket, output = self._outputs[request]
        try:
            if choice is None:
                raise FloatingPointError("the model's logits are not finite")
            return output.next_token(choice, request.cached_tokens or 0)
        except Exception as error:
            return _failure(ticket, error)

    def _emit(self, request: Request, result: Token | Exception) -> None:
        ticket, _ = self._outputs[request]
        self._outbox.append((ticket, result))
        if isinstance(result, Exception) or result.finish_reason:
            self.cancel(ticket)

    def _check(self, job: Job) -> None:
        checkpoint, sampling = self.runner.checkpoint, job.sampling
        if len(job.prompt) + sampling.max_tokens > checkpoint.context_tokens:
            raise InvalidJobError("the prompt and max_tokens exceed the model's context")
        if not all(type(t) is int and 0 <= t < checkpoint.vocab_size for t in job.prompt):
            raise InvalidJobError("the prompt holds a token id outside the vocabulary")
        if not (sampling.temperature >= 0 and 0 <= sampling.top_p <= 1):
            raise InvalidJobError("temperature must be at least 0, and top_p between 0 and 1")


def _chunk(span: Span) -> Chunk:
    tokens = span.request.tokens[span.start : span.start + span.tokens]
    return Chunk(tokens, span.start, span.request.blocks, span.samples)


def _failure(ticket: Ticket, cause: Exception) -> EngineError:
    _log.error("job %s failed with %s", ticket.job.request_id, type(cause).__name__)
    return EngineError(f"the job failed with {type(cause).__name__}")
