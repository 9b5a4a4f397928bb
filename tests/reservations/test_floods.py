"""A reserved party keeps its published pace, whatever the others send and whatever it does itself.

The floods go straight to the replica, so no budget holds them back.
"""

import asyncio
import itertools
import json
import random
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pytest

from sordino.replicas.protocol.adapters import AdapterRef
from sordino.replicas.protocol.request import EngineRequest, Route
from sordino.replicas.protocol.sampling_params import SamplingParams
from sordino.replicas.scheduler.costs import StepCosts
from tests.app.front import at_once
from tests.reservations.replica import loop_time
from tests.reservations.world import COSTS, PACED, READY_S, UNPACED, Pool, matching
from tests.virtual_clock import run

pytestmark = pytest.mark.slow

H100 = json.loads((Path(__file__).parents[2] / "cluster/h100-8b-estimate.json").read_text())


class Machine(NamedTuple):
    costs: StepCosts
    engine: dict
    context_tokens: int
    share: float


MACHINES = {
    "cpu": Machine(COSTS, {}, 4096, share=0.2),
    "h100": Machine(StepCosts(**H100["costs"]), H100["engine"], 32_768, share=0.1),
}
SLOTS = 16


def request_of(number, prompt_tokens, max_tokens, adapter=None, sensitive=False, **sampling):
    return EngineRequest(
        request_id=str(number),
        prompt=(number,) * prompt_tokens,
        sampling=SamplingParams(max_tokens, **sampling),
        tenant=f"n{number % 40}",
        scope=b"scope",
        party=f"tenant:n{number % 40}",
        sensitive=sensitive,
        adapter=adapter,
    )


def no_flood(machine):
    return []


