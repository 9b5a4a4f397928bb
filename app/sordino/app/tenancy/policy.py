"""Each tenant's effective policy: the config with its defaults and references worked out."""

import math
from collections.abc import Mapping
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self, get_args

from sordino.app.config.bound import Bound
from sordino.app.config.placement import Hosts, may_meet
from sordino.app.config.schema import Adapters, BudgetGroup, Config, Pool, Template, TenantBudget
from sordino.app.protocol.errors import ApiError, Kind, invalid
from sordino.app.protocol.limits import FLEX_PLACES_A_SLOT
from sordino.app.tenancy.base_tokenizer import BaseTokenizer
from sordino.app.tenancy.cache_shares import CacheShares
from sordino.app.tenancy.credentials import Holder, configured_keys
from sordino.metering.bound.budget import NO_LIMIT, Account, Amounts
from sordino.metering.bound.gate import Tariff
from sordino.metering.bound.look import MICROBITS_PER_BIT
from sordino.metering.bound.schedule import Pace, Tier
from sordino.metering.directory.entries import AdapterEntry
from sordino.replicas.backends.base import Capabilities
from sordino.replicas.protocol.adapters import AdapterLimits
from sordino.replicas.protocol.deadlines import PacedShare
from sordino.replicas.protocol.request import Task
from sordino.replicas.reservations.terms import ClockTerms

DEFAULT_TEMPLATE = ""  # all defaults: what `tenant add` uses if the config has no templates


class PoolAccess(NamedTuple):
    """What a tenant has in one of its pools."""

    pool: str
    names: tuple[str, ...]  # that pick it, as a request's `model`
    guaranteed_blocks: int
    cache_share_blocks: int  # its guarantee, or the sum of its cache group's
    cache_room_tokens: int  # a longer request would eat into other tenants' guarantees
    is_gated: bool
    task: Task
    reserved_share: float = 0  # its party's, of each replica
    has_model_clock: bool = False  # some party has a reservation there
    skips_pace: bool = False  # the pool has a pace, and the tenant has `pace: none`
    party_members: int = 1  # the most tenants that its reservation can have there

    @property
    def hides_times(self) -> bool:
        """Whether its calls must reach the ledger in order, and as of public times."""
        return self.is_gated or self.has_model_clock


@dataclass(frozen=True)
class TenantPolicy:
    """A tenant's terms in one of its pools: the first, until a request picks another."""

    name: str
    seat: PoolAccess
    seats: tuple[PoolAccess, ...]
    account: Account
    group: Account | None
    prompt_lanes: int
    party_lanes: int  # the lanes that the scheduler allows the tenant's group, or the tenant
    cache_group: str | None = None
    sensitive: bool = False
    template: str | None = None  # set if it was made at run time
    generation: str = ""
    granted_microbits: int = 0
    tiers: tuple[Tier, ...] = ("default", "flex")
    party_weight: int | None = None  # None: its lanes
    adapters: tuple[AdapterEntry, ...] = ()  # that can be served
    adapter: AdapterEntry | None = None  # that a request's `model` has picked
    has_unpaced_caller: bool = False  # a service key reaches it, and a template with `pace: none`

    @property
    def pool(self) -> str:
        return self.seat.pool

    @property
    def pools(self) -> list[str]:
        return [seat.pool for seat in self.seats]

    @property
    def models(self) -> list[str]:
        names = [name for seat in self.seats for name in seat.names]
        return list(dict.fromkeys(names + [adapter.name for adapter in self.adapters]))

    def at(self, seat: PoolAccess, adapter: AdapterEntry | None = None) -> Self:
        is_there = seat is self.seat and adapter is self.adapter
        return self if is_there else replace(self, seat=seat, adapter=adapter)

    def asking_for(self, model: str | None, task: Task | None = None) -> Self:
        """Return the tenant's policy in the pool that serves a model.

        Another tenant's model is refused like one that does not exist.
        """
        named = [seat for seat in self.seats if not model or model in seat.names]
        if adapter := next((each for each in self.adapters if each.name == model), None):
            named = [seat for seat in self.seats if seat.pool == adapter.pool]
        if suited := [seat for seat in named if task in (None, seat.task)]:
            return self.at(suited[0], adapter)
        if named:
            which = "that one cannot" if model else "this key has none that can"
            raise invalid("model", f"{which} {'embed' if task == 'embed' else 'generate'} text")
        raise unknown_model(self.models)

    @property
    def flex_places(self) -> int:
        """How many of its flex requests may wait at one ingress."""
        return FLEX_PLACES_A_SLOT * self.account.slots

    @property
    def hides_times(self) -> bool:
        return any(seat.hides_times for seat in self.seats)

    @property
    def is_reserved(self) -> bool:
        """Whether its party has a reservation in any of its pools."""
        return any(seat.reserved_share for seat in self.seats)

    @property
    def skips_pace(self) -> bool:
        """Whether its `pace: none` takes it off the pace of any of its pools."""
        return any(seat.skips_pace for seat in self.seats)

    @property
    def party(self) -> str:
        return f"group:{self.group.name}" if self.group else f"tenant:{self.name}"

    @property
    def weight(self) -> int:
        return self.party_weight or self.party_lanes

    def pays_for_group_looks(self, pool: "PoolPolicy") -> bool:
        """Say whether its group's answers cost bits: only behind a gate, and under a limit."""
        limits = (*vars(self.group.limits).values(), self.group.slots) if self.group else ()
        return pool.for_tenant(self).config.is_gated and any(limit != NO_LIMIT for limit in limits)


