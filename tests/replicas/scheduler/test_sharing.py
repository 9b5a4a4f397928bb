"""Public prefixes, cache groups and sensitive tenants, in the engine."""

import random
from dataclasses import replace

import pytest

from sordino.replicas.executor.runner import Runner
from sordino.replicas.scheduler.sequence import work_of
from tests.replicas.models import collect, make_request, random_prompt, start, together
from tests.replicas.scheduler import traffic
from tests.replicas.scheduler.test_scheduler import Driver

PUBLIC = random_prompt(70)
OWN = random_prompt(40, seed=1)


async def hits(worker, prompt, scope):
    return (await collect(worker, make_request(prompt, 1, scope))).cached_tokens


async def test_everyone_hits_a_public_prefix_and_nobody_what_another_put_after_it(tiny):
    with start(tiny, public_prefixes=(PUBLIC,)) as worker:
        assert [await hits(worker, PUBLIC + OWN, scope) for scope in "aab"] == [64, 96, 64]
        assert await hits(worker, PUBLIC[:40] + OWN, "c") == 32
        assert await hits(worker, OWN + PUBLIC, "c") == 0


async def test_a_public_prefix_changes_no_bit_and_outlasts_any_flood(tiny):
    branch = PUBLIC[:35] + OWN
    requests = [make_request(prompt, logprobs=2) for prompt in (PUBLIC + OWN, branch, PUBLIC[:64])]
    with start(tiny) as worker:
        expected = [[t.logprob for t in await collect(worker, request)] for request in requests]
    settings = {"kv_cache_tokens": 128, "max_step_tokens": 24}
    with start(tiny, public_prefixes=(PUBLIC, branch, OWN[:5]), **settings) as worker:
        await together(
            worker, [make_request(random_prompt(120, n + 2), 8, "flood") for n in range(4)]
        )
        answers = [await collect(worker, request) for request in requests]
        assert [[token.logprob for token in tokens] for tokens in answers] == expected
        assert [tokens.cached_tokens for tokens in answers] == [64, 64, 48]
        assert await hits(worker, PUBLIC + OWN[::-1], "b") == 64
        stats = worker.stats()
        assert (stats.used_blocks, stats.free_blocks + stats.cached_blocks) == (0, 8)


@pytest.mark.parametrize(("guaranteed", "kept"), [(0, 0), (8, 128)])
def test_a_groups_share_covers_a_prefix_that_two_members_computed(guaranteed, kept):
    driver = Driver(blocks=32)
    whole = traffic.request("a", 129, 1, guaranteed_blocks=guaranteed, scope=b"g", cache_group="g")
    mates = replace(whole, tenant="mate", prompt=whole.prompt[:33])
    assert [driver.finish(request) for request in (mates, whole, mates)] == [[0], [32], [32]]
    driver.finish(*(traffic.request("g", 60, 100) for _ in range(12)))
    assert driver.finish(whole) == [kept]


def test_a_public_prefix_takes_nothing_of_a_partys_share_of_blocks():
    def beyond_share(pinned):
        driver, request = Driver(blocks=64), traffic.request("a", 330)
        driver.scheduler.pool.pin(request.prompt[:pinned])
        seqs = [driver.add(request) for _ in range(8)]
        driver.step()
        return any(seq.beyond_share for seq in seqs)

    assert beyond_share(pinned=0) and not beyond_share(pinned=320)


@pytest.mark.parametrize("is_paced", [False, True])
@pytest.mark.parametrize("sensitive", [False, True])
async def test_no_pass_mixes_a_sensitive_tenants_rows_with_anothers(
    tiny, monkeypatch, sensitive, is_paced
):
    """Each job's blocks start with its own first token, which names its tenant."""
    passes, owner_of, run = [], {}, Runner.run

    def recording(runner, chunks, cache):
        owner_of.update({c.blocks[0]: c.tokens[0] for c in chunks if c.start == 0})
        passes.append([(owner_of[chunk.blocks[0]], chunk.logits) for chunk in chunks])
        return run(runner, chunks, cache)

    source = random.Random(0)
    requests = [
        replace(
            make_request((tenant, n, *[7, 8, 9] * source.randint(1, 40)), 60, str(tenant)),
            sensitive=sensitive and tenant < 2,
        )
        for n in range(3)
        for tenant in range(4)
    ]
    if is_paced:
        requests = [
            request
            for _, request in traffic.paced([(0.0, request) for request in requests], lanes=100)
        ]
    with start(tiny, speculation=True) as worker:
        monkeypatch.setattr(Runner, "run", recording)
        assert [len(tokens) for tokens in await together(worker, requests)] == [60] * 12
    company = [{tenant for tenant, _ in rows} for rows in passes]
    assert any(len(tenants) > 1 for tenants in company if tenants & {0, 1}) != sensitive
    assert any({2, 3} <= tenants for tenants in company)
    assert any([tenant for tenant, _ in rows].count(0) > 1 for rows in passes)


def test_a_step_is_planned_with_the_cost_of_each_pass():
    driver = Driver(blocks=64)
    for tenant in "aabcd":
        driver.add(traffic.request(tenant, 8, sensitive=tenant < "c"))
    work = work_of(driver.step())
    assert work.passes == 3

    def planned_tokens(sensitive):
        driver = Driver(blocks=256)
        requests = [traffic.request(str(n), 16, sensitive=sensitive) for n in range(16)]
        for _, request in traffic.paced([(0.0, request) for request in requests]):
            driver.add(request)
        planned = work_of(driver.step())
        assert driver.now <= traffic.FIRST_S / 4
        return planned.tokens

    assert planned_tokens(sensitive=True) < planned_tokens(sensitive=False)
