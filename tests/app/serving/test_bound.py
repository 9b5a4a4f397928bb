"""Counts every transcript that an observer can be shown, on the production request path.

An adversary stands in for the other tenants and decides each look. The search tries both answers
at every look, so the count covers whatever they could make of the engine's timing.
"""

import asyncio
from dataclasses import replace

import pytest

from sordino.app.admission import flex_queue
from sordino.app.release import hold, release
from sordino.metering.gate import Gate
from sordino.metering.pace import EarlyLook, Tariff
from sordino.replicas.protocol.outputs import EngineOutput
from sordino.replicas.protocol.tokens import Token
from tests.app.front import PACE, Front, ScriptedEngine, Transcript, UnaryTranscript, make_plan
from tests.app.serving.adversary import Adversary, kraft_sum, most_per_allowed
from tests.metering import ledger_model
from tests.virtual_clock import run

# A slip costs 2 bits, a punctual token 0.415, and each of the two rungs 1: the cover is 4.
POOL = {"late_bits": 2, "give_up_s": 2}
SLOW_PROMPTS = {"pace": PACE | {"prompt_token_ms": 100}}
TIERS = ["priority", "default", "flex"]
UNBACKED, LONG = {"guaranteed_cache_tokens": 0}, "x" * 40


async def one_long_stream(front):
    return [await front.call(7)]


async def short_streams_in_turn(front):
    seen = [await front.call(2)]
    while seen[-1].began_at is not None and len(seen) < 16:
        seen.append(await front.call(2))
    return seen


async def leaving_at_each_slip(front):
    seen = []
    while len(seen) < 12 and (not seen or seen[-1].began_at is not None):
        seen.append(transcript := Transcript())
        call = asyncio.create_task(front.call(2, into=transcript))
        await asyncio.sleep(2.5)
        if transcript.frames:
            await asyncio.sleep(1)
        call.cancel()
        await asyncio.wait([call])
    return seen


async def concurrent_streams(front):
    async def later(start_s, leave_after_s, max_tokens):
        await asyncio.sleep(start_s)
        return await front.call_and_leave(leave_after_s, max_tokens)

    calls = [(0, 99, 2), (0.25, 3.5, 2), (3.6, 2.5, 1), (4.7, 99, 2), (9.1, 4.5, 3), (9.2, 99, 1)]
    return await asyncio.gather(*(later(*call) for call in calls))


OBSERVERS = [one_long_stream, short_streams_in_turn, leaving_at_each_slip, concurrent_streams]


def transcripts(
    observer, budget_bits, monkeypatch, pool=POOL, engine=ScriptedEngine, concurrent=16
):
    """Each distinct transcript and the bits that the ledger charged, until there are too many."""
    budget = {"bits": budget_bits, "per": "366d", "concurrent": concurrent}
    plan = make_plan(pool, {"a": UNBACKED | {"budget": budget, "tiers": TIERS}})
    adversary, found = Adversary(), {}

    def tokens_here(stream, wanted):
        return adversary.choose([usual(stream, wanted), 0])

    async def observe():
        front = Front(plan, engine())
        seen = await observer(front)
        assert not front.ledger.holds
        return repr([(t, [f.text for f in t.frames]) for t in seen]), front.charged()["microbits"]

    usual = release.Gated.tokens_here
    monkeypatch.setattr(release.Gated, "tokens_here", tokens_here)
    for _ in adversary.plays():
        transcript, microbits = run(observe())
        found[transcript] = microbits / 1e6
        if len(found) > 2**budget_bits:
            break
    return found


@pytest.mark.parametrize("budget_bits", [8, 10, 11])
@pytest.mark.parametrize("observer", OBSERVERS)
def test_an_observer_sees_at_most_two_to_the_budget_transcripts(observer, budget_bits, monkeypatch):
    costs = transcripts(observer, budget_bits, monkeypatch).values()
    assert 1 < len(costs) <= 2**budget_bits
    assert max(costs) <= budget_bits
    # Sharper than the count: one underpriced look anywhere lifts this above 1, and a branch that
    # the search missed drops it below.
    assert 0.9999 < kraft_sum(costs) <= 1