@dataclass(frozen=True)
class PoolPolicy:
    """A pool's terms, fixed at start-up. None follows live load: `pace` is that of level 0."""

    config: Pool
    pace: Pace | None
    capabilities: Capabilities  # as its first replica showed them
    context_tokens: int
    shares_machine_with: tuple[str, ...] = ()  # other pools, where either side is not gated
    shares_machine_with_front: bool = True
    id: str = ""  # new whenever its replicas are all replaced
    public_prefixes: tuple[tuple[int, ...], ...] = field(default=(), repr=False)
    lease_s: float = 30
    promise: str = ""  # names the capabilities. Empty until a replica has shown any
    has_neighbours: bool = False  # another pool may run on its machines
    model: str = ""
    deployment: str = ""  # new with each model, so that no request can cross from one to another
    adapters: Adapters | None = None  # if it takes any
    sampling_defaults: tuple[tuple[str, float], ...] = ()
    clock: ClockTerms | None = None  # if its replicas hold reservations
    has_unpaced_tenants: bool = False  # anyone skips its pace, or that of a pool on its machines
    paced_share: float = 1  # of its unreserved engine time, which unpaced work can never take
    skipped_pace: Pace | None = None  # the others', in the terms of a tenant that has none

    @cached_property
    def share_terms(self) -> PacedShare | None:
        """What its replicas must keep for paced requests, if those do not have all of them."""
        pace = self.pace or self.skipped_pace
        if self.paced_share == 1 or pace is None:
            return None
        return PacedShare(self.paced_share, pace.first_ms / 1000, pace.token_ms / 1000)

    def for_tenant(self, tenant: TenantPolicy) -> "PoolPolicy":
        """Return the terms that apply to a tenant: an unpaced pool's, if it skips the pace."""
        return self._without_pace if tenant.seat.skips_pace and self.pace else self

    @cached_property
    def _without_pace(self) -> "PoolPolicy":
        # A model clock takes the times of its inputs from the front's clock, so that stays on.
        front_ms = self.config.front_ms if self.clock else None
        unpaced = {"pace": "none", "adapt_bits": 0, "shadow": False, "front_ms": front_ms}
        config = self.config.model_copy(update=unpaced)
        return replace(self, config=config, pace=None, skipped_pace=self.pace)

    @cached_property
    def tariff(self) -> Tariff | None:
        if self.pace is None:
            return None
        return Tariff(self.pace, self.config.late_bits, self.config.give_up_s)

    @cached_property
    def bound(self) -> Bound:
        is_independent = self.capabilities.invariant and self.capabilities.reproducible
        return Bound(self.config, self.shares_machine_with, is_independent)

    @property
    def is_bounded(self) -> bool:
        """Whether its paced tenants are under the bound, if they have no unpaced account."""
        return self.bound.holds

    def is_bounded_for(self, tenant: TenantPolicy) -> bool:
        """Say whether the bound covers what this tenant can learn.

        Unpaced neighbours do not change that, unless the config shows that one caller has both.
        """
        return self.for_tenant(tenant).is_bounded and not tenant.has_unpaced_caller

    @property
    def spills(self) -> bool:
        """Whether routing may follow others' load: only if no time or text shows the replica."""
        is_hidden = self.capabilities.invariant and self.capabilities.reproducible
        return is_hidden and self.config.is_gated and self.config.size.most > 1

    def reserved_pace(self, tenant: TenantPolicy) -> Pace | None:
        """Return the pace that a tenant's reservation can keep, if its replicas hold that."""
        own = self.clock and self.clock.slice_of(tenant.party)
        if not (self.clock and own):
            return None
        tiers = max(1, sum(tier != "flex" for tier in tenant.tiers))
        slots = tenant.account.slots
        if tenant.group and tenant.group.slots != NO_LIMIT:
            slots = tenant.group.slots
        members = min(tenant.seat.party_members, slots)  # each has prompt clocks of its own
        return self.clock.pace_of(
            own, streams=slots * tiers, prompt_clocks=members * tiers, members=members
        )

    def context_tokens_of(self, tenant: TenantPolicy) -> int:
        return min(self.context_tokens, tenant.seat.cache_room_tokens)

    def load_s(self, adapter: AdapterEntry | None) -> float:
        """Return the time allowed for loading an adapter.

        Every request with it gets that time, so that no due time says whether it was loaded.
        """
        if not (adapter and self.adapters):
            return 0
        return 4e-6 * adapter.parameters * self.adapters.load_ms_per_mb / 1000  # in float32

    def promise_after(self, newer: "PoolPolicy") -> str:
        """Return the promise of the replicas that may finish what this policy admitted.

        Newer ones may, if they differ in their arithmetic alone.
        """
        mine = replace(self.capabilities, fingerprint=newer.capabilities.fingerprint)
        return newer.promise if mine == newer.capabilities else self.promise

    @property
    def query_microbits(self) -> int:
        return 0 if self.pace else math.ceil(self.config.query_bits * MICROBITS_PER_BIT)


