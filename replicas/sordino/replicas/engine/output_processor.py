"""Makes a request's next Token from what was chosen: its text, logprobs and finish."""

from sordino.replicas.model.text import Detokenizer, Vocabulary
from sordino.replicas.protocol.outputs import Choice
from sordino.replicas.protocol.request import EngineRequest
from sordino.replicas.protocol.tokens import FinishReason, Logprob, Token


class OutputProcessor:
    def __init__(
        self, request: EngineRequest, vocabulary: Vocabulary, eos_ids: frozenset[int]
    ) -> None:
        self._sampling = request.sampling
        self._vocabulary = vocabulary
        self._eos_ids = eos_ids
        self._text = Detokenizer(vocabulary, request.prompt, request.sampling.stop)
        self._position = len(request.prompt)
        self._end = len(request.prompt) + request.sampling.max_tokens
        for token in request.produced:  # so that the same text is held back
            self._position += 1
            self._text_of(token)

    def next_token(self, choice: Choice, ended: FinishReason | None = None) -> Token:
        """`ended`: why another server stopped at this token."""
        token = choice.token
        self._position += 1
        text, finish_reason = self._text_of(token, ended)
        if not choice.logprobs:
            return Token(token, text, finish_reason)
        chosen, *alternatives = (
            Logprob(self._vocabulary.token_bytes(listed), logprob)
            for listed, logprob in choice.logprobs
        )
        return Token(token, text, finish_reason, chosen, tuple(alternatives))

    def _text_of(
        self, token: int, ended: FinishReason | None = None
    ) -> tuple[str, FinishReason | None]:
        is_eos = token in self._eos_ids
        text = "" if is_eos else self._text.push(token)
        ends_here = (is_eos and not self._sampling.ignore_eos) or ended == "stop"
        if not (ends_here or ended or self._text.stopped or self._position == self._end):
            return text, None
        text += self._text.flush()
        return text, "stop" if ends_here or self._text.stopped else "length"
