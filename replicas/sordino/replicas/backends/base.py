"""The seam between a replica and whatever makes its tokens."""

from collections.abc import Sized
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from sordino.replicas.protocol.deadlines import LevelChange, Load
from sordino.replicas.protocol.outputs import Outputs
from sordino.replicas.protocol.request import EngineRequest
from sordino.replicas.protocol.sampling_params import SamplingOptions
from sordino.replicas.scheduler.costs import StepCosts
from sordino.replicas.scheduler.scheduler import EngineStats

# scoped: by owner, with guarantees. salted: hits stay within a salt. off: another server kept
# nothing in a check. none: an embedding model has no cache. shared: neither salted nor off was
# shown. Such a server does not start, but a promise that an earlier release stored may say so.
PrefixCache = Literal["scoped", "salted", "shared", "off", "none"]


class OptionRange(NamedTuple):
    """The values of one sampling option that a server takes and honours.

    Of an option that lists tokens, it is the length of the list that has a range.
    """

    name: str
    least: float
    most: float


@dataclass(frozen=True)
class Capabilities:
    """All that the request path and the reports know of a backend."""

    invariant: bool  # in a check, its outputs did not depend on the batch
    prefix_cache: PrefixCache = "scoped"
    follows_schemas: bool = True  # it enforces a JSON schema
    grammars: bool = True  # and any grammar, as forced and strict tool calls need
    logprobs: bool = True
    reproducible: bool = True  # an answer's text is the same on any replica, and after failover
    managed: bool = True  # Sordino starts it, on its own machines
    fingerprint: str = ""  # of its outputs in the check, if they are invariant and reproducible
    context_tokens: int | None = None  # if another server takes fewer than the config says
    option_ranges: tuple[OptionRange, ...] = ()  # where it takes less than clients may send
    # For a server that takes no grammar of ours: what it enforces in its own notation.
    follows_gbnf: bool = False
    follows_regexes: bool = False

    def context_within(self, configured: int) -> int:
        return min(configured, self.context_tokens or configured)

    def exceeded_range(self, options: SamplingOptions) -> OptionRange | None:
        for each in self.option_ranges:
            value = getattr(options, each.name)
            if not each.least <= (len(value) if isinstance(value, Sized) else value) <= each.most:
                return each
        return None

    @property
    def is_builtin(self) -> bool:
        """Sordino makes its batches and keeps its cache."""
        return self.prefix_cache in ("scoped", "none")

    @property
    def caches(self) -> bool:
        return self.prefix_cache not in ("off", "none")


class Backend(Protocol):
    hardware: str  # part of the key of a stored pace

    def generate(self, request: EngineRequest) -> Outputs:
        """Computed ahead of the reader. Closing it cancels the request. No output declines it."""

    async def capabilities(self) -> Capabilities:
        """Runs checks on synthetic text, so call it before any traffic."""

    def join(self, promised: Capabilities) -> None:
        """Its checks are over, and its pool's tenants have been promised these."""

    async def measure(self, concurrency: int, context_tokens: int) -> StepCosts: ...

    async def purge(self, owner: str) -> int:
        """Erases an owner's cached blocks, and counts them."""

    def stats(self) -> EngineStats: ...

    def load(self) -> Load: ...

    def follow(self, change: LevelChange | None) -> None:
        """Tells it the pool's latest level, or that this is no longer known."""

    def fault(self) -> str:
        """Why it serves nothing just now, or nothing. It quotes no request."""

    def check_health(self) -> None:
        """Raises if the replica should be replaced."""

    async def stop(self) -> None: ...
