"""All that a tenant is sent about a request."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, field
from typing import Literal, Protocol

from sordino.metering.budget import MICROBITS_PER_BIT
from sordino.replicas.protocol.tokens import FinishReason, Logprob


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    microbits: int
    slips: int
    bounded: bool

    def __add__(self, other: "Usage") -> "Usage":
        counts = zip(astuple(self)[:-1], astuple(other)[:-1], strict=True)
        return Usage(*map(sum, counts), self.bounded and other.bounded)  # type: ignore[call-arg, arg-type]

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    @property
    def bits_charged(self) -> float:
        return self.microbits / MICROBITS_PER_BIT


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A piece of one. The first piece has the id and the name."""

    id: str = ""
    name: str = ""
    arguments: str = field(default="", repr=False)


@dataclass(frozen=True, slots=True)
class Frame:
    """One released token. The last has `finish_reason` and `usage`."""

    text: str = field(repr=False)
    logprob: Logprob | None = None
    alternatives: tuple[Logprob, ...] = ()
    finish_reason: FinishReason | Literal["tool_calls"] | None = None
    usage: Usage | None = None
    tool_call: ToolCall | None = None
    index: int = 0  # of its choice


def by_choice(frames: Sequence[Frame]) -> list[list[Frame]]:
    indexes = sorted({frame.index for frame in frames})
    return [[frame for frame in frames if frame.index == index] for index in indexes]


def answer_bytes(frames: Sequence[Frame]) -> int:
    """Roughly, as a measure of the work to write them."""
    logprobs = len(frames[0].alternatives) + bool(frames[0].logprob)
    return len(frames) * (4 + 64 * logprobs)


def joined_call(frames: Sequence[Frame]) -> ToolCall | None:
    pieces = [frame.tool_call for frame in frames if frame.tool_call]
    arguments = "".join(piece.arguments for piece in pieces)
    return ToolCall(pieces[0].id, pieces[0].name, arguments) if pieces else None


class Writer(Protocol):
    async def begin(self) -> None:
        """The request was admitted: headers may go."""

    async def write(self, frame: Frame) -> None: ...


class Collector:
    """The writer of a unary call."""

    def __init__(self) -> None:
        self.frames: list[Frame] = []

    async def begin(self) -> None:
        pass

    async def write(self, frame: Frame) -> None:
        self.frames.append(frame)
