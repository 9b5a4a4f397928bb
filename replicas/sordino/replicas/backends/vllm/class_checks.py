"""Finds out, on random tokens, whether passes through the scheduler class can be trusted.

They write to the cache's first blocks, so run them before any request.
"""

import hashlib
import random
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version

import numpy as np

from sordino.replicas.backends.upstream.server import UpstreamError
from sordino.replicas.backends.vllm.adapters import AdapterCopy
from sordino.replicas.backends.vllm.passes import Passes, Row, Text, bitmask
from sordino.replicas.engine.pass_runner import ModelFacts, extra_blocks
from sordino.replicas.protocol.outputs import Choice
from sordino.replicas.protocol.request import blocks_for
from sordino.replicas.protocol.sampling_params import MOST_BIAS, MOST_LOGPROBS, SamplingParams
from sordino.replicas.protocol.settings import EngineSettings

COMPARED = SamplingParams(6, temperature=0, ignore_eos=True, logprobs=MOST_LOGPROBS)

_COMPARED_LOGPROBS, _TOLERANCE = 3, 0.5  # wide enough for bfloat16 in another batch
_ECHOED_TOKENS, _CHUNK_TOKENS = 8, 13
_INVARIANCE_TOKENS = 540  # a short context would pass falsely
_SAMPLED = SamplingParams(1, top_p=0.9, logprobs=5)
_SMALL_BATCH, _OTHER_CHUNK_TOKENS = 7, 37


def compared_prompt(tokens: Sequence[int], block_tokens: int, context_tokens: int) -> list[int]:
    """Make a prompt that ends as it began, so that its answer depends on its first block.

    The answer's second token needs a new block.
    """
    length = min(3 * block_tokens, context_tokens - COMPARED.max_tokens)
    prompt = random.Random(0).choices(tokens, k=length)
    return prompt[:-_ECHOED_TOKENS] + prompt[:_ECHOED_TOKENS]


def check_answers(
    passes: Passes, text: Text, expected: Sequence[Choice], settings: EngineSettings
) -> None:
    """Raise unless a text gets the answer that vLLM's own scheduler gave it.

    It meets all that a request can: chunks, a batch mate, a pause, a new block, and other blocks.
    """
    block_tokens = passes.hello.block_tokens
    count = blocks_for(len(text.tokens) + len(expected), block_tokens)
    # Neither is where vLLM's own scheduler has left this text's keys and values.
    homes = [list(range(first + count, first, -1)) for first in (count, 2 * count)]
    mate = Text(text.tokens[::-1][:block_tokens], block_tokens, adapter=text.adapter)
    mates = [Row(mate, 0, 1, [0])][: settings.max_rows - 1]
    blocks, computed = homes[0], len(text.tokens) - 1
    # If vLLM did not keep to the blocks that it is given, the second text would spoil the first.
    stranger = Text(text.tokens[::-1], len(text.tokens), adapter=text.adapter)
    for each, home in zip((text, stranger), homes, strict=True):
        _in_chunks(passes, Row(each, 0, computed, home), _CHUNK_TOKENS, mates)
    for number, wanted in enumerate(expected):
        if number == 2:
            passes.run([Row(mate, 0, 1, [0])])
        if number == 4:
            blocks, computed = homes[1], 0
        own = blocks[: blocks_for(len(text.tokens), block_tokens)]
        choice = _in_chunks(
            passes, Row(text, computed, len(text.tokens), own), _CHUNK_TOKENS, mates
        )
        if not (choice and _agree(choice, wanted)):
            raise UpstreamError("its answers through the class differ from its own")
        if choice.token != wanted.token:  # a near tie, after which nothing can be compared
            break
        computed = len(text.tokens)
        text.tokens.append(choice.token)
    passes.forget(text)


def check_steering(passes: Passes, model: ModelFacts, adapter: AdapterCopy | None) -> None:
    """Raise unless a mask, a bias and a top_p each decide a token."""

    def drawn(sampling: SamplingParams, mask: bytes = b"") -> Choice:
        text = Text([0], 1, sampling, adapter)
        (choice,) = passes.run([Row(text, 0, 1, [0], mask)])
        passes.forget(text)
        if choice is None:
            raise UpstreamError("it drew no token")
        return choice

    masked, biased = random.Random(0).sample(range(model.vocab_size), 2)
    mask = bitmask(np.arange(model.vocab_size) == masked, model.vocab_size)
    (_, own), (_, best), *_ = drawn(replace(COMPARED, temperature=2, top_p=1e-6)).logprobs
    is_honoured = {
        "a grammar's mask": drawn(COMPARED, mask).token == masked,
        "logit_bias": drawn(replace(COMPARED, logit_bias=((biased, MOST_BIAS),))).token == biased,
        "top_p": own == best,
    }
    if ignored := [name for name in is_honoured if not is_honoured[name]]:
        raise UpstreamError(f"it ignores {ignored[0]} that comes through the class")


