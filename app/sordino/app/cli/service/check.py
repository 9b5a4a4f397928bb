"""`sordino check`: what a config would do, worked out without the network."""

import shlex
from dataclasses import replace
from pathlib import Path

from sordino.app.config.bound import Bound
from sordino.app.config.loading import load_config
from sordino.app.config.placement import exposed_neighbours
from sordino.app.config.schema import Config, PaceConfig, Pool
from sordino.app.inputs.model_files import local_folder
from sordino.app.launch.console import describe_pace, out, warn, warn_of_open_channels
from sordino.app.launch.preflight import (
    checked_tenancy,
    find_models,
    tokenised_prefixes,
    with_adapters,
)
from sordino.app.serving.reports.visibility import OPENINGS, remedies
from sordino.app.tenancy.exposure import exposure_bits
from sordino.app.tenancy.policy import TenancySpec, TenantPolicy
from sordino.app.tenancy.usage import reserved_shares
from sordino.app.tenancy.visibility import Observers, PoolFacts, Visibility
from sordino.metering.bound.budget import NO_LIMIT, Account
from sordino.metering.bound.gate import Tariff
from sordino.metering.bound.look import MICROBITS_PER_BIT
from sordino.metering.bound.schedule import Pace
from sordino.metering.levels.prices import changes_an_hour, level_prices
from sordino.replicas.protocol.request import BLOCK_TOKENS

_SENSITIVE = "its own passes, no speculation, frames of one size; none of that hides its activity"


def check(path: Path) -> None:
    config = load_config(path)
    tenancy = checked_tenancy(config, {})
    local = [name for name in config.pools if local_folder(config.model_of(name), path.parent)]
    tokenised_prefixes(config, models := find_models(config, local, path.parent))
    with_adapters(tenancy, models)
    for model, is_local in {config.model_of(name): name in local for name in config.pools}.items():
        kind = "a folder" if is_local else "a hub name, checked when the server starts"
        out.print(f"Model: {model} ({kind})")
    out.print("Ledger: " + ("external Redis" if config.redis else f"embedded, {config.state_dir}"))
    _describe_members(config, tenancy)
    for name, ceiling in tenancy.ceilings.items():
        bits = exposure_bits(tenancy, name)
        out.print(f"\nPool {name}: the budgets in this file take {bits:g} of {ceiling:g} bits.")
    if any(pool.nodes for pool in config.pools.values()):
        out.print("\nDifferent `nodes` count as different machines, as only a cluster has them.")
    for name, group in config.budget_groups.items():
        if group.bits is None:
            warn(f"budget group {name} sets no bits, so its members' bits add up.")
    warn_of_open_channels(config, {})
    out.print(f"\n{path} is valid.")


def _describe_members(config: Config, tenancy: TenancySpec) -> None:
    shares = reserved_shares(tenancy)
    # An upstream's outputs are never known to be independent. Other engines are checked at start.
    facts = {
        name: PoolFacts(pool, pool.upstream is None, frozenset(shares.get(name, ())))
        for name, pool in config.pools.items()
    }
    observers = Observers(tenancy, facts)

    def describe(title: str, tenant: TenantPolicy, key: str) -> None:
        for seated in map(tenant.at, tenant.seats):
            seen = observers.visibility(seated, tenancy.ceilings.get(seated.pool))
            _describe(title, seated, config, key=key, seen=seen)

    for name, tenant in tenancy.tenants.items():
        key_env = config.tenants[name].key_env
        describe(f"Tenant {name}", tenant, f"${key_env}" if key_env else "by its SHA-256")
    for name in config.templates:
        tenant = replace(tenancy.templates[name].tenant(f"of template {name}"), template=name)
        services = [each for each, key in config.service_keys.items() if name in key.templates]
        key = ", or ".join(["made at run time", *(f"service key {each}" for each in services)])
        describe(f"Template {name}", tenant, key)
        for seat in tenant.seats:
            is_calibrated = config.pools[seat.pool].pace == "auto" and not seat.reserved_share
            if tenant.sensitive and is_calibrated:
                warn(
                    f"template {name} is sensitive, so each of its tenants takes a pass of its "
                    f"own, but pool {seat.pool} is calibrated for only one of them. State a slower "
                    "pace."
                )


def _describe(
    title: str, tenant: TenantPolicy, config: Config, *, key: str, seen: Visibility
) -> None:
    pool, share = config.pools[tenant.pool], tenant.seat.reserved_share
    has_pools_pace = pool.is_paced and not (tenant.seat.skips_pace or share)
    drafts = pool.speculation == "ngram" and not (tenant.sensitive or share)
    command = shlex.join([*pool.engine.command, *pool.engine.args])
    rows = {
        "key": key,
        "pool": tenant.pool,
        "model": ", ".join(tenant.seat.names),
        "adapters": ", ".join(each.name for each in tenant.adapters if each.pool == tenant.pool),
        "to others": _visibility(tenant, seen),
        "reserved": f"{share:g} of each replica, for {tenant.party}" if share else "",
        "pace": _pace(pool) if has_pools_pace else _own_pace(tenant),
        "levels": _levels(pool) if has_pools_pace else "",
        "leakage": _leakage(config, tenant),
        "budget": _budget(tenant.account),
        "budget group": f"{tenant.group.name}: {_budget(tenant.group)}" if tenant.group else "",
        "upstream": ", ".join(pool.upstream.urls) if pool.upstream else "",
        "vLLM": command if pool.backend == "vllm" else "",
        "cache": _cache(tenant, pool),
        "public": f"prefixes: {len(pool.public_prefixes)}" if pool.public_prefixes else "",
        "speculation": "ngram" if drafts else "",
        "sensitive": _SENSITIVE if tenant.sensitive else "",
        "prompt lanes": str(tenant.prompt_lanes) if has_pools_pace else "",
        "weight": str(tenant.party_weight or ""),
        "tiers": ", ".join(tenant.tiers),
    }
    out.print(f"\n{title}", style="bold")
    for label, value in rows.items():
        if value:
            out.print(f"  {label:<14}{value}")
    if tenant.seat.is_gated:
        _warn_of_too_few_bits(tenant, pool)
    if has_pools_pace and tenant.prompt_lanes > tenant.party_lanes:
        warn(f"tenant {tenant.name} has more prompt_lanes than its group, so its prompts may slip.")


