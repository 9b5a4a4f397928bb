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
        # The tokens that the model wants round any text, such as BERT's [CLS] and [SEP].
        sample = tokenizer.encode("a")
        added = sample.special_tokens_mask
        self._opening = sample.ids[: added.index(0)]
        self._closing = sample.ids[len(added) - added[::-1].index(0) :]
        self._framing = len(self._opening) + len(self._closing)

    def encode(self, request: EmbedRequest, most_tokens: int) -> list[list[int]]:
        limit, cut_to = self._model.input_tokens, request.truncate_prompt_tokens
        if request.dimensions not in (None, self._model.dimensions):
            raise invalid("dimensions", f"this model's vectors have {self._model.dimensions}")
        if (
            cut_to := limit if cut_to == -1 else cut_to
        ) is not None and not self._framing < cut_to <= limit:
            problem = f"must be -1, or from {self._framing + 1} to {limit}"
            raise invalid("truncate_prompt_tokens", problem)
        whole = request.input_ids or self._tokenise(request.input_texts, cut_to, most_tokens)
        inputs = [self._cut(ids, cut_to) for ids in whole]
        for index, ids in enumerate(inputs):
            if len(ids) > limit:
                raise self._too_long(index)
            if not ids or max(ids) >= self._vocab_size:
                raise invalid(f"input.{index}", "has no tokens, or one that the model lacks")
        for index, ids in enumerate(request.input_ids):
            self._check_framing(index, ids)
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
        return [each.ids for each in self._tokenizer.encode_batch_fast(texts)]

    def _cut(self, ids: list[int], cut_to: int | None) -> list[int]:
        if cut_to is None or len(ids) <= cut_to:
            return ids
        return ids[: cut_to - len(self._closing)] + self._closing

    def _check_framing(self, index: int, ids: list[int]) -> None:
        """Refuses another tokenizer's ids, which LangChain sends unless it is told not to."""
        start, end = ids[: len(self._opening)], ids[len(ids) - len(self._closing) :]
        if (start, end) != (self._opening, self._closing):
            problem = (
                f"is not from this model's tokenizer, whose ids begin with {self._opening} and end "
                f"with {self._closing}. Send text: in LangChain, set "
                "check_embedding_ctx_length=False"
            )
            raise invalid(f"input.{index}", problem)

    def _too_long(self, index: int) -> ApiError:
        problem = (
            f"is longer than the model's {self._model.input_tokens} tokens. Split it, or send "
        )
        return invalid(f"input.{index}", f"{problem}truncate_prompt_tokens: -1", _EXCEEDED)


def _too_much(most_tokens: int) -> ApiError:
    problem = f"is too long in all: a request must have under {most_tokens} tokens"
    return invalid("input", problem, _EXCEEDED)