def free_punctual_tokens(monkeypatch):
    monkeypatch.setattr(Tariff, "punctual_microbits", 0)


def an_overdraft(monkeypatch):
    monkeypatch.setattr(Gate, "may_look", lambda self, held_microbits: True)


def slips_charged_only_on_release(monkeypatch):
    look = Gate.look

    def look_and_defer(self, token_is_here):
        before = self.spent_microbits
        self.spent_microbits += getattr(self, "owed", 0)
        verdict = look(self, token_is_here)
        self.owed = 0 if token_is_here else self.spent_microbits - before
        self.spent_microbits -= self.owed
        return verdict

    monkeypatch.setattr(Gate, "look", look_and_defer)


@pytest.mark.parametrize(
    ("flaw", "observer"),
    [
        (free_punctual_tokens, short_streams_in_turn),
        (an_overdraft, one_long_stream),
        (slips_charged_only_on_release, leaving_at_each_slip),
    ],
)
def test_the_same_count_is_exceeded_by_a_gate_with(flaw, observer, monkeypatch):
    flaw(monkeypatch)
    assert len(transcripts(observer, 8, monkeypatch)) > 2**8


async def every_tier(front):
    """Each flex request but the first waits for the slot, and the last may wait in vain."""

    async def later(start_s, tier):
        await asyncio.sleep(start_s)
        return await front.call(1, service_tier=tier)

    calls = [(0, "flex"), (0.1, "flex"), (0.2, "flex"), (14.3, "priority"), (15.4, "default")]
    return await asyncio.gather(*(later(*call) for call in calls))


TIERED = {"pool": POOL | {"front_ms": 30, "flex_wait_s": 36}, "concurrent": 1}


@pytest.mark.parametrize("budget_bits", [10, 14])
def test_tiers_and_flex_requests_that_wait_are_part_of_the_same_tree(budget_bits, monkeypatch):
    found = transcripts(every_tier, budget_bits, monkeypatch, **TIERED)
    assert 10 < len(found) <= 2**budget_bits and max(found.values()) <= budget_bits
    assert 0.9999 < kraft_sum(found.values()) <= 1
    assert {"flex_queue_exhausted" in seen for seen in found} == {False, True}


async def a_batch(front):
    async def later(start_s):
        await asyncio.sleep(start_s)
        return await front.call(1, service_tier="flex")

    return await asyncio.gather(*(later(n / 10) for n in range(4)))


@pytest.mark.parametrize("is_priced", [True, False])
def test_scouts_are_part_of_the_same_tree_unless_their_looks_are_free(is_priced, monkeypatch):
    if not is_priced:
        monkeypatch.setattr(EarlyLook, "microbits", lambda *_: 0)
    pool = {"late_bits": 2, "give_up_s": 0.1, "front_ms": 30}
    total = kraft_sum(transcripts(a_batch, 60, monkeypatch, pool).values())
    assert 0.9999 < total <= 1 if is_priced else total > 1.9


def test_krafts_sum_is_exceeded_when_a_flex_requests_turn_follows_the_engine(monkeypatch):
    async def when_the_engine_has_room(place):
        return max(0, await usual(place)) + engine.choose([0, 0.5])

    usual, engine, found = flex_queue.Place.turn_s, Adversary(), {}
    monkeypatch.setattr(flex_queue.Place, "turn_s", when_the_engine_has_room)
    for _ in engine.plays():
        transcript = repr(run((front := Front()).call(1, service_tier="flex")))
        found[transcript] = front.charged()["microbits"] / 1e6
    assert kraft_sum(found.values()) > 1.9


FRAMED = POOL | {"frame_tokens": 3, "front_ms": 30}


class EndsAfterFive(ScriptedEngine):
    async def generate(self, request):
        for n in range(5):
            yield EngineOutput(Token(1, "x", "stop" if n == 4 else None))


async def framed_streams(front):
    return await asyncio.gather(front.call(9), front.call(4), front.call_and_leave(5.5, 9))


async def unary_calls(front):
    return [await front.call(9, into=UnaryTranscript()) for _ in range(2)]


