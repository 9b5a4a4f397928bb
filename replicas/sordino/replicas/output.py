"""Makes a job's next Token from what was chosen: its text, logprobs and finish."""

from sordino.replicas.job import FinishReason, Job, Logprob, Token
from sordino.replicas.sampling import Choice
from sordino.replicas.text import Detokenizer, Vocabulary


class Output:
    def __init__(self, job: Job, vocabulary: Vocabulary, eos_ids: frozenset[int]) -> None:
        self._sampling = job.sampling
        self._vocabulary = vocabulary
        self._eos_ids = eos_ids
        self._text = Detokenizer(vocabulary, job.prompt, job.sampling.stop)
        self._position = len(job.prompt)
        self._end = len(job.prompt) + job.sampling.max_tokens
        for token in job.produced:  # so that the same text is held back
            self._position += 1
            self._text_of(token)

    def next_token(self, choice: Choice, cached_tokens: int) -> Token:
        token = choice.token
        self._position += 1
        text, finish_reason = self._text_of(token)
        if not choice.logprobs:
            return Token(token, text, finish_reason, cached_tokens=cached_tokens)
        chosen, *alternatives = (
            Logprob(self._vocabulary.token_bytes(listed), logprob)
            for listed, logprob in choice.logprobs
        )
        return Token(token, text, finish_reason, chosen, tuple(alternatives), cached_tokens)

    def _text_of(self, token: int) -> tuple[str, FinishReason | None]:
        is_eos = token in self._eos_ids
        text = "" if is_eos else self._text.push(token)
        ends_here = is_eos and not self._sampling.ignore_eos
        if not (ends_here or self._text.stopped or self._position == self._end):
            return text, None
        text += self._text.flush()
        return text, "stop" if ends_here or self._text.stopped else "length"
