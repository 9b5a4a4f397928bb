"""The engine's step: plan, run, apply. One thread owns an Engine."""

import logging
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import islice

import torch

from sordino.replicas.batch import Chunk
from sordino.replicas.checkpoint import inspect_checkpoint
from sordino.replicas.costs import CostEstimate
from sordino.replicas.grammar import Grammars
from sordino.replicas.job import BLOCK_TOKENS, Job, Step, Token
from sordino.replicas.output import Output
from sordino.replicas.requests import Request, Span, passes_of
from sordino.replicas.runner import Runner
from sordino.replicas.sampling import Choice, Draw, choose
from sordino.replicas.scheduler import InvalidJobError, Scheduler
from sordino.replicas.settings import EngineSettings
from sordino.replicas.speculation import verified
from sordino.replicas.steering import Steerings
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
        # Room for the public prefixes, even if they have nothing in common, and for `_try_a_pass`.
        extra = sum(len(prefix) // BLOCK_TOKENS for prefix in settings.public_prefixes) + 1
        least_tokens = settings.kv_cache_tokens + extra * BLOCK_TOKENS
        self.runner = Runner(checkpoint, replace(settings, kv_cache_tokens=least_tokens))
        blocks = self.runner.cache_blocks()
        sized = replace(settings, kv_cache_tokens=(blocks - extra) * BLOCK_TOKENS)
        self.scheduler = Scheduler(sized, secrets.token_bytes(32), CostEstimate())
        self._cache = self.runner.new_cache(blocks)
        shape = checkpoint.tokenizer_file, checkpoint.vocab_size, checkpoint.eos_ids
        self._steerings = Steerings(Grammars.of(*shape))
        self._requests: dict[Ticket, Request] = {}
        self._outputs: dict[Request, tuple[Ticket, Output]] = {}
        self._outbox: list[tuple[Ticket, Token | Exception]] = []
        self._try_a_pass()  # the first is slow, and would mislead the cost estimate
        for prefix in settings.public_prefixes:
            self._pin(prefix, settings.max_step_tokens)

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
            self._steerings.add(request, ticket.job)

    def cancel(self, ticket: Ticket) -> None:
        if request := self._requests.pop(ticket, None):
            del self._outputs[request]
            self._steerings.remove(request, ticket.job)
            self.scheduler.remove(request)

    def take_results(self) -> list[tuple[Ticket, Token | Exception]]:
        results, self._outbox = self._outbox, []
        return results

    def step(self) -> None:
        unready = self._steerings.unready()
        plan = self.scheduler.plan(started := time.monotonic(), unready)
        if not plan:
            if unready:
                return
            raise EngineError("the scheduler is stuck")
        results = {span: tokens for each in passes_of(plan) for span, tokens in self._run(each)}
        sampled = {
            span.request: [token.id for token in tokens if isinstance(token, Token)]
            for span, tokens in results.items()
        }
        prompt_tokens = sum(span.tokens for span in plan if not span.request.decoding)
        self.scheduler.apply(list(results), sampled, started, ended := time.monotonic())
        whole = ended - started, len(plan), prompt_tokens, self.scheduler.stats().waiting
        sharing = {span.request.job.tenant for span in plan if not span.request.compartment}
        for span, tokens in results.items():
            others = 0 if span.request.compartment else len(sharing) - 1
            for n, token in enumerate(tokens):
                if isinstance(token, Token):
                    token = replace(token, step=Step(*whole, others, drafted=n > 0))
                self._emit(span.request, token)

    def purge(self, owner: str) -> int:
        blocks = self.scheduler.pool.purge(owner)
        self._cache[:, blocks] = 0
        return len(blocks)

    def _run(self, spans: list[Span]) -> list[tuple[Span, list[Token | Exception]]]:
        """The spans that ran, and what they gave. After a failure each span gets a pass alone."""
        try:
            logits = self.runner.run([_chunk(span) for span in spans], self._cache)
            for row, request in enumerate(s.request for s in spans for _ in range(s.draws)):
                if steering := self._steerings.get(request):
                    steering.apply(logits[row])
            choices = iter(choose(logits, [draw for span in spans for draw in _draws(span)]))
        except Exception as error:
            if len(spans) > 1:
                return [result for span in spans for result in self._run([span])]
            request = spans[0].request
            self._emit(request, _failure(self._outputs[request][0], error))
            # Some faults of a GPU last for good. Then the engine must die, so that it is replaced.
            self._try_a_pass()
            return []
        return [(span, self._tokens(span, list(islice(choices, span.draws)))) for span in spans]

    def _tokens(self, span: Span, choices: list[Choice | None]) -> list[Token | Exception]:
        ticket, output = self._outputs[span.request]
        tokens: list[Token] = []
        try:
            for choice in choices[: verified(span.guesses, [c and c.token for c in choices])]:
                if choice is None:
                    raise FloatingPointError("the model's logits are not finite")
                tokens.append(output.next_token(choice, span.request.cached_tokens or 0))
                steering = self._steerings.get(span.request)
                if steering and steering.has_failed:
                    tokens[-1] = replace(tokens[-1], finish_reason="length")
                if tokens[-1].finish_reason:
                    break
                if steering:
                    steering.advance([choice.token])
        except Exception as error:
            return [*tokens, _failure(ticket, error)]
        return [*tokens]

    def _emit(self, request: Request, result: Token | Exception) -> None:
        ticket, _ = self._outputs[request]
        self._outbox.append((ticket, result))
        if isinstance(result, Exception) or result.finish_reason:
            self.cancel(ticket)

    def _try_a_pass(self) -> None:
        spare_block = self._cache.shape[1] - 1
        self.runner.run([Chunk([0], 0, [spare_block], logits=1)], self._cache).cpu()

    def _pin(self, prefix: tuple[int, ...], step_tokens: int) -> None:
        blocks, computed = self.scheduler.pool.pin(prefix)
        whole = prefix[: len(blocks) * BLOCK_TOKENS]
        for start in range(computed * BLOCK_TOKENS, len(whole), step_tokens):
            chunk = Chunk(whole[start : start + step_tokens], start, blocks, logits=0)
            self.runner.run([chunk], self._cache)

    def _check(self, job: Job) -> None:
        checkpoint, sampling = self.runner.checkpoint, job.sampling
        if len(job.prompt) + sampling.max_tokens > checkpoint.context_tokens:
            raise InvalidJobError("the prompt and max_tokens exceed the model's context")
        if not all(
            type(t) is int and 0 <= t < checkpoint.vocab_size for t in job.prompt + job.produced
        ):
            raise InvalidJobError("the prompt holds a token id outside the vocabulary")
        if not (sampling.temperature >= 0 and 0 <= sampling.top_p <= 1):
            raise InvalidJobError("temperature must be at least 0, and top_p between 0 and 1")


def _chunk(span: Span) -> Chunk:
    tokens = span.request.tokens[span.start : span.start + span.tokens]
    return Chunk([*tokens, *span.guesses], span.start, span.request.blocks, span.draws)


def _draws(span: Span) -> list[Draw]:
    first = span.start + span.tokens
    return [Draw(span.request.job.sampling, first + n) for n in range(span.draws)]


def _failure(ticket: Ticket, cause: Exception) -> EngineError:
    _log.error("job %s failed with %s", ticket.job.request_id, type(cause).__name__)
    return EngineError(f"the job failed with {type(cause).__name__}")
