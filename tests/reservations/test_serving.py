"""What a pool with a reservation does when things go wrong: failures, no bits, no Redis."""

import asyncio

import pytest

from sordino.metering.bound.look import MICROBITS_PER_BIT
from sordino.metering.stall_ledger import bucket_key
from sordino.replicas.reservations.slices import SlicedScheduler
from tests.reservations.replica import loop_time
from tests.reservations.store import ledger_us
from tests.reservations.world import PACED, READY_S, UNPACED, Pool, matching
from tests.virtual_clock import run

TENANTS = {"bank": {"reserved_share": 0.2}, "a": {}, "b": {}}


def is_whole(transcript, tokens):
    text = "".join(frame.text for frame in transcript.frames)
    return text == "".join(f"{n} " for n in range(tokens))


def leave_in_bucket(world, bits):
    spent = (world.policy.config.all_stall_bits - bits) * MICROBITS_PER_BIT
    fields = {"microbits:spent": int(spent), "microbits:since": ledger_us()}
    world.store.redis.hset(bucket_key("shared"), mapping=fields)


def stalling_once(after_s, for_s):
    def step_s(_number, worked_s):
        return stalls.pop() if stalls and loop_time() > READY_S + after_s else worked_s

    stalls = [for_s]
    return step_s


@pytest.mark.parametrize("pool", [UNPACED, PACED])
@pytest.mark.parametrize("tenant", ["bank", "a"])
def test_a_stream_goes_on_elsewhere_when_its_replica_dies(tenant, pool):
    async def play():
        world = await Pool(pool, TENANTS, replicas=[{}, {}]).ready()
        calling = asyncio.create_task(world.call_at(0, 20, tenant=tenant))
        await world.until(0.3)
        (busy,) = [each for each in world.replicas.values() if each.executor._seqs]
        busy.die()
        return await calling

    assert is_whole(run(play()), 20)


@pytest.mark.parametrize("tenant", ["bank", "a"])
def test_tokens_keep_their_order_when_many_late_reports_are_read_at_once(tenant):
    async def play():
        def out_s(_report):
            return 0.4 if READY_S + 0.2 < loop_time() < READY_S + 0.25 else 0.001

        world = await Pool(UNPACED, TENANTS, links={"out_s": out_s}).ready()
        return await world.call_at(0, 40, tenant=tenant), world.fed.late_reports

    transcript, late_reports = run(play())
    assert late_reports == 1 and is_whole(transcript, 40)


def test_a_replica_drains_at_the_same_time_whether_or_not_the_party_is_busy():
    async def play(banks_tokens):
        world = await Pool(UNPACED, TENANTS, replicas=[{}, {}]).ready()
        calls = [world.call_at(0, 60, tenant="a"), world.call_at(0, banks_tokens, tenant="bank")]
        calling = asyncio.gather(*calls)
        await world.until(0.5)
        (name,) = [name for name, each in world.replicas.items() if each.scheduler.seqs]
        world.replicas[name].host.soon(lambda stepper: stepper.drain())
        while not world.replicas[name].host._has_ended:  # noqa: ASYNC110
            await asyncio.sleep(0.001)
        ended_s, had_work = loop_time(), world.replicas[name].has_reserved_work
        other, bank = await calling
        assert is_whole(other, 60) and is_whole(bank, banks_tokens)
        return round(ended_s, 6), had_work

    (idle_s, _), (busy_s, had_work) = run(play(1)), run(play(120))
    assert had_work and idle_s == busy_s


def test_with_no_bits_a_clock_pauses_and_gives_its_requests_back_until_it_has_some(store):
    async def play():
        replicas = [{"step_s": stalling_once(0.2, for_s=0.8)}, {}]
        world = await Pool(UNPACED, TENANTS, replicas=replicas, store=store).ready()
        leave_in_bucket(world, bits=-100)
        calls = [world.call_at(0, 30, tenant=name) for name in TENANTS]
        calling, first = asyncio.gather(*calls), world.replicas["0"]
        await world.until(2)
        assert first.scheduler.seqs or first.has_reserved_work
        assert not first.executor.worked_s and not first.host.status.is_paused
        await world.until(4.5)
        assert first.host.status.is_paused and list(world.fed.loads) == ["1"]
        assert not (first.scheduler.seqs or first.has_reserved_work)
        assert all(is_whole(each, 30) for each in await calling)
        leave_in_bucket(world, bits=500)
        await asyncio.sleep(1.5)
        assert not first.host.status.is_paused and sorted(world.fed.loads) == ["0", "1"]
        world.replicas["1"].die()
        assert is_whole(await world.call_at(0, 5, tenant="bank"), 5)

    run(play())


def test_a_paused_clock_gives_back_the_requests_that_have_yet_to_enter_a_slice(store):
    async def play():
        replicas = [{"step_s": stalling_once(0.1, for_s=0.8)}]
        world = await Pool(UNPACED, TENANTS, replicas=replicas, store=store).ready()
        leave_in_bucket(world, bits=-100)
        fields = {"tenant": "bank", "prompt": "x" * 4000, "leaves_after_s": 4}
        calling = asyncio.gather(*(world.call_at(1, 1, **fields) for _ in range(12)))
        await world.until(4)
        routes = [route for alike in world.ingresses[0].client._routes.values() for route in alike]
        given_back = [bool(each.failed) for each in routes]
        await calling
        return given_back

    assert run(play()) == [True] * 12


