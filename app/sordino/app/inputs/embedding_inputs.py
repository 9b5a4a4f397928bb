"""Turns an embedding request's inputs into token ids, as sentence-transformers would."""

from typing import NamedTuple

from tokenizers import Tokenizer, normalizers

from sordino.app.protocol.errors import ApiError, context_exceeded, invalid
from sordino.app.protocol.request import EmbedRequest
from sordino.replicas.model.embedder import Dimensions, Embedder
from sordino.replicas.protocol.pooling import Pooling

# Characters for each token allowed. Tokenising comes before any charge, so it reads no more.
_MOST_IN_AN_INPUT, _MOST_IN_ALL = 32, 16
# What clients call the two sides of a search. Each side's are also the names under which a model
# may keep its prompt, in the order in which sentence-transformers looks.
_SIDES = (("query", "search_query"), ("document", "passage", "corpus", "search_document"))


class EncodedInputs(NamedTuple):
    ids: list[list[int]]
    pooling: Pooling


class _Prompt(NamedTuple):
    text: str
    start: list[int]  # how the ids of a text with this prompt begin
    skipped_tokens: int  # that the pooling leaves out


class InputEncoder:
    """Adds a model's prompt to each input, tokenises it, and cuts it if the request allows."""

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
        self._default_prompt = self._measured(model.default_prompt)
        self._prompts = {
            name: self._measured(text) for name, text in _by_input_type(model.prompts).items()
        }

    def encode(self, request: EmbedRequest, most_tokens: int) -> EncodedInputs:
        """Return the inputs' ids and how to pool them. Together they have under `most_tokens`."""
        prompt = self._prompt_of(request)
        dimensions = _checked_dimensions(request.dimensions, self._model.dimensions)
        cut_to = self._checked_cut(request.truncate_prompt_tokens, prompt)
        whole = request.input_ids or self._tokenise(
            prompt.text, request.input_texts, cut_to, most_tokens
        )
        inputs = [self._cut(ids, cut_to) for ids in whole]
        for index, ids in enumerate(inputs):
            if len(ids) > self._model.input_tokens:
                raise self._too_long(index)
            if not ids or max(ids) >= self._vocab_size:
                raise invalid(f"input.{index}", "has no tokens, or one that the model lacks")
        for index, ids in enumerate(request.input_ids):
            self._check_ids(index, ids, prompt)
        for index, ids in enumerate(inputs):
            if len(ids) <= prompt.skipped_tokens:
                raise invalid(f"input.{index}", "has no tokens beyond the model's prompt")
        if sum(map(len, inputs)) >= most_tokens:
            raise _too_much(most_tokens)
        return EncodedInputs(inputs, Pooling(prompt.skipped_tokens, dimensions))

    def _measured(self, text: str) -> _Prompt:
        """Find the ids with which a prompt begins an input, and how many the pooling skips."""
        # A space at its end may join the text's first word.
        words = self._tokenizer.encode(text.rstrip(), add_special_tokens=False).ids
        skipped_tokens = 0
        if text and not self._model.pools_prompt:
            # As sentence-transformers counts them, since the model was trained so.
            alone = self._tokenizer.encode(text).ids
            added = self._tokenizer.get_added_tokens_decoder()
            ends_in_special = alone and alone[-1] in added and added[alone[-1]].special
            skipped_tokens = len(alone) - 1 if ends_in_special else len(alone)
        return _Prompt(text, self._opening + words, skipped_tokens)

    def _prompt_of(self, request: EmbedRequest) -> _Prompt:
        """Return the prompt that goes before each text, or that given ids must begin with."""
        if request.input_type is None:
            if request.input_ids and self._model.pools_prompt:
                return self._measured("")  # they are embedded as they are, with or without one
            return self._default_prompt
        if request.input_type not in self._prompts:
            names = dict.fromkeys(["query", "document", *dict(self._model.prompts)])
            raise invalid("input_type", f"must name one of the model's prompts: {', '.join(names)}")
        return self._prompts[request.input_type]

    def _checked_cut(self, asked: int | None, prompt: _Prompt) -> int | None:
        """Return how many tokens an input is cut to. One at least must be the text's own."""
        most = self._model.input_tokens
        least = len(prompt.start) + 1 + len(self._closing)
        if asked == -1:
            return most
        if asked is not None and not least <= asked <= most:
            raise invalid("truncate_prompt_tokens", f"must be -1, or from {least} to {most}")
        return asked

    def _tokenise(
        self, prompt: str, given: list[str], cut_to: int | None, most_tokens: int
    ) -> list[list[int]]:
        """Tokenise each text, or as much of a long one as settles the tokens that are kept."""
        characters = (cut_to or self._model.input_tokens) * _MOST_IN_AN_INPUT
        long = [index for index, text in enumerate(given) if len(text) > characters]
        if long and not cut_to:
            raise self._too_long(long[0])
        texts = [prompt + text[:characters] for text in given]
        inputs = self._ids_within(texts, most_tokens)
        # White space may make no tokens, so the words that are kept can lie further on.
        if sparse := [index for index in long if len(inputs[index]) <= 2 * (cut_to or 0)]:
            for index in sparse:
                texts[index] = prompt + given[index]
            inputs = self._ids_within(texts, most_tokens)
        return inputs

    def _ids_within(self, texts: list[str], most_tokens: int) -> list[list[int]]:
        if sum(map(len, texts)) > most_tokens * _MOST_IN_ALL:
            raise _too_much(most_tokens)
        # In one call: each would wait for the GIL, and so add up the front's load for its caller.
        return [each.ids for each in self._tokenizer.encode_batch_fast(texts)]

    def _cut(self, ids: list[int], cut_to: int | None) -> list[int]:
        if cut_to is None or len(ids) <= cut_to:
            return ids
        return ids[: cut_to - len(self._closing)] + self._closing

    def _check_ids(self, index: int, ids: list[int], prompt: _Prompt) -> None:
        """Refuse ids that lack the prompt, or are another tokenizer's, as LangChain's are."""
        start, end = ids[: len(self._opening)], ids[len(ids) - len(self._closing) :]
        if (start, end) != (self._opening, self._closing):
            problem = (
                f"is not from this model's tokenizer, whose ids begin with {self._opening} and end "
                f"with {self._closing}. Send text: in LangChain, set "
                "check_embedding_ctx_length=False"
            )
            raise invalid(f"input.{index}", problem)
        if ids[: len(prompt.start)] != prompt.start:
            problem = (
                f"must begin with the ids of the model's prompt, {prompt.start}, since nothing is "
                "added to token ids. Send text to have the prompt added"
            )
            raise invalid(f"input.{index}", problem)

    def _too_long(self, index: int) -> ApiError:
        most = self._model.input_tokens
        problem = (
            f"is longer than the model's {most} tokens. Split it, or send "
            "truncate_prompt_tokens: -1"
        )
        return context_exceeded(f"input.{index}", problem, most)


def _by_input_type(prompts: tuple[tuple[str, str], ...]) -> dict[str, str]:
    """Return the prompt for each name that a request may give.

    A side of a search that the model has no prompt for gets none, and not the default one.
    """
    own = dict(prompts)
    found = dict(own)
    for names in _SIDES:
        # sentence-transformers saves an empty `document` even beside a `passage`.
        side_prompt = next(filter(None, map(own.get, names)), "")
        for name in names:
            found[name] = own.get(name) or side_prompt
    return found


def _checked_dimensions(asked: int | None, model: Dimensions) -> int:
    if asked is None:
        return model.usual
    if model.listed is None:
        if asked > model.whole:
            raise invalid("dimensions", f"may be {model.whole} at most")
    elif asked not in model.listed:
        if len(model.listed) > 1:
            raise invalid("dimensions", f"must be one of {', '.join(map(str, model.listed))}")
        problem = (
            f"this model's vectors have {model.whole}, and its files do not say that it was "
            "trained for fewer (is_matryoshka)"
        )
        raise invalid("dimensions", problem)
    return asked


def _too_much(most_tokens: int) -> ApiError:
    problem = f"is too long in all: a request must have under {most_tokens} tokens"
    return context_exceeded("input", problem, most_tokens)
