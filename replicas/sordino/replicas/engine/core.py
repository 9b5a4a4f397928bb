"""The engine's step: plan, run, apply. One thread owns an Engine."""

import logging
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NamedTuple

from sordino.replicas.engine.local_runner import LocalRunner
from sordino.replicas.engine.output_processor import OutputProcessor
from sordino.replicas.engine.pass_runner import PassRunner, extra_blocks
from sordino.replicas.engine.ticket import EngineError, LateMasks, Result, Ticket
from sordino.replicas.executor.logits_processors import LogitsProcessors
from sordino.replicas.model.grammar import Grammars
from sordino.replicas.model.text import Vocabulary
from sordino.replicas.protocol.outputs import Choice, EngineOutput, Step
from sordino.replicas.protocol.settings import EngineSettings
from sordino.replicas.protocol.tokens import Token
from sordino.replicas.scheduler.costs import CostEstimate, StepCosts
from sordino.replicas.scheduler.ngram_proposer import verified
from sordino.replicas.scheduler.scheduler import InvalidRequestError, Scheduler
from sordino.replicas.scheduler.sequence import Filler, ScheduledChunk, SequenceState, passes_of

_log = logging.getLogger(__name__)

_Tokens = list[Token | Exception]


class _Running(NamedTuple):
    """What the engine keeps for a request, beside what the scheduler does."""

    ticket: Ticket
    output: OutputProcessor


