"""The real scheduler, with different neighbours, behind the real request path."""

import asyncio
import itertools
import random
from dataclasses import asdict

from sordino.app.hosting.calibration import Target, capacity_per_s, choose_pace
from sordino.replicas.protocol.settings import EngineSettings
from sordino.replicas.scheduler.costs import StepCosts
from sordino.replicas.scheduler.simulation import simulate
from tests.app.front import Front, ScriptedEngine, make_plan
from tests.virtual_clock import now, run

COSTS = StepCosts(step_s=0.04, token_s=0.003, sample_s=0.001, key_s=5e-6, pair_s=1e-6)
NEIGHBOURS = [f"n{n}" for n in range(16)]


def observers_calls(seed):
    rng = random.Random(seed)
    return [
        (10.0 * turn + rng.random(), "observer", "x" * rng.randrange(20, 150), rng.randrange(1, 30))
        for turn in range(6)
    ]


def neighbours_calls(seed, load):
    """Some of them send the observer's own prompt."""
    rng, at_s, calls = random.Random(seed), 0, []
    while load and (at_s := at_s + rng.expovariate(load * capacity_per_s(COSTS, Target()))) < 60:
        prompt = rng.choice(["x" * 128, rng.randbytes(64).hex()])
        calls.append((at_s, rng.choice(NEIGHBOURS), prompt, 64))
    return calls


class SimulatedEngine:
    """Records what the front asks, then plays back what the scheduler does with it."""

    def __init__(self, recorded=None):
        self.arrivals = []
        ready_s = simulate(COSTS, EngineSettings(""), recorded or [])
        self._ready_s = {
            (at_s, request.tenant): ready_s[request.request_id] for at_s, request in recorded or []
        }

    def generate(self, request):
        self.arrivals.append((at_s := now(), request))
        ready_s = self._ready_s.get((at_s, request.tenant))
        return ScriptedEngine(lambda n: ready_s[n] - at_s if ready_s else 0).generate(request)


def observe(pool, calls):
    roomy = {"budget": {"bits": 10**6, "concurrent": 1000}}
    plan = make_plan(pool, dict.fromkeys(["observer", *NEIGHBOURS], roomy))

    async def play(engine):
        front = Front(plan, engine)

        async def call_at(at_s, tenant, prompt, max_tokens):
            await asyncio.sleep(at_s)
            return await front.call(max_tokens, tenant, prompt)

        seen = await asyncio.gather(*(call_at(*call) for call in calls))
        return [
            transcript
            for call, transcript in zip(calls, seen, strict=True)
            if call[1] == "observer"
        ]

    run(play(recorder := SimulatedEngine()))
    return run(play(SimulatedEngine(recorder.arrivals)))


def test_the_transcript_is_the_same_whatever_the_neighbours_do_unless_a_token_slips():
    paces = ((Target.headroom, (0.2, 0.5, 0.8)), (0.8, (0.1, 1.5)))
    outcomes = set()
    for seed, (headroom, loads) in itertools.product(range(5), paces):
        own = observers_calls(seed)
        pool = {"pace": asdict(choose_pace(COSTS, Target(headroom=headroom)))}
        alone = observe(pool, own)
        assert not any(transcript.usage.slips for transcript in alone)
        for load in loads:
            seen = observe(pool, own + neighbours_calls(seed, load))
            slipped = any(transcript.usage.slips for transcript in seen)
            assert (seen == alone) != slipped
            outcomes.add(slipped)
    assert outcomes == {False, True}


def test_without_a_pace_the_lightest_neighbours_change_the_transcript():
    own, unpaced = observers_calls(0), {"pace": "none"}
    assert observe(unpaced, own) == observe(unpaced, own)
    assert observe(unpaced, own + neighbours_calls(0, 0.2)) != observe(unpaced, own)
