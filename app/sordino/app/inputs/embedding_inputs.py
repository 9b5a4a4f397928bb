"""Turns an embedding request's inputs into token ids, as sentence-transformers would."""

from tokenizers import Tokenizer, normalizers

from sordino.app.protocol.errors import ApiError, invalid
from sordino.app.protocol.request import EmbedRequest
from sordino.replicas.model.embedder import Embedder

# Characters for each token allowed. Tokenising comes before any charge, so it reads no more.
_MOST_IN_AN_INPUT, _MOST_IN_ALL = 32, 16
_EXCEEDED = "context_length_exceeded"


class InputEncoder:
    def __init__(self, tokenizer: Tokenizer, model: Embedder, vocab_size: int) -> None:
        if model.lowers_case:
            steps = normalizers.Lowercase(), tokenizer.normalizer
            tokenizer.normalizer = normalizers.Sequence(list(filter(None, steps)))
        self._tokenizer, self._model, self._vocab_size = tokenizer, model, vocab_size
        added = tokenizer.encode("a").special_tokens_mask
        self._framing, self._closing = sum(added), added[::-1].index(0)

    def encode(self, request: EmbedRequest, most_tokens: int) -> list[list[int]]:
        limit, cut_to = self._model.input_tokens, request.truncate_prompt_tokens
        if request.dimensions not in (None, self._model.dimensions):
            raise invalid("dimensions", f"this model's vectors have {self._model.dimensions}")
        if (
            cut_to := limit if cut_to == -1 else cut_to
        ) is not None and not self._framing < cut_to <= limit:
            problem = f"must be -1, or from {self._framing + 1} to {limit}"
            raise invalid("truncate_prompt_tokens", problem)
        inputs = [each[:cut_to] for each in request.input_ids]
        inputs = inputs or self._tokenise(request.input_texts, cut_to, most_tokens)
        for index, ids in enumerate(inputs):
            if len(ids) > limit:
                raise self._too_long(index)
            if not ids or max(ids) >= self._vocab_size:
                raise invalid(f"input.{index}", "has no tokens, or one that the model lacks")
        if sum(map(len, inputs)) >= most_tokens:
            raise _too_much(most_tokens)
        return inputs

    def _tokenise(self, given: list[str], cut_to: int | None, most_tokens: int) -> list[list[int]]:
        characters = (cut_to or self._model.input_tokens) * _MOST_IN_AN_INPUT
        if not cut_to and (long := [n for n, text in enumerate(given) if len(text) > characters]):
            raise self._too_long(long[0])
        texts = [self._model.prefix + text[:characters] for text in given]
        if sum(map(len, texts)) > most_tokens * _MOST_IN_ALL:
            raise _too_much(most_tokens)
        # In one call: each would wait for the GIL, and so add up the front's load for its caller.
        inputs = [each.ids for each in self._tokenizer.encode_batch_fast(texts)]
        for ids in inputs:
            if cut_to and len(ids) > cut_to:
                del ids[cut_to - self._closing : len(ids) - self._closing]
        return inputs

    def _too_long(self, index: int) -> ApiError:
        problem = (
            f"is longer than the model's {self._model.input_tokens} tokens. Split it, or send "
        )
        return invalid(f"input.{index}", f"{problem}truncate_prompt_tokens: -1", _EXCEEDED)


def _too_much(most_tokens: int) -> ApiError:
    problem = f"is too long in all: a request must have under {most_tokens} tokens"
    return invalid("input", problem, _EXCEEDED)
