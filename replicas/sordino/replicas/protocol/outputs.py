"""What only the operator may see of a token. Code that writes replies cannot import this."""

from collections.abc import AsyncGenerator
from typing import NamedTuple

from sordino.replicas.protocol.tokens import Token


class Choice(NamedTuple):
    token: int
    # If asked for: the token's own (id, logprob), then those of the most likely tokens.
    logprobs: tuple[tuple[int, float], ...] = ()


class Step(NamedTuple):
    """What the replica was doing when it made a token."""

    seconds: float
    rows: int
    prompt_tokens: int
    waiting: int  # requests that had no blocks
    other_tenants: int  # in the token's own pass
    drafted: bool  # the token came from an accepted draft


class EngineOutput(NamedTuple):
    token: Token
    cached_tokens: int = 0  # true hits, by its last token. A paced pool must not pass them on
    step: Step | None = None


Outputs = AsyncGenerator[EngineOutput, None]
