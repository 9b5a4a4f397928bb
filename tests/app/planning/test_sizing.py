from dataclasses import replace

import pytest

from sordino.app.planning.runs import Arrival, Run, Served, SimulatedPool
from sordino.app.planning.simulation import simulate_pool
from sordino.app.planning.sizing import Standing, fewest_replicas, obstacle_to, with_room
from sordino.app.planning.targets import LatencyTargets
from sordino.app.protocol.errors import SetupError
from sordino.metering.bound.gate import Tariff
from sordino.metering.bound.schedule import Pace
from tests.replicas.scheduler.traffic import COSTS, SETTINGS

POOL = SimulatedPool(COSTS, SETTINGS, Tariff(Pace(500, 4, 50)))


def test_a_request_is_inside_only_if_it_is_served_within_both_targets():
    eleven, one = Arrival(0, 9, 11, "a"), Arrival(0, 9, 1, "a")
    served = [Served(eleven, 2, 3), Served(eleven, 2.1, 2.2), Served(eleven, 1, 2.05)]
    served += [Served(one, 1, 1), Served(eleven, 1, 1.5, gave_up=True)]
    run = Run(served, [eleven], levels=[], pool_microbits=0, seconds=3)
    assert LatencyTargets(2, 0.1).part_inside(run) == 2 / 6
    assert LatencyTargets(first_s=2).part_inside(run) == 3 / 6
    assert LatencyTargets(token_s=0.1).part_inside(run) == 3 / 6
    assert LatencyTargets().part_inside(run) == 4 / 6


@pytest.mark.parametrize("needed", [4, 5, 7, 8, 9, 21, 100])
def test_the_search_finds_the_smallest_size_in_few_tries(needed):
    def inside(replicas):
        tried.append(replicas)
        return Standing(1 - 0.99 if replicas >= needed else 1 / replicas**0.5)

    tried = []
    assert fewest_replicas(inside, busy_replicas=3.5) == needed
    assert len(set(tried)) == len(tried) <= 11 and min(tried) > 3


def test_the_search_gives_up_once_more_replicas_do_not_help():
    tried = []
    assert fewest_replicas(lambda n: tried.append(n) or Standing(0.1), busy_replicas=0.9) is None
    assert tried == [2, 4, 8]


def test_the_search_goes_on_through_a_burst_that_all_miss_while_their_wait_falls():
    assert fewest_replicas(lambda n: Standing(n < 40, mean_request_s=80 / n), 0.4) == 40


def test_only_a_pool_that_is_larger_than_usual_has_more_lanes():
    pools = [replace(POOL, replicas=n, lanes={"a": 3}) for n in (3, 4, 8)]
    assert [with_room(each, busy_replicas=2).lanes["a"] for each in pools] == [3, 3, 6]


def test_what_an_obstacle_asks_for_is_what_an_idle_pool_gives():
    trace = [Arrival(20 * n, 100 * (n + 1), 8, "a") for n in range(3)]
    obstacle = obstacle_to(LatencyTargets(first_s=1.5), POOL, trace)
    run = simulate_pool(POOL, trace)
    assert obstacle.most_inside == LatencyTargets(first_s=1.5).part_inside(run) == 2 / 3
    assert obstacle.least == pytest.approx((run.served[-1].first_s, run.served[-1].token_s))
    assert obstacle_to(obstacle.least, POOL, trace) is None


def test_a_long_prompt_is_no_obstacle_if_it_is_flex_or_cached():
    short, long = Arrival(0, 50, 8, "a"), Arrival(9, 2000, 8, "a")
    targets = LatencyTargets(first_s=1)
    assert obstacle_to(targets, POOL, [short, long])
    assert not obstacle_to(targets, POOL, [short, long._replace(tier="flex")])
    assert not obstacle_to(targets, POOL, [short, long._replace(cached_tokens=1950)])
    with pytest.raises(SetupError, match="leave out flex requests"):
        obstacle_to(targets, POOL, [long._replace(tier="flex")])
