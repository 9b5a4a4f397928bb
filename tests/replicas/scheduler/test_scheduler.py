"""Blocks, guarantees and fairness, on the scheduler alone."""

import random
from dataclasses import replace

import pytest

from sordino.replicas.scheduler.block_pool import BlockPool
from sordino.replicas.scheduler.costs import CostEstimate
from sordino.replicas.scheduler.scheduler import Scheduler
from sordino.replicas.scheduler.sequence import work_of
from tests.replicas.deadlines import due_in
from tests.replicas.scheduler.traffic import COSTS, SETTINGS, paced, request, run


class Driver:
    def __init__(self, blocks, **settings):
        settings = replace(SETTINGS, kv_cache_tokens=16 * blocks, **settings)
        self.scheduler = Scheduler(settings, b"secret", CostEstimate(COSTS))
        self.now = 0.0

    def add(self, each):
        return self.scheduler.add(each, self.now)

    def step(self):
        plan = self.scheduler.plan(self.now)
        assert plan
        started, self.now = self.now, self.now + COSTS.work_s(work_of(plan))
        sampled = {chunk.seq: [0] for chunk in plan if chunk.samples}
        self.scheduler.apply(plan, sampled, started, self.now)
        for seq in sampled:
            if seq.generated == seq.request.sampling.max_tokens:
                self.scheduler.remove(seq)
        return plan

    def finish(self, *requests):
        """Runs until idle. Returns the hits of the jobs given."""
        seqs = [self.add(each) for each in requests]
        for _ in range(20_000):
            if self.scheduler.idle:
                return [seq.cached_tokens for seq in seqs]
            self.step()
        pytest.fail("livelock")


def test_a_key_depends_on_secret_model_scope_parent_and_tokens():
    def last_key(secret=b"s", model="m", scope=b"a", first=1, second=2):
        keys = []
        BlockPool(1, secret, model).extend_keys(keys, scope, [first] * 16 + [second] * 20)
        return keys[1]

    changes = [{}, {"secret": b"t"}, {"model": "n"}, {"scope": b"b"}, {"first": 3}, {"second": 3}]
    assert len({last_key(**change) for change in changes}) == len(changes)
    assert last_key() == last_key()


def test_eviction_takes_the_least_recently_used_and_tails_first():
    driver = Driver(blocks=10)
    first, second = request("a", 65, 1), request("b", 65, 1)
    for each in (first, second, first, request("c", 64, 1)):
        driver.finish(each)
    assert driver.finish(first) == [64]
    assert driver.finish(second) == [16]


def test_simultaneous_twins_end_up_sharing_blocks():
    driver, twin = Driver(blocks=32), request("a", 65, 4)
    driver.add(twin), driver.add(twin)
    driver.step()
    assert driver.scheduler.stats().used_blocks == 4 + 2


@pytest.mark.parametrize(("guaranteed", "kept"), [(0, 0), (5, 80), (8, 128)])
def test_a_flood_cannot_evict_a_guaranteed_share(guaranteed, kept):
    driver, mine = Driver(blocks=32), request("a", 129, 1, guaranteed_blocks=guaranteed)
    driver.finish(mine)
    driver.finish(*(request("flood", 60, 100) for _ in range(12)))
    assert driver.scheduler.stats().preemptions > 0
    assert driver.finish(mine) == [kept]


def test_guarantees_give_way_only_as_far_as_a_lone_request_needs():
    driver, mine = Driver(blocks=16), request("a", 129, 1, guaranteed_blocks=8)
    driver.finish(mine)
    driver.finish(request("big", 100, 61))
    assert driver.finish(mine) == [96]


