"""All that a tenant is sent about a request."""

from dataclasses import dataclass, field
from typing import Protocol

from sordino.metering.budget import MICROBITS_PER_BIT
from sordino.replicas.job import FinishReason, Logprob


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    microbits: int
    slips: int
    bounded: bool

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    @property
    def bits_charged(self) -> float:
        return self.microbits / MICROBITS_PER_BIT


@dataclass(frozen=True, slots=True)
class Frame:
    """One released token. The last has `finish_reason` and `usage`."""

    text: str = field(repr=False)
    logprob: Logprob | None = None
    alternatives: tuple[Logprob, ...] = ()
    finish_reason: FinishReason | None = None
    usage: Usage | None = None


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