@dataclass(frozen=True)
class ResolvedTemplate:
    """Makes the policy of each tenant that has these settings."""

    settings: Template
    group: BudgetGroup | None
    seats: tuple[PoolAccess, ...]
    has_unpaced_caller: bool = False

    def tenant(self, name: str, overrides: Mapping[str, Any] | None = None) -> TenantPolicy:
        settings, overrides = self.settings, dict(overrides or {})
        lanes = overrides.pop("prompt_lanes", settings.prompt_lanes)
        weight = overrides.pop("weight", settings.weight)
        account, group = account_of(name, settings.budget.model_copy(update=overrides)), None
        if self.group and settings.budget_group:
            group = account_of(settings.budget_group, self.group)
            account = _within_share(account, group, self.group.member_share)
        return TenantPolicy(
            name=name,
            seat=self.seats[0],
            seats=self.seats,
            account=account,
            group=group,
            prompt_lanes=lanes,
            party_lanes=self.group.prompt_lanes if self.group else lanes,
            cache_group=settings.cache_group,
            sensitive=settings.sensitive,
            tiers=tuple(each for each in get_args(Tier) if each in settings.tiers),
            party_weight=self.group.weight if self.group else weight,
            has_unpaced_caller=self.has_unpaced_caller,
        )


class AdapterPool(NamedTuple):
    model: str
    limits: AdapterLimits  # with no layers, until the model has been inspected
    base_models: tuple[str, ...] = ()  # what an adapter may call the model; also learnt then
    tokenizer: BaseTokenizer | None = None  # likewise


@dataclass(frozen=True)
class TenancySpec:
    """What the config says about tenants."""

    tenants: Mapping[str, TenantPolicy]
    templates: Mapping[str, ResolvedTemplate]
    services: Mapping[str, list[str]]  # the templates that each reaches
    keys: Mapping[str, Holder]  # by hash
    ceilings: Mapping[str, float]  # by pool
    meeting: Mapping[str, list[str]]  # the pools that may run on each one's machines, itself too
    level_bits: Mapping[str, int]  # by pool
    adapter_pools: Mapping[str, AdapterPool]
    level_terms: Mapping[str, Mapping[str, float]] = field(default_factory=dict)  # where it has any

    def adapter_limits(self, pool: str) -> AdapterLimits | None:
        return self.adapter_pools[pool].limits if pool in self.adapter_pools else None

    @classmethod
    def of(
        cls, config: Config, environ: Mapping[str, str], hosts: Hosts, keys_required: bool = True
    ) -> Self:
        nodes = {name: pool.nodes for name, pool in config.pools.items()}
        ceilings = {name: pool.max_exposure_bits for name, pool in config.pools.items()}
        return cls(
            tenants=resolve_tenants(config),
            templates=resolve_templates(config),
            services={name: key.templates for name, key in config.service_keys.items()},
            keys=configured_keys(config, environ, keys_required),
            ceilings={name: bits for name, bits in ceilings.items() if bits is not None},
            meeting={a: [b for b in nodes if may_meet(nodes[a], nodes[b], hosts)] for a in nodes},
            level_bits={name: pool.level_bits for name, pool in config.pools.items()},
            adapter_pools={
                name: AdapterPool(
                    config.model_name(name), AdapterLimits(each.slots, each.max_rank, ())
                )
                for name, each in config.adapter_terms.items()
            },
            level_terms={
                name: {"adapt_bits": pool.adapt_bits, "bits": pool.level_bits}
                for name, pool in config.pools.items()
                if pool.level_bits
            },
        )


