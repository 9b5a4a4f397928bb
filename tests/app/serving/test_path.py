"""The rules that keep the bound true, on the production request path under a virtual clock."""

import asyncio
import itertools
import math

import pytest

from sordino.app.protocol.errors import Kind
from sordino.app.release.shadow import describe_shadow
from sordino.metering.bound.budget import LedgerUnavailableError
from sordino.replicas.protocol.outputs import EngineOutput
from sordino.replicas.protocol.tokens import Token
from tests.app.front import PACE, Front, ScriptedEngine, Transcript, make_plan
from tests.metering.ledger_model import LedgerModel
from tests.virtual_clock import now, run

REPLICAS_WORDS = "replica-7 ran out of memory on: hello"
UNPACED = {"pace": "none"}
COVER = 24_000_000  # a slip, and eight rungs from 1 s to 128 s


def call(max_tokens, plan=None, engine=None, ledger_class=LedgerModel, **fields):
    front = Front(plan, engine, ledger_class)
    return run(front.call(max_tokens, **fields)), front


def late(token, seconds):
    return ScriptedEngine(lambda n: seconds if n == token else 0)


def fails_at(token):
    def ready_s(n):
        if n == token:
            raise RuntimeError(REPLICAS_WORDS)
        return 0

    return ScriptedEngine(ready_s)


def test_each_token_gets_one_frame_at_its_due_time_even_without_text():
    seen, front = call(4)
    assert (seen.began_at, seen.times, seen.ended_at) == (0, [2, 3, 4, 5], 5)
    assert [frame.text for frame in seen.frames] == ["", "x", "", "x"]
    assert (seen.usage.microbits, seen.usage.slips, seen.usage.bounded) == (92, 0, True)
    assert front.charged() == {"queries": 1, "tokens": 9, "microbits": 92}


@pytest.mark.parametrize("pool", [None, UNPACED])
def test_a_replicas_speed_hits_and_slowness_to_cancel_show_only_when_unpaced(pool):
    other = ScriptedEngine(lambda n: 1.9 + n * 0.9, cached_tokens=16, cancel_takes_s=50)
    same = call(4, make_plan(pool))[0] == call(4, make_plan(pool), other)[0]
    assert same == (pool is None)


def test_a_failing_replica_looks_exactly_like_a_slow_one(caplog):
    failed, front = call(4, engine=fails_at(2))
    assert failed == call(4, engine=late(2, 1000))[0]
    assert (failed.times, failed.ended_at) == ([2, 3], 4 + 120)
    assert (failed.error["kind"], failed.error["may_retry"]) == (Kind.UNAVAILABLE, False)
    assert failed.usage.microbits == front.charged()["microbits"] == 46 + COVER
    assert "RuntimeError" in caplog.text
    assert "replica-7" not in caplog.text


def test_an_unpaced_pool_reports_a_failure_at_once_but_not_in_the_replicas_words():
    seen, front = call(4, make_plan(UNPACED), fails_at(2))
    assert (seen.error["reason"], seen.ended_at) == ("engine_unavailable", 0)
    assert "replica-7" not in seen.error["message"]
    assert front.charged() == {"queries": 1, "tokens": 7, "microbits": 1_000_000}


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"prompt": "x" * 4096}, "prompt"),
        ({"prompt": "x" * 4093}, "max_tokens"),
        ({"model": "another"}, "model"),
        ({"logprobs": 1}, "logprobs"),
    ],
)
def test_what_the_request_alone_can_fail_is_refused_before_admit(fields, field):
    seen, front = call(4, make_plan(invariant=False), **fields)
    assert seen.error["field"] == field
    assert not front.engine.requests
    assert not front.ledger.closed


@pytest.mark.parametrize(("prompt_tokens", "expected"), [(5, 4091), (4000, 96)])
def test_an_absent_max_tokens_is_all_that_the_context_has_left(prompt_tokens, expected):
    seen, _ = call(None, make_plan(UNPACED), prompt="x" * prompt_tokens)
    assert len(seen.frames) == expected


def test_a_slip_is_charged_although_the_client_then_leaves():
    front = Front(engine=late(1, 1000))
    run(front.call_and_leave(5.5, 4))
    assert front.charged()["microbits"] == 23 + 18_000_000
    assert not front.ledger.holds
    assert front.engine.running == 0


def test_tokens_and_history_follow_what_was_released_not_what_was_computed():
    async def cached_after_leaving_at(seconds):
        front = Front()
        await front.call_and_leave(seconds, 100, prompt="x" * 30)
        tokens = front.charged()["tokens"]
        return tokens, (await front.call(1, prompt="x" * 130)).usage.cached_tokens

    assert run(cached_after_leaving_at(1)) == (30, 0)
    assert run(cached_after_leaving_at(2.5)) == (31, 16)
    assert run(cached_after_leaving_at(4.5)) == (33, 32)


