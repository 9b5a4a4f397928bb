"""The seam between a replica and whatever makes its tokens."""

from collections.abc import Sized
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from sordino.replicas.protocol.deadlines import LevelChange, Load
from sordino.replicas.protocol.outputs import Outputs
from sordino.replicas.protocol.request import EngineRequest
from sordino.replicas.protocol.sampling_params import SamplingOptions
from sordino.replicas.scheduler.costs import StepCosts
from sordino.replicas.scheduler.request_queue import EngineStats

# How a backend's prefix cache keeps tenants apart.
#   scoped: blocks are kept by owner, with guarantees.
#   salted: hits stay within one cache salt.
#   off: another server kept nothing in a check.
#   none: an embedding model has no cache.
#   shared: the checks showed neither salted nor off. Such a server does not start, but a promise
#     that an earlier release stored may have this value.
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
    answer_tokens: int | None = None  # at which answers end, if a server takes no long max_tokens
    scores_prompts: bool = True  # it gives a prompt's logprobs, if it `is_builtin`

    def context_within(self, configured: int) -> int:
        """Return the context in tokens: the configured one, or the server's if that is less."""
        return min(configured, self.context_tokens or configured)

    def exceeded_range(self, options: SamplingOptions) -> OptionRange | None:
        """Return the first range that `options` fall outside, if there is one."""
        for each in self.option_ranges:
            value = getattr(options, each.name)
            if not each.least <= (len(value) if isinstance(value, Sized) else value) <= each.most:
                return each
        return None

    @property
    def is_builtin(self) -> bool:
        """Whether Sordino itself makes the batches and keeps the cache."""
        return self.prefix_cache in ("scoped", "none")

    @property
    def caches(self) -> bool:
        return self.prefix_cache not in ("off", "none")


class Backend(Protocol):
    """What makes a replica's tokens."""

    hardware: str  # part of the key of a stored pace

    def generate(self, request: EngineRequest) -> Outputs:
        """Stream a request's outputs, which are computed ahead of the reader.

        Closing the stream cancels the request. A stream that ends with no output means that the
        backend declined it.
        """

    async def capabilities(self) -> Capabilities:
        """Check what the backend can do. This runs synthetic text, so call it before traffic."""

    def join(self, promised: Capabilities) -> None:
        """Join the pool, after the checks. `promised` is what its tenants have been told."""

    async def measure(self, concurrency: int, context_tokens: int) -> StepCosts:
        """Time synthetic work at about this load, and return the costs of a step."""

    async def purge(self, owner: str) -> int:
        """Erase an owner's cached blocks, and return their number."""

    def stats(self) -> EngineStats: ...

    def load(self) -> Load: ...

    def follow(self, change: LevelChange | None) -> None:
        """Take note of the pool's latest level. None means that it is no longer known."""

    def fault(self) -> str:
        """Say why the backend serves nothing just now, or return an empty string.

        The text never quotes a request.
        """

    def check_health(self) -> None:
        """Raise if the replica should be replaced."""

    async def stop(self) -> None: ...
