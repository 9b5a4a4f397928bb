import asyncio
from dataclasses import replace

import pytest

from sordino.replicas.failover import resuming
from sordino.replicas.job import Deadlines, Token
from tests.replicas.models import collect, make_job, random_prompt, save_tiny, start
from tests.virtual_clock import now, run


@pytest.mark.parametrize("speculation", [False, True])
async def test_a_job_cut_after_every_token_gives_the_same_tokens_and_text(tmp_path, speculation):
    job = make_job(random_prompt(20), 60, temperature=0.7, seed=5, logprobs=1)
    with start(save_tiny(tmp_path), speculation=speculation) as worker:
        text = "".join(token.text for token in await collect(worker, job))
        # One stop string that holds text back and never comes, and one that ends the job.
        job = replace(job, sampling=replace(job.sampling, stop=(text[5:9] + "never", text[-6:-3])))
        whole = await collect(worker, job)

        async def dies_after_a_token(attempt):
            yield (await collect(worker, attempt))[0]
            raise ConnectionError

        resumed = [token async for token in resuming(dies_after_a_token, job)]
    assert [replace(token, cached_tokens=0) for token in resumed] == [
        replace(token, cached_tokens=0) for token in whole
    ]
    assert whole[-1].finish_reason == "stop"
    assert sum(token.text == "" for token in whole) > 3
    assert len(job.route.failed) == len(whole) - 1


def test_the_next_replica_is_told_when_the_next_token_is_due():
    attempts = []

    async def generate(job):
        attempts.append(job)
        await asyncio.sleep(3)
        yield Token(7, "", "length" if job.produced else None)

    async def call():
        job = replace(make_job([1], 2), deadlines=Deadlines(10, 0.5, 1, 0, 1))
        return [token.id async for token in resuming(generate, job)]

    assert run(call()) == [7, 7]
    assert [(a.produced, a.deadlines.first_due_s) for a in attempts] == [((), 10), ((7,), 7.5)]


def test_a_job_that_kills_its_replicas_is_given_up():
    times = []

    async def generate(job):
        times.append(now())
        raise ConnectionError
        yield

    async def call():
        return [token async for token in resuming(generate, make_job([1]))]

    with pytest.raises(ConnectionError):
        run(call())
    assert times == [0, 0, 5]
