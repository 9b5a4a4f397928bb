"""The terminal. Markup is off, since names and model output must stay text."""

import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict

from rich.cells import cell_len, set_cell_size
from rich.console import Console

from sordino.app.config.placement import Hosts, exposed_neighbours, neighbours
from sordino.app.config.schema import Config
from sordino.metering.bound.schedule import Pace
from sordino.metering.directory.totals import Totals

out = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
err = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)

_STARTED_S = time.monotonic()
_MOST_NAMES = 5  # in one line


def progress(step: str) -> None:
    err.print(f"[{time.monotonic() - _STARTED_S:4.0f} s] {step}", style="dim")


def print_json(value: object) -> None:
    print(json.dumps(value, indent=1))


def print_table(rows: Sequence[Mapping[str, object]], *columns: str) -> None:
    """Print rows under their columns' names. No cell is wrapped or cut, so ids can be copied."""
    cells = [[name.replace("_", " ") for name in columns]]
    cells += [["" if row.get(name) is None else str(row[name]) for name in columns] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for number, line in enumerate(cells if rows else ()):
        text = "  ".join(map(set_cell_size, line, widths)).rstrip()
        out.print(text, style=None if number else "dim")


def describe_pace(pace: Pace) -> str:
    """Return the pace as it would be written in a config."""
    stated = (f"{n}: {v:g}" for n, v in asdict(pace).items() if v or n.endswith("_ms"))
    return f"{{{', '.join(stated)}}}"


def warn_of_open_channels(config: Config, hosts: Hosts) -> None:
    for name, pool in config.pools.items():
        if not pool.is_gated and (others := exposed_neighbours(config, hosts, name)):
            warn(
                f"pool {name} is unpaced and may share a machine with {', '.join(others)}. "
                "Its tenants can watch the load there without a bound."
            )
    _warn_of_unpaced_tenants(config, hosts)
    _warn_of_reservations_neighbours(config, hosts)
    _warn_of_cache_groups(config)


def describe_exceptions(config: Config, pool: str) -> list[str]:
    """Return a line for each kind of a pool's tenants that does not keep to the pool's pace."""
    lines = []
    if reservations := config.reservations(pool):
        shares = _some_of([f"{each.share:g} for {each.party}" for each in reservations])
        lines.append(f"each replica reserves {shares}, and so works even when idle")
    if unpaced := config.unpaced_residents(pool):
        lines.append(f"no pace for {_some_of(unpaced)}")
    return lines


def _warn_of_unpaced_tenants(config: Config, hosts: Hosts) -> None:
    for name, pool in config.pools.items():
        if not (pool.is_gated and (unpaced := config.unpaced_residents(name))):
            continue
        # A template's tenants can watch each other, and a lone tenant watches only others.
        lone = unpaced[0] if len(unpaced) == 1 and unpaced[0].startswith("tenants.") else None
        watched = (where for where in config.residents(name) if where != lone)
        if not all(config.has_slice(where, name) for where in watched):
            warn(
                f"with `pace: none`, {_some_of(unpaced)} can watch without a bound every tenant "
                f"of pool {name} that has no reserved_share."
            )
        if others := neighbours(config, hosts, name):
            warn(
                f"pool {name} may share a machine with {_some_of(others)}. With `pace: none`, "
                f"{_some_of(unpaced)} can watch the load there without a bound."
            )
    for name, key in config.service_keys.items():
        templates = [config.templates[each] for each in key.templates]
        paced = [t for t in templates if any(config.pools[p].is_gated for p in config.pools_of(t))]
        if len({each.pace for each in paced}) > 1:
            warn(
                f"service key {name} reaches paced and unpaced templates, so none of its tenants "
                "has a bound. Give each kind a key, and each key to a different backend."
            )


def _warn_of_reservations_neighbours(config: Config, hosts: Hosts) -> None:
    for name in filter(config.reservations, config.pools):
        others = neighbours(config, hosts, name)
        if others:
            warn(
                f"pool {name} holds a reservation, whose claim leaves out the tenants of "
                f"{_some_of(others)} on the same machine. On a cluster, use different `nodes`."
            )


def _some_of(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more


def _warn_of_cache_groups(config: Config) -> None:
    group_pools: dict[str, set[frozenset[str]]] = {}
    unpaced = {each.cache_group for each, _ in config.members.values() if each.pace == "none"}
    for settings, own in config.members.values():
        if settings.cache_group:
            group_pools.setdefault(settings.cache_group, set()).add(frozenset(own))
    for group, choices in group_pools.items():
        pools = set[str]().union(*choices)
        if len(choices) > 1:
            warn(f"cache group {group} spans several pools, and no cache is shared between them.")
        is_gated = group not in unpaced and all(config.pools[pool].is_gated for pool in pools)
        price = "at the price of a slip for each miss" if is_gated else "without a bound"
        warn(f"members of cache group {group} can test for each other's prompts, {price}.")


def warn_of_full_templates(config: Config, totals: Totals) -> None:
    for name in sorted({key.templates[0] for key in config.service_keys.values()}):
        standing = sum(count for shape, count in totals.shapes.items() if shape.template == name)
        if standing >= config.templates[name].max_tenants > 0:
            warn(
                f"template {name} has {standing} tenants, so no service key can sign up another. "
                f"To allow more, raise templates.{name}.max_tenants."
            )


def warn(message: str) -> None:
    err.print(f"Warning: {message}", style="yellow")
