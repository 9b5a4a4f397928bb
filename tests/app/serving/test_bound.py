"""Counts every transcript that an observer can be shown, on the production request path.

An adversary stands in for the other tenants and decides each look. The search tries both answers
at every look, so the count covers whatever they could make of the engine's timing.
"""

import asyncio
from collections import deque

import pytest

from sordino.app.release import release
from sordino.metering.gate import Gate
from sordino.metering.pace import Tariff
from tests.app.front import Front, Transcript, make_plan
from tests.virtual_clock import run

# A slip costs 2 bits, a punctual token 0.415, and each of the two rungs 1: the cover is 4.
POOL = {"late_bits": 2, "give_up_s": 2}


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


def transcripts(observer, budget_bits, monkeypatch):
    """Each distinct transcript and the bits that the ledger charged, until there are too many."""
    plan = make_plan(POOL, {"a": {"budget": {"bits": budget_bits, "per": "366d"}}})
    script, found = [], {}

    class AdversarysInbox(deque):
        def __bool__(self):
            nonlocal looks
            looks += 1
            if looks > len(script):
                script.append(True)
            return script[looks - 1]

    async def observe():
        front = Front(plan)
        seen = await observer(front)
        assert not front.ledger.holds
        return repr([(t, [f.text for f in t.frames]) for t in seen]), front.charged()["microbits"]

    monkeypatch.setattr(release, "deque", AdversarysInbox)
    while len(found) <= 2**budget_bits:
        looks = 0
        transcript, microbits = run(observe())
        found[transcript] = microbits / 1e6
        while script and not script[-1]:
            script.pop()
        if not script:
            break
        script[-1] = False
    return found


@pytest.mark.parametrize("budget_bits", [8, 10, 11])
@pytest.mark.parametrize("observer", OBSERVERS)
def test_an_observer_sees_at_most_two_to_the_budget_transcripts(observer, budget_bits, monkeypatch):
    costs = transcripts(observer, budget_bits, monkeypatch).values()
    assert 1 < len(costs) <= 2**budget_bits
    assert max(costs) <= budget_bits
    # Sharper than the count: one underpriced look anywhere lifts this above 1, and a branch that
    # the search missed drops it below.
    assert 0.9999 < sum(2**-bits for bits in costs) <= 1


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


def test_the_concurrent_observer_really_runs_streams_at_once():
    async def observe():
        return await concurrent_streams(Front(make_plan(POOL, {"a": {"budget": {"bits": 10}}})))

    first, second, *_ = run(observe())
    assert second.times[0] < first.times[-1]
