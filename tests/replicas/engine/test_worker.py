import asyncio
import os
import random
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest

from sordino.replicas.engine.core import Engine
from sordino.replicas.engine.ticket import EngineError
from sordino.replicas.executor.runner import Runner
from sordino.replicas.scheduler.scheduler import InvalidRequestError
from tests.replicas.deadlines import due_in
from tests.replicas.models import (
    VOCAB_SIZE,
    collect,
    edit_config,
    ids,
    make_request,
    random_prompt,
    start,
    together,
)

PROMPT = random_prompt(64)


async def settle(worker):
    """Returns once the engine has handled every command sent so far."""
    await worker._call(lambda engine: None)


@pytest.fixture
def one_step(monkeypatch):
    """The engine takes one step and then only commands, so no answer ends however late we look."""
    steps = [Engine.step]
    monkeypatch.setattr(Engine, "step", lambda engine: steps and steps.pop()(engine))


async def test_hits_need_the_same_scope(tiny):
    async def hits(request):
        return {(await collect(worker, request)).cached_tokens}

    request = make_request(PROMPT)
    with start(tiny) as worker:
        assert await hits(request) == {0}
        assert await hits(request) == {48}  # the last token must be computed
        assert await hits(replace(request, scope=b"other")) == {0}
        assert await hits(replace(request, tenant="friend", party="friend")) == {48}
        assert await hits(make_request(PROMPT[16:])) == {0}  # the same blocks, with other parents


async def test_the_next_turn_hits_on_generated_tokens(tiny):
    with start(tiny) as worker:
        answer = ids(await collect(worker, make_request(PROMPT, 40)))
        follow_up = await collect(worker, make_request([*PROMPT, *answer, 1, 2]))
    assert follow_up.cached_tokens == 96


async def test_eos_ends_a_request_unless_ignored(editable):
    with start(str(editable)) as worker:
        first = (await collect(worker, make_request(PROMPT)))[0].id
    edit_config(editable, eos_token_id=first)
    with start(str(editable)) as worker:
        (only,) = await collect(worker, make_request(PROMPT, ignore_eos=False))
        assert (only.id, only.text, only.finish_reason) == (first, "", "stop")
        assert len(await collect(worker, make_request(PROMPT, ignore_eos=True))) == 8


async def test_a_pace_changes_no_token(tiny):
    request = make_request(random_prompt(300), 20, temperature=1.0)
    with start(tiny) as worker:
        expected = ids(await collect(worker, request))
        paces = [due_in(s, s, s, s, 1) for s in (1e-9, 0.005, 10.0)]
        requests = [
            replace(request, deadlines=pace, scope=bytes(n)) for n, pace in enumerate(paces)
        ]
        for each in requests:
            assert ids(await collect(worker, each)) == expected


async def test_a_request_runs_ahead_of_its_reader(tiny):
    with start(tiny) as worker:
        stream = worker.generate(make_request(PROMPT, 20))
        await anext(stream)
        await collect(worker, make_request(PROMPT, 30))
        assert worker.stats().running == 0
        assert len([token async for token in stream]) == 19


async def test_closing_a_stream_frees_its_blocks(tiny, one_step):
    with start(tiny) as worker:
        stream = worker.generate(make_request(PROMPT, 900))
        await anext(stream)
        assert worker.stats().used_blocks >= 4
        await stream.aclose()
        await settle(worker)
        assert (worker.stats().running, worker.stats().used_blocks) == (0, 0)


@pytest.mark.slow
async def test_blocks_add_up_after_500_random_cancellations(tiny):
    source = random.Random(0)
    shared = {"speculation": True, "public_prefixes": (random_prompt(40),)}
    with start(tiny, kv_cache_tokens=1024, max_step_tokens=48, **shared) as worker:
        expected = ids(await collect(worker, make_request(PROMPT)))
        tasks = []
        for _ in range(500):
            while len(tasks) < 20:
                prompt = random_prompt(source.randint(1, 150), source.randrange(4))
                request = make_request(prompt, 800, source.choice("abc"))
                tasks.append(asyncio.create_task(collect(worker, request)))
            await asyncio.sleep(source.random() * 0.004)
            victim = tasks.pop(source.randrange(len(tasks)))
            victim.cancel()
            await asyncio.wait([victim])
            stats = worker.stats()
            assert stats.free_blocks + stats.cached_blocks + stats.used_blocks == 64
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        await settle(worker)
        stats = worker.stats()
        assert (stats.running, stats.waiting, stats.used_blocks) == (0, 0, 0)
        assert stats.free_blocks + stats.cached_blocks == 64
        assert ids(await collect(worker, make_request(PROMPT))) == expected


