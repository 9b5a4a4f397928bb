"""Checks that this model, on this hardware, gives the same bits however its work is cut up."""

import hashlib
import random
from importlib.metadata import version

import torch

from sordino.replicas.executor.batch import Chunk
from sordino.replicas.executor.draws import Draw
from sordino.replicas.executor.lora import Lora
from sordino.replicas.executor.runner import Runner
from sordino.replicas.executor.sampling import choose
from sordino.replicas.protocol.request import blocks_for
from sordino.replicas.protocol.sampling_params import SamplingParams
from sordino.replicas.protocol.settings import EngineSettings

# A short context would pass falsely. This one also spans three of the GPU's segments of keys.
_CONTEXT_TOKENS = 540
_DECODE_ROWS = 17
_SAMPLING = SamplingParams(1, temperature=0.7, top_p=0.9, logprobs=5)


def invariant_fingerprint(runner: Runner, settings: EngineSettings) -> str:
    """Return a digest of the model's outputs, or an empty string if they are not invariant.

    If the engine takes adapters, it covers the model with a synthetic adapter too.
    """
    found = [_fingerprint(runner, settings, each) for each in (None, *runner.synthetic_loras(1))]
    return "".join(found) if all(found) else ""


def _fingerprint(runner: Runner, settings: EngineSettings, lora: Lora | None) -> str:
    """Prefill one sequence, then compute parts of it again, alone and in mixed batches.

    Every layer's keys and values must come out the same each time, and so must a token's logits.
    If they do, it returns a digest that another replica has only if it gave the same bits too.
    """
    length = min(_CONTEXT_TOKENS, runner.checkpoint.context_tokens)
    tokens = random.Random(0).choices(range(runner.checkpoint.vocab_size), k=length)
    blocks = range(blocks_for(length))
    cache = runner.new_cache(len(blocks)).zero_()
    logits_at: dict[int, torch.Tensor] = {}

    def logits_agree(spans: list[tuple[int, int]]) -> bool:
        chunks = [
            Chunk(tokens[start:end], start, blocks, logits=1, lora=lora) for start, end in spans
        ]
        rows = zip(chunks, runner.run(chunks, cache), strict=True)
        return all(torch.equal(logits_at.setdefault(c.end, row), row) for c, row in rows)

    for start in range(0, length, settings.max_step_tokens):
        logits_agree([(start, min(start + settings.max_step_tokens, length))])
    expected = cache.clone()
    passes = _passes(length)
    if not all(logits_agree(spans) and torch.equal(cache, expected) for spans in passes):
        return ""
    for rows in runner.kernel_rows():
        start = max(0, length - rows)
        draws = min(length - start, runner.most_draws)
        chunk = Chunk(tokens[start:], start, blocks, logits=draws, lora=lora)
        last = runner.run([chunk], cache)[-1]
        if not (torch.equal(last, logits_at[length]) and torch.equal(cache, expected)):
            return ""
    ends = sorted({end for spans in passes for _, end in spans})
    logits = torch.stack([logits_at[end] for end in ends])
    choices = choose(logits, [Draw(_SAMPLING, end) for end in ends])
    # llguidance's limits decide where a costly answer is cut.
    rest = repr((choices, version("llguidance"))).encode()
    return hashlib.sha256(logits.cpu().numpy().tobytes() + rest).hexdigest()


def _passes(length: int) -> list[list[tuple[int, int]]]:
    """List the (start, end) spans that each pass computes again. A pass's spans never overlap."""

    def span(ends_at: float, tokens: int) -> tuple[int, int]:
        end = max(1, round(length * ends_at))
        return max(0, end - max(1, tokens * length // _CONTEXT_TOKENS)), end

    alone = [span(ends_at, 1) for ends_at in (0.37, 0.55, 1.0)]
    together = {span(n / _DECODE_ROWS, 1) for n in range(1, _DECODE_ROWS)} | set(alone)
    mixed = [span(0.1, 2), span(0.37, 23), span(0.55, 1), span(0.7, 5), span(1.0, 37)]
    return [*([each] for each in alone), sorted(together), mixed]
