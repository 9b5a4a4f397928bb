"""A config's pool with its engine's costs, and the simulated pool that would really run by them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple, Self

from sordino.app.config.reservations import check_reservations
from sordino.app.config.schema import Config, PaceConfig, Pool, Template
from sordino.app.config.tenants import Tenant
from sordino.app.config.unpaced import paced_share
from sordino.app.planning import options
from sordino.app.planning.calibration import Target, choose_pace, pace_on_clock
from sordino.app.planning.prompts import has_cached_tokens
from sordino.app.planning.runs import Arrival, SimulatedPool
from sordino.app.planning.trace import CostSheet
from sordino.app.protocol.errors import SetupError
from sordino.app.tenancy.cache_shares import CacheShares
from sordino.app.tenancy.policy import TenantPolicy, resolve_tenants
from sordino.metering.bound.gate import Tariff
from sordino.metering.bound.schedule import Pace
from sordino.replicas.reservations.terms import ClockTerms
from sordino.replicas.scheduler.paced_share import pace_within

_UNUSED = "UNUSED"  # for what a config must name and a simulation never reads


class Holder(NamedTuple):
    """The place in a config where a party's `reserved_share` is written."""

    section: Literal["tenants", "budget_groups"]
    name: str


@dataclass(frozen=True)
class Scenario:
    """What a trace is played against."""

    config: Config
    name: str  # of the pool
    sheet: CostSheet

    @classmethod
    def of(cls, sheet: CostSheet, name: str = "shared") -> Self:
        """Make up a config of one unpaced pool, with the engine that the costs are of."""
        pools = {name: Pool(pace="none", engine=sheet.engine)}
        config = Config(model=_UNUSED, tenants={}, pools=pools, templates={_UNUSED: Template()})
        return cls(config, name, sheet)

    @property
    def pool(self) -> Pool:
        return self.config.pools[self.name]

    def with_pool(self, **settings: object) -> Self:
        pools = self.config.pools | {self.name: self.pool.model_copy(update=settings)}
        return replace(self, config=self.config.model_copy(update={"pools": pools}))

    def with_levels(self, adapt_bits: float) -> Self:
        """Give the pool a pace if it has none. With no bits, that pace is fixed."""
        pace = self.pool.pace if self.pool.is_paced else "auto"
        return self.with_pool(pace=pace, adapt_bits=adapt_bits)

    def holder_of(self, tenant: str) -> Holder:
        """Return where a tenant's share is written. A budget group has one for all its members."""
        stated = self.config.tenants.get(tenant)
        if stated and stated.budget_group:
            return Holder("budget_groups", stated.budget_group)
        return Holder("tenants", tenant)

    def with_shares(self, shares: Mapping[Holder, float]) -> Self:
        """Reserve these shares. Raise SetupError if a config could not."""
        config = self.config
        tenants, groups = dict(config.tenants), dict(config.budget_groups)
        for (section, name), share in shares.items():
            update = {"reserved_share": share}
            if section == "tenants":
                tenants[name] = tenants.get(name, self._newcomer).model_copy(update=update)
            else:
                groups[name] = groups[name].model_copy(update=update)
        config = config.model_copy(update={"tenants": tenants, "budget_groups": groups})
        try:
            check_reservations(config)
        except ValueError as error:
            raise SetupError(f"{error}.") from None
        return replace(self, config=config)

    @property
    def _newcomer(self) -> Tenant:
        return Tenant(key_env=_UNUSED, pool=self.name)

    @property
    def cache_tokens(self) -> int:
        """The cache that guarantees and reservations are shares of. A GPU's real one is larger."""
        return min(self.pool.engine.kv_cache_tokens, self.sheet.engine.kv_cache_tokens)

    @cached_property
    def clock(self) -> ClockTerms | None:
        """The terms that the pool's first replica would work out, if it holds a reservation."""
        if not (reservations := self.config.reservations(self.name)):
            return None
        return ClockTerms.of(
            reservations,
            self.sheet.costs,
            replace(self.sheet.settings, kv_cache_tokens=self.cache_tokens),
            context_tokens=min(self.sheet.context_tokens or self.cache_tokens, self.cache_tokens),
            is_invariant=self.sheet.is_invariant,
            on_gpu=self.sheet.on_gpu,
        )

    @cached_property
    def own_terms(self) -> dict[str, TenantPolicy]:
        """The policies of the pool's tenants that have a reservation or `pace: none`."""
        if not (self.clock or self.config.unpaced_residents(self.name)):
            return {}
        return {
            name: tenant.at(seat)
            for name, tenant in resolve_tenants(self._sized_config).items()
            for seat in tenant.seats
            if seat.pool == self.name and (seat.reserved_share or seat.skips_pace)
        }

    @property
    def _sized_config(self) -> Config:
        engine = self.pool.engine.model_copy(update={"kv_cache_tokens": self.cache_tokens})
        return self.with_pool(engine=engine).config

    def guaranteed_blocks(self, trace: Sequence[Arrival]) -> dict[str, int]:
        """Return the cache that each of a trace's tenants can count on, if any would use it.

        A made-up config has them all. In the operator's own, those that it does not name have none.
        """
        if not has_cached_tokens(trace):
            return {}
        config, names = self._sized_config, sorted({each.tenant for each in trace})
        if config.model == _UNUSED:
            tenants = dict.fromkeys(names, self._newcomer) | config.tenants
            config = config.model_copy(update={"tenants": tenants})
        shares = CacheShares(config, self.name)
        return {name: shares.guaranteed_blocks(name) for name in names}

    def pace_for(self, target: Target) -> Pace:
        """Return the pace that suits a target, for the paced tenants with no reservation."""
        pace = choose_pace(self.sheet.costs, target)
        if self.clock:
            pace = pace_on_clock(self.clock, target)
        return pace_within(pace, paced_share(self.config, self.name), adapts=target.adapts)

    @property
    def tariff(self) -> Tariff | None:
        """The pool's stated pace, or the one that `pace: auto` would choose, with its prices."""
        pool = self.pool
        if not pool.is_paced:
            return None
        if isinstance(pool.pace, PaceConfig):
            pace = Pace(**pool.pace.model_dump())
        else:
            step_tokens = self.sheet.engine.max_step_tokens
            pace = self.pace_for(Target(adapts=pool.adapts, step_tokens=step_tokens))
        return Tariff(pace, pool.late_bits, pool.give_up_s)

    def simulated(self, trace: Sequence[Arrival], replicas: int = 1) -> SimulatedPool:
        """Describe the pool to the simulation, with the lanes and flex slots that a trace needs."""
        pool, guaranteed_blocks = self.pool, self.guaranteed_blocks(trace)
        simulated = SimulatedPool(
            costs=self.sheet.costs,
            settings=self.sheet.settings,
            tariff=self.tariff,
            adapt_bits=pool.adapt_bits,
            replicas=replicas,
            lanes=options.lanes_for(trace, self.sheet, pool.flex_wait_s, guaranteed_blocks),
            max_wait_s=pool.max_wait_s,
            frame_tokens=pool.frame_tokens,
            flex_wait_s=pool.flex_wait_s,
            front_ms=pool.front_ms,
            has_server=pool.is_queued or pool.backend == self.sheet.engine.backend == "vllm",
            dither_ms=pool.dither_ms,
            query_bits=pool.query_bits,
            clock=self.clock,
            context_tokens=self.sheet.context_tokens,
            paced_share=paced_share(self.config, self.name),
            own_terms=self.own_terms,
            guaranteed_blocks=guaranteed_blocks,
            stated_cache_tokens=self.cache_tokens,
        )
        return replace(simulated, flex_slots=options.flex_slots_for(trace, simulated))

    def plain(self, trace: Sequence[Arrival], replicas: int = 1) -> SimulatedPool:
        """Describe the same engines with no pace and no reservation."""
        simulated = self.simulated(trace, replicas)
        return replace(simulated, tariff=None, adapt_bits=0, clock=None, own_terms={})
