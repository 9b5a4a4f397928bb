"""Calls that are never admitted slow their own caller, and nobody else."""

import asyncio
import contextlib

import pytest

from sordino.app.protocol.errors import ApiError, Kind, crowded, invalid, ledger_unavailable
from sordino.app.protocol.request import Request
from sordino.app.serving.choices import generate_choices
from sordino.metering.bound import permits
from tests.app.front import Front, Transcript, make_plan
from tests.virtual_clock import now, run

TENANTS = {"a": {"budget": {"concurrent": 1000}}, "spent": {"budget": {"queries": 0}}}


def new_front():
    return Front(make_plan(tenants=TENANTS))


async def flood(call, callers=50, seconds=10):
    async def caller():
        while now() < seconds:
            ends.append(await call())

    ends = []
    await asyncio.gather(*(caller() for _ in range(callers)))
    return ends


def test_refusals_are_prompt_at_first_then_a_hundred_a_second_and_then_fifty():
    async def main():
        front = new_front()
        await front.registry.ready()  # as an ingress does before it listens
        flooding = asyncio.create_task(flood(lambda: front.call(1, "spent")))
        await asyncio.sleep(5)
        return await front.call(2), await flooding, front.path.intake._rate_limiter

    honest, refused, all_doors = run(main())
    assert (honest.began_at, honest.times) == (5, [7, 8])
    assert {each.error["reason"] for each in refused} == {"queries_exhausted"}
    counts = [sum(each.ended_at <= end_s for each in refused) for end_s in (0, 1, 5, 10)]
    assert counts == pytest.approx([6, 106, 351, 601], abs=1)
    assert not all_doors._debts


@pytest.mark.slow
def test_admitted_calls_never_wait():
    async def main():
        front = Front(make_plan({"pace": "none"}, TENANTS))
        return await asyncio.gather(*(front.call(1) for _ in range(900)))

    assert {(each.ended_at, each.error) for each in run(main())} == {(0, None)}


def test_one_refusal_does_not_slow_a_burst_of_calls_that_are_admitted():
    async def main():
        limit = permits.RateLimiter(crowded)
        under_way = [await limit.acquire("a") for _ in range(permits.PLACES - 1)]
        with await limit.acquire("a"):
            pass
        for visit in under_way:
            with visit:
                visit.refund()
        await limit.acquire("a")
        return now()

    assert run(main()) == 0


@pytest.mark.parametrize(
    ("error", "size_bytes", "calls"),
    [
        (invalid("a", "b"), 0, 600),
        (invalid("a", "b"), 2**22, 12),
        (ledger_unavailable(), 2**22, 0),
    ],
)
def test_a_large_refusal_costs_more_and_the_ledgers_absence_nothing(error, size_bytes, calls):
    async def main():
        limit, count = permits.RateLimiter(crowded), 0
        while now() < 10 and count < 5000:
            with pytest.raises(ApiError), await limit.acquire("a") as visit:
                visit.size_bytes, count = size_bytes, count + 1
                raise error.with_traceback(None)
        return count

    assert run(main()) == pytest.approx(calls or 5000, abs=2)


def test_only_a_few_of_a_tenants_calls_are_read_at_once_and_the_rest_wait_only_so_long():
    async def main():
        front = new_front()
        front.encoder.takes_s = 60
        calls = await asyncio.gather(*(front.call(1) for _ in range(20)))
        front.encoder.takes_s = 0
        return calls, await front.call(1), front.charged()["queries"]

    calls, later, queries = run(main())
    assert [each.error for each in calls[:12]] == [None] * 12
    assert {(each.ended_at, each.error["reason"]) for each in calls[12:]} == {
        (5, "calls_exhausted")
    }
    assert (later.error, queries) == (None, 13)


@pytest.mark.parametrize(("key", "waits"), [("flooding", True), ("another", False)])
def test_a_bad_key_is_slowed_by_its_own_refusals_and_by_no_others(key, waits):
    async def main():
        async def refusal(key="flooding"):
            error = ApiError(Kind.UNAUTHENTICATED, "invalid_api_key", "")
            intake = front.path.intake
            await intake.refuse(intake.new_call(), error, [("authorization", key)])
            return now()

        front = new_front()
        flooding = asyncio.create_task(flood(refusal, callers=2000, seconds=0.1))
        await asyncio.sleep(1)
        return await refusal(key), await flooding

    ended_at, ends = run(main())
    assert (ended_at > 1) == waits
    assert sum(end < 5 for end in ends) == pytest.approx(350, abs=2)
    assert max(ends) <= 5.1


def test_a_requests_other_choices_never_queue_behind_its_tenants_calls():
    async def main():
        front, seen = new_front(), Transcript()
        async with front.path.intake.open(
            {"authorization": "Bearer a"}, front.path.intake.new_call()
        ) as call:
            with contextlib.ExitStack() as stalled:
                for _ in range(permits.PLACES - 1):
                    stalled.enter_context(await front.path.intake._rate_limiter.acquire("a"))
                waiting = asyncio.create_task(front.path.intake._rate_limiter.acquire("a"))
                await asyncio.sleep(0.1)
                request = Request(prompt="Hi", n=2, max_tokens=1)
                front.path.intake.arrive(call)
                front.path.intake.choose_pool(call, request)
                await generate_choices(front.path, call, request, seen)
                await waiting
        return seen

    assert run(main()).times == [2.1, 2.1]
