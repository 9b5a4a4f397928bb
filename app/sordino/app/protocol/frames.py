"""All that a tenant is sent about a request."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from sordino.metering.bound.look import MICROBITS_PER_BIT
from sordino.metering.bound.schedule import Tier
from sordino.replicas.protocol.tokens import FinishReason, Token


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    microbits: int
    slips: int
    bounded: bool
    tier: Tier = "default"
    reasoning_tokens: int = 0  # among the completion's

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            prompt_tokens=self.prompt_tokens + other.prompt_tokens,
            completion_tokens=self.completion_tokens + other.completion_tokens,
            cached_tokens=self.cached_tokens + other.cached_tokens,
            microbits=self.microbits + other.microbits,
            slips=self.slips + other.slips,
            bounded=self.bounded and other.bounded,
            tier=self.tier,
            reasoning_tokens=self.reasoning_tokens + other.reasoning_tokens,
        )

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    @property
    def bits_charged(self) -> float:
        return self.microbits / MICROBITS_PER_BIT


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A piece of one call. The first piece has the id and the name."""

    id: str = ""
    name: str = ""
    arguments: str = field(default="", repr=False)
    index: int = 0  # among its answer's calls
    # From the piece that shows the damage on. A broken call is the last part of its answer, its
    # arguments are not JSON, and the answer ends with `length`.
    is_broken: bool = False
    # How many characters of its frame's text the model wrote after this piece.
    text_after: int = field(default=0, compare=False)


@dataclass(frozen=True, slots=True)
class Frame:
    """The tokens that are released together. The last frame has `finish_reason` and `usage`."""

    text: str = field(repr=False)
    tokens: tuple[Token, ...]
    finish_reason: FinishReason | Literal["tool_calls"] | None = None
    usage: Usage | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    index: int = 0  # of its choice
    reasoning: str = field(default="", repr=False)
    reasoning_tokens: int = 0
    held_tokens: int = 0  # it may carry the text of this many, and is padded for them
    prompt: tuple[Token, ...] = ()  # on the first, if the prompt is echoed

    def text_and_calls(self) -> list[str | ToolCall]:
        """Return its text and its calls' pieces in the order in which the model wrote them."""
        parts: list[str | ToolCall] = []
        start = 0
        for call in self.tool_calls:
            end = max(start, len(self.text) - call.text_after)
            parts += [self.text[start:end], call]
            start = end
        return [part for part in (*parts, self.text[start:]) if part]

    @property
    def carries_more(self) -> bool:
        """Say whether it may carry more than its own tokens, and so needs more padding."""
        return bool(self.held_tokens or self.prompt)

    @property
    def is_landmark(self) -> bool:
        """Say whether it ends an answer or starts a call, and so has more fields than others."""
        return bool(self.finish_reason) or any(call.name for call in self.tool_calls)


def by_choice(frames: Sequence[Frame]) -> list[Frame]:
    return sorted(frames, key=lambda frame: frame.index)


class Writer(Protocol):
    async def begin(self) -> None:
        """Send the headers, if there are any. The request has been admitted."""

    async def write(self, frame: Frame) -> None: ...


class Collector:
    """The writer of a unary call, which gets one frame for each choice."""

    def __init__(self) -> None:
        self.frames: list[Frame] = []

    async def begin(self) -> None:
        pass

    async def write(self, frame: Frame) -> None:
        self.frames.append(frame)