def _visibility(tenant: TenantPolicy, seen: Visibility) -> str:
    """Say in one line what others can learn of a tenant."""
    bits = f"at most {seen.bits:.12g} bits, and {seen.hourly_bits:.12g} more an hour"
    if seen.verdict == "hidden":
        hidden = "hidden, but not from its budget group" if tenant.group else "hidden"
        if not seen.stall_bits:
            return f"{hidden}, since no other tenant shares its machines"
        return f"{hidden}, apart from stalls, which tell {bits}"
    if seen.verdict == "bounded":
        more = "" if seen.is_capped else ", plus tenants added by command"
        said = f"bounded, but its activity can show: together they learn {bits}{more}."
    else:
        said = " ".join(["neither hidden nor bounded.", *(OPENINGS[c].why for c in seen.causes)])
    return " ".join([said, *remedies(seen)])


def _own_pace(tenant: TenantPolicy) -> str:
    return "its own, which follows from its share" if tenant.seat.is_gated else "none"


def _pace(pool: Pool) -> str:
    if isinstance(pool.pace, PaceConfig):
        return describe_pace(Pace(**pool.pace.model_dump()))
    return "auto (calibrated once, then stored)" if pool.pace == "auto" else "none"


def _levels(pool: Pool) -> str:
    if not pool.adapts:
        return ""
    changes = changes_an_hour(level_prices(pool.adapt_bits))
    return f"{pool.adapt_bits:g} bits an hour, which buy {changes:.0f} rises of level"


def _cache(tenant: TenantPolicy, pool: Pool) -> str:
    if pool.backend == "embedder":
        return "none: it embeds"
    if pool.is_queued:
        return f"{'off' if pool.task == 'embed' else 'salted'}, if its check passes"
    scope = f"shared in group {tenant.cache_group}" if tenant.cache_group else "its own"
    if pool.backend == "vllm":
        scope = f"if the scheduler class passes its check, {scope}"
    return (
        f"{scope}; {tenant.seat.cache_share_blocks * BLOCK_TOKENS} tokens guaranteed, "
        f"and room for a request of {tenant.seat.cache_room_tokens}"
    )


def _leakage(config: Config, tenant: TenantPolicy) -> str:
    """Say what a tenant can learn of others."""
    pool = config.pools[tenant.pool]
    match "unpaced" if tenant.seat.skips_pace else pool.mode:
        case "unpaced":
            return f"not bounded: each query is charged {pool.query_bits:g}, an estimate"
        case "shadow":
            return "not bounded: the pace runs in shadow, and no bits are charged"
        case _:
            return _gated_leakage(config, tenant)


def _gated_leakage(config: Config, tenant: TenantPolicy) -> str:
    pool = config.pools[tenant.pool]
    if tenant.has_unpaced_caller:
        return "gated and charged, but not bounded: its service key reaches unpaced tenants too"
    bound = Bound(pool, exposed_neighbours(config, {}, tenant.pool), pool.upstream is None)
    if bound.holds:
        has_levels = pool.adapts and not tenant.seat.reserved_share
        levels = f", plus {pool.level_bits} for the levels" if has_levels else ""
        return (
            f"bounded by the budget of bits{levels}, if the engine passes its check of batch "
            f"invariance; a slip costs {pool.late_bits}"
        )
    unmet = " ".join(bound.unmet_assumptions)
    return f"gated and charged, but not bounded, because of these. {unmet}"


def _budget(account: Account) -> str:
    limits = account.limits
    buckets = [
        f"{limit / unit:.15g} {name}"
        for name, limit, unit in (
            ("queries", limits.queries, 1),
            ("tokens", limits.tokens, 1),
            ("bits", limits.microbits, MICROBITS_PER_BIT),
        )
        if limit != NO_LIMIT
    ]
    at_once = "" if account.slots == NO_LIMIT else f"; {account.slots} at once"
    return f"{', '.join(buckets) or 'no limit'} per {account.per_s:.0f} s{at_once}"


def _warn_of_too_few_bits(tenant: TenantPolicy, pool: Pool) -> None:
    if isinstance(pool.pace, PaceConfig):
        pace = Pace(**pool.pace.model_dump())
    else:
        pace = Pace(first_ms=0, prompt_token_ms=0, token_ms=100)  # the cover varies little with it
    needed = Tariff(pace, pool.late_bits, pool.give_up_s).hold_microbits(1)
    bits = min(account.limits.microbits for account in (tenant.account, tenant.group) if account)
    if (streams := bits // needed) < tenant.account.slots:
        warn(
            f"each running request holds about {needed / MICROBITS_PER_BIT:.0f} bits, so tenant "
            f"{tenant.name} can run {streams} at once, not {tenant.account.slots}."
        )
