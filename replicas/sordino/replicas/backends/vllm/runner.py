"""Computes the engine's passes in vLLM, by way of the scheduler class."""

import itertools
import random
import time
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from functools import partial
from pathlib import Path
from typing import cast

from sordino.replicas.backends.upstream.server import UpstreamError
from sordino.replicas.backends.vllm import class_checks
from sordino.replicas.backends.vllm.adapters import AdapterCopy, blank_pairs
from sordino.replicas.backends.vllm.passes import Passes, Row, Text, bitmask
from sordino.replicas.engine.measurement import TIMED_SAMPLING, Shape, fit_timings, shapes_around
from sordino.replicas.engine.pass_runner import ModelFacts
from sordino.replicas.engine.ticket import LateMasks
from sordino.replicas.executor.logits_processors import LogitsProcessor
from sordino.replicas.model.adapter import Pairs, synthetic_pairs
from sordino.replicas.protocol.outputs import Choice
from sordino.replicas.protocol.request import blocks_for
from sordino.replicas.protocol.sampling_params import SamplingParams
from sordino.replicas.protocol.settings import EngineSettings
from sordino.replicas.scheduler.block_pool import BlockPool
from sordino.replicas.scheduler.costs import StepCosts
from sordino.replicas.scheduler.sequence import Filler, ScheduledChunk, SequenceState

_MASK_WAIT_S = 0.002  # a mask goes with its pass, so it cannot be made during that
_DUMMY_DRAW = SamplingParams(1)


