"""What no gate schedules leaves on the front's clock, however long the ledger takes."""

import asyncio
import random

import grpc
import httpx
import pytest
from grpc_reflection.v1alpha import reflection_pb2

from sordino.app.inputs.tenant_executor import TenantExecutor
from sordino.app.tenancy.policy import TenantPolicy
from sordino.metering.bound import call as call_module
from sordino.metering.bound.call import Call
from sordino.metering.bound.clock import FrontClock
from sordino.metering.bound.flex import Place
from sordino.metering.bound.turns import Turn
from sordino.v1 import inference_pb2 as pb
from tests.app.front import PACE, Front, ScriptedEngine, UnaryTranscript, at_once, make_plan
from tests.metering.ledger_model import LedgerModel
from tests.virtual_clock import now, run

CLOCKED = {"front_ms": None}  # the default
QUICK = {"first_ms": 200, "prompt_token_ms": 2, "token_ms": 4}


@pytest.fixture(autouse=True)
def _no_threads(monkeypatch):
    """The virtual clock would not wait for them."""
    monkeypatch.setattr(TenantExecutor, "run", at_once)


def delayed_by(delay_s):
    """A ledger behind a link: calls keep their order, and each takes `delay_s()` there and back."""

    class Delayed(LedgerModel):
        calls, _reached = 0, None

        async def _later(self, method, *args):
            started_s, total_s = now(), delay_s()
            before, self._reached = self._reached, (reached := asyncio.Event())
            self.calls += 1
            try:
                await asyncio.sleep(total_s / 2)
                if before:
                    await before.wait()
                answer = await getattr(LedgerModel, method)(self, *args)
            finally:
                reached.set()
            await asyncio.sleep(started_s + total_s - now())
            return answer

    for name in ("admit", "extend", "settle", "remaining"):
        setattr(Delayed, name, lambda self, *args, name=name: self._later(name, *args))
    return Delayed


def test_headers_refusals_reports_and_a_calls_end_leave_30_ms_after_what_they_follow():
    async def main():
        front = Front(make_plan(CLOCKED, {"a": {}, "spent": {"budget": {"queries": 0}}}))
        calls = front.call(2), front.call(1, "spent"), front.call(10**6), front.call(1, "nobody")
        seen = await asyncio.gather(*calls, front.report("budget"))
        await asyncio.sleep(10 - now())
        await front.report("isolation")
        return seen[:4], now(), front.late()

    (served, *refused), reported_at, late = run(main())
    assert (served.began_at, served.times, served.ended_at) == (0.03, [2, 3], 3.03)
    assert [each.ended_at for each in refused] == [0.03] * 3
    assert (reported_at, late) == (10.03, {})


@pytest.mark.parametrize("pool", [{"pace": "none"}, {"shadow": True}])
def test_a_pool_with_no_gate_answers_at_once(pool):
    seen = run(Front(make_plan(CLOCKED | pool)).call(2))
    assert (seen.began_at, seen.ended_at) == (0, 0)


def test_an_answer_that_is_not_ready_leaves_at_the_next_multiple_and_is_counted():
    front = Front(make_plan(CLOCKED), ledger_class=delayed_by(lambda: 0.07))
    seen = run(front.call(1))
    assert (seen.began_at, seen.times, seen.ended_at) == (0.09, [2], 2.09)
    assert front.late() == {"answer": 2}


def test_a_write_that_a_stalled_loop_delays_and_a_look_put_off_for_the_ledger_are_counted():
    async def stalled():
        asyncio.get_running_loop().call_at(1.99, asyncio.get_running_loop().stall, 0.02)
        await (front := Front(make_plan(CLOCKED))).call(2)
        return front.late()

    assert run(stalled()) == {"write": 1}
    delays_s = iter([0, 3.5, 0, 0])
    engine, slow = ScriptedEngine(lambda n: 2.5), delayed_by(lambda: next(delays_s))
    run((front := Front(make_plan(CLOCKED), engine, slow)).call(3))
    assert front.late() == {"look": 1}


def test_answers_are_dithered_widely_and_with_no_sharp_edge():
    async def main():
        front, took_s = Front(make_plan(CLOCKED | {"dither_ms": 10})), []
        for _ in range(300):
            await asyncio.sleep(1)
            started_s = now()
            await front.report("budget")
            took_s.append(round(now() - started_s, 6))
        return took_s

    took_s = run(main())
    assert 0.03 <= min(took_s) < 0.038 and 0.062 < max(took_s) <= 0.07
    assert sum(not 0.034 < each < 0.066 for each in took_s) < 30  # an even spread would give 60


