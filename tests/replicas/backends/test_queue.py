"""The replica's queue, before a modelled server on the virtual clock."""

import asyncio
import contextlib
import random
from dataclasses import replace
from functools import partial

import pytest

from sordino.app.admission.engine_requests import deadlines_of
from sordino.metering.bound.pacing import Pacing
from sordino.metering.bound.schedule import Pace, Schedule
from sordino.replicas.scheduler import server_queue
from tests.app.front import Front, make_plan
from tests.replicas.backends import modelled
from tests.replicas.backends.modelled import ModelledServer, backend_on
from tests.replicas.models import collect, make_request, random_prompt
from tests.virtual_clock import now, run

PACE = {"first_ms": 300, "prompt_token_ms": 0.3, "token_ms": 25}
ROOMY = {"budget": {"bits": 10**6, "concurrent": 100}, "prompt_lanes": 4}


@pytest.fixture
def checked(tmp_path, monkeypatch):
    async def checked(server, **limits):
        backend = backend_on(server, tmp_path, monkeypatch, **limits)
        backend.found = await backend.capabilities()
        server.most_calls, server.prompts = 0, []
        return backend

    return checked


def without_the_queue(monkeypatch):
    queue, room = server_queue.ServerQueue, server_queue.ServerRoom
    monkeypatch.setattr(queue, "_next_end", lambda _, seq, now: len(seq.tokens))
    for owner, name in (
        (queue, "_leaves_time_for_rows"),
        (room, "fits"),
        (room, "leaves_room_for_newcomers"),
    ):
        monkeypatch.setattr(owner, name, lambda *_: True)


def text(length, seed):
    return "".join(chr(97 + n % 26) for n in random_prompt(length, seed))


async def later(seconds, call):
    await asyncio.sleep(seconds)
    return await call()


NEIGHBOURS = {
    "long prompts": lambda f: [f.call(1, "b", text(4000, n)) for n in range(12)],
    "many streams": lambda f: [f.call(400, "b", text(20, n)) for n in range(100)],
    "flex": lambda f: [f.call(200, "b", text(3000, n), service_tier="flex") for n in range(40)],
}


@pytest.mark.slow
@pytest.mark.parametrize("has_queue", [True, False])
@pytest.mark.parametrize("neighbour", NEIGHBOURS)
def test_a_neighbour_changes_nothing_that_a_tenant_sees(checked, monkeypatch, neighbour, has_queue):
    async def seen(flood):
        backend = await checked(ModelledServer())
        await asyncio.sleep(1000 - now())
        plan = make_plan({"pace": PACE, "dither_ms": 0, "front_ms": 0}, {"a": ROOMY, "b": ROOMY})
        front = Front(plan, backend)
        calls = (later(0.3 * n, partial(front.call, 30, "a", text(100, n))) for n in range(20))
        own = asyncio.gather(*calls)
        async with asyncio.TaskGroup() as group:
            others = [group.create_task(call) for call in flood(front)]
            await own
            for task in others:  # the tenant has seen all that it will
                task.cancel()
        return [(each.times, each.usage.slips, each.usage.microbits) for each in own.result()]

    if not has_queue:
        without_the_queue(monkeypatch)
    alone = run(seen(lambda _: []))
    assert not any(slips for _, slips, _ in alone)
    assert (run(seen(NEIGHBOURS[neighbour])) == alone) == has_queue


def paced(prompt, max_tokens, tenant="a", level=None, **terms):
    schedule = Schedule(Pace(**PACE), adapts=level is not None)
    pacing = Pacing(schedule=schedule, arrival_s=now(), prompt_tokens=len(prompt), level=level or 0)
    deadlines = replace(deadlines_of(pacing, now(), 1), **terms)
    return replace(make_request(prompt, max_tokens, tenant), deadlines=deadlines)


@pytest.mark.parametrize("seed", range(12))
def test_every_request_ends_however_they_crowd_the_server(checked, seed):
    async def call(backend, n):
        await asyncio.sleep(draw.uniform(0, 2))
        prompt = random_prompt(draw.choice([5, 300, 3000, 5000, 7000]), n)
        request = paced(prompt, draw.choice([1, 30]), draw.choice("abc"), draw.choice([None, 0]))
        request = replace(request, tier=draw.choice(["default", "flex", "priority"]))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(draw.choice([None, None, 1])):
                await collect(backend, request)

    async def left():
        server = ModelledServer(cache_tokens=8192)
        backend = await checked(server, max_rows=draw.choice([1, 3, 64]))
        await asyncio.wait_for(asyncio.gather(*(call(backend, n) for n in range(12))), 60)
        return backend._queue.seqs

    draw = random.Random(seed)
    assert not run(left())


