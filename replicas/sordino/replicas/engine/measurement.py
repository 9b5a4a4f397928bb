"""Fits StepCosts to timed passes over synthetic tokens, in a scratch cache."""

import itertools
import random
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from sordino.replicas.executor.batch import Chunk, PackedBlocks
from sordino.replicas.executor.draws import Draw
from sordino.replicas.executor.lora import Lora
from sordino.replicas.executor.runner import Runner
from sordino.replicas.executor.sampling import choose
from sordino.replicas.protocol.request import blocks_for
from sordino.replicas.protocol.sampling_params import SamplingParams
from sordino.replicas.protocol.settings import EngineSettings
from sordino.replicas.scheduler.costs import StepCosts, Work, fit_costs

_BUDGET_S = 15.0  # no new round starts after this; a shared machine's speed drifts over seconds
_MIN_ROUNDS, _MAX_ROUNDS = 3, 25
# The longest context that is timed is this many times the load's own, within these limits.
_FAR_FACTOR, _LEAST_FAR_TOKENS, _FAR_ENOUGH_TOKENS = 16, 1024, 16_384
# A load with a shorter context than this is a CPU's, where a whole step's prompt would take long.
_LONG_LOAD_TOKENS, _SHORT_PROMPT_TOKENS = 1024, 128
TIMED_SAMPLING = SamplingParams(1, top_p=0.9)  # as many clients ask, and costlier than the default

Shape = list[tuple[int, int]]  # the (start, tokens) of each chunk in a pass


class Scratch(NamedTuple):
    """Blocks that no request uses."""

    cache: Tensor
    blocks: Sequence[int]


def measure_costs(
    runner: Runner,
    settings: EngineSettings,
    concurrency: int,
    context_tokens: int,
    find_scratch: Callable[[int], Scratch],
) -> StepCosts:
    """Time passes of several shapes around this load, and fit a step's costs to them.

    `find_scratch` takes the number of blocks wanted. If it gives fewer, they are reused.
    """
    shapes = shapes_around(settings, runner.checkpoint.context_tokens, concurrency, context_tokens)
    most = max(sum(blocks_for(start + tokens) for start, tokens in shape) for shape in shapes)
    # The time of a pass does not depend on what its context holds, so none is prefilled.
    scratch = find_scratch(most)
    cache = scratch.cache
    cache[:, list(scratch.blocks)] = 0.01
    loras = runner.synthetic_loras(max(map(len, shapes)))
    passes = [_chunks(shape, runner, scratch, loras) for shape in shapes]
    return fit_timings(shapes, [partial(_time, runner, chunks, cache) for chunks in passes])


def fit_timings(shapes: Sequence[Shape], timers: Sequence[Callable[[], float]]) -> StepCosts:
    """Fit a step's costs to several rounds of passes. Each shape's timer runs it once."""
    timings: list[list[float]] = [[] for _ in shapes]
    stop_at = time.monotonic() + _BUDGET_S
    # The shapes alternate, so that a stall spoils one sample of each and no median.
    for finished in range(_MAX_ROUNDS):
        if finished >= _MIN_ROUNDS and time.monotonic() > stop_at:
            break
        for timer, samples in zip(timers, timings, strict=True):
            samples.append(timer())
    works = [Work.of((start, tokens, True) for start, tokens in shape) for shape in shapes]
    return fit_costs(works, [statistics.median(samples) for samples in timings])


def shapes_around(
    settings: EngineSettings, most_tokens: int, concurrency: int, context_tokens: int
) -> list[Shape]:
    """List the passes to time: few and many rows, short and long contexts, and prompts."""
    if min(concurrency, context_tokens) < 1:
        raise ValueError("concurrency and context_tokens must be at least 1")
    longest = min(most_tokens, settings.kv_cache_tokens)
    context = min(context_tokens, longest)
    far = min(_FAR_FACTOR * context, _FAR_ENOUGH_TOKENS)
    far = min(max(far, context, _LEAST_FAR_TOKENS), longest)
    most_rows = min(settings.max_rows, settings.max_step_tokens)
    rows = min(concurrency, most_rows)
    prompt = min(settings.max_step_tokens, longest)
    if context < _LONG_LOAD_TOKENS:
        prompt = min(prompt, _SHORT_PROMPT_TOKENS)
    chunk = max(1, prompt // 4)
    return [
        [(context - 1, 1)],
        [(context - 1, 1)] * rows,
        [(0, 1)] * min(max(rows, 8), most_rows),
        [(far - 1, 1)] * min(2, most_rows),
        [(0, chunk)],
        [(far - chunk, chunk)],
        [(0, prompt)],
    ]


def _chunks(shape: Shape, runner: Runner, scratch: Scratch, loras: list[Lora]) -> list[Chunk]:
    source = random.Random(0)
    blocks = itertools.cycle(scratch.blocks)
    return [
        Chunk(
            source.choices(range(runner.checkpoint.vocab_size), k=tokens),
            start,
            PackedBlocks().of(list(itertools.islice(blocks, blocks_for(start + tokens)))),
            logits=1,
            lora=loras[n % len(loras)] if loras else None,
        )
        for n, (start, tokens) in enumerate(shape)
    ]


def _time(runner: Runner, chunks: list[Chunk], cache: Tensor) -> float:
    """Run one pass with its sampling, and return the seconds that it took."""
    started = time.perf_counter()
    choose(runner.run(chunks, cache), [Draw(TIMED_SAMPLING, position=0)] * len(chunks))
    return time.perf_counter() - started