def test_large_requests_get_time_by_their_size_in_turn_and_hold_up_no_small_one():
    async def main():
        front = Front(make_plan(CLOCKED))
        return await asyncio.gather(*(front.call(1, size_bytes=n) for n in (50_000, 50_000, 4096)))

    seen = run(main())
    assert [each.began_at for each in seen] == [0.085, 0.14, 0.03]
    assert [each.times for each in seen] == [[2.055], [2.11], [2]]


def test_a_refusal_is_repeated_from_memory_until_there_may_be_room():
    async def main():
        plan = make_plan(CLOCKED, {"a": {"budget": {"tokens": 100, "per": "100s"}}})
        front, seen = Front(plan, ledger_class=delayed_by(lambda: 0)), []
        running = asyncio.create_task(front.call_and_leave(9, 90))
        for at_s in (1, 2, 3.5, 6.5, 7, 9.1):
            await asyncio.sleep(at_s - now())
            calls, answer = front.ledger.calls, await front.call_and_leave(0.1, 50)
            seen.append(
                (answer.error and answer.error["retry_after_s"], front.ledger.calls > calls)
            )
        await running
        return seen

    assert run(main()) == [(50, 1), (49, 0), (48, 0), (50, 1), (50, 0), (None, 1)]


def test_an_extension_that_has_begun_is_paid_for_however_soon_its_caller_leaves():
    def charged(delay_s):
        async def main():
            await front.call_and_leave(2.005, 4)
            return front.charged()["microbits"]

        plan = make_plan(CLOCKED, {"a": {"budget_group": "g"}}, budget_groups={"g": {"bits": 999}})
        front = Front(plan, ScriptedEngine(lambda n: 9), delayed_by(lambda: delay_s))
        return run(main())

    assert charged(0.002) == charged(0.02) == 16_000_000 + 2 * 1410


def test_a_large_request_keeps_its_turn_however_long_it_takes_to_parse(monkeypatch):
    async def slowly(_executor, _party, work):
        await asyncio.sleep(next(delays_s, 0))
        return work()

    async def main():
        large = asyncio.create_task(front.call(1, size_bytes=5000))
        await asyncio.sleep(0.009)
        return (await front.call(1)).error["reason"], (await large).error

    delays_s, front = iter([0.02]), Front(make_plan(CLOCKED, {"a": {"budget": {"concurrent": 1}}}))
    monkeypatch.setattr(TenantExecutor, "run", slowly)
    assert run(main()) == ("slots_exhausted", None)


async def busy_tenant(front):
    """Bursts that race for slots, bits and the prompt clock, with slips, reports and leavers."""

    async def later(at_s, work):
        await asyncio.sleep(at_s)
        return await work, now()

    rng, calls = random.Random(0), []
    for at_s in (0, 0.317, 0.503, 1.211, 12.007):
        for _ in range(12):  # more than are read at once
            fields = {"prompt": "x" * rng.randrange(5, 90), "n": rng.choice([1, 1, 1, 3])}
            fields |= {"size_bytes": rng.choice([0, 0, 9000]), "seed": rng.randrange(4)}
            call = rng.choice(
                [
                    lambda **each: front.call(40, **each),
                    lambda **each: front.call(40, into=UnaryTranscript(), **each),
                    lambda **each: front.call_and_leave(0.4051, 40, **each),
                    lambda **each: front.call_and_leave(0.0023, 40, **each),
                ]
            )
            # Timers that tie fire in no fixed order, so no two calls come at the very same time.
            calls.append(later(at_s + rng.randrange(500) / 10**6, call(**fields)))
    calls += [later(0.021_301 * n, front.report("budget")) for n in range(70)]
    return await asyncio.gather(*calls), await later(20, front.report("budget"))


async def tenant_with_a_batch(front):
    """Flex requests that wait, leave, find no place and run out of time, beside other tiers."""

    async def later(at_s, work):
        await asyncio.sleep(at_s)
        return await work, now()

    rng, calls = random.Random(0), []
    for n in range(240):
        tier = rng.choice(["flex"] * 8 + ["default", "priority"])
        fields = {"prompt": "x" * rng.randrange(5, 90), "seed": rng.randrange(4)}
        fields |= {"service_tier": tier, "n": rng.choice([1, 1, 1, 2])}
        leaves_after_s = rng.choice([99, 99, 99, 0.0403, 0.0717, 3.0011])
        at_s = n // 80 * 10.33 + rng.randrange(10**6) / 10**6
        calls.append(later(at_s, front.call_and_leave(leaves_after_s, 10, **fields)))
    calls += [later(0.713_01 * n, front.report("budget")) for n in range(70)]
    return await asyncio.gather(*calls), await later(80, front.report("budget"))