@pytest.mark.parametrize("is_paced", [False, True])
@pytest.mark.parametrize("seed", range(25))
@pytest.mark.slow
def test_everything_that_fits_finishes_and_the_books_balance(seed, is_paced):
    source = random.Random(seed)
    blocks = source.choice([4, 12, 40])
    rows, tokens = source.choice([1, 3, 64]), source.choice([5, 256])
    driver = Driver(blocks, max_rows=rows, max_step_tokens=tokens)
    live = []
    for _ in range(25):
        total, tenant = source.randint(1, 16 * blocks), source.choice("abcd")
        length = source.randint(1, total)
        each = request(
            tenant, 1, min(total - length + 1, 80), guaranteed_blocks=source.choice([0, 9])
        )
        each = replace(each, prompt=(source.randrange(2),) * length, party=max(tenant, "b"))
        each = replace(each, tier=source.choice(["default", "default", "priority", "flex"]))
        live.append(driver.add(paced([(0.0, each)])[0][1] if is_paced else each))
        for _ in range(source.randrange(20)):
            if not driver.scheduler.idle:
                plan, stats = driver.step(), driver.scheduler.stats()
                assert len(plan) <= rows and work_of(plan).tokens <= tokens
                assert stats.used_blocks == len({block for r in live for block in r.blocks})
                assert stats.free_blocks + stats.cached_blocks + stats.used_blocks == blocks
    driver.finish()
    assert driver.scheduler.stats().used_blocks == 0
    assert not driver.scheduler._parties


@pytest.mark.parametrize("is_paced", [False, True])
def test_a_cached_prompt_does_not_overtake_an_earlier_one(is_paced):
    driver, known = Driver(blocks=256, max_rows=1), request("a", 129, 1)
    driver.finish(known)
    requests = [request("b", 129, 1), known]
    if is_paced:
        requests = [each for _, each in paced([(0.0, each) for each in requests])]
    earlier, cached = map(driver.add, requests)
    while not earlier.generated:
        assert [chunk.seq for chunk in driver.step()] == [earlier]
    driver.finish()
    assert cached.cached_tokens == 128


@pytest.mark.parametrize(
    ("flood", "blocks"),
    [((100, 16, 200), 2048), ((6, 4000, 1), 2048), ((8, 100, 400), 64)],
    ids=["rows", "prompts", "blocks"],
)
@pytest.mark.slow
def test_unpaced_parties_get_fair_turns(flood, blocks):
    def wait_s(party):
        count, *shape = flood
        newcomer = request("honest", party=party)
        arrivals = [(0.0, request("flood", *shape)) for _ in range(count)] + [(5.0, newcomer)]
        ready = run(arrivals, settings=replace(SETTINGS, kv_cache_tokens=16 * blocks))
        return ready[newcomer.request_id][0] - 5.0

    assert wait_s("honest") < 3
    assert wait_s("flood") > 20


def test_a_partys_clock_advances_by_truly_uncached_tokens_over_its_lanes():
    driver, known = Driver(blocks=256), request("a", 1025, 1)
    driver.finish(known)
    pace = due_in(first_due_s=1, token_s=0.25, first_s=1, prompt_token_s=0.01, prompt_lanes=2)
    requests = [known, request("a", 1000), request("b", 1000, party="a"), request("c", 1000)]
    promised = [
        driver.add(replace(j, deadlines=pace)).timetable.promised_s - driver.now for j in requests
    ]
    assert promised == pytest.approx([1, 11, 16, 11], abs=0.3)


def test_recomputing_after_preemption_is_charged_to_the_clock():
    driver = Driver(blocks=40)
    arrivals = paced([(0.0, request("flood", 280, 100)) for _ in range(2)], lanes=1000)
    _, second = (driver.add(each) for _, each in arrivals)
    while not second.generated:
        driver.step()
    driver.add(paced([(0.0, request("honest", 300, 30))])[0][1])
    while second.blocks:
        driver.step()
    clock = second.party.prompt_clock_s
    while not second.blocks:
        driver.step()
    assert second.charged_tokens > 200
    assert second.party.prompt_clock_s > clock


def test_unpaced_streams_run_in_every_step_of_a_long_prefill():
    driver = Driver(blocks=256)
    stream = driver.add(request("a", 16, 100))
    driver.step()
    prompt = driver.add(request("b", 2000, 1))
    while not prompt.generated:
        assert [chunk.seq for chunk in driver.step()] == [stream, prompt]
