"""The engine's step: plan, run, apply. One thread owns an Engine."""

import contextlib
import logging
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import torch

from sordino.replicas.engine.measurement import Scratch, measure_costs
from sordino.replicas.engine.output_processor import OutputProcessor
from sordino.replicas.engine.ticket import EngineError, LateMasks, Result, Ticket
from sordino.replicas.executor.batch import Chunk, PackedBlocks
from sordino.replicas.executor.draws import Draw
from sordino.replicas.executor.logits_processors import LogitsProcessors
from sordino.replicas.executor.runner import Runner
from sordino.replicas.executor.sampling import choose
from sordino.replicas.model.checkpoint import inspect_checkpoint
from sordino.replicas.model.grammar import Grammars
from sordino.replicas.model.text import Vocabulary
from sordino.replicas.protocol.outputs import Choice, EngineOutput, Step
from sordino.replicas.protocol.request import BLOCK_TOKENS, blocks_for
from sordino.replicas.protocol.sampling_params import SamplingParams
from sordino.replicas.protocol.settings import EngineSettings
from sordino.replicas.protocol.tokens import Token
from sordino.replicas.scheduler.costs import CostEstimate, StepCosts
from sordino.replicas.scheduler.ngram_proposer import verified
from sordino.replicas.scheduler.scheduler import InvalidRequestError, Scheduler
from sordino.replicas.scheduler.sequence import Filler, ScheduledChunk, SequenceState, passes_of

_log = logging.getLogger(__name__)

_Tokens = list[Token | Exception]
_DUMMY_DRAW = Draw(SamplingParams(1), position=0)


class _Running(NamedTuple):
    """What the engine keeps for a request, beside what the scheduler does."""

    ticket: Ticket
    output: OutputProcessor
    blocks: PackedBlocks