def test_a_silent_replica_is_given_up_and_its_feed_ends_cleanly():
    async def play():
        replicas = [{"step_s": stalling_once(0.1, for_s=999)}]
        world = await Pool(UNPACED, TENANTS, replicas=replicas).ready()
        (feeding,) = world.fed._tasks
        await feeding
        return loop_time() - READY_S, world.fed.late_reports

    assert run(play()) == (pytest.approx(0.1 + 25.6 + 1, abs=0.1), 1)


def test_steps_go_on_without_redis_until_a_long_stall_and_resume_when_it_is_back(store):
    async def play():
        replicas = [{"step_s": stalling_once(1.5, for_s=0.8)}]
        world = await Pool(UNPACED, TENANTS, replicas=replicas, store=store).ready()
        calling = asyncio.create_task(world.call_at(0, 70, tenant="bank"))
        await world.until(0.2)
        store.is_down = True
        await world.until(5.5)
        assert world.replicas["0"].host.status.is_paused and not calling.done()
        store.is_down = False
        return await calling

    transcript = run(play())
    assert is_whole(transcript, 70)
    assert sum(READY_S + 0.3 < each < READY_S + 1.5 for each in transcript.times) > 30
    assert not any(READY_S + 3.5 < each < READY_S + 5.5 for each in transcript.times)


def test_late_jobs_cannot_take_the_bits_of_the_steps(store):
    async def play():
        tenants = TENANTS | {f"n{n}": {} for n in range(12)}
        replicas = [{"step_s": stalling_once(3, for_s=0.8)}]
        world = await Pool(UNPACED, tenants, replicas=replicas, store=store).ready()
        leave_in_bucket(world, bits=0.4 * 1024 + 50)
        slow = matching("a+|900000ms") | {"leaves_after_s": 5}
        floods = asyncio.gather(*(world.call_at(0, 9, tenant=f"n{n}", **slow) for n in range(12)))
        await world.until(2.9)
        spent = int(store.redis.hget(bucket_key("shared"), "microbits:spent"))
        bank = await world.call_at(2.9, 20, tenant="bank")
        await floods
        return 1024 - spent / MICROBITS_PER_BIT, world.replicas["0"].host.status, bank

    left_bits, status, bank = run(play())
    assert status.stalls["job"] >= 3 and left_bits == pytest.approx(0.4 * 1024, abs=1)
    assert status.stalls["step"] == 1 and is_whole(bank, 20) and bank.ended_at < READY_S + 6


def test_a_reserved_partys_late_jobs_are_paid_from_its_own_bucket():
    async def play():
        world = await Pool(UNPACED, TENANTS).ready()
        before = world.sold.copy()
        assert is_whole(await world.call_at(0, 2, tenant="bank", **matching("a+|90ms")), 2)
        await asyncio.sleep(0.5)
        return world.sold - before

    assert list(run(play())) == [("tenant:bank", "job")]


def late_once(after_s):
    def delay_s(_message):
        return delays.pop() if delays and loop_time() > READY_S + after_s else 0.001

    delays = [0.8]
    return delay_s


def test_with_few_bits_unreserved_requests_are_given_back_and_the_reserved_party_goes_on(store):
    async def play():
        world = await Pool(UNPACED, TENANTS, links={"in_s": late_once(0)}, store=store).ready()
        leave_in_bucket(world, bits=100)
        await world.call_at(0, 1, tenant="a")
        waiting = asyncio.create_task(world.call_at(1.5, 5, tenant="b"))
        assert is_whole(await world.call_at(4, 5, tenant="bank"), 5) and not waiting.done()
        (route,) = [each for alike in world.ingresses[0].client._routes.values() for each in alike]
        assert route.failed and not world.replicas["0"].scheduler.seqs
        leave_in_bucket(world, bits=500)
        assert is_whole(await waiting, 5)

    run(play())


def test_an_ingress_that_cannot_pay_for_reports_sends_its_requests_elsewhere(store):
    async def play():
        world = await Pool(UNPACED, TENANTS, links={"out_s": late_once(0.2)}, store=store).ready()
        leave_in_bucket(world, bits=-100)
        calling = asyncio.create_task(world.call_at(0, 200, tenant="a"))
        await world.until(4.5)
        assert not world.fed.loads and not world.replicas["0"].scheduler.seqs
        leave_in_bucket(world, bits=500)
        return await calling, world.fed.late_reports

    transcript, late_reports = run(play())
    assert is_whole(transcript, 200) and late_reports == 1


def test_a_newcomer_enters_before_a_flood_that_has_filled_the_scheduler(monkeypatch):
    async def play():
        world = await Pool(UNPACED, TENANTS).ready()
        flood = asyncio.gather(*(world.call_at(0, 20, tenant="a") for _ in range(12)))
        await world.until(0.2)
        assert len(world.replicas["0"].scheduler.seqs) == 2
        newcomer = await world.call_at(0.2, 2, tenant="b")
        return sum(each.ended_at < newcomer.ended_at for each in await flood)

    monkeypatch.setattr(SlicedScheduler, "most_requests", 2)
    assert run(play()) == 2
