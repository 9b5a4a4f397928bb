from collections import Counter
from functools import partial

from sordino.replicas.pool.routing import Spillway, placement, preferences
from sordino.replicas.protocol.request import Route, Spill

REPLICAS = [f"replica-{n}" for n in range(10)]
TENANTS = [f"tenant:{n}" for n in range(2000)]


def first_choice(conversation, load, replicas=REPLICAS, **route):
    return preferences("tenant:a", Route(conversation, load, 8, **route), replicas)[0]


def test_a_tenants_replicas_widen_and_narrow_with_its_load():
    used = [{first_choice(str(n), load) for n in range(200)} for load in (1, 8, 9, 24, 999)]
    assert [len(each) for each in used] == [1, 1, 2, 3, 10]
    assert used[0] <= used[2] <= used[3]


def test_widening_moves_only_the_conversations_that_the_new_replica_takes():
    moves = Counter((first_choice(str(n), 16), first_choice(str(n), 24)) for n in range(600))
    moved_to = Counter(new for (old, new) in moves.elements() if old != new)
    assert len(moved_to) == 1
    assert 160 < moved_to.total() < 240


def test_few_tenants_move_when_the_pool_changes_size():
    def homes(replicas):
        return [placement(tenant, 1, 8, replicas)[0] for tenant in TENANTS]

    before, after = homes(REPLICAS), homes([*REPLICAS, "new"])
    moved = [new for old, new in zip(before, after, strict=True) if old != new]
    assert set(moved) == {"new"}
    assert 0.07 < len(moved) / len(TENANTS) < 0.11
    assert max(Counter(before).values()) < 1.25 * len(TENANTS) / len(REPLICAS)


def test_requests_that_all_start_alike_spill_over_the_tenants_own_replicas():
    in_flight = []
    for _ in range(24):
        in_flight.append(Route(replica=first_choice("same", 24, alike=in_flight)))
    busy = Counter(route.replica for route in in_flight)
    assert busy.keys() == set(placement("tenant:a", 24, 8, REPLICAS))
    assert max(busy.values()) <= 10


def test_a_replica_that_failed_the_request_comes_last():
    home = first_choice("c", 1)
    assert first_choice("c", 1, failed=[home]) != home
    assert first_choice("c", 1, [home], failed=[home]) == home


def test_a_request_spills_only_if_it_would_be_late_at_home_and_sooner_elsewhere():
    def chosen(home_s, saved_s=0.0):
        spillway.busy_s = dict.fromkeys(REPLICAS, 0.5) | {home: home_s}
        spill = Spill(work_s=0.1, saved_s=saved_s, patience_s=1)
        return first_choice("c", 1, choose=partial(spillway.choose, "c", spill))

    home, spillway = first_choice("c", 1), Spillway()
    assert chosen(0.9) == chosen(2, saved_s=3) == home != (away := chosen(2))
    assert chosen(0, saved_s=3) == away  # its cache is there now
    assert chosen(0) == home


def test_a_burst_between_two_posts_of_load_is_spread():
    choose = partial(Spillway().choose, "c", Spill(work_s=1, saved_s=0, patience_s=0.5))
    assert {first_choice("c", 1, choose=choose) for _ in REPLICAS} == {*REPLICAS}


def test_a_replica_that_is_sent_work_and_says_nothing_is_not_idle_until_that_is_forgotten():
    spillway, spill = Spillway(), Spill(work_s=5, saved_s=0, patience_s=1)
    chosen = []
    for updates in (1, 1, 1000):
        for _ in range(updates):
            spillway.update({"home": 2})
        chosen.append(spillway.choose("c", spill, ["home", "hung"]))
    assert chosen == ["hung", "home", "hung"]
