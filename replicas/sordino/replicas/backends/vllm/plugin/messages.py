"""What a replica and its scheduler class say to each other, in MessagePack over a unix socket."""

from typing import Any

from msgspec import Struct

SOCKET_VARIABLE = "SORDINO_PASSES_SOCKET"


class Hello(Struct):
    """The class's first message."""

    blocks: int  # numbered from 0. vLLM's own null block is not among them
    block_tokens: int
    # Its worker can be given a request's answer so far, but has room for only `max_rows` requests.
    # Otherwise it keeps any number, and an answer that it did not make can only be a prompt.
    takes_answers: bool
    unsuited: str = ""  # why this vLLM cannot run passes that were planned elsewhere


class Started(Struct):
    """A row of a request that vLLM's worker does not have."""

    id: str
    tokens: list[int]  # the row runs to their end
    prompt_tokens: int
    computed: int
    blocks: list[int]
    sampling: dict[str, Any]  # by the names of vLLM's SamplingParams
    adapter: tuple[int, str] | None  # its number, and its folder


class Continued(Struct, array_like=True):
    """A row of a request that the worker has. It runs to the end of the answer so far."""

    id: str
    computed: int
    tokens: int  # to compute
    answer_tokens: int
    new_blocks: list[int]
    has_moved: bool  # so `new_blocks` are all of its blocks


class Pass(Struct):
    """One forward pass. Each of its rows draws a token."""

    dropped: list[str] = []  # requests that the worker may forget first
    started: list[Started] = []
    continued: list[Continued] = []
    masks: dict[str, bytes] = {}  # by request: a bit for each token, set if it may come next


class Drawn(Struct):
    """The answer to a pass, by request. One whose sampling vLLM refused is missing."""

    tokens: dict[str, int]
    logprobs: dict[str, list[tuple[int, float]]]  # of the token, and then of the likeliest