@pytest.mark.parametrize(("hoped_tokens", "waits_s"), [(14_992, None), (0, 1)])
def test_a_server_that_is_only_busy_is_not_taken_for_hung(
    checked, monkeypatch, hoped_tokens, waits_s
):
    async def faults():
        server, seen = ModelledServer(reports=False), set()
        server.slowness, server.address = 40, replace(server.address, stall_s=5)
        backend = await checked(server)
        backend.join(backend.found)
        request = paced(random_prompt(15_000), 1, cached_tokens=hoped_tokens)
        call = asyncio.create_task(asyncio.wait_for(collect(backend, request), waits_s))
        for _ in range(120):
            await asyncio.sleep(1)
            seen.add(backend.fault())
        await asyncio.gather(call, return_exceptions=True)
        backend._watching.cancel()
        return seen

    monkeypatch.setattr(modelled, "STEP_TOKENS", 16_000)  # as on a CPU, it cuts no prompt
    assert run(faults()) == {""}


@pytest.mark.parametrize("decode_error", [0, 1e-6])
def test_an_answer_must_be_the_same_when_it_is_computed_as_a_prompt(checked, decode_error):
    (server := ModelledServer()).decode_error = decode_error
    assert run(checked(server)).found.invariant == (not decode_error)


@pytest.mark.parametrize("reports", [True, False])
def test_a_long_prompt_goes_in_whole_blocks_if_hits_can_be_seen(checked, reports):
    async def sent():
        backend = await checked(server := ModelledServer(block=128, reports=reports))
        answer = await collect(backend, paced(random_prompt(5000), 3))
        assert (len(answer), answer.cached_tokens) == (3, 0)  # its own slices are no hits
        return [len(each) for each in server.prompts]

    *slices, whole = run(sent())
    assert (whole, len(slices) > 3) == (5000, reports)
    assert not any(each % 128 for each in slices)


@pytest.mark.parametrize(("max_rows", "heavy"), [(1, 6), (6, 8)])
def test_unpaced_rows_go_by_weight_and_flex_goes_last(checked, max_rows, heavy):
    async def order():
        backend, ended = await checked(ModelledServer(), max_rows=max_rows), []

        async def call(party, **terms):
            await collect(backend, replace(make_request([1], 2, party), **terms))
            ended.append(party)

        flex = [call("f", tier="flex") for _ in range(2)]
        others = [call(party, weight=w) for party, w in (("a", 1), ("b", 2)) for _ in range(18)]
        await asyncio.gather(*flex, *others)
        return "".join(ended)

    ended = run(order())
    assert "f" not in ended[:24]
    assert ended[:12].count("b") == heavy  # with one row, they can only take turns


@pytest.mark.parametrize(("max_rows", "cache_tokens", "most"), [(10, None, 8), (64, 1100, 9)])
def test_a_party_leaves_rows_and_cache_for_a_newcomer(checked, max_rows, cache_tokens, most):
    async def waits():
        backend = await checked(
            server := ModelledServer(cache_tokens=cache_tokens), max_rows=max_rows
        )
        flood = asyncio.gather(*(collect(backend, make_request([1] * 40, 64)) for _ in range(30)))
        await asyncio.sleep(0.1)
        held, started_s = server.most_calls, now()
        await collect(backend, make_request([1], 1, "newcomer"))
        waited_s = now() - started_s
        await flood
        assert (backend.stats().running, backend.stats().waiting) == (0, 0)
        return held, waited_s

    held, waited_s = run(waits())
    assert held == most
    assert waited_s < 0.05


def test_a_request_that_leaves_while_it_waits_is_never_sent(checked):
    async def sent():
        backend = await checked(server := ModelledServer(), max_rows=1)
        calls = [asyncio.create_task(collect(backend, make_request([n], 9))) for n in (1, 2, 3)]
        await asyncio.sleep(0.03)
        calls.pop(1).cancel()
        await asyncio.gather(*calls)
        return server.prompts

    assert run(sent()) == [(1,), (3,)]


def test_it_asks_for_a_level_that_grows_with_the_work(checked):
    async def need(requests):
        backend = await checked(ModelledServer())
        calls = (paced(random_prompt(1000, n), 50, str(n), level=0) for n in range(requests))
        work = asyncio.gather(*(collect(backend, each) for each in calls))
        await asyncio.sleep(0.01)
        need = backend.load().need
        await work
        return need

    assert 0 == run(need(1)) < run(need(8)) < run(need(40))