def transcript_with(seed, monkeypatch, ledger_s=0.015, threads_s=0.004, tenant=busy_tenant):
    class Engine:
        """A token's time is the secret that the tenant pays for, so it is the same in each run."""

        async def generate(self, request):
            n, late_s = 0, now() + request.deadlines.first_due_s + 0.1
            async for output in ScriptedEngine().generate(request):
                if (n := n + 1) == 9 and request.sampling.seed % 2:
                    await asyncio.sleep(late_s - now())
                yield output

    async def on_a_thread(_executor, _party, work):
        await asyncio.sleep(rng.uniform(0, threads_s))
        return work()

    class Encoder:
        async def encode(self, request, *_):
            await asyncio.sleep(rng.uniform(0, 2 * threads_s))
            return list(request.prompt.encode())

    rng, budget = random.Random(seed), {"concurrent": 9, "bits": 300, "per": "100s"}
    own = {"budget": budget, "tiers": ["priority", "default", "flex"]}
    plan = make_plan(CLOCKED | {"pace": QUICK, "dither_ms": 10, "flex_wait_s": 25}, {"a": own})
    monkeypatch.setattr(TenantExecutor, "run", on_a_thread)
    monkeypatch.setattr(FrontClock, "dither", lambda _: 0.00371)
    front = Front(plan, Engine(), delayed_by(lambda: rng.uniform(0, ledger_s)), encoder=Encoder())
    calls, last_report = run(tenant(front))
    for seen, _ in calls[:-70]:  # with one dither for all, the frames of two choices can tie
        timed = sorted(zip(seen.times, seen.frames, strict=True), key=lambda x: (x[0], x[1].index))
        seen.frames = [frame for _, frame in timed]
    return (calls, last_report), front.late()


@pytest.mark.parametrize("delays_s", [(0.0274, 0), (0.015, 0.004)])
@pytest.mark.slow
def test_the_whole_transcript_is_the_same_whatever_the_ledger_takes_below_front_ms(
    delays_s, monkeypatch
):
    """Rounding a wait to its steps can take 2.5 ms of the 30."""
    (calls, _), late = expected = transcript_with(0, monkeypatch, 0, 0)
    for seed in range(1, 12):
        assert transcript_with(seed, monkeypatch, *delays_s) == expected

    generations = [seen for seen, _ in calls[:60]]
    assert late == {}
    assert {"slots_exhausted", "bits_exhausted"} & {
        s.error["reason"] for s in generations if s.error
    }
    assert any(frame.usage and frame.usage.slips for seen in generations for frame in seen.frames)
    assert len({report["bits"]["remaining"] for report, _ in calls[60:]}) > 20


@pytest.mark.slow
def test_so_is_the_transcript_of_flex_requests_that_wait(monkeypatch):
    monkeypatch.setattr(TenantPolicy, "flex_places", 30)
    (calls, _), late = expected = transcript_with(0, monkeypatch, 0, 0, tenant_with_a_batch)
    for seed in range(1, 6):
        assert transcript_with(seed, monkeypatch, tenant=tenant_with_a_batch) == expected

    messages = " ".join(seen.error["message"] for seen, _ in calls[:-70] if seen.error)
    assert "places" in messages and "did not come" in messages and late == {}
    assert any(seen.began_at and seen.began_at > 16 for seen, _ in calls[:-70])

    monkeypatch.setattr(Place, "left_s", lambda _, now_s: now_s)
    assert transcript_with(0, monkeypatch, 0, 0, tenant_with_a_batch) != transcript_with(
        1, monkeypatch, tenant=tenant_with_a_batch
    )


def test_a_flex_requests_turn_shows_a_slow_ledger_only_in_whole_multiples_which_are_counted():
    def second_turn(ledger_s):
        async def main():
            return await asyncio.gather(*(front.call(1, service_tier="flex") for _ in range(2)))

        front = Front(make_plan(CLOCKED), ledger_class=delayed_by(lambda: ledger_s))
        return max(each.times[0] for each in run(main())), bool(front.late())

    assert second_turn(0.001) == second_turn(0.027) == (17.06, False)
    assert second_turn(0.034) == second_turn(0.055) == (17.09, True)


