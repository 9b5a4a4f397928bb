"""A request's sampling, by the names of vLLM's SamplingParams. Its grammar stays in the replica."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from sordino.replicas.engine.pass_runner import ModelFacts
from sordino.replicas.protocol.sampling_params import MOST_LOGPROBS, SamplingParams

_SEEDS = 2**31  # as an upstream is given, so that the queue and the class make the same answers
_SEED_STEP = 0x9E3779B1


def sampling_fields(
    sampling: SamplingParams, model: ModelFacts, hidden: Sequence[int] = ()
) -> dict[str, Any]:
    """Return vLLM's settings for a request.

    `hidden` is the answer so far, if vLLM must take it for a part of the prompt. Its penalties then
    become biases, which are right for the next token alone.
    """
    # A grammar's masks keep to `min_tokens` themselves, and may have to end the answer sooner.
    min_tokens = 0 if sampling.grammar else max(0, sampling.min_tokens - len(hidden))
    stop_ids = [*model.eos_ids, *sampling.end_ids, *sampling.stop_token_ids] if min_tokens else []
    top_k = sampling.top_k
    if sampling.top_p < 1 and not 0 < top_k < model.vocab_size:
        # On a GPU, vLLM 0.32 picks its kernel for top_p by the batch, unless a row has a top_k.
        top_k = model.vocab_size - 1
    biases = dict(sampling.logit_bias)
    if has_penalties(sampling):
        for token, count in Counter(hidden).items():
            penalty = sampling.presence_penalty + sampling.frequency_penalty * count
            biases[token] = biases.get(token, 0) - penalty
    return {
        "max_tokens": sampling.max_tokens,
        "min_tokens": min_tokens,
        "stop_token_ids": stop_ids,
        "temperature": sampling.temperature if sampling.top_p else 0,
        "top_p": sampling.top_p or 1,
        "top_k": top_k,
        "min_p": sampling.min_p,
        "seed": (sampling.seed + _SEED_STEP * len(hidden)) % _SEEDS,
        "frequency_penalty": sampling.frequency_penalty,
        "presence_penalty": sampling.presence_penalty,
        "repetition_penalty": sampling.repetition_penalty,
        "logit_bias": biases or None,
        # vLLM lists the most that anyone in a batch asks for, and breaks ties by that number.
        "logprobs": None if sampling.logprobs is None else MOST_LOGPROBS,
    }


def has_penalties(sampling: SamplingParams) -> bool:
    """Say whether the answer's own tokens count otherwise than the prompt's."""
    return bool(sampling.frequency_penalty or sampling.presence_penalty)
