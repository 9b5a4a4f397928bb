"""Each tenant's effective policy: the config with its defaults and references worked out."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property
from typing import Any, Self, get_args

from sordino.app.config.placement import Hosts, may_meet
from sordino.app.config.schema import BudgetGroup, Config, Pool, Template, TenantBudget
from sordino.app.protocol.errors import SetupError
from sordino.app.tenancy.credentials import Holder, configured_keys
from sordino.metering.budget import MICROBITS_PER_BIT, NO_LIMIT, Account, Amounts
from sordino.metering.pace import Pace, Tariff
from sordino.replicas.backends.base import Capabilities
from sordino.replicas.protocol.request import BLOCK_TOKENS, Tier

DEFAULT_TEMPLATE = ""  # all defaults: what `tenant add` uses if the config has no templates


@dataclass(frozen=True)
class TenantPolicy:
    name: str
    pool: str
    account: Account
    group: Account | None
    prompt_lanes: int
    party_lanes: int  # the lanes that the scheduler allows the tenant's group, or the tenant
    guaranteed_blocks: int
    cache_share_blocks: int  # its guarantee, or the sum of its cache group's
    cache_room_tokens: int  # a longer request would eat into other tenants' guarantees
    cache_group: str | None = None
    sensitive: bool = False
    template: str | None = None  # set if it was made at run time
    generation: str = ""
    granted_microbits: int = 0
    tiers: tuple[Tier, ...] = ("default", "flex")
    party_weight: int | None = None  # None: 1 within a replica, and its lanes for the levels

    @property
    def party(self) -> str:
        return f"group:{self.group.name}" if self.group else f"tenant:{self.name}"

    @property
    def level_weight(self) -> int:
        return self.party_weight or self.party_lanes

    def pays_for_group_looks(self, pool: "PoolPolicy") -> bool:
        """Only where there is a bound to keep, and the group has a limit to run into."""
        limits = (*vars(self.group.limits).values(), self.group.slots) if self.group else ()
        return pool.config.is_gated and any(limit != NO_LIMIT for limit in limits)


@dataclass(frozen=True)
class PoolPolicy:
    """Fixed at start-up. Nothing here follows live load: `pace` is that of level 0."""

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

    @cached_property
    def tariff(self) -> Tariff | None:
        if self.pace is None:
            return None
        return Tariff(self.pace, self.config.late_bits, self.config.give_up_s)

    @property
    def spills(self) -> bool:
        """Routing may follow others' load only if neither times nor text show where it went."""
        is_hidden = self.capabilities.invariant and self.capabilities.reproducible
        return is_hidden and self.config.is_gated and self.config.size.most > 1

    def context_tokens_of(self, tenant: TenantPolicy) -> int:
        return min(self.context_tokens, tenant.cache_room_tokens)

    def promise_after(self, newer: "PoolPolicy") -> str:
        """Replicas that differ in their arithmetic alone may finish what this policy admitted."""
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
    pool: str
    cache_share_blocks: int
    cache_room_tokens: int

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
            pool=self.pool,
            account=account,
            group=group,
            prompt_lanes=lanes,
            party_lanes=self.group.prompt_lanes if self.group else lanes,
            guaranteed_blocks=0,
            cache_share_blocks=self.cache_share_blocks,
            cache_room_tokens=self.cache_room_tokens,
            cache_group=settings.cache_group,
            sensitive=settings.sensitive,
            tiers=tuple(each for each in get_args(Tier) if each in settings.tiers),
            party_weight=self.group.weight if self.group else weight,
        )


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

    @classmethod
    def of(
        cls, config: Config, environ: Mapping[str, str], hosts: Hosts, keys_required: bool = True
    ) -> Self:
        nodes = {name: pool.nodes for name, pool in config.pools.items()}
        ceilings = {name: pool.max_exposure_bits for name, pool in config.pools.items()}
        return cls(
            resolve_tenants(config),
            resolve_templates(config),
            {name: key.templates for name, key in config.service_keys.items()},
            configured_keys(config, environ, keys_required),
            {name: bits for name, bits in ceilings.items() if bits is not None},
            {a: [b for b in nodes if may_meet(nodes[a], nodes[b], hosts)] for a in nodes},
            {name: pool.level_bits for name, pool in config.pools.items()},
        )