class VllmRunner:
    """A `PassRunner`, which says what each method does. It drafts nothing and scores no prompt."""

    def __init__(
        self, passes: Passes, model: ModelFacts, settings: EngineSettings, private: Path
    ) -> None:
        self.model, self.hardware = model, ""
        self.blocks, self.block_tokens = passes.hello.blocks, passes.hello.block_tokens
        self.takes_answers = passes.hello.takes_answers
        self._passes, self._settings, self._private = passes, settings, private
        self._texts: dict[SequenceState, Text] = {}
        self._processors: dict[SequenceState, LogitsProcessor] = {}
        self.bare = self.trial = None  # the adapters for the bare model and for checks
        if limits := settings.adapters:
            self.bare = self.load_lora(blank_pairs(limits))
            self.trial = self.load_lora(synthetic_pairs(limits))

    def order_each_pass_anew(self) -> None:
        """Make a row's place, which can move its last digits, follow from its own pass alone."""
        self._passes.orders_anew = True

    def add(self, seq: SequenceState, lora: object, processor: LogitsProcessor | None) -> None:
        request, adapter = seq.request, cast(AdapterCopy | None, lora) or self.bare
        self._texts[seq] = Text(seq.tokens, len(request.prompt), request.sampling, adapter)
        if processor and processor.mask:
            self._processors[seq] = processor

    def remove(self, seq: SequenceState) -> None:
        self._passes.forget(self._texts.pop(seq))
        self._processors.pop(seq, None)

    def run(
        self,
        chunks: Sequence[ScheduledChunk],
        fillers: Sequence[Filler],
        late_masks: LateMasks,
        meanwhile: Callable[[], None],
    ) -> list[Choice | None]:
        processors = (self._processors.get(chunk.seq) for chunk in chunks if chunk.samples)
        if unready := [p.mask for p in processors if p and p.mask and not p.has_mask]:
            meanwhile()
            wait(unready, _MASK_WAIT_S)
        late = late_masks()
        rows = {chunk.seq: self._row(chunk) for chunk in chunks if chunk.seq not in late}
        dummies = [self._dummy_row(each.tokens) for each in fillers]
        choices = dict(zip(rows, self._run([*rows.values()], dummies, meanwhile), strict=False))
        return [choices.get(chunk.seq) for chunk in chunks if chunk.samples]

    def starts_at_once(self, tokens: int) -> bool:
        return True

    def prefill(self, tokens: Sequence[int], start: int, blocks: Sequence[int]) -> None:
        text = Text(list(tokens), len(tokens), adapter=self.bare)
        self._run([], [Row(text, start, len(tokens), list(blocks))])

    def try_a_pass(self, lora: object = None) -> None:
        """With an adapter, this also has vLLM load it."""
        row = self._dummy_row(1)
        row.text.adapter = cast(AdapterCopy | None, lora) or self.bare
        if self._run([], [row]) == [None]:
            raise UpstreamError("it drew no token")

    def erase(self, blocks: list[int]) -> None:
        """Wipe nothing: vLLM has no way to. No request can hit them, and they are reused first."""

    def load_lora(self, pairs: Pairs) -> AdapterCopy:
        return AdapterCopy(pairs, self._private)

    def measure(self, concurrency: int, context_tokens: int, pool: BlockPool) -> StepCosts:
        most_tokens = self.model.context_tokens - 2  # room for two draws
        shapes = shapes_around(self._settings, most_tokens, concurrency, context_tokens)
        wanted = max(sum(self._blocks_for(sum(span) + 1) for span in shape) for shape in shapes)
        blocks = pool.allocate("", min(wanted, pool.free))
        try:
            return fit_timings(shapes, [partial(self._time, shape, blocks) for shape in shapes])
        finally:
            pool.release(blocks, "", 0)

    def invariant_fingerprint(self) -> str:
        adapters = list(dict.fromkeys((self.bare, self.trial)))
        return class_checks.invariant_fingerprint(
            self._passes, self.model, self._settings, adapters
        )

    def _run(
        self, rows: list[Row], own_rows: list[Row], meanwhile: Callable[[], None] = lambda: None
    ) -> list[Choice | None]:
        """Run a pass, and forget the texts of `own_rows`, which belong to no request."""
        if not (rows or own_rows):
            return []
        choices = self._passes.run(rows + own_rows, meanwhile)
        for row in own_rows:
            self._passes.forget(row.text)
        return choices

    def _row(self, chunk: ScheduledChunk) -> Row:
        seq, mask = chunk.seq, b""
        if chunk.samples and (processor := self._processors.get(seq)) and processor.mask:
            mask = bitmask(~processor.mask.result().numpy(), self.model.vocab_size)
        return Row(self._texts[seq], chunk.start, chunk.start + chunk.tokens, seq.blocks, mask)

    def _dummy_row(self, tokens: int) -> Row:
        """Make a row whose keys and values all go to the spare block, which nobody reads."""
        tokens = min(tokens, self.model.context_tokens - 1)
        text = Text([0] * tokens, tokens, _DUMMY_DRAW, self.bare)
        return Row(text, 0, tokens, [self.blocks - 1] * self._blocks_for(tokens))

    def _time(self, shape: Shape, scratch: list[int]) -> float:
        """Time one pass. Streams take a token first, since a request's first row costs more."""
        source, rows = random.Random(0), []
        blocks = itertools.cycle(scratch or [self.blocks - 1])  # a full cache lends none
        for start, tokens in shape:
            prompt = source.choices(range(self.model.vocab_size), k=start + tokens)
            own = list(itertools.islice(blocks, self._blocks_for(len(prompt) + 1)))
            text = Text(prompt, len(prompt), TIMED_SAMPLING, self.trial)
            rows.append(Row(text, start, len(prompt), own))
        if all(tokens == 1 for _, tokens in shape):
            for row, choice in zip(rows, self._passes.run(rows), strict=True):
                row.text.tokens.append(choice.token if choice else 0)
            rows = [row._replace(start=row.end, end=row.end + 1) for row in rows]
        started_s = time.perf_counter()
        self._run([], rows)
        return time.perf_counter() - started_s

    def _blocks_for(self, tokens: int) -> int:
        return blocks_for(tokens, self.block_tokens)
