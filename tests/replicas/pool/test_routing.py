import pickle
from collections import Counter

from sordino.replicas.pool.routing import placement, preferences
from sordino.replicas.protocol.request import Route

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


def test_a_route_stays_in_the_front():
    route = Route("c", alike=[Route()], was_replaced=lambda: True)
    assert pickle.loads(pickle.dumps(route)).conversation == ""
