"""Each tenant's effective policy: the config with its defaults and references worked out."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from sordino.app.config import BudgetGroup, Config, Pool, TenantBudget
from sordino.app.errors import SetupError
from sordino.metering.budget import MICROBITS_PER_BIT, NO_LIMIT, Account, Amounts
from sordino.metering.keys import hash_key
from sordino.metering.pace import Pace, Tariff
from sordino.replicas.job import BLOCK_TOKENS


@dataclass(frozen=True)
class TenantPolicy:
    name: str
    key_sha256: str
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

    @property
    def party(self) -> str:
        return f"group:{self.group.name}" if self.group else f"tenant:{self.name}"


@dataclass(frozen=True)
class PoolPolicy:
    """Fixed at start-up. Nothing here follows live load."""

    config: Pool
    pace: Pace | None
    invariant: bool  # whether the first replica's outputs were independent of batching
    context_tokens: int
    shares_machine_with: tuple[str, ...] = ()  # other pools, where either side is not gated
    public_prefixes: tuple[tuple[int, ...], ...] = field(default=(), repr=False)

    @property
    def tariff(self) -> Tariff | None:
        if self.pace is None:
            return None
        return Tariff(self.pace, self.config.late_bits, self.config.give_up_s)

    @property
    def query_microbits(self) -> int:
        return 0 if self.pace else math.ceil(self.config.query_bits * MICROBITS_PER_BIT)


def resolve_tenants(config: Config, environ: Mapping[str, str]) -> dict[str, TenantPolicy]:
    guaranteed = _guaranteed_blocks(config)
    unclaimed = {name: p.engine.kv_cache_tokens // BLOCK_TOKENS for name, p in config.pools.items()}
    pooled: Counter[tuple[str, str | None]] = Counter()
    for name, blocks in guaranteed.items():
        pooled[config.pool_of(name), config.tenants[name].cache_group] += blocks
        unclaimed[config.pool_of(name)] -= blocks
    policies: dict[str, TenantPolicy] = {}
    owners: dict[str, str] = {}
    for name, tenant in config.tenants.items():
        key_sha256 = (tenant.key_sha256 or "").lower() or hash_key(
            key_from_env(tenant.key_env or "", f"tenants.{name}.key_env", environ)
        )
        if (owner := owners.setdefault(key_sha256, name)) != name:
            raise SetupError(f"Tenants {owner} and {name} have the same key. Give each its own.")
        if tenant.sensitive:
            _refuse_unpaced_neighbours(config, name)
        group, party_lanes = None, tenant.prompt_lanes
        if tenant.budget_group:
            group_config = config.budget_groups[tenant.budget_group]
            group = _account(tenant.budget_group, group_config)
            party_lanes = group_config.prompt_lanes
        policies[name] = TenantPolicy(
            name=name,
            key_sha256=key_sha256,
            pool=config.pool_of(name),
            account=_account(name, tenant.budget),
            group=group,
            prompt_lanes=tenant.prompt_lanes,
            party_lanes=party_lanes,
            guaranteed_blocks=guaranteed[name],
            cache_share_blocks=pooled[config.pool_of(name), tenant.cache_group]
            if tenant.cache_group
            else guaranteed[name],
            cache_room_tokens=(unclaimed[config.pool_of(name)] + guaranteed[name]) * BLOCK_TOKENS,
            cache_group=tenant.cache_group,
            sensitive=tenant.sensitive,
        )
    return policies


def exposed_neighbours(config: Config, pool: str) -> tuple[str, ...]:
    """The pools that can watch this one unmetered, or be watched by it, on a single machine."""
    return tuple(
        name
        for name, other in config.pools.items()
        if name != pool and not (other.is_gated and config.pools[pool].is_gated)
    )


def _refuse_unpaced_neighbours(config: Config, tenant: str) -> None:
    for name in exposed_neighbours(config, config.pool_of(tenant)):
        if not config.pools[name].is_gated:
            raise SetupError(
                f"tenants.{tenant}.sensitive: pool {name} has no enforced pace and runs on the "
                "same machine, so its tenants could watch this one without a bound."
            )


def key_from_env(variable: str, setting: str, environ: Mapping[str, str]) -> str:
    key = environ.get(variable, "").strip()
    # Anything that does not look like a name may be the key itself.
    is_name = variable.isidentifier() and variable.isupper()
    where = f"{setting}: the environment variable {variable if is_name else 'of that name'}"
    if not key:
        raise SetupError(f"{where} is not set.")
    if not (key.isascii() and key.isprintable()):
        raise SetupError(f"{where} must be printable ASCII, since it travels in a header.")
    return key


def _account(name: str, budget: TenantBudget | BudgetGroup) -> Account:
    def limit(amount: float | None, unit: int = 1) -> int:
        return NO_LIMIT if amount is None else int(amount * unit)

    limits = Amounts(
        limit(budget.queries), limit(budget.tokens), limit(budget.bits, MICROBITS_PER_BIT)
    )
    return Account(name, limits, budget.per, limit(budget.concurrent))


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