def long_prompts(machine):
    count = max(12, 40_000 // machine.context_tokens)
    return [request_of(n, machine.context_tokens - 9, 8, sensitive=n == 0) for n in range(count)]


def many_prompts(machine):
    return [request_of(n, 1500, 50) for n in range(260)]


def grammars_and_adapters(machine):
    masks = [request_of(n, 300, 99, grammar=f"{n % 2 * 9000}ms", logprobs=5) for n in range(40)]
    adapters = [AdapterRef(str(n), f"{n % 2 * 9000}ms", "") for n in range(40)]
    return masks + [request_of(n, 300, 99, adapter=each) for n, each in enumerate(adapters)]


def short_ones_at_once(rng):
    return [{"at_s": 0, "prompt": f"{n}", "max_tokens": 5} for n in range(SLOTS)]


def long_and_short_ones(rng):
    options = [{}, {"logprobs": 5, "frequency_penalty": 1}, matching("a+")]
    return [
        {
            "at_s": rng.random() / 2,
            "prompt": f"{n:2}" * rng.choice([2, 2, 2, 9, 40]),
            "max_tokens": 5,
        }
        | rng.choice(options)
        for n in range(SLOTS)
    ]


def cached_ones_at_once(rng):
    """Their prompts are given no time, though each has to be taken in and read."""
    first = {"at_s": 0, "prompt": "x" * 400, "max_tokens": 1}
    return [first, *(first | {"at_s": None, "max_tokens": 4} for _ in range(SLOTS))]


async def flooded(machine, flood, own, pool=PACED, members=("bank",), **settings):
    """Return the pool, and the transcripts of the party's `own` calls, made under a flood."""

    async def send(request):
        """Send it again whenever it ends, and never find it cached."""
        for turn in itertools.count():
            again = replace(request, scope=b"%d" % turn, route=Route(arrival_s=loop_time()))
            async for _ in world.ingresses[0].client.generate(again):
                pass

    async def make(calls):
        started_s = loop_time() - READY_S
        return await asyncio.gather(
            *(
                world.call_at(**each | {"at_s": started_s + (each["at_s"] or 0)}, tenant=name)
                for each, name in zip(calls, members * len(calls), strict=False)
            )
        )

    reserved, sections = {"reserved_share": machine.share}, {}
    if len(members) > 1:
        sections = {"budget_groups": {"bank": reserved | {"concurrent": SLOTS}}}
        reserved = {"budget_group": "bank"}
    world = await Pool(
        pool | {"engine": machine.engine, "adapters": {}},
        dict.fromkeys(members, reserved | settings),
        replicas=[{"dummies_take_time": True}],
        costs=machine.costs,
        context_tokens=machine.context_tokens,
        **sections,
    ).ready()
    floods = [asyncio.create_task(send(each)) for each in flood(machine)]
    await world.until(0.3)
    transcripts = await make([each for each in own if each["at_s"] is not None])
    transcripts += await make([each for each in own if each["at_s"] is None])
    assert not any(each.done() for each in floods)
    assert bool(world.replicas["0"].scheduler.seqs) == bool(floods)
    assert world.replicas["0"].host.status.stalls["step"] == 0
    return world, transcripts


@pytest.fixture(autouse=True)
def _no_threads(monkeypatch):
    monkeypatch.setattr("sordino.app.inputs.tenant_executor.TenantExecutor.run", at_once)


def check_no_slip(transcripts):
    assert [each.error for each in transcripts] == [None] * len(transcripts)
    assert [each.usage.slips for each in transcripts] == [0] * len(transcripts)


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("sensitive", [False, True])
@pytest.mark.parametrize(
    ("flood", "own"),
    [
        (no_flood, long_and_short_ones),
        (long_prompts, short_ones_at_once),
        (long_prompts, cached_ones_at_once),
        (many_prompts, long_and_short_ones),
        (grammars_and_adapters, short_ones_at_once),
    ],
)
def test_behind_a_gate_it_never_slips(flood, own, sensitive, machine):
    calls = own(random.Random(0))
    check_no_slip(run(flooded(MACHINES[machine], flood, calls, sensitive=sensitive))[1])


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("sensitive", [False, True])
def test_a_groups_members_do_not_make_each_other_slip(sensitive, machine):
    members = tuple(f"branch{n}" for n in range(8))
    calls = [{"at_s": 0, "prompt": f"{n:2}" * 40, "max_tokens": 5} for n in range(SLOTS)]
    playing = flooded(MACHINES[machine], long_prompts, calls, members=members, sensitive=sensitive)
    check_no_slip(run(playing)[1])


def test_it_does_not_slip_with_requests_that_fill_its_blocks():
    machine = MACHINES["cpu"]._replace(engine={"kv_cache_tokens": 2560}, context_tokens=512)
    calls = [{"at_s": 0, "prompt": f"{n:2}" * 48, "max_tokens": 16} for n in range(4)]
    check_no_slip(run(flooded(machine, long_prompts, calls))[1])


def test_a_burst_in_many_slots_enters_in_time_though_a_turn_is_short():
    machine = MACHINES["h100"]._replace(context_tokens=2048)
    calls = [{"at_s": 0, "prompt": f"{n}", "max_tokens": 2} for n in range(64)]
    budget = {"concurrent": 64, "bits": 10**4}
    check_no_slip(run(flooded(machine, long_prompts, calls, budget=budget))[1])


@pytest.mark.parametrize("machine", MACHINES)
def test_in_an_unpaced_pool_each_token_comes_by_its_published_time(machine):
    calls = [{"at_s": 0, "prompt": "x" * 300, "max_tokens": 12}]
    world, (transcript,) = run(flooded(MACHINES[machine], long_prompts, calls, UNPACED))
    pace = world.policy.reserved_pace(world.plan.tenants["bank"])
    first_ms = pace.first_ms + 300 * pace.prompt_token_ms + 300**2 / 2 * pace.prompt_pair_us / 1000
    assert len(transcript.times) == 12
    for n, at_s in enumerate(transcript.times):
        assert at_s - transcript.began_at < (first_ms + n * pace.token_ms) / 1000


@pytest.mark.parametrize("machine", MACHINES)
def test_no_number_of_waiting_requests_makes_a_step_too_long_or_stops_their_progress(machine):
    async def play():
        world, _ = await flooded(MACHINES[machine], no_flood, [])
        scheduler = world.replicas["0"].scheduler
        for n in range(3500):
            scheduler.add(request_of(n, 100, 9), 0)
        stretch = world.terms.margin / (1 - world.terms.reserved_share)
        entries_s = world.terms.costs.step_s
        return world.terms, scheduler.plan_unreserved(0, (), stretch=stretch, entries_s=entries_s)

    terms, plan = run(play())
    assert plan.duration_s <= terms.longest_step_s
    assert sum(chunk.tokens for chunk in plan.chunks) > 100