@pytest.mark.parametrize(
    ("invalid", "named"),
    [
        (make_request([]), "needs a prompt"),
        (make_request([1], 0), "max_tokens"),
        (make_request([VOCAB_SIZE]), "vocabulary"),
        (make_request([-1]), "vocabulary"),
        (make_request([1], 1024), "context"),
        (make_request([1], 513), "kv_cache_tokens"),
        (make_request([1], temperature=float("nan")), "temperature"),
    ],
)
async def test_an_invalid_request_fails_alone(tiny, invalid, named):
    with start(tiny, kv_cache_tokens=512) as worker:
        other = asyncio.create_task(collect(worker, make_request(PROMPT)))
        with pytest.raises(InvalidRequestError, match=named):
            await collect(worker, invalid)
        assert len(await other) == 8


@pytest.mark.parametrize("fault", ["raises", "gives NaN"])
async def test_a_request_that_breaks_a_pass_fails_alone(tiny, monkeypatch, caplog, fault):
    run = Runner.run

    def faulty(runner, chunks, cache):
        logits = run(runner, chunks, cache).clone()
        for row, chunk in enumerate(chunk for chunk in chunks if chunk.logits):
            if chunk.end == 10 and fault == "raises":
                raise ValueError("private" + " words")
            if chunk.end == 10:
                logits[row] = float("nan")
        return logits

    with start(tiny) as worker:
        (expected,) = await together(worker, [make_request(PROMPT, 30)])
        monkeypatch.setattr(Runner, "run", faulty)
        requests = [
            collect(worker, make_request(PROMPT, 30)),
            collect(worker, make_request([1, 2, 3], 30)),
        ]
        spared, error = await asyncio.gather(*requests, return_exceptions=True)
        worker.check_health()
        assert worker.stats().used_blocks == 0
    assert ids(spared) == ids(expected)
    assert isinstance(error, EngineError)
    assert "failed with" in caplog.text
    assert "private words" not in f"{error} {caplog.text}"


async def test_a_dead_engine_fails_its_requests_and_its_health_check(tiny, monkeypatch):
    with start(tiny) as worker:
        worker.check_health()
        monkeypatch.setattr(Engine, "step", lambda engine: 1 / 0)
        for call in (collect(worker, make_request(PROMPT)), worker.check_invariance()):
            with pytest.raises(EngineError, match="ZeroDivisionError"):
                await call
        with pytest.raises(EngineError, match="died"):
            worker.check_health()


async def test_a_step_that_hangs_fails_the_health_check(tiny, monkeypatch):
    step, entered, freed = Engine.step, threading.Event(), threading.Event()

    def hanging(engine):
        entered.set()
        freed.wait()
        step(engine)

    def an_hour_on():
        later_s = time.monotonic() + 3600
        monkeypatch.setattr("sordino.replicas.engine.worker.time", Mock(monotonic=lambda: later_s))

    with start(tiny) as worker:
        monkeypatch.setattr(Engine, "step", hanging)
        answer = asyncio.create_task(collect(worker, make_request(PROMPT)))
        try:
            await asyncio.to_thread(entered.wait)
            worker.check_health()
            an_hour_on()
            with pytest.raises(EngineError, match="does not end"):
                worker.check_health()
        finally:
            freed.set()
        await answer
        await settle(worker)
        worker.check_health()


async def test_a_fault_that_breaks_every_pass_fails_the_health_check(tiny, monkeypatch):
    with start(tiny) as worker:
        monkeypatch.setattr(Runner, "run", lambda *_: 1 / 0)
        with pytest.raises(EngineError):
            await collect(worker, make_request(PROMPT))
        with pytest.raises(EngineError, match="died of ZeroDivisionError"):
            worker.check_health()


async def test_close_ends_unfinished_requests(tiny, one_step):
    with start(tiny) as worker:
        stream = worker.generate(make_request(PROMPT, 900))
        await anext(stream)
    with pytest.raises(EngineError, match="closed"):
        _ = [token async for token in stream]


@pytest.mark.skipif(sys.platform != "linux", reason="SCHED_IDLE is Linux's")
@pytest.mark.parametrize("low_priority", [False, True])
async def test_low_priority_covers_the_engines_threads_only(tiny, low_priority):
    def idle_threads():
        threads = {int(path.name) for path in Path("/proc/self/task").iterdir()}
        return {thread for thread in threads if os.sched_getscheduler(thread) == os.SCHED_IDLE}

    before = idle_threads()
    with start(tiny, low_priority=low_priority, threads=2) as worker:
        await collect(worker, make_request(random_prompt(300)))
        lowered = idle_threads() - before
    assert worker.hardware.endswith("float32, 2 threads")
    assert len(lowered) >= 2 if low_priority else not lowered
    assert threading.get_native_id() not in lowered
