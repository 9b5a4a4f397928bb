"""Which parties count as heavy, and how far they may slow the rest."""

import pytest

from sordino.metering.bound import schedule
from sordino.replicas.scheduler import forecast
from sordino.replicas.scheduler.usage import Backlog, Usage

CHAT_S = 5  # of engine time, lately, for an ordinary tenant
ORDINARY = dict.fromkeys("abcdefgh", CHAT_S)


def ranking(work_s, weights=None, backlogs=None, now=0):
    usage = Usage()
    for name, seconds in work_s.items():
        usage.accrue(name, (weights or {}).get(name, 1), seconds, 0)
    return usage.rank(backlogs or dict.fromkeys(work_s, Backlog()), now)


def test_the_forecast_knows_which_levels_refuse():
    assert forecast.SLOWEST_SERVING == schedule.SLOWEST_SERVING


def test_equals_are_never_heavy_however_much_they_use():
    assert ranking(dict.fromkeys(ORDINARY, 100)).heavy == []


def test_a_party_may_slow_the_pool_less_the_further_it_is_past_the_others():
    stretches = [ranking(ORDINARY | {"x": n * CHAT_S}).heavy[0].stretch for n in (1.5, 2, 3, 100)]
    assert stretches[0] > stretches[1] > stretches[2] == stretches[3] > 1


@pytest.mark.parametrize("flood", [(20, 20, 20, 20), (500, 100, 40, 15)], ids=["alike", "graded"])
def test_every_heavy_party_is_found_and_four_get_less_than_half_again(flood):
    found = ranking(ORDINARY | dict(zip("wxyz", flood, strict=True)))
    assert set(found.very_heavy) == set(found.heavy[-1].names) == set("wxyz")
    assert found.heavy[-1].stretch < 1.5


def test_idle_accounts_do_not_make_ordinary_ones_heavy():
    busy = dict.fromkeys(ORDINARY, CHAT_S)
    assert ranking(busy | {f"idle-{n}": 0.01 for n in range(100)}).heavy == []


def test_weight_buys_engine_time():
    work_s = ORDINARY | {"x": 4 * CHAT_S}
    assert ranking(work_s).very_heavy == ("x",)
    assert ranking(work_s, weights={"x": 4}).heavy == []


@pytest.mark.parametrize("backlog", [Backlog(work_s=20), Backlog(room=0.9)])
def test_a_party_is_heavy_at_once_for_what_it_asks(backlog):
    assert ranking(ORDINARY | {"x": 0}, backlogs={"x": backlog}).very_heavy == ("x",)


def test_a_party_that_is_kept_waiting_stays_heavy_and_one_that_stops_is_forgiven():
    usage = Usage()
    for name in "ax":
        usage.accrue(name, 1, 0, 0)
    waiting = {"a": Backlog(), "x": Backlog(work_s=3)}
    heavy = [usage.rank(waiting, n / 10).very_heavy for n in range(300)]
    assert (heavy[0], heavy[-1]) == ((), ("x",))
    assert usage.rank(waiting, 200).heavy  # for its peak
    assert usage.rank(waiting, 900).heavy == []


def test_memory_does_not_grow_with_the_parties_that_have_come_and_gone():
    usage = Usage()
    for n in range(5000):
        usage.accrue(str(n), 1, n, 0)
    usage.rank({"0": Backlog()}, 0)
    assert len(usage._past) < 300
    assert {"0", "4999"} <= usage._past.keys()


@pytest.mark.parametrize(("parties", "dominant"), [("a", 1), ("abcd", 4), ("abcdefgh", 0)])
def test_only_a_few_equals_count_as_making_most_of_the_load(parties, dominant):
    assert len(ranking(dict.fromkeys(parties, 100)).dominant) == dominant


def test_many_short_requests_stand_out_sooner_than_one_long_one_or_a_burst_of_all():
    many, one = Backlog(work_s=2, largest_s=0.1), Backlog(work_s=2, largest_s=2)

    def is_heavy(backlogs):
        usage = Usage()
        for name, seconds in (ORDINARY | {"x": CHAT_S}).items():
            usage.accrue(name, 1, seconds, 0)
        return [usage.rank(backlogs, n / 10) for n in range(50)][-1].very_heavy == ("x",)

    assert is_heavy({"x": many})
    assert not is_heavy({"x": one})
    assert not is_heavy(dict.fromkeys([*ORDINARY, "x"], many))