def check_adapters(passes: Passes, bare: AdapterCopy | None, trial: AdapterCopy) -> None:
    """Raise unless an adapter changes a row's logprobs."""
    texts = [Text([0], 1, COMPARED, adapter) for adapter in (bare, trial)]
    plain, adapted = (passes.run([Row(text, 0, 1, [0])]) for text in texts)
    for text in texts:
        passes.forget(text)
    if plain == adapted:
        raise UpstreamError("it ignores an adapter that comes through the class")


def invariant_fingerprint(
    passes: Passes,
    model: ModelFacts,
    settings: EngineSettings,
    adapters: Sequence[AdapterCopy | None],
) -> str:
    """Return a digest of draws that were the same however their passes were made up, or nothing.

    Each adapter has a text, and tokens are drawn at many places in it: in the largest batch that a
    pass may hold, then in small ones, alone, and after the text is computed in other chunks.
    """
    block_tokens = passes.hello.block_tokens
    usable = passes.hello.blocks - extra_blocks(settings, block_tokens)  # spare the public prefixes
    room = usable // len(adapters) * block_tokens
    length = min(_INVARIANCE_TOKENS, model.context_tokens - 1, room)
    tokens = random.Random(0).choices(range(model.vocab_size), k=length)
    count = blocks_for(length, block_tokens)
    most_rows = min(settings.max_rows, settings.max_step_tokens, length)

    def row_at(place: int, end: int, start: int) -> Row:
        first = place % len(adapters) * count
        sampling, adapter = replace(_SAMPLED, seed=end), adapters[place % len(adapters)]
        text = Text(tokens[:end], end, sampling, adapter)
        return Row(text, start, end, list(range(first, first + count)))

    def drawn(batch: int, places: range) -> list[Choice | None]:
        ends = {place: length - place * length // most_rows for place in places}
        rows = [row_at(place, end, end - 1) for place, end in ends.items()]
        choices = []
        for first in range(0, len(rows), batch):
            choices += passes.run(rows[first : first + batch])
            for row in rows[first : first + batch]:
                passes.forget(row.text)
        return choices

    def compute(chunk_tokens: int) -> Choice | None:
        """Compute each text whole, and return the draw at the end of the first."""
        rows = [row_at(place, length, 0) for place in range(len(adapters))]
        choices = [_in_chunks(passes, row, chunk_tokens, mates=[]) for row in rows]
        for row in rows:
            passes.forget(row.text)
        return choices[0]

    at_the_end, places = compute(settings.max_step_tokens), range(most_rows)
    expected = drawn(most_rows, places)
    is_invariant = (
        None not in expected
        and at_the_end == expected[0]
        and drawn(1, places[:3]) == expected[:3]
        and drawn(min(_SMALL_BATCH, most_rows), places) == expected
        and compute(min(_OTHER_CHUNK_TOKENS, settings.max_step_tokens)) == expected[0]
        and drawn(most_rows, places) == expected
    )
    # llguidance's limits decide where a costly answer is cut.
    found = repr((expected, version("llguidance"))).encode()
    return hashlib.sha256(found).hexdigest() if is_invariant else ""


def _in_chunks(passes: Passes, row: Row, chunk_tokens: int, mates: list[Row]) -> Choice | None:
    """Compute a row in several passes, and return what the last one draws."""
    choice = None
    for start in range(row.start, row.end, chunk_tokens):
        chunk = row._replace(start=start, end=min(start + chunk_tokens, row.end))
        *_, choice = passes.run([*mates, chunk])
    return choice


def _agree(choice: Choice, wanted: Choice) -> bool:
    listed = dict(choice.logprobs)
    likeliest = wanted.logprobs[: 1 + _COMPARED_LOGPROBS]
    return all(
        token in listed and abs(listed[token] - logprob) <= _TOLERANCE
        for token, logprob in likeliest
    )
