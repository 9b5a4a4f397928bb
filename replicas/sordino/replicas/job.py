"""The plain values that cross between the front and a replica."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from sordino.replicas.routing import Route

BLOCK_TOKENS = 16

FinishReason = Literal["stop", "length"]
# An upstream's. salted: hits stay within a salt. off: there are none. shared: neither was shown.
Cache = Literal["salted", "off", "shared"]


@dataclass(frozen=True, slots=True)
class Sampling:
    max_tokens: int
    seed: int = 0  # any 64-bit integer, signed or not
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    stop: tuple[str, ...] = field(default=(), repr=False)
    ignore_eos: bool = False
    logprobs: int | None = None  # alternatives to list beside each token; None reports nothing
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    grammar: str = field(default="", repr=False)  # llguidance's
    json_schema: str = field(default="", repr=False)  # for an upstream, which takes no grammar

    @property
    def is_steered(self) -> bool:
        return bool(self.frequency_penalty or self.presence_penalty or self.grammar)


@dataclass(frozen=True, slots=True)
class Deadlines:
    """When the gate will look for a job's tokens, and the pace that those times come from."""

    first_due_s: float  # counted from when the replica receives the job
    token_s: float
    first_s: float
    prompt_token_s: float
    prompt_lanes: int  # of the job's party


@dataclass(frozen=True, slots=True)
class Job:
    request_id: str
    prompt: tuple[int, ...] = field(repr=False)
    sampling: Sampling
    tenant: str
    scope: bytes = field(repr=False)  # jobs share cached blocks only if their scopes are equal
    party: str  # gets one fair share: the tenant's budget group, or else the tenant
    guaranteed_blocks: int = 0  # its owner's cached blocks that other owners cannot evict
    deadlines: Deadlines | None = None  # None in an unpaced pool
    sensitive: bool = False  # its passes hold no other tenant's rows, and it is never drafted for
    cache_group: str | None = None
    produced: tuple[int, ...] = field(default=(), repr=False)  # by a replica that then failed
    trace: str = ""  # a W3C traceparent
    route: Route = field(default_factory=Route, compare=False, repr=False)

    @property
    def owner(self) -> str:
        """Of its blocks. A group has one, since a member's block is useless without its parents."""
        return cache_owner(self.tenant, self.cache_group)


def cache_owner(tenant: str, cache_group: str | None) -> str:
    return f"group:{cache_group}" if cache_group else f"tenant:{tenant}"


class Step(NamedTuple):
    """What the replica was doing when it made a token. For the operator alone."""

    seconds: float
    rows: int
    prompt_tokens: int
    waiting: int  # jobs that had no blocks
    other_tenants: int  # in the token's own pass
    drafted: bool  # the token came from a right guess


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
    cached_tokens: int = 0  # true hits; a paced pool must not pass them on
    step: Step | None = field(default=None, compare=False)
