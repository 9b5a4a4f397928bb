"""A request as the front hands it to a replica."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from sordino.metering.bound.schedule import Framing, Tier
from sordino.replicas.protocol.adapters import AdapterRef
from sordino.replicas.protocol.deadlines import Deadlines, PacedShare
from sordino.replicas.protocol.pooling import Pooling
from sordino.replicas.protocol.sampling_params import SamplingParams

BLOCK_TOKENS = 16
LEAST_UPSTREAM_CONTEXT = 4 * BLOCK_TOKENS

Task = Literal["generate", "embed"]


def blocks_for(tokens: int, block_tokens: int = BLOCK_TOKENS) -> int:
    """Return how many blocks it takes to hold this many tokens."""
    return -(-tokens // block_tokens)


class Spill(NamedTuple):
    """What routing weighs against the replicas' loads, in a replica's seconds."""

    work_s: float
    saved_s: float  # by the cache of its own replica
    patience_s: float  # a replica that is busier than this may make it late


@dataclass(eq=False, slots=True)
class Route:
    """A request's way to its replicas, which the front fills in as it goes."""

    conversation: str = ""
    load: float = 1  # the tenant's, in streams
    target_streams: int = 1  # for each replica
    alike: Collection["Route"] = ()  # of the requests in flight that have the same conversation
    spill: Spill | None = None  # only where a gate hides which replica serves it
    choose: Callable[[list[str]], str] | None = None  # among the replicas, its own first
    replica: str | None = None
    current_promise: Callable[[], str] | None = None  # for when its own kind of replica has gone
    failed: list[str] = field(default_factory=list)
    disrupted: bool = False  # a replica failed, or there was none
    # Public times on the ingress's clock, for a replica that must not be told of any other.
    arrival_s: float = 0
    first_due_s: float = 0  # if it has deadlines

    def failed_here(self) -> None:
        """Note that its current replica failed or declined it."""
        self.disrupted = True
        self.failed.append(self.replica or "")


@dataclass(frozen=True)
class EngineRequest:
    """All that a replica is told of a request. Every field but `route` crosses the link."""

    request_id: str
    prompt: tuple[int, ...] = field(repr=False)
    sampling: SamplingParams
    tenant: str
    scope: bytes = field(repr=False)  # requests share cached blocks only if their scopes are equal
    party: str  # gets one fair share: the tenant's budget group, or else the tenant
    guaranteed_blocks: int = 0  # its owner's cached blocks that other owners cannot evict
    deadlines: Deadlines | None = None  # None if it is unpaced
    sensitive: bool = False  # its passes hold no other tenant's rows, and it is never drafted for
    cache_group: str | None = None
    produced: tuple[int, ...] = field(default=(), repr=False)  # by a replica that then failed
    promise: str = ""  # what the front takes its pool to do. A replica with another declines it
    wants_load: bool = False  # the front follows the replicas' loads, so they must post them
    is_gated: bool = False  # no token is wanted before it is due
    paced_share: PacedShare | None = None  # in a paced pool that has unpaced tenants
    tier: Tier = "default"
    weight: int = 1  # of its party's fair share
    is_reserved: bool = False  # it runs in its party's slice, and a replica with none declines it
    trace: str = ""  # a W3C traceparent
    input_tokens: tuple[int, ...] = ()  # of each input to embed. The prompt has them end to end
    pooling: Pooling = Pooling()  # noqa: RUF009
    adapter: AdapterRef | None = None
    framing: Framing = Framing()  # noqa: RUF009
    route: Route = field(default_factory=Route, compare=False, repr=False)

    @property
    def owner(self) -> str:
        """The owner of its blocks.

        A cache group is one owner, since a member's block is useless without its parents.
        """
        return cache_owner(self.tenant, self.cache_group)


def cache_owner(tenant: str, cache_group: str | None) -> str:
    return f"group:{cache_group}" if cache_group else f"tenant:{tenant}"
