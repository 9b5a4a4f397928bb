"""Counts every transcript that an observer can be shown, on the production request path.

An adversary stands in for the other tenants and decides each look. The search tries both answers
at every look, so the count covers whatever they could make of the engine's timing.
"""

import asyncio
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import pytest

from sordino.app.tenancy.policy import PoolPolicy, TenantPolicy
from sordino.metering.bound import gate, hold, look, pacing
from sordino.metering.bound.flex import Place
from sordino.metering.bound.look import GROUP_LOOK, Look, Purse
from sordino.metering.bound.stream import Inbox
from sordino.replicas.protocol.outputs import EngineOutput
from sordino.replicas.protocol.tokens import Token
from tests.app.front import PACE, Front, ScriptedEngine, Transcript, UnaryTranscript, make_plan
from tests.app.serving.adversary import Adversary, kraft_sum, most_per_allowed
from tests.metering import ledger_model
from tests.virtual_clock import run

pytestmark = pytest.mark.usefixtures("one_set_of_metrics")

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


class GroupOfAdversaries(ledger_model.LedgerModel):
    """The other members of the observer's budget group leave it whatever the adversary likes."""

    def __init__(self, adversary, clock):
        super().__init__(clock)
        self._adversary = adversary

    def _shortage(self, owner, account, amounts, claim):
        if owner != ("group", "g"):
            return super()._shortage(owner, account, amounts, claim)
        lack = self._adversary.choose([None, "queries", "tokens", "bits", "slots"])
        return lack and ledger_model.refusal(lack, by_group=True, wait=1)

    def _groups_lack(self, owner, bits, tokens):
        asked_for = [name for name, more in (("microbits", bits), ("tokens", tokens)) if more]
        return self._adversary.choose([None, *asked_for]), 1


class Leaf(NamedTuple):
    transcript: str
    bits: float  # that the ledger charged
    bits_of_looks: float  # without the punctual price of each token but the first of its frame


def leaves(
    observer,
    budget_bits,
    monkeypatch,
    pool=POOL,
    engine=ScriptedEngine,
    concurrent=16,
    in_group=False,
):
    """Yields one for each way in which the adversary can answer the looks."""
    budget = {"bits": budget_bits, "per": "366d", "concurrent": concurrent}
    tenant, sections = UNBACKED | {"budget": budget, "tiers": TIERS}, {}
    if in_group:
        tenant["budget_group"], sections["budget_groups"] = "g", {"g": {"bits": 1000}}
    plan, adversary, riders = make_plan(pool, {"a": tenant}, **sections), Adversary(), []

    def tokens_here(stream, wanted):
        tokens = adversary.choose([usual(stream, wanted), 0])
        riders.append(max(0, tokens - 1))
        return tokens

    async def observe():
        riders.clear()
        front = Front(plan, engine(), partial(GroupOfAdversaries, adversary))
        seen = await observer(front)
        assert not front.ledger.holds
        microbits = front.charged()["microbits"]
        of_looks = microbits - sum(riders) * plan.pools["shared"].tariff.punctual_microbits
        transcript = repr([(t, [f.text for f in t.frames]) for t in seen])
        assert "INTERNAL" not in transcript  # or a planted flaw could pass by a crash
        return Leaf(transcript, microbits / 1e6, of_looks / 1e6)

    usual = Inbox.tokens_here
    monkeypatch.setattr(Inbox, "tokens_here", tokens_here)
    for _ in adversary.plays():
        yield run(observe())


def transcripts(observer, budget_bits, *args, **settings):
    """Each distinct transcript and the bits that the ledger charged, until there are too many."""
    found = {}
    for leaf in leaves(observer, budget_bits, *args, **settings):
        found[leaf.transcript] = leaf.bits
        if len(found) > 2**budget_bits:
            break
    return found


@pytest.mark.parametrize("budget_bits", [8, 10, pytest.param(11, marks=pytest.mark.slow)])
@pytest.mark.parametrize("observer", OBSERVERS)
def test_an_observer_sees_at_most_two_to_the_budget_transcripts(observer, budget_bits, monkeypatch):
    costs = transcripts(observer, budget_bits, monkeypatch).values()
    assert 1 < len(costs) <= 2**budget_bits
    assert max(costs) <= budget_bits
    # Sharper than the count: one underpriced look anywhere lifts this above 1, and a branch that
    # the search missed drops it below.
    assert 0.9999 < kraft_sum(costs) <= 1


def unchecked(prices, monkeypatch):
    """A look that `Look` itself refuses to make. The tree must show why."""
    with pytest.raises(ValueError, match="Kraft"):
        Look(prices)
    monkeypatch.setattr(look, "check_krafts_inequality", lambda _: None)
    return Look(prices)