def unknown_model(known: list[str]) -> ApiError:
    message = f"model: this key has only {', '.join(known)}"
    return ApiError(Kind.NOT_FOUND, "model_not_found", message, field="model")


def resolve_tenants(config: Config) -> dict[str, TenantPolicy]:
    def adapter(tenant: str, name: str) -> AdapterEntry:
        pool, path = config.adapter_pool(tenant, name), config.tenants[tenant].adapters[name].path
        return AdapterEntry(name, pool, config.model_name(pool), str(path))

    seating = _Seating(config)
    return {
        name: replace(
            seating.resolve(each, name).tenant(name),
            adapters=tuple(adapter(name, a) for a in each.adapters),
        )
        for name, each in config.tenants.items()
    }


def resolve_templates(config: Config) -> dict[str, ResolvedTemplate]:
    seating, templates = _Seating(config), dict(config.templates)
    pool = config.pools.get(config.default_pool)
    residents = config.residents(config.default_pool).items()
    is_private = any(
        each.sensitive and not config.has_slice(where, config.default_pool)
        for where, each in residents
    )
    if pool and ((pool.is_gated and pool.backend in ("builtin", "embedder")) or not is_private):
        templates[DEFAULT_TEMPLATE] = Template()
    resolved = {name: seating.resolve(template) for name, template in templates.items()}
    for key in config.service_keys.values():
        if any(seat.skips_pace for name in key.templates for seat in resolved[name].seats):
            for name in key.templates:
                resolved[name] = replace(resolved[name], has_unpaced_caller=True)
    return resolved


class _Seating:
    """Works out what a tenant or a template has in each of its pools."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._caches = {pool: CacheShares(config, pool) for pool in config.pools}
        self._counted: dict[tuple[str, str], int] = {}

    def resolve(self, settings: Template, tenant: str = "") -> ResolvedTemplate:
        config, seats = self._config, []
        names = config.names_among(pools := config.pools_of(settings, tenant))
        for pool in pools:
            cache, terms = self._caches[pool], config.pools[pool]
            reservation = config.reservation_of(settings, tenant) if cache.reservations else None
            skips_pace = terms.is_paced and settings.pace == "none"
            seats.append(
                PoolAccess(
                    pool=pool,
                    names=tuple(name for name in names if names[name] == pool),
                    guaranteed_blocks=cache.guaranteed_blocks(tenant),
                    cache_share_blocks=cache.share_blocks(tenant, settings.cache_group),
                    cache_room_tokens=cache.room_tokens(tenant, reservation),
                    is_gated=terms.is_gated and not skips_pace,
                    task=terms.task,
                    reserved_share=reservation.share if reservation else 0,
                    has_model_clock=bool(cache.reservations),
                    skips_pace=skips_pace,
                    party_members=self._members(pool, reservation.party) if reservation else 1,
                )
            )
        group = config.budget_groups.get(settings.budget_group or "")
        return ResolvedTemplate(settings, group, tuple(seats))

    def _members(self, pool: str, party: str) -> int:
        """Count a reserved party's tenants in a pool, with each template at its `max_tenants`."""
        if (pool, party) not in self._counted:
            self._counted[pool, party] = sum(
                each.max_tenants if where.startswith("templates.") else 1
                for where, each in self._config.residents(pool).items()
                if self._config.reserved_party(where) == party
            )
        return max(1, self._counted[pool, party])


def account_of(name: str, budget: TenantBudget | BudgetGroup) -> Account:
    def limit(amount: float | None, unit: int = 1) -> int:
        return NO_LIMIT if amount is None else int(amount * unit)

    limits = Amounts(
        limit(budget.queries), limit(budget.tokens), limit(budget.bits, MICROBITS_PER_BIT)
    )
    return Account(name, limits, budget.per, limit(budget.concurrent))


def _within_share(own: Account, group: Account, share: float | None) -> Account:
    """Limit a member's buckets, and their refill, to a share of its group's."""
    if share is None:
        return own
    part = share * min(1, own.per_s / group.per_s)
    queries, tokens, microbits = (
        mine if whole == NO_LIMIT else min(mine, math.floor(round(whole * part, 6)))
        for mine, whole in zip(astuple(own.limits), astuple(group.limits), strict=True)
    )
    slots = min(own.slots, max(1, math.floor(round(group.slots * share, 6))))
    return replace(own, limits=Amounts(queries, tokens, microbits), slots=slots)
