"""Says in words whether a size of pool will do, and why none does."""

import math

from sordino.app.cli.planning.printing import percent
from sordino.app.planning.options import GOOD_BITS_PER_MILLION, GOOD_SLOWDOWN, Option
from sordino.app.planning.sizing import MOST_REPLICAS, Obstacle
from sordino.app.planning.targets import ENOUGH, LatencyTargets, judged


def describe_obstacle(obstacle: Obstacle, targets: LatencyTargets) -> str:
    least, needs = obstacle.least, []
    if targets.first_s < least.first_s:
        needs.append(f"{math.ceil(100 * least.first_s) / 100:g} s for these prompts' first tokens")
    if targets.token_s < least.token_s:
        needs.append(f"{math.ceil(10_000 * least.token_s) / 10:g} ms a token")
    cause = "some requests miss one target by the pace alone, and others the other"
    if needs:
        cause = f"even at its quickest, the pace needs {' and '.join(needs)}"
    return (
        f"No number of replicas {_aim(targets)}: {cause}. An idle pool would keep at most "
        f"{percent(obstacle.most_inside)}. Allow more time, or use a quicker engine or pace."
    )


def verdict(chosen: Option, targets: LatencyTargets | None, *, has_searched: bool) -> str:
    """Say what the chosen pool is, in a sentence that its settings can follow."""
    aim = _aim(targets)
    if chosen.will_do(targets):
        return f"The smallest {'pool' if has_searched else 'of these'} that {aim}:"
    if targets is None:
        return f"None of these {aim}. Try more --replicas or --adapt-bits. The largest:"
    misses = _describe_misses(chosen, targets)
    if not has_searched:
        return (
            f"None of these {aim}. {misses} To search, give no --replicas or --load. The nearest:"
        )
    if chosen.replicas == MOST_REPLICAS:
        return f"No pool of up to {MOST_REPLICAS} replicas {aim}. {misses} The nearest:"
    cause = "An unpaced pool meets the targets, so allow more time, or try more --adapt-bits."
    if targets.part_inside(judged(chosen.unpaced_run, chosen.pool)) < ENOUGH:
        cause = "An unpaced pool misses too, so allow more time, or use a quicker engine."
    return f"No size {aim}, and more replicas no longer help. {misses} {cause} The nearest:"


def _aim(targets: LatencyTargets | None) -> str:
    if targets is None:
        return (
            f"refuses nobody, costs at most {GOOD_BITS_PER_MILLION} bits a million tokens and "
            f"keeps the median request within {GOOD_SLOWDOWN} times unpaced"
        )
    limits = {"s to a first token": targets.first_s, "ms a token": 1000 * targets.token_s}
    stated = " and ".join(f"{n:g} {unit}" for unit, n in limits.items() if n < math.inf)
    return f"keeps {ENOUGH:.0%} of requests inside {stated}"


def _describe_misses(option: Option, targets: LatencyTargets) -> str:
    run = judged(option.run, option.pool)
    finished = LatencyTargets().part_inside(run)
    parts = {
        "are refused or cut off": 1 - finished,
        "have a late first token": finished - LatencyTargets(targets.first_s).part_inside(run),
        "have slow tokens": finished - LatencyTargets(token_s=targets.token_s).part_inside(run),
    }
    misses = ", and ".join(f"{part:.1%} {what}" for what, part in parts.items() if part)
    return f"With replicas: {option.replicas}, {misses}."