class Engine:
    def __init__(
        self,
        settings: EngineSettings,
        meanwhile: Callable[["Engine"], None] = lambda _: None,
        runner: PassRunner | None = None,
    ) -> None:
        """Load the model, unless a `runner` has it already, and pin the public prefixes.

        A step calls `meanwhile` before any wait, and if it can, after starting a GPU's pass.
        """
        self.runner, self._meanwhile = runner or LocalRunner(settings), meanwhile
        self._model = model = self.runner.model
        self._vocabulary = Vocabulary(model.tokenizer_file)
        blocks = self.runner.blocks - extra_blocks(settings, self.runner.block_tokens)
        self.sized = replace(
            settings,
            kv_cache_tokens=blocks * self.runner.block_tokens,
            block_tokens=self.runner.block_tokens,
        )
        self.scheduler = Scheduler(self.sized, secrets.token_bytes(32), CostEstimate())
        grammars = Grammars.of(model.tokenizer_file, model.vocab_size, model.eos_ids)
        self._processors = LogitsProcessors(grammars, model.eos_ids)
        self._seqs: dict[Ticket, SequenceState] = {}
        self._running: dict[SequenceState, _Running] = {}
        self._outbox: list[tuple[Ticket, Result]] = []
        self.runner.try_a_pass()  # the first is slow, and would mislead the cost estimate
        for prefix in settings.public_prefixes:
            self._pin(prefix)

    def submit(self, ticket: Ticket) -> SequenceState | None:
        """Queue a request. If it is refused, return None, and make the error its result."""
        try:
            self._check(ticket)
            output = OutputProcessor(ticket.request, self._vocabulary, self._model.eos_ids)
            seq = self.scheduler.add(ticket.request, ticket.received)
        except Exception as error:
            reason = error if isinstance(error, InvalidRequestError) else _failure(ticket, error)
            self._outbox.append((ticket, reason))
            return None
        self._seqs[ticket] = seq
        self._running[seq] = _Running(ticket, output)
        self._processors.add(seq, ticket.request)
        self.runner.add(seq, ticket.lora, self._processors.get(seq))
        return seq

    def cancel(self, ticket: Ticket) -> None:
        if seq := self._seqs.pop(ticket, None):
            del self._running[seq]
            self._processors.remove(seq, ticket.request)
            self.runner.remove(seq)
            self.scheduler.remove(seq)

    def take_results(self) -> list[tuple[Ticket, Result]]:
        """Return the outputs and errors that have been made since the last call."""
        results, self._outbox = self._outbox, []
        return results

    def step(self) -> None:
        """Plan one step, run it, and queue its results."""
        unready = self._processors.unready()
        plan = self.scheduler.plan(started := time.monotonic(), unready)
        if not plan:
            if unready:
                self._meanwhile(self)
                return
            raise EngineError("the scheduler is stuck")
        self.run(plan, started, time.monotonic)

    def run(
        self,
        plan: list[ScheduledChunk],
        started: float,
        now: Callable[[], float],
        fillers: Sequence[Filler] = (),
        late_masks: LateMasks = frozenset,
    ) -> None:
        """Run a plan with any dummy tokens, tell the scheduler, and queue the results."""
        results = {
            chunk: tokens
            for chunks, own_fillers in _passes(plan, fillers)
            for chunk, tokens in self._run(chunks, own_fillers, late_masks)
        }
        sampled = {
            chunk.seq: [token.id for token in tokens if isinstance(token, Token)]
            for chunk, tokens in results.items()
        }
        prompt_tokens = sum(chunk.tokens for chunk in plan if not chunk.seq.decoding)
        self.scheduler.apply(list(results), sampled, started, ended := now())
        waiting = self.scheduler.stats().waiting
        sharing = {chunk.seq.request.tenant for chunk in plan if not chunk.seq.compartment}
        for chunk, tokens in results.items():
            others = 0 if chunk.seq.compartment else len(sharing) - 1
            for n, token in enumerate(tokens):
                if not isinstance(token, Token):
                    self._emit(chunk.seq, token)
                    continue
                step = Step(
                    seconds=ended - started,
                    rows=len(plan),
                    prompt_tokens=prompt_tokens,
                    waiting=waiting,
                    other_tenants=others,
                    drafted=n > 0,
                )
                self._emit(chunk.seq, EngineOutput(token, chunk.seq.cached_tokens or 0, step))

    def has_mask(self, seq: SequenceState) -> bool:
        """Say whether the mask of a request's grammar is ready for its next token."""
        processor = self._processors.get(seq)
        return processor is None or processor.has_mask

    def measure(self, concurrency: int, context_tokens: int) -> StepCosts:
        """Time synthetic steps around that load, and seed the scheduler with their costs."""
        costs = self.runner.measure(concurrency, context_tokens, self.scheduler.pool)
        self.scheduler.estimate = CostEstimate(costs)
        return costs

    def purge(self, owner: str) -> int:
        """Erase an owner's cached blocks, and return their number."""
        blocks = self.scheduler.purge(owner)
        self.runner.erase(blocks)
        return len(blocks)

    def _run(
        self, chunks: list[ScheduledChunk], fillers: Sequence[Filler], late_masks: LateMasks
    ) -> list[tuple[ScheduledChunk, _Tokens]]:
        """Run one pass, and return each chunk that ran with its tokens.

        If the pass fails, each chunk gets a pass alone, so that only the one at fault fails.
        """
        try:
            meanwhile = partial(self._meanwhile, self)
            choices = iter(self.runner.run(chunks, fillers, late_masks, meanwhile))
        except Exception as error:
            if len(chunks) + len(fillers) > 1 and chunks:
                return [each for chunk in chunks for each in self._run([chunk], (), late_masks)]
            for chunk in chunks:
                self._emit(chunk.seq, _failure(self._running[chunk.seq].ticket, error))
            # Some faults of a GPU last for good. Then the engine must die, so that it is replaced.
            self.runner.try_a_pass()
            return []
        chosen = [(chunk, list(islice(choices, chunk.draws))) for chunk in chunks]
        late = late_masks()
        return [(chunk, self._tokens(chunk, own)) for chunk, own in chosen if chunk.seq not in late]

    def _tokens(self, chunk: ScheduledChunk, choices: list[Choice | None]) -> _Tokens:
        """Turn a chunk's choices into tokens, up to the first wrong draft or the answer's end."""
        ticket, output = self._running[chunk.seq]
        tokens: list[Token] = []
        try:
            output.score(chunk.start, choices[: chunk.scored])
            choices = choices[chunk.scored :]
            for choice in choices[: verified(chunk.drafts, [c and c.token for c in choices])]:
                if choice is None:
                    raise FloatingPointError("the model's logits are not finite")
                tokens.append(output.next_token(choice))
                processor = self._processors.get(chunk.seq)
                if processor and processor.has_failed:
                    tokens[-1] = tokens[-1]._replace(finish_reason="length")
                if tokens[-1].finish_reason:
                    break
                if processor:
                    processor.advance([choice.token])
        except Exception as error:
            return [*tokens, _failure(ticket, error)]
        return [*tokens]

    def _emit(self, seq: SequenceState, result: Result) -> None:
        """Queue a result, and remove the request if this is its last."""
        ticket = self._running[seq].ticket
        self._outbox.append((ticket, result))
        if isinstance(result, Exception) or result.token.finish_reason:
            self.cancel(ticket)

    def _pin(self, prefix: tuple[int, ...]) -> None:
        """Compute a public prefix's whole blocks, and keep them in the cache for good."""
        blocks, computed = self.scheduler.pool.pin(prefix)
        block_tokens, step_tokens = self.sized.block_tokens, self.sized.max_step_tokens
        whole = prefix[: len(blocks) * block_tokens]
        for start in range(computed * block_tokens, len(whole), step_tokens):
            self.runner.prefill(whole[: start + step_tokens], start, blocks)

    def _check(self, ticket: Ticket) -> None:
        model, sampling = self._model, (request := ticket.request).sampling
        if request.adapter and not ticket.lora:
            raise InvalidRequestError("the request's adapter is not loaded")
        if len(request.prompt) + sampling.max_tokens > model.context_tokens:
            raise InvalidRequestError("the prompt and max_tokens exceed the model's context")
        tokens = request.prompt + request.produced
        if not all(type(t) is int and 0 <= t < model.vocab_size for t in tokens):
            raise InvalidRequestError("the prompt holds a token id outside the vocabulary")
        named = (*sampling.stop_token_ids, *sampling.end_ids, *dict(sampling.logit_bias))
        if not all(0 <= token < model.vocab_size for token in named):
            raise InvalidRequestError("a stop token or a biased one is outside the vocabulary")
        if not (sampling.temperature >= 0 and 0 <= sampling.top_p <= 1):
            raise InvalidRequestError("temperature must be at least 0, and top_p between 0 and 1")


def _passes(
    plan: list[ScheduledChunk], fillers: Sequence[Filler]
) -> list[tuple[list[ScheduledChunk], list[Filler]]]:
    """Group a step's chunks and dummy tokens by the forward pass that they share."""
    shared = [chunk for chunk in plan if not chunk.seq.compartment]
    passes = [(shared, [each for each in fillers if not each.has_own_pass])]
    passes += [(chunks, []) for chunks in passes_of(plan) if chunks[0].seq.compartment]
    passes += [([], [each]) for each in fillers if each.has_own_pass]
    return [each for each in passes if any(each)]


def _failure(ticket: Ticket, cause: Exception) -> EngineError:
    _log.error("request %s failed with %s", ticket.request.request_id, type(cause).__name__)
    return EngineError(f"the request failed with {type(cause).__name__}")
