"""`sordino plan` without `--reserve`: the replicas that a pool needs, and its settings."""

from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from sordino.app.cli.planning.printing import (
    ProgressLines,
    percent,
    pool_settings,
    print_assumptions,
    print_settings,
    rate_cells,
    time_cells,
    token_cell,
)
from sordino.app.cli.planning.verdicts import describe_obstacle, verdict
from sordino.app.launch.console import out, print_json, print_table, progress, warn
from sordino.app.planning import options, sizing
from sordino.app.planning.figures import Figures
from sordino.app.planning.options import Option
from sordino.app.planning.plot import plot
from sordino.app.planning.runs import Arrival, Run, SimulatedPool
from sordino.app.planning.scenario import Scenario
from sordino.app.planning.targets import LatencyTargets, judged
from sordino.app.planning.trace import CostSheet, busy_replicas

_MOST_WORKERS = 4

_Row = dict[str, object]


def plan_size(
    scenario: Scenario,
    trace: list[Arrival],
    targets: LatencyTargets | None,
    sizes: list[int],
    *,
    picture: Path,
    json: bool,
) -> None:
    """Print the smallest pool that will do, with its settings. With no sizes, search for it."""
    pool = scenario.simulated(trace)
    if targets and (obstacle := sizing.obstacle_to(targets, pool, trace)):
        reason = describe_obstacle(obstacle, targets)
        if not sizes:
            _print_no_pool(reason, json)
            return
        warn(reason)
    tried, chosen = _Trials(pool, scenario.sheet, trace, targets).choose(sizes)
    settings = {"pools": {scenario.name: pool_settings(scenario, chosen.pool)}}
    if tenants := options.tenant_settings(chosen.run, chosen.pool):
        settings["tenants"] = tenants
    refused = Counter(each.tenant for each in chosen.run.of_tenants(chosen.apart).refused)
    for name, count in refused.items():
        warn(f"{count} of {name}'s requests would be refused, at any size of pool.")
    try:
        plot(chosen, scenario.sheet, picture)
    except OSError as error:
        warn(f"cannot write {picture}: {error.strerror}.")
    said = verdict(chosen, targets, has_searched=not sizes)
    if json:
        listed = [_as_json(each, targets) for each in tried]
        print_json(_answer(listed, chosen.will_do(targets), said, settings))
        return
    print_assumptions(scenario, trace, chosen.played)
    _print_options(tried, targets)
    out.print(f"\n{said}\n")
    print_settings(settings)
    out.print(f"{picture} shows its load, level and latency over time.")


@dataclass(frozen=True)
class _Trials:
    """Plays one trace at several sizes of one pool."""

    pool: SimulatedPool
    sheet: CostSheet
    trace: list[Arrival]
    targets: LatencyTargets | None

    def choose(self, sizes: list[int]) -> tuple[list[Option], Option]:
        """Return every size that was tried, and the smallest that will do, or else the nearest."""
        targets = self.targets
        tried = self._search(targets) if targets and not sizes else self._try_each(sizes)
        if good := [each for each in tried if each.will_do(targets)]:
            return tried, good[0]
        if targets is None:
            return tried, tried[-1]
        nearest = max(tried, key=lambda each: each.inside(targets))
        if nearest.played.overspent_bits > 0:  # it was left as soon as it missed
            place = tried.index(nearest)
            tried[place] = nearest = self._try(nearest.replicas, to_the_end=True)
        return tried, nearest

    def _search(self, targets: LatencyTargets) -> list[Option]:
        def try_size(replicas: int) -> sizing.Standing:
            tried.append(option := self._try(replicas))
            progress(f"Replicas: {replicas}, with {percent(option.inside(targets))} inside")
            return sizing.Standing.of(judged(option.run, option.pool), targets)

        tried: list[Option] = []
        # The more replicas, the more is cached. So the least load is with all that there can be.
        least_busy = busy_replicas(self.trace, self.sheet, sizing.MOST_REPLICAS)
        sizing.fewest_replicas(try_size, least_busy)
        return sorted(tried, key=lambda each: each.replicas)

    def _try_each(self, sizes: list[int]) -> list[Option]:
        if len(sizes) == 1:
            return [self._try(sizes[0])]
        with ProcessPoolExecutor(min(len(sizes), _MOST_WORKERS)) as workers:
            return list(workers.map(self._try, sizes))

    def _try(self, replicas: int, *, to_the_end: bool = False) -> Option:
        pool = replace(self.pool, replicas=replicas)
        if self.targets:
            pool = sizing.with_room(pool, busy_replicas(self.trace, self.sheet))
        targets = None if to_the_end else self.targets
        return options.try_pool(pool, self.sheet, self.trace, targets, ProgressLines())


def _print_no_pool(reason: str, json: bool) -> None:
    if json:
        print_json(_answer([], False, reason, settings=None))
    else:
        out.print(reason)


def _answer(listed: list[_Row], is_met: bool, said: str, settings: object) -> _Row:
    return {"options": listed, "meets_targets": is_met, "verdict": said, "settings": settings}


def _as_json(option: Option, targets: LatencyTargets | None) -> _Row:
    figures: dict[str, Any] = {"unpaced": asdict(option.unpaced), "paced": asdict(option.paced)}
    figures["tiers"] = {tier: asdict(each) for tier, each in option.tiers.items()}
    figures["tenants"] = {
        kind: {tenant: asdict(each) for tenant, each in option.apart_in(run).items()}
        for kind, run in (("unpaced", option.unpaced_run), ("paced", option.run))
    }
    return {
        "replicas": option.replicas,
        "load": option.load,
        "inside": option.inside(targets) if targets else None,
        **figures,
    }


def _print_options(tried: list[Option], targets: LatencyTargets | None) -> None:
    def times(name: str, figures: Figures) -> _Row:
        return {"pool": name, **time_cells(figures), **(token_cell(figures) if targets else {})}

    def inside(option: Option, run: Run) -> _Row:
        return {"inside": percent(targets.part_inside(judged(run, option.pool)))} if targets else {}

    def tenant_rows(option: Option, run: Run) -> list[_Row]:
        apart = option.apart_in(run)
        return [times(f"  tenant {name}", own) | rate_cells(own) for name, own in apart.items()]

    rows: list[_Row] = []
    for each in tried:
        size = {"replicas": each.replicas, "load": f"{each.load:.0%}"}
        unpaced = size | times("unpaced", each.unpaced) | inside(each, each.unpaced_run)
        paced = times("paced", each.paced) | inside(each, each.run)
        rows += [unpaced, *tenant_rows(each, each.unpaced_run)]
        rows += [paced | _price(each.paced, f"{each.slowdown:.2f}x"), *tenant_rows(each, each.run)]
        if [*each.tiers] != ["default"]:
            rows += [times(f"  {tier}", own) | _price(own) for tier, own in each.tiers.items()]
    out.print("Times are the median / p99, in seconds unless a column says ms.\n")
    print_table(rows, *rows[0], *_price(tried[0].paced))
    if over := [str(each.replicas) for each in tried if each.played.overspent_bits > 0]:
        out.print(f"\nThese sizes overspend the refill, and still miss: {', '.join(over)}.")


def _price(paced: Figures, ratio: str = "") -> _Row:
    return {
        "ratio": ratio,
        **rate_cells(paced),
        "bits/M_tokens": f"{paced.bits_per_million_tokens:.0f}",
        "pool_bits/h": f"{paced.pool_bits_an_hour:.0f}",
    }
