"""What a tenant may see of a token, once it is released."""

from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, slots=True, repr=False)
class Logprob:
    utf8: bytes  # the token's own bytes, which may be part of a character
    logprob: float


@dataclass(frozen=True, slots=True, repr=False)
class Token:
    id: int
    text: str  # empty while text is held back for a stop string or a split character
    finish_reason: FinishReason | None = None
    logprob: Logprob | None = None
    alternatives: tuple[Logprob, ...] = ()