class Engine:
    def __init__(
        self, settings: EngineSettings, meanwhile: Callable[["Engine"], None] = lambda _: None
    ) -> None:
        """Load the model, allocate its cache, and pin the public prefixes.

        A step calls `meanwhile` before any wait, and if it can, after starting a GPU's pass.
        """
        self._settings, self._meanwhile = settings, meanwhile
        if settings.threads is not None:
            torch.set_num_threads(settings.threads)
        checkpoint = inspect_checkpoint(settings.model_dir)
        self._vocabulary, self._eos_ids = Vocabulary(checkpoint.tokenizer_file), checkpoint.eos_ids
        # Room for the public prefixes, even if they have nothing in common, and for `_try_a_pass`.
        extra = sum(len(prefix) // BLOCK_TOKENS for prefix in settings.public_prefixes) + 1
        least_tokens = settings.kv_cache_tokens + extra * BLOCK_TOKENS
        self.runner = Runner(checkpoint, replace(settings, kv_cache_tokens=least_tokens))
        blocks = self.runner.cache_blocks()
        self.sized = replace(settings, kv_cache_tokens=(blocks - extra) * BLOCK_TOKENS)
        self.scheduler = Scheduler(self.sized, secrets.token_bytes(32), CostEstimate())
        self._cache = self.runner.new_cache(blocks)
        grammars = Grammars.of(checkpoint.tokenizer_file, checkpoint.vocab_size, checkpoint.eos_ids)
        self._processors = LogitsProcessors(grammars, self._eos_ids)
        self._seqs: dict[Ticket, SequenceState] = {}
        self._running: dict[SequenceState, _Running] = {}
        self._outbox: list[tuple[Ticket, Result]] = []
        self._try_a_pass()  # the first is slow, and would mislead the cost estimate
        for prefix in settings.public_prefixes:
            self._pin(prefix, settings.max_step_tokens)

    def submit(self, ticket: Ticket) -> SequenceState | None:
        """Queue a request. If it is refused, return None, and make the error its result."""
        try:
            self._check(ticket)
            output = OutputProcessor(ticket.request, self._vocabulary, self._eos_ids)
            seq = self.scheduler.add(ticket.request, ticket.received)
        except Exception as error:
            reason = error if isinstance(error, InvalidRequestError) else _failure(ticket, error)
            self._outbox.append((ticket, reason))
            return None
        self._seqs[ticket] = seq
        self._running[seq] = _Running(ticket, output, PackedBlocks())
        self._processors.add(seq, ticket.request)
        return seq

    def cancel(self, ticket: Ticket) -> None:
        if seq := self._seqs.pop(ticket, None):
            del self._running[seq]
            self._processors.remove(seq, ticket.request)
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
        return not (processor and processor.mask) or processor.mask.done()

    def measure(self, concurrency: int, context_tokens: int) -> StepCosts:
        """Time synthetic steps around that load, and seed the scheduler with their costs."""
        with contextlib.ExitStack() as borrowed:

            def scratch(wanted: int) -> Scratch:
                """Borrow the pool's free blocks, if a cache beside it would have fewer."""
                pool, beside = self.scheduler.pool, min(wanted, self.runner.scratch_blocks())
                if min(wanted, pool.free) <= beside:
                    return Scratch(self.runner.new_cache(beside), range(beside))
                blocks = pool.allocate("", min(wanted, pool.free))
                borrowed.callback(pool.release, blocks, "", 0)
                return Scratch(self._cache, blocks)

            costs = measure_costs(self.runner, self._settings, concurrency, context_tokens, scratch)
        self.scheduler.estimate = CostEstimate(costs)
        return costs

    def purge(self, owner: str) -> int:
        """Zero an owner's cached blocks, and return their number."""
        blocks = self.scheduler.purge(owner)
        self._cache[:, blocks] = 0
        return len(blocks)

    def _run(
        self, chunks: list[ScheduledChunk], fillers: Sequence[Filler], late_masks: LateMasks
    ) -> list[tuple[ScheduledChunk, _Tokens]]:
        """Run one pass, and return each chunk that ran with its tokens.

        If the pass fails, each chunk gets a pass alone, so that only the one at fault fails.
        """
        try:
            choices = iter(self._choose(chunks, fillers, late_masks))
        except Exception as error:
            if len(chunks) + len(fillers) > 1 and chunks:
                return [each for chunk in chunks for each in self._run([chunk], (), late_masks)]
            for chunk in chunks:
                self._emit(chunk.seq, _failure(self._running[chunk.seq].ticket, error))
            # Some faults of a GPU last for good. Then the engine must die, so that it is replaced.
            self._try_a_pass()
            return []
        chosen = [(chunk, list(islice(choices, chunk.draws))) for chunk in chunks]
        late = late_masks()
        return [(chunk, self._tokens(chunk, own)) for chunk, own in chosen if chunk.seq not in late]

    def _choose(
        self, chunks: list[ScheduledChunk], fillers: Sequence[Filler], late_masks: LateMasks
    ) -> list[Choice | None]:
        """Compute one pass's logits, and choose a token from each row of them."""
        inputs = [_inputs(chunk, self._running[chunk.seq]) for chunk in chunks]
        inputs += [self._dummy_chunk(each.tokens) for each in fillers]
        if not self.runner.starts_at_once(sum(len(each.tokens) for each in inputs)):
            self._meanwhile(self)
        logits = self.runner.run(inputs, self._cache)
        self._meanwhile(self)
        draws = [(chunk.seq, draw) for chunk in chunks for draw in _draws(chunk)]
        if not all(self.has_mask(seq) for seq, _ in draws):
            logits[:1, :1].cpu()  # waits for a GPU, so that the masks have all of the pass's time
        late = late_masks()
        for row, (seq, draw) in enumerate(draws):
            if draw.given < 0 and seq not in late and (processor := self._processors.get(seq)):
                processor.apply(logits[row])
        return choose(logits, [draw for _, draw in draws] + [_DUMMY_DRAW] * len(fillers))

    def _tokens(self, chunk: ScheduledChunk, choices: list[Choice | None]) -> _Tokens:
        """Turn a chunk's choices into tokens, up to the first wrong draft or the answer's end."""
        ticket, output, _ = self._running[chunk.seq]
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

    def _try_a_pass(self) -> None:
        """Run one token through the model. It raises if the device fails."""
        self.runner.run([self._dummy_chunk(1)], self._cache).cpu()

    def _dummy_chunk(self, tokens: int) -> Chunk:
        """Make a chunk whose keys and values all go to the spare block, which nobody reads."""
        tokens = min(tokens, self.runner.checkpoint.context_tokens)
        spare_block = self._cache.shape[1] - 1
        return Chunk([0] * tokens, 0, [spare_block] * blocks_for(tokens), logits=1)

    def _pin(self, prefix: tuple[int, ...], step_tokens: int) -> None:
        """Compute a public prefix's whole blocks, and keep them in the cache for good."""
        blocks, computed = self.scheduler.pool.pin(prefix)
        whole = prefix[: len(blocks) * BLOCK_TOKENS]
        for start in range(computed * BLOCK_TOKENS, len(whole), step_tokens):
            chunk = Chunk(whole[start : start + step_tokens], start, blocks, logits=0)
            self.runner.run([chunk], self._cache)

    def _check(self, ticket: Ticket) -> None:
        checkpoint, sampling = self.runner.checkpoint, (request := ticket.request).sampling
        if request.adapter and not ticket.lora:
            raise InvalidRequestError("the request's adapter is not loaded")
        if len(request.prompt) + sampling.max_tokens > checkpoint.context_tokens:
            raise InvalidRequestError("the prompt and max_tokens exceed the model's context")
        tokens = request.prompt + request.produced
        if not all(type(t) is int and 0 <= t < checkpoint.vocab_size for t in tokens):
            raise InvalidRequestError("the prompt holds a token id outside the vocabulary")
        named = (*sampling.stop_token_ids, *sampling.end_ids, *dict(sampling.logit_bias))
        if not all(0 <= token < checkpoint.vocab_size for token in named):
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


def _inputs(chunk: ScheduledChunk, running: _Running) -> Chunk:
    tokens = chunk.seq.tokens[chunk.start : chunk.start + chunk.tokens]
    blocks = running.blocks.of(chunk.seq.blocks)
    return Chunk(
        tokens=[*tokens, *chunk.drafts],
        start=chunk.start,
        blocks=blocks,
        logits=chunk.draws,
        lora=running.ticket.lora,
    )


def _draws(chunk: ScheduledChunk) -> list[Draw]:
    """List a chunk's draws: first the prompt's tokens to score, then the tokens to sample."""
    sampling, first = chunk.seq.request.sampling, chunk.start + chunk.tokens
    scored = range(chunk.start + 1, chunk.start + 1 + chunk.scored)
    given = [Draw(sampling, position, chunk.seq.tokens[position]) for position in scored]
    return given + [Draw(sampling, first + n) for n in range(chunk.draws - chunk.scored)]


def _failure(ticket: Ticket, cause: Exception) -> EngineError:
    _log.error("request %s failed with %s", ticket.request.request_id, type(cause).__name__)
    return EngineError(f"the request failed with {type(cause).__name__}")