@pytest.mark.parametrize("budget_bits", [18, 24])
def test_frames_of_several_tokens_are_part_of_the_same_tree(budget_bits, monkeypatch):
    """A frame pays for each of its tokens. Its look alone makes up the whole of Kraft's sum."""
    found = transcripts(framed_streams, budget_bits, monkeypatch, FRAMED, EndsAfterFive)
    assert len(found) > 50 and max(found.values()) <= budget_bits
    punctual_bits = make_plan(FRAMED).pools["shared"].tariff.punctual_microbits / 1e6
    of_looks = [
        bits - punctual_bits * (seen.count("Token(") - seen.count("Frame("))
        for seen, bits in found.items()
    ]
    assert 0.9999 < kraft_sum(of_looks) <= 1


def test_a_unary_calls_frames_keep_within_krafts_sum(monkeypatch):
    found = transcripts(unary_calls, 24, monkeypatch, FRAMED, EndsAfterFive)
    assert len(found) > 20 and kraft_sum(found.values()) <= 1


def test_krafts_sum_is_exceeded_when_a_frame_holds_whatever_was_ready(monkeypatch):
    def as_many_as_are_ready(_, wanted):
        return adversary.choose(range(wanted + 1))

    adversary, found, plan = Adversary(), {}, make_plan(FRAMED | {"late_bits": 16})
    monkeypatch.setattr(release.Gated, "tokens_here", as_many_as_are_ready)
    for _ in adversary.plays():
        transcript = repr(run((front := Front(plan)).call(3)))
        found[transcript] = front.charged()["microbits"] / 1e6
    assert kraft_sum(found.values()) > 3


def test_the_concurrent_observer_really_runs_streams_at_once():
    async def observe():
        return await concurrent_streams(Front(make_plan(POOL, {"a": {"budget": {"bits": 10}}})))

    first, second, *_ = run(observe())
    assert second.times[0] < first.times[-1]


def test_early_looks_are_part_of_the_same_tree(monkeypatch):
    async def repeating_a_prompt(front):
        seen = [await front.call(1, prompt=LONG)]
        return seen + await asyncio.gather(*(front.call(1, prompt=LONG) for _ in range(2)))

    found = transcripts(repeating_a_prompt, 30, monkeypatch, POOL | SLOW_PROMPTS)
    assert any("cached_tokens=32" in transcript for transcript in found)
    assert 0.9999 < kraft_sum(found.values()) <= 1


class PricingAtSettle(ledger_model.LedgerModel):
    async def settle(self, settlement):
        if settlement.was_early is not None:
            look = EarlyLook(0, self._books["tenant", "a"].miss_chance())
            more = look.microbits(settlement.was_early) - settlement.causes["early_look"]
            used = replace(settlement.used, microbits=settlement.used.microbits + more)
            settlement = replace(settlement, used=used)
        return await super().settle(settlement)


@pytest.mark.parametrize("ledger", [ledger_model.LedgerModel, PricingAtSettle])
def test_the_count_is_exceeded_only_if_early_looks_are_priced_at_settle(ledger, monkeypatch):
    """Hits settle first. A short record and a low clamp let six looks show what that does."""

    class Engine:
        def generate(self, request):
            is_cold = request.deadlines.early and adversary.choose([False, True])
            return ScriptedEngine(lambda _: 4 if is_cold else 0).generate(request)

    async def observe():
        front = Front(plan, Engine(), ledger)
        await front.call(1, prompt=LONG)
        seen = await asyncio.gather(*(front.call(1, prompt=LONG) for _ in range(6)))
        found[repr([each.times for each in seen])] = front.charged()["microbits"] / 1e6

    monkeypatch.setattr(hold, "EARLY_MICROBITS", 2_000_000)
    monkeypatch.setattr(ledger_model, "EARLY", 2_000_000)
    monkeypatch.setattr(ledger_model, "EARLY_LOOKS", 2)
    plan = make_plan(SLOW_PROMPTS, {"a": UNBACKED | {"prompt_lanes": 64}})
    adversary, found = Adversary(), {}
    for _ in adversary.plays():
        run(observe())
    assert len(found) == 2**6
    assert (most_per_allowed(found.values()) > 1) == (ledger is PricingAtSettle)
