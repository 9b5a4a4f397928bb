"""The queue takes room back from a request that is beyond its share, and resumes it later."""

import asyncio
from dataclasses import replace

import pytest

from sordino.replicas.scheduler.costs import LEAST_NOISE, StepCosts
from sordino.replicas.scheduler.observed_costs import ObservedCosts
from sordino.replicas.scheduler.server_queue import ServerLimits, ServerQueue
from tests.replicas.backends.modelled import ModelledServer, backend_on
from tests.replicas.backends.test_queue import paced
from tests.replicas.models import collect, make_request, random_prompt, together
from tests.virtual_clock import now, run


@pytest.fixture
def checked(tmp_path, monkeypatch):
    async def checked(server):
        backend = backend_on(server, tmp_path, monkeypatch)
        await backend.capabilities()
        server.prompts = []
        return backend

    return checked


@pytest.mark.parametrize("tier", ["default", "flex"])
@pytest.mark.parametrize("after_s", [0.1, 1], ids=["in its prompt", "in its answer"])
def test_a_request_that_fills_the_cache_gives_way_and_still_gets_every_token(
    checked, after_s, tier
):
    async def play():
        backend = await checked(server := ModelledServer(cache_tokens=4096))
        large = replace(make_request(random_prompt(4000), 90, "large"), tier=tier)
        answer = asyncio.create_task(collect(backend, large))
        await asyncio.sleep(after_s)
        sent_s = now()
        await collect(backend, make_request(random_prompt(200, 1), 1, "small"))
        waited_s = now() - sent_s
        return waited_s, await answer, [len(each) for each in server.prompts], backend.stats()

    waited_s, answer, prompt_tokens, stats = run(play())
    assert waited_s < 0.15
    assert len(answer) == 90
    first, small, resumed = prompt_tokens
    assert (first, small, resumed > first) == (4000, 200, after_s == 1)
    assert (stats.running, stats.waiting) == (0, 0)


def test_a_prompt_that_was_taken_for_cached_is_stopped_and_sent_in_slices(checked):
    async def play(is_cached):
        backend = await checked(server := ModelledServer())
        prompt = random_prompt(12_000)
        if is_cached:
            await collect(backend, make_request(prompt, 1, "large"))
        server.prompts = []
        stream = asyncio.create_task(collect(backend, paced([1, 2, 3], 300, "small")))
        await asyncio.sleep(0.5)
        await collect(backend, paced(prompt, 1, "large", cached_tokens=11_984))
        await stream
        return [len(each) for each in server.prompts[1:]]

    assert run(play(is_cached=True)) == [12_000]
    tried, *slices, last = run(play(is_cached=False))
    assert (tried, last) == (12_000, 12_000)
    assert len(slices) > 5


def test_a_greedy_partys_prompts_are_not_sent_only_to_be_stopped(checked):
    """With no cache, prompts go whole, and each that is stopped makes way for the next."""

    async def play():
        backend = await checked(server := ModelledServer(salted=False))
        requeue, stopped = backend._queue.requeue, []

        def counted_requeue(seq):
            stopped.append(seq)
            assert len(stopped) < 100, "the queue spins"
            requeue(seq)

        async def chat():
            for seed in range(4):
                await collect(backend, paced(random_prompt(20, seed), 400, "small"))

        backend._queue.requeue = counted_requeue
        chatting = asyncio.create_task(chat())
        await asyncio.sleep(2)
        flood = [paced(random_prompt(8000, seed), 4, "large") for seed in range(6)]
        answers = await together(backend, flood)
        await chatting
        return answers, len(stopped), sum(len(each) == 8000 for each in server.prompts)

    answers, stopped, calls = run(play())
    assert [len(each) for each in answers] == [4] * 6
    assert stopped <= 6
    assert calls <= 12


def test_a_long_prompt_ends_on_a_server_that_always_loses_its_cache(checked):
    async def tokens():
        backend = await checked(server := ModelledServer())
        server.evicts = lambda: True
        stream = asyncio.create_task(collect(backend, paced([1, 2, 3], 15_000, "small")))
        await asyncio.sleep(0.5)
        answer = await asyncio.wait_for(collect(backend, paced(random_prompt(6000), 1)), 60)
        stream.cancel()
        return len(answer)

    assert run(tokens()) == 1


def test_a_prompt_that_is_given_up_does_not_make_the_server_look_noisy(checked):
    async def noise():
        backend = await checked(ModelledServer())
        stream = asyncio.create_task(collect(backend, make_request([1, 2, 3], 200, "small")))
        await asyncio.sleep(0.5)
        leaving = asyncio.create_task(collect(backend, make_request(random_prompt(2000), 1)))
        await asyncio.sleep(0.03)
        leaving.cancel()
        await stream
        return backend._queue.estimate.noise

    assert run(noise()) == LEAST_NOISE


@pytest.mark.parametrize("is_still_greedy", [False, True])
def test_a_late_request_gets_a_row_again_once_its_party_is_not_greedy(monkeypatch, is_still_greedy):
    """A level leaves the streams no more time than they need, so nothing is ever spare."""

    async def is_let_in():
        queue = ServerQueue(ServerLimits(max_rows=8, max_step_tokens=256))
        stream = queue.add(paced([1, 2, 3], 99, "small", level=0, first_due_s=60), now())
        step_s = 0.8 * stream.timetable.gap_s
        queue.estimate = ObservedCosts(StepCosts(step_s, 1e-6, 1e-6, 1e-9, 1e-12))
        queue.release(now())
        queue.part_done(stream, now())
        late = queue.add(paced([4, 5, 6], 99, "large", level=0), now())
        monkeypatch.setattr(queue, "_refresh_forecast", lambda _: None)
        late.is_lost_cause, late.party.greed = True, int(is_still_greedy)
        return late in dict(queue.release(now()))

    assert run(is_let_in()) != is_still_greedy
