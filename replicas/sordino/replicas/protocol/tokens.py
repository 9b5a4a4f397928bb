"""What a tenant may see of a token, once it is released."""

from typing import Literal, NamedTuple

FinishReason = Literal["stop", "length"]


class Logprob(NamedTuple):
    utf8: bytes  # the token's own bytes, which may be part of a character
    logprob: float

    def __repr__(self) -> str:
        return "Logprob(...)"  # no text may reach a log


class Token(NamedTuple):
    id: int
    text: str  # empty while text is held back for a stop string or a split character
    finish_reason: FinishReason | None = None
    logprob: Logprob | None = None
    alternatives: tuple[Logprob, ...] = ()
    vectors: bytes = b""  # of an embedding request, whose only token this is: little-endian float32
    # On a first token. For each of the prompt's but the first, (id, logprob) of it and of the
    # likeliest, in float64.
    prompt_scores: bytes = b""

    def __repr__(self) -> str:
        return "Token(...)"
