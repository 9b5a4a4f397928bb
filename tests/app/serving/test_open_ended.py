"""An answer with no `max_tokens` runs as far as the context and the budget allow."""

import asyncio

import pytest

from sordino.metering.bound.budget import LedgerUnavailableError
from tests.app.front import PACE, Front, ScriptedEngine, Transcript, UnaryTranscript, make_plan
from tests.app.serving.test_path import slow_ledger
from tests.metering.ledger_model import LedgerModel
from tests.virtual_clock import run

PROMPT_TOKENS, ROOM = 5, 4091
QUICK = {"pace": PACE | {"token_ms": 10}, "front_ms": 30}
POOLS = {
    "paced": QUICK,
    "in frames": QUICK | {"frame_tokens": 7},
    "dear tokens": QUICK | {"late_bits": 8},
    "unpaced": {"pace": "none"},
    "unpaced, in frames": {"pace": "none", "frame_tokens": 7},
}
each_pool = pytest.mark.parametrize("pool", POOLS.values(), ids=POOLS)


def front_with(pool, tokens=None, ledger_class=LedgerModel, engine=None, **tenant):
    budget = {"per": "366d"} | ({"tokens": tokens} if tokens else {})
    sections = {"budget_groups": tenant.pop("groups")} if "groups" in tenant else {}
    plan = make_plan(pool, {"a": {"budget": budget} | tenant}, **sections)
    return Front(plan, engine, ledger_class)


def ending(seen):
    assert sum(len(frame.tokens) for frame in seen.frames) == seen.usage.completion_tokens
    return seen.usage.completion_tokens, seen.frames[-1].finish_reason


@each_pool
@pytest.mark.slow
def test_it_runs_to_the_end_of_the_context_just_as_if_it_had_asked_to(pool):
    def answer(max_tokens):
        seen = run(front_with(pool).call(max_tokens))
        return seen.times, seen.frames

    (_, frames) = open_ended = answer(None)
    assert (frames[-1].usage.completion_tokens, frames[-1].finish_reason) == (ROOM, "length")
    if pool["pace"] == "none":  # where an engine that takes no time outruns the ledger
        assert frames == answer(ROOM)[1]
    else:
        assert open_ended == answer(ROOM)


@each_pool
@pytest.mark.parametrize("into", [None, UnaryTranscript])
@pytest.mark.parametrize("budget", [6, 50, 700, 3000])
def test_it_ends_with_length_when_it_has_used_the_whole_budget(pool, into, budget):
    front = front_with(pool, budget)
    seen = run(front.call(None, into=into and into()))
    assert ending(seen) == (budget - PROMPT_TOKENS, "length")
    assert (front.charged()["tokens"], front.late()) == (budget, {})


@each_pool
def test_the_hold_stays_a_little_ahead_of_the_answer_and_never_behind_it(pool):
    class Watching(Transcript):
        async def write(self, frame):
            await super().write(frame)
            (hold,) = front.ledger.holds.values()
            self.sent = getattr(self, "sent", 0) + len(frame.tokens)
            ahead[self.sent] = hold.amounts["tokens"] - PROMPT_TOKENS - self.sent

    ahead, front = {}, front_with(pool, engine=ScriptedEngine(lambda n: n / 200))
    run(front.call(None, into=Watching()))
    assert {sent + more for sent, more in ahead.items() if sent < 768} == {1024}
    assert all(0 <= more <= 512 for sent, more in ahead.items() if sent > 768)


def test_a_stated_limit_is_held_whole_so_it_is_refused_rather_than_cut_short():
    assert run(front_with(QUICK, 3000).call(4000)).error["reason"] == "tokens_exhausted"


@each_pool
@pytest.mark.slow
def test_answers_that_run_together_share_the_budget_and_never_pass_it(pool):
    async def three():
        return await asyncio.gather(*(front.call(None) for _ in range(3)))

    front = front_with(pool, 9000, engine=ScriptedEngine(lambda n: n / 200))
    endings = [ending(each) for each in run(three())]
    assert all(2500 < tokens < 3500 and reason == "length" for tokens, reason in endings)
    assert front.charged()["tokens"] == 9000


@each_pool
def test_a_budget_group_ends_it_too(pool):
    front = front_with(pool, budget_group="g", groups={"g": {"tokens": 2000, "per": "366d"}})
    tokens, reason = ending(run(front.call(None)))
    assert (2000 - 256 <= PROMPT_TOKENS + tokens <= 2000, reason) == (True, "length")


def test_it_ends_with_length_when_there_are_no_bits_for_more_tokens():
    pool = QUICK | {"late_bits": 8}
    front = Front(make_plan(pool, {"a": {"budget": {"bits": 36, "per": "366d"}}}))
    tokens, reason = ending(run(front.call(None)))
    assert (1024 < tokens < ROOM, reason) == (True, "length")


def test_choices_and_prompts_are_held_no_more_than_one_answer_is():
    seen = run(front_with(QUICK, 3000).call(None, n=2, more_prompts=["again"]))
    assert (seen.error, seen.frames[-1].usage.total_tokens) == (None, 3000)


@pytest.mark.slow
def test_how_soon_the_ledger_raises_the_hold_moves_no_token():
    def times(ledger_s):
        return run(front_with(QUICK, 3000, slow_ledger(ledger_s)).call(None)).times

    assert times(0) == times(0.029) == times(0.7)
    assert times(0) != times(3)  # which is later than the whole step of tokens


@each_pool
def test_no_token_passes_the_hold_while_the_ledger_is_down(pool):
    class Down(LedgerModel):
        async def extend(self, *args):
            raise LedgerUnavailableError

    seen = run(front_with(pool, ledger_class=Down).call(None))
    assert seen.error["reason"] == "ledger_unavailable"
    assert 1000 < seen.usage.completion_tokens < 1024


@each_pool
def test_a_replica_is_asked_for_no_more_than_the_budget_could_ever_hold(pool):
    def asked(budget, **fields):
        front = front_with(pool, budget)
        run(front.call_and_leave(1, None, **fields))
        return front.engine.requests[0].sampling.max_tokens

    assert (asked(50), asked(10**6)) == (50 - PROMPT_TOKENS, ROOM)
    assert asked(50, min_tokens=60) == 60  # or the replica would refuse it


def test_an_answer_that_a_slow_ledger_may_have_cut_short_is_counted_as_late():
    def answer(ledger_s):
        plan = make_plan(QUICK, {"a": {"budget": {"tokens": 3000, "per": "60s"}}})
        front = Front(plan, ledger_class=slow_ledger(ledger_s))

        async def after_spending():
            await front.call(1, prompt="x" * 2000)
            return await front.call(None)

        return ending(run(after_spending())), front.late()

    (punctual, none_late), (slow, late) = answer(0.029), answer(0.7)
    assert (punctual, none_late) == answer(0) and not none_late
    assert slow[0] < punctual[0] and late == {"look": 1}


def test_a_wait_for_the_ledger_is_not_taken_for_a_silent_replica():
    front = front_with({"pace": "none", "give_up_s": 2}, ledger_class=slow_ledger(3))
    seen = run(front.call(None))
    assert seen.error is None and ending(seen) == (ROOM, "length")