def with_due_prices(changes, monkeypatch):
    flawed = unchecked(look.due_look(POOL["late_bits"]).prices | changes, monkeypatch)
    monkeypatch.setattr(gate, "due_look", lambda _: flawed)


def free_punctual_tokens(monkeypatch):
    with_due_prices({True: 0}, monkeypatch)


def an_overdraft(monkeypatch):
    monkeypatch.setattr(Purse, "covers", lambda self, microbits: True)


def slips_charged_only_on_release(monkeypatch):
    def take_and_defer(self, look, observe):
        self.owed = getattr(self, "owed", 0) + look.prices[is_here := observe()]
        if is_here:
            self._spent_microbits, self.owed = self._spent_microbits + self.owed, 0
        return is_here

    monkeypatch.setattr(Purse, "take", take_and_defer)


@pytest.mark.parametrize(
    ("flaw", "observer"),
    [
        (free_punctual_tokens, short_streams_in_turn),
        (an_overdraft, one_long_stream),
        (slips_charged_only_on_release, leaving_at_each_slip),
    ],
)
@pytest.mark.slow
def test_the_same_count_is_exceeded_by_a_gate_with(flaw, observer, monkeypatch):
    flaw(monkeypatch)
    costs = transcripts(observer, 8, monkeypatch).values()
    assert len(costs) > 2**8
    assert (max(costs) > 8) == (flaw is an_overdraft)  # the others undercharge within the budget


async def every_tier(front):
    """Each flex request but the first waits for the slot, and the last may wait in vain."""

    async def later(start_s, tier):
        await asyncio.sleep(start_s)
        return await front.call(1, service_tier=tier)

    calls = [(0, "flex"), (0.1, "flex"), (0.2, "flex"), (14.3, "priority"), (15.4, "default")]
    return await asyncio.gather(*(later(*call) for call in calls))


TIERED = {"pool": POOL | {"front_ms": 30, "flex_wait_s": 36}, "concurrent": 1}


@pytest.mark.parametrize("budget_bits", [10, pytest.param(14, marks=pytest.mark.slow)])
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


@pytest.mark.slow
@pytest.mark.parametrize("is_priced", [True, False])
def test_scouts_are_part_of_the_same_tree_unless_their_looks_are_free(is_priced, monkeypatch):
    if not is_priced:
        free = unchecked({True: 0, False: 0}, monkeypatch)
        monkeypatch.setattr(pacing, "early_look", lambda _: free)
    pool = {"late_bits": 2, "give_up_s": 0.1, "front_ms": 30}
    total = kraft_sum(transcripts(a_batch, 60, monkeypatch, pool).values())
    assert 0.9999 < total <= 1 if is_priced else total > 1.9


def test_krafts_sum_is_exceeded_when_a_flex_requests_turn_follows_the_engine(monkeypatch):
    async def when_the_engine_has_room(place):
        return max(0, await usual(place)) + engine.choose([0, 0.5])

    usual, engine, found = Place.first_from_s, Adversary(), {}
    monkeypatch.setattr(Place, "first_from_s", when_the_engine_has_room)
    for _ in engine.plays():
        transcript = repr(run((front := Front()).call(1, service_tier="flex")))
        found[transcript] = front.charged()["microbits"] / 1e6
    assert len(found) == 2 and not any("'reason'" in seen for seen in found)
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


@pytest.mark.parametrize(
    ("observer", "budget_bits"),
    [
        (framed_streams, 18),
        pytest.param(framed_streams, 24, marks=pytest.mark.slow),
        pytest.param(unary_calls, 24, marks=pytest.mark.slow),
    ],
)
def test_frames_of_several_tokens_are_part_of_the_same_tree(observer, budget_bits, monkeypatch):
    """A frame pays for each of its tokens. Its look alone makes up the whole of Kraft's sum.

    It is taken over the runs, since a unary call shows the same for several of them.
    """
    found = list(leaves(observer, budget_bits, monkeypatch, FRAMED, EndsAfterFive))
    assert len({leaf.transcript for leaf in found}) > 50
    assert max(leaf.bits for leaf in found) <= budget_bits
    assert 0.9999 < kraft_sum(leaf.bits_of_looks for leaf in found) <= 1


@pytest.mark.slow
def test_a_unary_calls_tree_exceeds_krafts_sum_with_slips_at_half_price(monkeypatch):
    with_due_prices({False: 1_000_000}, monkeypatch)
    found = leaves(unary_calls, 24, monkeypatch, FRAMED, EndsAfterFive)
    assert kraft_sum(leaf.bits_of_looks for leaf in found) > 1.5


async def a_groups_member(front):
    """After a refusal, it asks while that stands and again once it has lapsed."""
    seen = [await front.call(2), await front.call(1)]
    if seen[0].began_at is None:
        await asyncio.sleep(61)
        seen.append(await front.call(1))
    seen[-1].remaining = await front.report("budget")
    return seen


