"""`sordino plan --reserve`: the share that a tenant needs, and what that costs the others."""

import unicodedata
from dataclasses import asdict
from typing import Any

from sordino.app.cli.planning.printing import (
    ProgressLines,
    pool_settings,
    print_assumptions,
    print_settings,
    rate_cells,
    time_cells,
    token_cell,
)
from sordino.app.launch.console import out, print_json, print_table, progress
from sordino.app.planning import options
from sordino.app.planning.figures import Figures
from sordino.app.planning.runs import Arrival
from sordino.app.planning.scenario import Scenario
from sordino.app.planning.shares import Attempt, Outcome, ShareSearch, Targets
from sordino.app.protocol.errors import SetupError

_NAMES_SHOWN = 10
_OTHERS = "the others"


def plan_shares(
    scenario: Scenario,
    trace: list[Arrival],
    tenants: list[str],
    targets: Targets,
    *,
    replicas: int,
    json: bool,
) -> None:
    """Try ever larger shares for these tenants, and print the smallest that will do."""
    tenants = [unicodedata.normalize("NFC", name) for name in tenants]
    _check_tenants(scenario, trace, tenants)
    search, tried = ShareSearch(scenario, trace, tenants, replicas), []
    for attempt in search.attempts(targets, ProgressLines()):
        progress("Tried " + ", ".join(f"{s:g} for {h.name}" for h, s in attempt.shares.items()))
        tried.append(attempt)
    chosen = min(tried, key=lambda each: each.shortfall(targets))
    reserved, is_met = scenario.with_shares(chosen.shares), not chosen.unmet(targets)
    settings = _settings(reserved, chosen)
    if json:
        attempts = [_as_json(each) for each in tried]
        print_json({"attempts": attempts, "meets_targets": is_met, "settings": settings})
        return
    print_assumptions(reserved, trace, chosen.played)
    out.print("Times are the median / p99, in seconds. Ratios are to a plain engine's median.\n")
    _print_attempts(tried, targets)
    out.print()
    for holder, tokens in search.held_back.items():
        out.print(
            f"No smaller share holds {holder.name}'s longest request, of {tokens} tokens. "
            "To try one, raise engine.kv_cache_tokens."
        )
    if is_met:
        out.print(f"The smallest of these that {_aim(targets)}:\n")
    else:
        out.print(f"None of these {_aim(targets)}. {_remedy(reserved, tenants)} The nearest:\n")
    print_settings(settings)


def _check_tenants(scenario: Scenario, trace: list[Arrival], tenants: list[str]) -> None:
    config, known = scenario.config, sorted({each.tenant for each in trace})
    for name in tenants:
        if name not in known:
            shown = ", ".join(known[:_NAMES_SHOWN]) + (", ..." if known[_NAMES_SHOWN:] else "")
            raise SetupError(f"--reserve: no request that is played is {name}'s. They are: {shown}")
        stated = config.tenants.get(name)
        if stated and scenario.name not in config.pools_of(stated, name):
            raise SetupError(f"--reserve: the config does not put {name} in pool {scenario.name}.")
    if scenario.pool.task != "generate":
        raise SetupError(f"--reserve: pool {scenario.name} embeds, and so holds no reservation.")


def _settings(reserved: Scenario, chosen: Attempt) -> dict[str, Any]:
    """Return the config's lines for an attempt: its pool, its shares and the budgets it needs."""
    settings = {"pools": {reserved.name: pool_settings(reserved, chosen.played.pool)}}
    if tenants := options.tenant_settings(chosen.played.run, chosen.played.pool):
        settings["tenants"] = tenants
    for (section, name), share in chosen.shares.items():
        named = settings.setdefault(section, {})
        named[name] = {"reserved_share": share} | named.get(name, {})
    return settings


def _aim(targets: Targets) -> str:
    aim = f"serves every reserved request, with a median within {targets.slowdown:g} times"
    if targets.first_token_s:
        aim += f" and 99% of first tokens within {targets.first_token_s:g} s"
    if targets.token_s:
        aim += f" and 99% of requests within {1000 * targets.token_s:g} ms a token"
    return aim


def _remedy(reserved: Scenario, tenants: list[str]) -> str:
    if any(reserved.own_terms[name].seat.is_gated for name in tenants):
        return (
            "A paced tenant with a reservation keeps a pace that is sized for its worst case. "
            "Give it `pace: none` or a lower budget.concurrent, or allow a larger --max-slowdown."
        )
    return "Allow a larger --max-slowdown or, if the pool is busy, try more --replicas."


def _as_json(attempt: Attempt) -> dict[str, Any]:
    def figures(outcome: Outcome) -> dict[str, Any]:
        return asdict(outcome.figures) | {"slowdown": outcome.slowdown}

    reserved = [
        holder._asdict() | {"share": attempt.shares[holder]} | figures(outcome)
        for holder, outcome in attempt.reserved.items()
    ]
    others = figures(attempt.others) if attempt.others else None
    return {"reserved": reserved, "others": others, "stalls": attempt.played.run.stalls}


def _print_attempts(tried: list[Attempt], targets: Targets) -> None:
    def times(figures: Figures) -> dict[str, object]:
        return time_cells(figures) | (token_cell(figures) if targets.token_s else {})

    def row(share: str, whose: str, outcome: Outcome) -> dict[str, object]:
        cells = times(outcome.figures) | {"ratio": f"{outcome.slowdown:.2f}x"}
        return {"share": share, "requests_of": whose, **cells, **rate_cells(outcome.figures)}

    plain = {holder.name: outcome.plain for holder, outcome in tried[0].reserved.items()}
    rows = [{"share": "none", "requests_of": n, **times(each)} for n, each in plain.items()]
    if others := tried[0].others:
        rows.append({"requests_of": _OTHERS, **times(others.plain)})
    for attempt in tried:
        for holder, outcome in attempt.reserved.items():
            rows.append(row(f"{attempt.shares[holder]:g}", holder.name, outcome))
        if attempt.others:
            rows.append(row("", _OTHERS, attempt.others))
    print_table(rows, *rows[-1])
