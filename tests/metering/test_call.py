"""A call's states, and its guard on a transport's writes, with no transport."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest

from sordino.metering.bound.budget import Account, Admission, Amounts, Claim
from sordino.metering.bound.call import NEXT_STATES, Call, State
from sordino.metering.bound.clock import FrontClock, sleep_until
from sordino.metering.bound.permits import CallError, RateLimiter
from sordino.metering.bound.turns import LedgerCalls
from tests.virtual_clock import now, run

TENANT = Account("a", Amounts(), per_s=1)
CLAIM = Claim("id", TENANT, None, Amounts(), lease_s=30)


def new_call(count_late=lambda kind: None):
    async def admit(_claim):
        return Admission()

    clock = FrontClock(
        pool="p", front_s=1, dither_s=0, sleep_until=sleep_until, count_late=count_late
    )
    return Call(clock, LedgerCalls(SimpleNamespace(admit=admit)), RateLimiter(CallError))


async def time_of_write():
    return now()


@contextlib.asynccontextmanager
async def admitted(call):
    async with call.permitted("a"):
        call.arrive(TENANT, is_gated=True, context_tokens=100)
        await call.admit(CLAIM, prompt_tokens=0)
        yield


def reachable(state, without=None):
    steps = NEXT_STATES[state] - {without}
    return steps.union(*(reachable(step, without) for step in steps))


def test_no_call_streams_without_a_permit_an_arrival_and_a_hold():
    assert reachable(State.NOTICED) | {State.NOTICED} == set(State) == set(NEXT_STATES)
    for needed in (State.READING, State.ARRIVED, State.ADMITTED):
        assert not {State.STREAMING, State.ENDED} & reachable(State.NOTICED, without=needed)
    assert not any(State.TRUSTED in reachable(state) for state in State if state != State.NOTICED)


def test_a_call_passes_through_its_states_in_order():
    async def states():
        async def deliver():
            seen.append(call.state)

        seen = [(call := new_call()).state]
        async with admitted(call):
            seen.append(call.state)
            await call.stream(deliver)
            call.end(None, tokens=0)
        return [*seen, call.state]

    assert run(states()) == [State.NOTICED, State.ADMITTED, State.STREAMING, State.ENDED]


def test_a_step_that_the_table_lacks_is_refused():
    async def main():
        call = new_call()
        with pytest.raises(RuntimeError, match="NOTICED to ENDED"):
            call.end(None, tokens=0)
        async with admitted(call):
            with pytest.raises(RuntimeError, match="ADMITTED to TRUSTED"):
                call.trust()
            assert await call.guard(time_of_write)() == 1
            call.end(None, tokens=0)
            with pytest.raises(RuntimeError, match="ENDED to ENDED"):
                call.end(None, tokens=0)

    run(main())


@pytest.mark.parametrize(("ready_s", "leaves_s"), [(0, 1), (0.9, 1), (1.1, 2), (2.5, 3)])
def test_a_write_waits_for_the_next_multiple_and_the_rest_of_it_follows(ready_s, leaves_s):
    async def writes():
        write = new_call(late.append).guard(time_of_write)
        await asyncio.sleep(ready_s)
        return await write(), await write()

    late = []
    assert run(writes()) == (leaves_s, leaves_s)
    assert late == (["answer"] if leaves_s > 1 else [])


def test_the_operators_call_does_not_wait():
    async def write():
        (call := new_call()).trust()
        return await call.guard(time_of_write)()

    assert run(write()) == 0


def test_frames_pass_while_any_choice_streams_and_the_end_waits_again():
    async def choice(call, last_look_s):
        async def deliver():
            await sleep_until(last_look_s)
            times.append(await write())

        await call.stream(deliver)
        call.end(last_look_s, tokens=1)

    async def further(call):
        async with admitted(call):
            await choice(call, last_look_s=2.5)

    async def main():
        nonlocal write
        write = (first := new_call()).guard(time_of_write)
        async with admitted(first):
            (second,) = await first.further_choices(1)
            running = asyncio.create_task(further(second))
            await choice(first, last_look_s=2)  # whose end is due at 3
            await sleep_until(2.6)
            times.append(await write())
            await running

    times, write = [], None
    run(main())
    assert times == [2, 2.5, 3]
