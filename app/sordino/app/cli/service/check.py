"""`sordino check`: what a config would do, worked out without the network."""

import shlex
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
from sordino.app.tenancy.exposure import exposure_bits
from sordino.app.tenancy.policy import TenantPolicy
from sordino.metering.bound.budget import NO_LIMIT, Account
from sordino.metering.bound.gate import Tariff
from sordino.metering.bound.levels import level_prices
from sordino.metering.bound.look import MICROBITS_PER_BIT
from sordino.metering.bound.schedule import Pace
from sordino.replicas.protocol.request import BLOCK_TOKENS

_SENSITIVE = "passes of its own, no speculation, room for the longest token in each frame"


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
    for name, tenant in tenancy.tenants.items():
        key_env = config.tenants[name].key_env
        key = f"${key_env}" if key_env else "by its SHA-256"
        for seat in tenant.seats:
            _describe(f"Tenant {name}", tenant.at(seat), config, key)
    for name in config.templates:
        tenant = tenancy.templates[name].tenant(f"of template {name}")
        services = [each for each, key in config.service_keys.items() if name in key.templates]
        key = ", or ".join(["made at run time", *(f"service key {each}" for each in services)])
        for seat in tenant.seats:
            _describe(f"Template {name}", tenant.at(seat), config, key)
            if tenant.sensitive and config.pools[seat.pool].pace == "auto":
                warn(
                    f"template {name} is sensitive, so each of its tenants takes a pass of its "
                    f"own, but pool {seat.pool} is calibrated for only one of them. State a slower "
                    "pace."
                )
    for name, ceiling in tenancy.ceilings.items():
        bits = exposure_bits(tenancy, name)
        out.print(f"\nPool {name}: the budgets in this file take {bits:g} of {ceiling:g} bits.")
    for name, group in config.budget_groups.items():
        if group.bits is None:
            warn(f"budget group {name} sets no bits, so its members' bits add up.")
    warn_of_open_channels(config, {})
    out.print(f"\n{path} is valid.")


def _describe(title: str, tenant: TenantPolicy, config: Config, key: str) -> None:
    pool = config.pools[tenant.pool]
    command = shlex.join([*pool.engine.command, *pool.engine.args])
    rows = {
        "key": key,
        "pool": tenant.pool,
        "model": ", ".join(tenant.seat.names),
        "adapters": ", ".join(each.name for each in tenant.adapters if each.pool == tenant.pool),
        "pace": _pace(pool),
        "levels": _levels(pool),
        "leakage": _leakage(config, tenant.pool),
        "budget": _budget(tenant.account),
        "budget group": f"{tenant.group.name}: {_budget(tenant.group)}" if tenant.group else "",
        "upstream": ", ".join(pool.upstream.urls) if pool.upstream else "",
        "vLLM": command if pool.backend == "vllm" else "",
        "cache": _cache(tenant, pool),
        "public": f"prefixes: {len(pool.public_prefixes)}" if pool.public_prefixes else "",
        "speculation": "ngram" if pool.speculation == "ngram" and not tenant.sensitive else "",
        "sensitive": _SENSITIVE if tenant.sensitive else "",
        "prompt lanes": "" if pool.pace == "none" else str(tenant.prompt_lanes),
        "weight": str(tenant.party_weight or ""),
        "tiers": ", ".join(tenant.tiers),
    }
    out.print(f"\n{title}", style="bold")
    for label, value in rows.items():
        if value:
            out.print(f"  {label:<14}{value}")
    if pool.mode == "gated":
        _warn_of_too_few_bits(tenant, pool)
    if pool.pace != "none" and tenant.prompt_lanes > tenant.party_lanes:
        warn(f"tenant {tenant.name} has more prompt_lanes than its group, so its prompts may slip.")


def _pace(pool: Pool) -> str:
    if isinstance(pool.pace, PaceConfig):
        return describe_pace(Pace(**pool.pace.model_dump()))
    return "auto (calibrated once, then stored)" if pool.pace == "auto" else "none"


def _levels(pool: Pool) -> str:
    if not pool.adapts:
        return ""
    changes = level_prices(pool.adapt_bits).changes_an_hour
    return f"{pool.adapt_bits:g} bits an hour, which buy {changes:.0f} changes of level"


def _cache(tenant: TenantPolicy, pool: Pool) -> str:
    if pool.backend != "builtin":
        return "none: it embeds" if pool.task == "embed" else "salted, if its check passes"
    scope = f"shared in group {tenant.cache_group}" if tenant.cache_group else "its own"
    return (
        f"{scope}; {tenant.seat.cache_share_blocks * BLOCK_TOKENS} tokens guaranteed, "
        f"and room for a request of {tenant.seat.cache_room_tokens}"
    )


def _leakage(config: Config, name: str) -> str:
    pool = config.pools[name]
    match pool.mode:
        case "unpaced":
            return f"not bounded: each query is charged {pool.query_bits:g}, an estimate"
        case "shadow":
            return "not bounded: the pace runs in shadow, and no bits are charged"
        case "gated":
            return _gated_leakage(config, name)


def _gated_leakage(config: Config, name: str) -> str:
    pool = config.pools[name]
    # An upstream's outputs are never known to be independent. Other engines are checked at start.
    bound = Bound(pool, exposed_neighbours(config, {}, name), pool.upstream is None)
    if bound.holds:
        levels = f", plus {pool.level_bits} for the levels" if pool.adapts else ""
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