def test_a_later_turn_is_due_sooner_for_its_own_tenant_and_salt_alone():
    async def first_token_delays():
        front = Front(make_plan({"pace": PACE | {"prompt_token_ms": 100}}, {"a": {}, "b": {}}))
        delays = []
        for fields in ({}, {}, {"tenant": "b"}, {"cache_salt": "user-2"}):
            seen = await front.call(1, prompt="x" * 100, **fields)
            delays.append((round(seen.times[0] - seen.began_at, 3), seen.usage.cached_tokens))
        return delays

    assert run(first_token_delays()) == [(12, 0), (2.4, 96), (12, 0), (12, 0)]


def test_a_flood_delays_only_its_own_tenant_and_the_replica_is_told_the_due_times():
    pool = {"pace": PACE | {"prompt_token_ms": 1000}, "max_wait_s": 12}
    front = Front(make_plan(pool, {"a": {}, "b": {"prompt_lanes": 5}}))

    async def flood():
        return await asyncio.gather(*(front.call(1, tenant) for tenant in "aaaabb"))

    seen = run(flood())
    assert [s.times for s in seen] == [[7], [12], [17], [], [7], [8]]
    assert (seen[3].error["resource"], seen[3].error["retry_after_s"]) == ("prompt_clock", 3)
    asked = sorted(front.engine.requests, key=lambda request: request.tenant)  # all came at once
    assert [request.deadlines.first_due_s for request in asked] == [7, 12, 17, 7, 8]


def slow_ledger(seconds):
    class SlowToExtend(LedgerModel):
        async def extend(self, *args):
            await asyncio.sleep(seconds)
            return await super().extend(*args)

    return SlowToExtend


def test_an_extension_runs_beside_the_gate_and_never_moves_a_look():
    quick, _ = call(4, engine=late(1, 3.5))
    assert quick.times == [2, 4, 6, 8]
    assert call(4, engine=late(1, 3.5), ledger_class=slow_ledger(2.9))[0] == quick


def test_a_look_is_put_off_by_whole_gaps_and_for_free_until_its_cover_is_restored():
    seen, _ = call(4, engine=late(1, 3.5), ledger_class=slow_ledger(5.1))
    assert (seen.times, seen.usage.microbits) == ([2, 4, 10, 12], 17_000_069)


def test_a_refused_extension_is_granted_once_another_stream_returns_its_hold():
    async def scenario():
        front = Front(make_plan(tenants={"a": {"budget": {"bits": 60}}}), late(1, 3.5))
        slipping = asyncio.create_task(front.call(4))
        await asyncio.sleep(2.5)
        await front.call(1)  # holds its cover until 4.5
        return await slipping

    assert run(scenario()).times == [2, 4, 6, 8]


@pytest.mark.parametrize(("takes_s", "first_at", "slips"), [(0.4, 2, 0), (1.5, 3, 1)])
def test_slow_tokenising_moves_no_due_time_and_makes_a_token_not_here(takes_s, first_at, slips):
    front = Front(engine=ScriptedEngine(lambda n: 1))
    front.encoder.takes_s = takes_s
    seen = run(front.call(1))
    assert (seen.times, seen.usage.slips) == ([first_at], slips)


@pytest.mark.parametrize("pool", [None, UNPACED])
def test_no_more_tokens_are_released_than_were_held(pool):
    class Endless:
        async def generate(self, request):
            for _ in range(9):
                yield EngineOutput(Token(1, "x"))

    seen, _ = call(4, make_plan(pool), Endless())
    assert [frame.finish_reason for frame in seen.frames] == [None, None, None, "length"]


def test_an_unpaced_request_gives_up_on_a_replica_that_hangs():
    seen, _ = call(9, make_plan(UNPACED), ScriptedEngine(lambda n: 100 * n if n < 3 else 10**6))
    assert (seen.times, seen.ended_at) == ([0, 100, 200], 320)
    assert seen.error["reason"] == "engine_unavailable"


def test_no_request_is_long_enough_to_evict_another_tenants_guarantee():
    tenants = {"a": {"guaranteed_cache_tokens": 0}, "b": {"guaranteed_cache_tokens": 256}}
    plan = make_plan({"engine": {"kv_cache_tokens": 1024}}, tenants)
    assert call(1, plan, prompt="x" * 768)[0].error["reason"] == "context_length_exceeded"
    assert call(1, plan, prompt="x" * 767)[0].error is None
    assert call(1, plan, prompt="x" * 1023, tenant="b")[0].error is None


def test_looks_stop_when_the_ledger_says_that_the_hold_is_closed():
    class Forgets(LedgerModel):
        async def extend(self, *args):
            return None

    seen, _ = call(200, ledger_class=Forgets)
    assert (seen.error["reason"], seen.ended_at <= 11) == ("ledger_unavailable", True)


def test_a_tenant_out_of_bits_is_told_which_budget_and_when_to_return():
    async def scenario():
        front = Front(make_plan(tenants={"a": {"budget": {"bits": 36}}}), late(1, 3.5))
        cut_off, refused = await front.call(4), await front.call(1)
        await asyncio.sleep(cut_off.error["retry_after_s"])
        return cut_off, refused, await front.call(1)

    cut_off, refused, returned = run(scenario())
    assert cut_off.error["message"] == "The tenant's budget of bits is spent. Retry in 501 s."
    assert (refused.began_at, refused.error["resource"]) == (None, "bits")
    assert returned.error is None