def test_the_ledgers_model_has_the_prices_that_its_scripts_are_sent():
    refusals = dict.fromkeys(("queries", "tokens", "microbits", "slots"), ledger_model.REFUSAL)
    assert GROUP_LOOK.prices == {"room": ledger_model.ROOM} | refusals


def transcripts_in_a_group(monkeypatch, budget_bits):
    """Until Kraft's sum is exceeded."""
    found = {}
    for leaf in leaves(a_groups_member, budget_bits, monkeypatch, in_group=True):
        found[leaf.transcript] = leaf.bits
        if kraft_sum(found.values()) > 1:
            break
    return found


@pytest.mark.parametrize("budget_bits", [24, pytest.param(40, marks=pytest.mark.slow)])
def test_a_budget_groups_answers_are_part_of_the_same_tree(budget_bits, monkeypatch):
    found = transcripts_in_a_group(monkeypatch, budget_bits)
    assert max(found.values()) <= budget_bits
    # A raise of a hold has one kind of refusal, and is priced for four.
    assert 0.999 < kraft_sum(found.values()) <= 1
    for lack in ("queries", "tokens", "bits", "slots"):
        assert any(f"{lack}_exhausted" in seen and "'by_group': True" in seen for seen in found)
    # With fewer bits, a stream that the group refuses has too few of its own left to ask again.
    ends_a_stream = any("'by_group': True, 'usage': Usage" in seen for seen in found)
    assert ends_a_stream == (budget_bits == 40)


async def an_answer_with_no_limit(front):
    """Its hold grows twice, if the group allows it, and the context ends at five tokens."""
    return [await front.call(None)]


def answers_that_grow(monkeypatch):
    monkeypatch.setattr(hold, "FIRST_TOKENS", 2)
    monkeypatch.setattr(hold, "STEP_TOKENS", 2)
    pool = {"late_bits": 2, "give_up_s": 1, "front_ms": 30}
    monkeypatch.setattr(PoolPolicy, "context_tokens_of", lambda *_: len("hello") + 5)
    return list(leaves(an_answer_with_no_limit, 24, monkeypatch, pool, in_group=True))


def test_an_answer_that_grows_its_hold_is_part_of_the_same_tree(monkeypatch):
    found = answers_that_grow(monkeypatch)
    assert max(leaf.bits for leaf in found) <= 24
    # A raise of a hold has two kinds of refusal at most, and is priced for four.
    assert 0.998 < kraft_sum(leaf.bits for leaf in found) <= 1
    for tokens in (2, 4, 5):
        ending = f"'length', usage=Usage(prompt_tokens=5, completion_tokens={tokens},"
        assert any(ending in leaf.transcript for leaf in found)


def test_krafts_sum_is_exceeded_when_a_groups_lack_of_tokens_is_free(monkeypatch):
    def pay_unless_for_tokens(self, owner, lack):
        usual(self, owner, None if lack == "tokens" else lack)

    usual = ledger_model.LedgerModel._pay_for_look
    monkeypatch.setattr(ledger_model.LedgerModel, "_pay_for_look", pay_unless_for_tokens)
    assert kraft_sum(leaf.bits for leaf in answers_that_grow(monkeypatch)) > 1.5


def free_answers(monkeypatch):
    monkeypatch.setattr(TenantPolicy, "pays_for_group_looks", lambda *_: False)


def free_room(monkeypatch):
    monkeypatch.setattr(ledger_model, "ROOM", 0)


def refusals_a_bit_too_cheap(monkeypatch):
    monkeypatch.setattr(ledger_model, "REFUSAL", ledger_model.REFUSAL - 1_000_000)


@pytest.mark.parametrize("flaw", [free_answers, free_room, refusals_a_bit_too_cheap])
def test_krafts_sum_is_exceeded_by_a_budget_group_with(flaw, monkeypatch):
    flaw(monkeypatch)
    found = transcripts_in_a_group(monkeypatch, 24)
    assert kraft_sum(found.values()) > 1 and max(found.values()) <= 24


def test_krafts_sum_is_exceeded_when_a_frame_holds_whatever_was_ready(monkeypatch):
    def as_many_as_are_ready(_, wanted):
        return adversary.choose(range(wanted + 1))

    adversary, found, plan = Adversary(), {}, make_plan(FRAMED | {"late_bits": 16})
    monkeypatch.setattr(Inbox, "tokens_here", as_many_as_are_ready)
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
            prices = look.early_look(self._books["tenant", "a"].miss_chance()).prices
            more = prices[settlement.was_early] - settlement.causes["early_look"]
            used = replace(settlement.used, microbits=settlement.used.microbits + more)
            settlement = replace(settlement, used=used)
        return await super().settle(settlement)


@pytest.mark.parametrize("ledger", [ledger_model.LedgerModel, PricingAtSettle])
@pytest.mark.slow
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
