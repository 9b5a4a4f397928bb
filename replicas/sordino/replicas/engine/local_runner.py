"""Computes the engine's passes in this process, with the built-in kernels."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import torch

from sordino.replicas.engine.invariance import invariant_fingerprint
from sordino.replicas.engine.measurement import Scratch, measure_costs
from sordino.replicas.engine.pass_runner import ModelFacts, extra_blocks
from sordino.replicas.engine.ticket import LateMasks
from sordino.replicas.executor.batch import Chunk, PackedBlocks
from sordino.replicas.executor.draws import Draw
from sordino.replicas.executor.logits_processors import LogitsProcessor
from sordino.replicas.executor.lora import Lora
from sordino.replicas.executor.runner import Runner
from sordino.replicas.executor.sampling import choose
from sordino.replicas.model.adapter import Pairs
from sordino.replicas.model.checkpoint import inspect_checkpoint
from sordino.replicas.protocol.outputs import Choice
from sordino.replicas.protocol.request import BLOCK_TOKENS, blocks_for
from sordino.replicas.protocol.sampling_params import SamplingParams
from sordino.replicas.protocol.settings import EngineSettings
from sordino.replicas.scheduler.block_pool import BlockPool
from sordino.replicas.scheduler.costs import StepCosts
from sordino.replicas.scheduler.sequence import Filler, ScheduledChunk, SequenceState

_DUMMY_DRAW = Draw(SamplingParams(1), position=0)


class _Known(NamedTuple):
    """What it keeps for a request."""

    lora: Lora | None
    processor: LogitsProcessor | None
    blocks: PackedBlocks


class LocalRunner:
    """A `PassRunner`, which says what each method does."""

    block_tokens = BLOCK_TOKENS

    def __init__(self, settings: EngineSettings) -> None:
        """Load the model, and allocate its cache."""
        if settings.threads is not None:
            torch.set_num_threads(settings.threads)
        checkpoint = inspect_checkpoint(settings.model_dir)
        self.model = ModelFacts(
            tokenizer_file=checkpoint.tokenizer_file,
            vocab_size=checkpoint.vocab_size,
            eos_ids=checkpoint.eos_ids,
            context_tokens=checkpoint.context_tokens,
        )
        least_tokens = (
            settings.kv_cache_tokens + extra_blocks(settings, BLOCK_TOKENS) * BLOCK_TOKENS
        )
        self._runner = Runner(checkpoint, replace(settings, kv_cache_tokens=least_tokens))
        self.hardware, self.blocks = self._runner.describe_hardware(), self._runner.cache_blocks()
        self._settings, self._cache = settings, self._runner.new_cache(self.blocks)
        self._known: dict[SequenceState, _Known] = {}

    def add(self, seq: SequenceState, lora: object, processor: LogitsProcessor | None) -> None:
        self._known[seq] = _Known(cast(Lora | None, lora), processor, PackedBlocks())

    def remove(self, seq: SequenceState) -> None:
        del self._known[seq]

    def run(
        self,
        chunks: Sequence[ScheduledChunk],
        fillers: Sequence[Filler],
        late_masks: LateMasks,
        meanwhile: Callable[[], None],
    ) -> list[Choice | None]:
        inputs = [self._inputs(chunk) for chunk in chunks]
        inputs += [self._dummy_chunk(each.tokens) for each in fillers]
        if not self.starts_at_once(sum(len(each.tokens) for each in inputs)):
            meanwhile()
        logits = self._runner.run(inputs, self._cache)
        meanwhile()
        draws = [(chunk.seq, draw) for chunk in chunks for draw in _draws(chunk)]
        processors = [self._known[seq].processor for seq, _ in draws]
        if not all(each.has_mask for each in processors if each):
            logits[:1, :1].cpu()  # waits for a GPU, so that the masks have all of the pass's time
        late = late_masks()
        for row, ((seq, draw), processor) in enumerate(zip(draws, processors, strict=True)):
            if processor and draw.given < 0 and seq not in late:
                processor.apply(logits[row])
        return choose(logits, [draw for _, draw in draws] + [_DUMMY_DRAW] * len(fillers))

    def starts_at_once(self, tokens: int) -> bool:
        return self._runner.starts_at_once(tokens)

    def prefill(self, tokens: Sequence[int], start: int, blocks: Sequence[int]) -> None:
        self._runner.run([Chunk(tokens[start:], start, blocks, logits=0)], self._cache)

    def try_a_pass(self) -> None:
        self._runner.run([self._dummy_chunk(1)], self._cache).cpu()

    def erase(self, blocks: list[int]) -> None:
        self._cache[:, blocks] = 0

    def load_lora(self, pairs: Pairs) -> Lora:
        return self._runner.load_lora(pairs)

    def measure(self, concurrency: int, context_tokens: int, pool: BlockPool) -> StepCosts:
        with contextlib.ExitStack() as borrowed:

            def scratch(wanted: int) -> Scratch:
                """Borrow the pool's free blocks, if a cache beside it would have fewer."""
                beside = min(wanted, self._runner.scratch_blocks())
                if min(wanted, pool.free) <= beside:
                    return Scratch(self._runner.new_cache(beside), range(beside))
                blocks = pool.allocate("", min(wanted, pool.free))
                borrowed.callback(pool.release, blocks, "", 0)
                return Scratch(self._cache, blocks)

            return measure_costs(self._runner, self._settings, concurrency, context_tokens, scratch)

    def invariant_fingerprint(self) -> str:
        return invariant_fingerprint(self._runner, self._settings)

    def _inputs(self, chunk: ScheduledChunk) -> Chunk:
        known, tokens = self._known[chunk.seq], chunk.seq.tokens
        return Chunk(
            tokens=[*tokens[chunk.start : chunk.start + chunk.tokens], *chunk.drafts],
            start=chunk.start,
            blocks=known.blocks.of(chunk.seq.blocks),
            logits=chunk.draws,
            lora=known.lora,
        )

    def _dummy_chunk(self, tokens: int) -> Chunk:
        """Make a chunk whose keys and values all go to the spare block, which nobody reads."""
        tokens = min(tokens, self.model.context_tokens)
        return Chunk([0] * tokens, 0, [self.blocks - 1] * blocks_for(tokens), logits=1)


def _draws(chunk: ScheduledChunk) -> list[Draw]:
    """List a chunk's draws: first the prompt's tokens to score, then the tokens to sample."""
    sampling, first = chunk.seq.request.sampling, chunk.start + chunk.tokens
    scored = range(chunk.start + 1, chunk.start + 1 + chunk.scored)
    given = [Draw(sampling, position, chunk.seq.tokens[position]) for position in scored]
    return given + [Draw(sampling, first + n) for n in range(chunk.draws - chunk.scored)]
