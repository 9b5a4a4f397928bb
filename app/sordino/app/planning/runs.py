"""What a simulation is given, and what comes of it."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from sordino.app.config.schema import Pool
from sordino.app.tenancy.policy import TenantPolicy
from sordino.metering.bound.gate import Tariff
from sordino.metering.bound.schedule import Tier
from sordino.metering.levels.controller import FIRST_THRIFT
from sordino.replicas.protocol.settings import EngineSettings
from sordino.replicas.reservations.terms import ClockTerms
from sordino.replicas.scheduler.costs import StepCosts


class Arrival(NamedTuple):
    """One request of a trace."""

    at_s: float
    prompt_tokens: int
    output_tokens: int
    tenant: str
    tier: Tier = "default"
    cached_tokens: int = 0  # at its prompt's start, which an earlier request had too
    session: str = ""  # its conversation, if that is known
    turn: int = 0  # how many of that session's requests came before it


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
    fullness: float = 0.5  # of the pool's bucket at the start
    thrift: int = FIRST_THRIFT  # at the start
    flex_slots: Mapping[str, int] = field(default_factory=dict)  # where not the default
    flex_wait_s: float = Pool().flex_wait_s
    front_ms: float | None = None
    has_server: bool = False  # vLLM or an upstream makes its tokens, behind a `ServerQueue`
    dither_ms: float = Pool().dither_ms  # which is played only for a model clock's reports
    query_bits: float = Pool().query_bits
    clock: ClockTerms | None = None  # if its replicas hold reservations
    context_tokens: int | None = None  # the model's, which only a reserved tenant is held to
    paced_share: float = 1  # of the engine, if some tenants have `pace: none`
    # The config's policies for the tenants that have a reservation or `pace: none`.
    own_terms: Mapping[str, TenantPolicy] = field(default_factory=dict)
    guaranteed_blocks: Mapping[str, int] = field(default_factory=dict)  # of the other tenants
    stated_cache_tokens: int | None = None  # in the config, if that is less than a replica has


class Served(NamedTuple):
    """A request that was admitted, with its times from its arrival and its charge."""

    arrival: Arrival
    first_s: float
    request_s: float
    slips: int = 0
    microbits: int = 0
    made_s: float = 0  # when the engine finished it
    cached_tokens: int = 0  # for which its gate allowed no time
    early_microbits: int = 0  # the part of its charge that was for an early look
    gave_up: bool = False  # its gate cut it off

    @property
    def token_s(self) -> float:
        """Its mean gap after the first token."""
        return (self.request_s - self.first_s) / max(1, self.arrival.output_tokens - 1)


@dataclass(frozen=True)
class Run:
    """The outcome of one simulation."""

    served: list[Served]
    refused: list[Arrival]
    levels: list[tuple[float, int]]  # the time of each change, and the new level
    pool_microbits: int
    seconds: float
    stalls: int = 0  # of the model clocks' steps
    thrift: int = 0  # at the end

    @property
    def requests(self) -> int:
        return len(self.served) + len(self.refused)

    def of(self, *tiers: str) -> "Run":
        """Return the run with only the requests of these tiers."""
        served = [each for each in self.served if each.arrival.tier in tiers]
        return replace(self, served=served, refused=[a for a in self.refused if a.tier in tiers])

    def of_tenants(self, tenants: Container[str]) -> "Run":
        """Return the run with only the requests of these tenants."""
        served = [each for each in self.served if each.arrival.tenant in tenants]
        refused = [each for each in self.refused if each.tenant in tenants]
        return replace(self, served=served, refused=refused)

    def without(self, tenants: Iterable[str]) -> "Run":
        """Return the run with only the other tenants' requests."""
        arrivals = [each.arrival for each in self.served] + self.refused
        return self.of_tenants({each.tenant for each in arrivals}.difference(tenants))

    @property
    def interactive(self) -> "Run":
        """The run without its flex requests, unless it served no others."""
        run = self.of("priority", "default")
        return run if run.served else self