def as_of_now(monkeypatch):
    usual = LedgerModel._advance
    monkeypatch.setattr(LedgerModel, "_advance", lambda self, _=None: usual(self))


def in_any_order(monkeypatch):
    monkeypatch.setattr(Turn, "wait", lambda _: asyncio.sleep(0))


def off_the_clock(monkeypatch):
    monkeypatch.setattr(Call, "_wait", lambda _: asyncio.sleep(0))


def leaving_at_once(monkeypatch):
    monkeypatch.setattr(call_module, "uninterrupted", lambda work: work)


@pytest.mark.parametrize("flaw", [as_of_now, in_any_order, off_the_clock, leaving_at_once])
def test_the_comparison_sees_calls_that_go(flaw, monkeypatch):
    flaw(monkeypatch)
    assert transcript_with(0, monkeypatch, 0, 0) != transcript_with(1, monkeypatch)


KEY, BAD_KEY = [("authorization", "Bearer a")], [("authorization", "Bearer wrong")]
ASKED = pb.GenerateRequest(prompt="Hi", sampling=pb.Sampling(max_tokens=1)).SerializeToString()


def over_http(method, route, headers=KEY, **body):
    async def first_bytes(listen):
        async with (
            httpx.AsyncClient(headers=headers) as client,
            client.stream(method, listen.http_url + route, json=body or None),
        ):
            pass

    return first_bytes


def over_grpc(method, message=b"", metadata=KEY):
    async def first_bytes(listen):
        async with grpc.aio.insecure_channel(listen.grpc_address) as channel:
            await channel.unary_stream(method)(message, metadata=metadata).initial_metadata()

    return first_bytes


async def reflection_with_no_request(listen):
    async with grpc.aio.insecure_channel(listen.grpc_address) as channel:
        await channel.stream_stream(REFLECTION)(iter(())).code()


REFLECTION = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
OWN = "/sordino.v1.InferenceService"
LISTING = reflection_pb2.ServerReflectionRequest(list_services="").SerializeToString()
CALLS = {
    "stream": over_http("POST", "/v1/completions", prompt="Hi", stream=True),
    "bad field": over_http("POST", "/v1/completions", prompt=7),
    "bad key": over_http("POST", "/v1/completions", BAD_KEY, prompt="Hi"),
    "two keys": over_http("GET", "/v1/budget", KEY * 2),
    **{route: over_http("GET", route) for route in ("/v1/budget", "/v1/isolation", "/v1/models")},
    **{route: over_http("GET", route, []) for route in ("/health", "/nowhere")},
    **{name: over_grpc(f"{OWN}/{name}", ASKED) for name in ("Generate", "Complete")},
    **{f"bad {name}": over_grpc(f"{OWN}/{name}") for name in ("Generate", "Complete")},
    **{name: over_grpc(f"{OWN}/{name}") for name in ("GetBudget", "GetIsolation", "Nothing")},
    "bad key, gRPC": over_grpc(f"{OWN}/Generate", ASKED, BAD_KEY),
    "not the admin": over_grpc("/sordino.v1.AdminService/ListTenants"),
    **{name: over_grpc(f"/grpc.health.v1.Health/{name}") for name in ("Check", "Watch")},
    "reflection": over_grpc(REFLECTION, LISTING),
    "the end of reflection": reflection_with_no_request,
}


@pytest.mark.parametrize("name", CALLS)
async def test_no_byte_of_any_answer_leaves_either_transport_before_its_time(name, monkeypatch):
    async def held(call):
        if call.clock.front_s:
            reached.set()
            await let_go.wait()

    reached, let_go = asyncio.Event(), asyncio.Event()
    monkeypatch.setattr(Call, "_wait", held)
    # The control goes first, since a call on the clock may still be ending after its answer.
    for pool, waits in (({"front_ms": 0}, False), (CLOCKED, True)):
        reached.clear(), let_go.clear()
        async with Front(make_plan(pool | {"pace": PACE})).listening() as listen:
            answer, at_clock = map(asyncio.ensure_future, (CALLS[name](listen), reached.wait()))
            await asyncio.wait([answer, at_clock], return_when=asyncio.FIRST_COMPLETED)
            await asyncio.wait([answer], timeout=0.05)
            assert (reached.is_set(), answer.done()) == (waits, not waits)
            let_go.set(), at_clock.cancel()
            await answer
