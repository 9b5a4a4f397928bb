"""The terminal. Markup is off, since names and model output must stay text."""

import time

from rich.console import Console

from sordino.app.config import Config
from sordino.app.policy import exposed_neighbours
from sordino.metering.pace import Pace

out = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
err = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)

_STARTED_S = time.monotonic()


def progress(step: str) -> None:
    err.print(f"[{time.monotonic() - _STARTED_S:4.0f} s] {step}", style="dim")


def describe_pace(pace: Pace) -> str:
    """As it would be written in a config."""
    return (
        f"{{first_ms: {pace.first_ms:g}, prompt_token_ms: {pace.prompt_token_ms:g}, "
        f"token_ms: {pace.token_ms:g}}}"
    )


def warn_of_open_channels(config: Config) -> None:
    for name, pool in config.pools.items():
        if not pool.is_gated and (others := exposed_neighbours(config, name)):
            warn(
                f"pool {name} is unpaced and shares this machine with {', '.join(others)}. "
                "Its tenants can watch the load there without a bound."
            )
    members: dict[str, list[str]] = {}
    for name, tenant in config.tenants.items():
        if tenant.cache_group:
            members.setdefault(tenant.cache_group, []).append(name)
    for group, names in members.items():
        pools = {config.pool_of(name) for name in names}
        if len(pools) > 1:
            warn(f"cache group {group} spans several pools, and no cache is shared between them.")
        is_gated = all(config.pools[pool].is_gated for pool in pools)
        price = "at the price of a slip for each miss" if is_gated else "without a bound"
        warn(f"members of cache group {group} can test for each other's prompts, {price}.")


def warn(message: str) -> None:
    err.print(f"Warning: {message}", style="yellow")