def test_a_long_stream_keeps_its_lease():
    seen, front = call(200)
    assert len(seen.frames) == 200
    assert front.charged()["microbits"] == 200 * 23


class CannotRenew(LedgerModel):
    async def extend(self, *args):
        raise LedgerUnavailableError


@pytest.mark.parametrize("pool", [None, UNPACED])
def test_tokens_stop_before_a_lease_that_cannot_be_renewed_ends(pool):
    seen, _ = call(200, make_plan(pool), ScriptedEngine(lambda n: n), CannotRenew)
    assert seen.error["reason"] == "ledger_unavailable"
    assert 20 < seen.ended_at < 30


@pytest.mark.parametrize("client_leaves", [False, True])
def test_an_admission_whose_answer_never_arrives_is_settled(client_leaves):
    class LosesAnswers(LedgerModel):
        async def admit(self, claim):
            await super().admit(claim)
            await asyncio.sleep(1)
            raise LedgerUnavailableError

    async def scenario():
        front = Front(ledger_class=LosesAnswers)
        await front.call_and_leave(0.5 if client_leaves else 5, 4)
        await front.path.ledger.finish()
        return front

    front = run(scenario())
    assert len(front.ledger.closed) == 1
    assert +front.charged() == ({"queries": 1, "tokens": 5} if client_leaves else {})
    assert not front.engine.requests


def test_a_settle_that_fails_is_repeated():
    class DownAtFirst(LedgerModel):
        async def settle(self, settlement):
            if now() < 12:
                raise LedgerUnavailableError
            await super().settle(settlement)

    async def scenario():
        front = Front(ledger_class=DownAtFirst)
        seen = await front.call(4)
        await asyncio.sleep(15)
        return seen.error, front.charged()["microbits"]

    assert run(scenario()) == (None, 92)


class SlowReader(Transcript):
    def __init__(self, seconds):
        super().__init__()
        self.seconds = seconds

    async def write(self, frame):
        await super().write(frame)
        await asyncio.sleep(self.seconds)


def test_looks_never_wait_for_writes():
    seen, _ = call(4, engine=late(1, 3.5), into=SlowReader(20))
    assert seen.times == [2, 22, 42, 62]
    assert seen.usage.slips == 1


def test_a_reader_blocked_for_30_seconds_is_cancelled():
    seen, front = call(100, engine=ScriptedEngine(lambda n: n), into=SlowReader(math.inf))
    assert (seen.error["reason"], seen.ended_at) == ("reader_blocked", 32)
    assert not front.ledger.holds
    assert front.engine.running == 0


def test_dither_delays_each_write_independently_and_moves_no_due_time():
    seen, _ = call(500, make_plan({"dither_ms": 10}))
    delays = [at - (2 + n) for n, at in enumerate(seen.times)]
    assert -1e-9 <= min(delays) < 0.001
    assert 0.009 < max(delays) <= 0.01 + 1e-9


def test_dither_longer_than_the_gap_keeps_the_order():
    seen, _ = call(100, make_plan({"dither_ms": 5000}))
    assert [frame.text for frame in seen.frames] == ["", "x"] * 50
    assert all(a <= b for a, b in itertools.pairwise(seen.times))


def test_an_unpaced_query_pays_a_flat_estimate_and_gets_true_hits():
    seen, _ = call(4, make_plan(UNPACED | {"query_bits": 2.5}), ScriptedEngine(cached_tokens=16))
    assert seen.times == [0] * 4
    assert (seen.usage.bits_charged, seen.usage.bounded, seen.usage.cached_tokens) == (
        2.5,
        False,
        16,
    )


def test_a_shadow_pool_streams_freely_and_tells_the_operator_what_the_gate_would_have_done():
    plan = make_plan({"shadow": True}, {"a": {"budget": {"bits": 0}}})
    seen, front = call(4, plan, late(1, 3.5))
    gated, _ = call(4, engine=late(1, 3.5))
    assert seen.times == [0, 3.5, 3.5, 3.5]
    assert (seen.usage.microbits, seen.usage.slips, seen.usage.bounded) == (0, 0, False)
    (tally,) = front.ledger.tallies.values()
    assert (tally["slips"], tally["microbits"]) == (1, gated.usage.microbits)
    assert "first tokens by 2000 ms and last tokens by 4500 ms" in describe_shadow(tally)


def test_a_shadow_counts_a_token_that_never_came_and_a_prompt_clock_that_was_full():
    pool = {"shadow": True, "pace": PACE | {"prompt_token_ms": 1000}, "max_wait_s": 1}
    front = Front(make_plan(pool), late(0, 1000))

    async def two_at_once():
        return await asyncio.gather(front.call_and_leave(9.5, 1), front.call_and_leave(9.5, 1))

    assert [seen.began_at for seen in run(two_at_once())] == [0, 0]
    (tally,) = front.ledger.tallies.values()
    assert (tally["requests"], tally["refused"], tally["microbits"]) == (2, 1, 18_000_000)
