import asyncio
from dataclasses import replace

import pytest

from sordino.replicas.pool.failover import resuming
from sordino.replicas.pool.routing import preferences
from sordino.replicas.protocol.outputs import EngineOutput
from sordino.replicas.protocol.tokens import Token
from tests.replicas.deadlines import due_in
from tests.replicas.models import collect, make_request, random_prompt, save_tiny, start
from tests.virtual_clock import now, run


@pytest.mark.parametrize("speculation", [False, True])
@pytest.mark.slow
async def test_a_request_cut_after_every_token_gives_the_same_tokens_and_text(
    tmp_path, speculation
):
    request = make_request(random_prompt(20), 60, temperature=0.7, seed=5, logprobs=1)
    with start(save_tiny(tmp_path), speculation=speculation) as worker:
        text = "".join(token.text for token in await collect(worker, request))
        # One stop string that holds text back and never comes, and one that ends the job.
        request = replace(
            request, sampling=replace(request.sampling, stop=(text[5:9] + "never", text[-6:-3]))
        )
        whole = await collect(worker, request)

        async def dies_after_a_token(attempt):
            yield EngineOutput((await collect(worker, attempt))[0])
            raise ConnectionError

        resumed = [each.token async for each in resuming(dies_after_a_token, request)]
    assert resumed == whole
    assert whole[-1].finish_reason == "stop"
    assert sum(token.text == "" for token in whole) > 3
    assert len(request.route.failed) == len(whole) - 1


def test_the_next_replica_is_told_when_the_next_token_is_due():
    attempts = []

    async def generate(request):
        attempts.append(request)
        await asyncio.sleep(3)
        yield EngineOutput(Token(7, "", "length" if request.produced else None))

    async def call():
        request = replace(make_request([1], 2), deadlines=due_in(10, 0.5, 1, 0, 1))
        return [each.token.id async for each in resuming(generate, request)]

    assert run(call()) == [7, 7]
    assert [(a.produced, a.deadlines.first_due_s) for a in attempts] == [((), 10), ((7,), 7.5)]


def test_a_request_that_kills_its_replicas_is_given_up():
    times = []

    async def generate(request):
        times.append(now())
        raise ConnectionError
        yield

    async def call():
        return [token async for token in resuming(generate, make_request([1]))]

    with pytest.raises(ConnectionError):
        run(call())
    assert times == [0, 0, 5]


def test_a_request_whose_kind_of_replica_has_gone_goes_to_the_kind_that_replaced_it():
    async def generate(request):
        request.route.replica = "only"
        if request.promise == "new":
            yield EngineOutput(Token(7, "", "length"))

    async def call():
        request = replace(make_request([1]), promise="old")
        request.route.current_promise = lambda: "new" if now() >= 1 else "old"
        return [now() async for _ in resuming(generate, request)]

    assert run(call()) == [1.25]


def test_replicas_that_decline_use_up_no_attempt_and_each_is_asked_again_in_turn():
    asked, names = [], list("abcde")

    async def generate(request):
        request.route.replica = preferences("owner", request.route, names)[0]
        asked.append((request.route.replica, now()))
        if len(asked) == 8:
            yield EngineOutput(Token(7, "", "length"))

    async def call():
        return [each.token.id async for each in resuming(generate, make_request([1]))]

    assert run(call()) == [7]
    replicas, times = zip(*asked, strict=True)
    assert (sorted(replicas[:5]), replicas[5:]) == (names, replicas[:3])
    assert times == (0, 0, 0, 0, 0, 0, 0.25, 0.5)