def resolve_tenants(config: Config) -> dict[str, TenantPolicy]:
    shares = _CacheShares(config)
    return {
        name: replace(
            shares.resolve(tenant, config.pool_of(name), shares.blocks[name]).tenant(name),
            guaranteed_blocks=shares.blocks[name],
        )
        for name, tenant in config.tenants.items()
    }


def resolve_templates(config: Config) -> dict[str, ResolvedTemplate]:
    shares, templates = _CacheShares(config), dict(config.templates)
    pool = config.pools.get(config.default_pool)
    is_private = any(each.sensitive for each in config.residents(config.default_pool).values())
    if pool and ((pool.is_gated and pool.backend == "builtin") or not is_private):
        templates[DEFAULT_TEMPLATE] = Template()
    return {
        name: shares.resolve(template, template.pool or config.default_pool, 0)
        for name, template in templates.items()
    }


class _CacheShares:
    def __init__(self, config: Config) -> None:
        self.blocks = _guaranteed_blocks(config)
        self._config = config
        self._claimed: Counter[str] = Counter()
        self._pooled: Counter[tuple[str, str | None]] = Counter()
        for name, blocks in self.blocks.items():
            self._claimed[config.pool_of(name)] += blocks
            self._pooled[config.pool_of(name), config.tenants[name].cache_group] += blocks

    def resolve(self, settings: Template, pool: str, own_blocks: int) -> ResolvedTemplate:
        blocks = self._config.pools[pool].engine.kv_cache_tokens // BLOCK_TOKENS
        return ResolvedTemplate(
            settings,
            self._config.budget_groups.get(settings.budget_group or ""),
            pool,
            self._pooled[pool, settings.cache_group] if settings.cache_group else own_blocks,
            (blocks - self._claimed[pool] + own_blocks) * BLOCK_TOKENS,
        )


def account_of(name: str, budget: TenantBudget | BudgetGroup) -> Account:
    def limit(amount: float | None, unit: int = 1) -> int:
        return NO_LIMIT if amount is None else int(amount * unit)

    limits = Amounts(
        limit(budget.queries), limit(budget.tokens), limit(budget.bits, MICROBITS_PER_BIT)
    )
    return Account(name, limits, budget.per, limit(budget.concurrent))


def _within_share(own: Account, group: Account, share: float | None) -> Account:
    """Neither a member's bucket nor its refill may pass that share of the group's."""
    if share is None:
        return own
    part = share * min(1, own.per_s / group.per_s)
    limits = (
        mine if whole == NO_LIMIT else min(mine, math.floor(round(whole * part, 6)))
        for mine, whole in zip(astuple(own.limits), astuple(group.limits), strict=True)
    )
    slots = min(own.slots, max(1, math.floor(round(group.slots * share, 6))))
    return replace(own, limits=Amounts(*limits), slots=slots)


def _guaranteed_blocks(config: Config) -> dict[str, int]:
    """Tenants that state no share split half of what the stated shares leave."""
    blocks: dict[str, int] = {}
    for pool_name, pool in config.pools.items():
        asked = {
            name: tenant.guaranteed_cache_tokens
            for name, tenant in config.tenants.items()
            if config.pool_of(name) == pool_name
        }
        left = pool.engine.kv_cache_tokens - sum(tokens or 0 for tokens in asked.values())
        if left < 0:
            raise SetupError(
                f"pools.{pool_name}.engine.kv_cache_tokens: its tenants' guaranteed_cache_tokens "
                f"add up to {-left} more than the cache holds."
            )
        default = left // 2 // max(1, sum(tokens is None for tokens in asked.values()))
        for name, tokens in asked.items():
            blocks[name] = (default if tokens is None else tokens) // BLOCK_TOKENS
    return blocks
