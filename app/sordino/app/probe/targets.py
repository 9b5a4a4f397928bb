"""What the probe asks of a server, and what it notes of each answer."""

from dataclasses import dataclass, field
from typing import Literal, Protocol
from urllib.parse import quote

TIMEOUT_S = 600

Ping = Literal["report", "refusal", "health"]


@dataclass(frozen=True)
class Ask:
    """One request that the probe sends."""

    prompt: str
    max_tokens: int = 1
    temperature: float = 0
    logprobs: bool = False
    # False for a neighbour, whose frames would keep the probe from timing the observer's.
    stream: bool = True
    model: str | None = None  # in place of the target's own


@dataclass(frozen=True)
class Arrival:
    """One frame of an answer, and when it came."""

    at_s: float
    size: int  # of the frame, in bytes
    text: str


@dataclass
class Answer:
    """What the probe saw of one answer. Times are on the event loop's clock."""

    sent_s: float
    headers_s: float | None = None
    ended_s: float = 0.0
    frames: list[Arrival] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)  # or an embedding's vector
    tokens: int | None = None
    cached_tokens: int | None = None
    slips: int | None = None

    @property
    def first_token_s(self) -> float:
        return (self.frames[0].at_s if self.frames else self.ended_s) - self.sent_s

    @property
    def total_s(self) -> float:
        return self.ended_s - self.sent_s


@dataclass(frozen=True)
class Standing:
    """What a Sordino server says of the caller."""

    tenant: str
    pool: str
    bounded: bool
    queries_per_hour: float
    frame_tokens: int = 1
    level: int | None = None  # of the pool's pace, if it has levels


class Target(Protocol):
    """One tenant's connection."""

    async def negotiate(self) -> None:
        """Send a few small requests, to open the connection and find what the server takes."""

    async def send(self, ask: Ask) -> Answer: ...

    async def ping(self, kind: Ping) -> None:
        """Make a call that needs no engine. Any answer to it will do."""

    async def connection_times(self) -> dict[str, float | None]:
        """Time the steps of opening a new connection, in seconds."""

    async def standing(self) -> Standing | None:
        """Ask what the server says of the caller. Return None if it is not Sordino."""

    async def close(self) -> None: ...


def credentials(key: str, tenant: str | None) -> dict[str, str]:
    """Build the headers that name the caller. With a tenant, the key is a service key."""
    acting = {"sordino-tenant": quote(tenant, safe="")} if tenant else {}
    return {"authorization": f"Bearer {key}"} | acting
