"""What a simulation is given, and what comes of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from sordino.app.config.schema import Pool
from sordino.metering.bound.gate import Tariff
from sordino.metering.bound.schedule import Tier
from sordino.replicas.protocol.settings import EngineSettings
from sordino.replicas.scheduler.costs import StepCosts


class Arrival(NamedTuple):
    """One request of a trace."""

    at_s: float
    prompt_tokens: int
    output_tokens: int
    tenant: str
    tier: Tier = "default"


@dataclass(frozen=True)
class SimulatedPool:
    """The engine, the pool's settings and the tenants' settings that a trace is played against."""

    costs: StepCosts
    settings: EngineSettings
    tariff: Tariff | None  # None: unpaced
    adapt_bits: float = 0
    replicas: int = 1
    lanes: Mapping[str, int] = field(default_factory=dict)  # of tenants that have more than one
    sensitive: frozenset[str] = frozenset()
    max_wait_s: float = Pool().max_wait_s
    frame_tokens: int = 1
    fullness: float = 0.5  # of the pool's bucket at the start, about where a busy pool keeps it
    flex_slots: Mapping[str, int] = field(default_factory=dict)  # where not the default
    flex_wait_s: float = Pool().flex_wait_s
    front_ms: float | None = None
    has_server: bool = False  # vLLM or an upstream makes its tokens, behind a `ServerQueue`


class Served(NamedTuple):
    """A request that was admitted, with its times from its arrival and its charge."""

    arrival: Arrival
    first_s: float
    request_s: float
    slips: int = 0
    microbits: int = 0
    made_s: float = 0  # when the engine finished it


@dataclass(frozen=True)
class Run:
    """The outcome of one simulation."""

    served: list[Served]
    refused: list[Arrival]
    levels: list[tuple[float, int]]  # the time of each change, and the new level
    pool_microbits: int
    seconds: float

    def of(self, *tiers: str) -> "Run":
        """Return the run with only the requests of these tiers."""
        served = [each for each in self.served if each.arrival.tier in tiers]
        return replace(self, served=served, refused=[a for a in self.refused if a.tier in tiers])

    @property
    def interactive(self) -> "Run":
        """The run without its flex requests, unless it served no others."""
        run = self.of("priority", "default")
        return run if run.served else self
