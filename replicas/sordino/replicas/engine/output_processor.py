"""Makes a request's next Token from what was chosen: its text, logprobs and finish."""

import math
from array import array
from itertools import chain

from sordino.replicas.model.text import Detokenizer, Vocabulary
from sordino.replicas.protocol.outputs import Choice
from sordino.replicas.protocol.request import EngineRequest
from sordino.replicas.protocol.tokens import FinishReason, Logprob, Token


def detokenizer_for(request: EngineRequest, vocabulary: Vocabulary) -> Detokenizer:
    sampling = request.sampling
    return Detokenizer(
        vocabulary,
        request.prompt,
        sampling.stop,
        thoughts=sampling.thoughts,
        min_tokens=sampling.min_tokens,
    )


class OutputProcessor:
    def __init__(
        self, request: EngineRequest, vocabulary: Vocabulary, eos_ids: frozenset[int]
    ) -> None:
        self._sampling = request.sampling
        self._vocabulary = vocabulary
        self._eos_ids = eos_ids.union(request.sampling.end_ids)
        self._text = detokenizer_for(request, vocabulary)
        self._position = len(request.prompt)
        self._end = len(request.prompt) + request.sampling.max_tokens
        self._scores: list[bytes] = []
        for token in request.produced:  # so that the same text is held back
            self._position += 1
            self._text_of(token)

    def score(self, start: int, choices: list[Choice | None]) -> None:
        """Keep the logprobs of the prompt's tokens after `start`.

        After a pre-emption, they come again.
        """
        for at, choice in enumerate(choices, start):
            if choice is None or not math.isfinite(choice.logprobs[0][1]):
                raise FloatingPointError("the model's logits are not finite")
            self._scores[at:] = [array("d", chain(*choice.logprobs)).tobytes()]

    def next_token(self, choice: Choice, ended: FinishReason | None = None) -> Token:
        """Return the chosen token with its text. `ended` says why another server stopped at it."""
        token = choice.token
        self._position += 1
        text, finish_reason = self._text_of(token, ended)
        if not choice.logprobs:
            return Token(token, text, finish_reason)
        chosen, *alternatives = (
            Logprob(self._vocabulary.token_bytes(listed), logprob)
            for listed, logprob in choice.logprobs
        )
        scores, self._scores = b"".join(self._scores), []
        return Token(token, text, finish_reason, chosen, tuple(alternatives), prompt_scores=scores)

    def _text_of(
        self, token: int, ended: FinishReason | None = None
    ) -> tuple[str, FinishReason | None]:
        is_eos = token in self._eos_ids
        is_stop = token in self._sampling.stop_token_ids
        text = "" if is_eos or is_stop else self._text.push(token)
        ends_here = is_stop or (is_eos and not self._sampling.ignore_eos) or ended == "stop"
        if not (ends_here or ended or self._text.stopped or self._position == self._end):
            return text, None
        text += self._text.flush()
        return text, "stop" if ends_here or self._text.stopped else "length"
