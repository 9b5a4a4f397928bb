"""The model clock on the real engine: real values, grammars, adapters, prefixes and dummy rows."""

import asyncio
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from sordino.metering.bound.clock import FrontClock, sleep_until
from sordino.replicas.engine.core import Engine
from sordino.replicas.engine.ticket import Ticket
from sordino.replicas.engine.worker import EngineWorker
from sordino.replicas.model.adapter import synthetic_pairs
from sordino.replicas.model.transformers_config import adaptable_layers
from sordino.replicas.protocol.adapters import AdapterLimits
from sordino.replicas.protocol.request import EngineRequest, Route
from sordino.replicas.protocol.sampling_params import SamplingParams
from sordino.replicas.protocol.settings import EngineSettings
from sordino.replicas.reservations.driver import keep_model_clock
from sordino.replicas.reservations.feed import Feed, ReplicaError
from sordino.replicas.reservations.terms import ClockTerms, Reservation
from sordino.replicas.scheduler.costs import CostEstimate, StepCosts
from sordino.replicas.scheduler.scheduler import Scheduler
from tests.replicas.models import save_tiny
from tests.reservations.observer import ENGINE, MEMBER, STORY, Scene, call, differences, play
from tests.reservations.replica import Link
from tests.reservations.world import UNPACED, EndlessLedger, matching

pytestmark = pytest.mark.slow

SLOW_STEPS = StepCosts(step_s=0.08, token_s=1e-3, sample_s=2e-4, key_s=1e-6, pair_s=1e-7)
PREFIX = STORY[:32]
HEX = matching("[a-f]{40}")
CALLS = [
    call(0.05, "a", 50, 6, logprobs=3),
    call(0.11, "b", 40, 6, logprobs=1, **HEX),
    call(0.23, "a", 40, 5, logprobs=0, model="own"),
    call(0.31, "clinic", 36, 4, logprobs=2, frequency_penalty=1),
    call(0.77, "a", 70, 4, logprobs=2, temperature=0),
]
BANKS = [
    call(0.02, "bank", 60, 5, logprobs=1),
    call(0.13, "bank", 34, 3, **HEX),
    call(0.17, "bank", 9, 2, model="quick"),
    call(0.5, "bank", 300, 9, leaves_after_s=0.9),
]


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = save_tiny(tmp_path_factory.mktemp("tiny"))
    prefixes = (tuple(PREFIX.encode()),)
    return EngineSettings(folder, "cpu", threads=1, public_prefixes=prefixes, **ENGINE)


def tokens_when_alone(engine, request, lora=None):
    """Return what the engine makes of a request with no model clock, no company and no cache."""
    engine.scheduler = Scheduler(engine.sized, b"", CostEstimate())
    engine.submit(Ticket(request, 0, print, lora))
    while not engine.scheduler.idle:
        engine.step()
    return [output.token for _, output in engine.take_results()]


@pytest.mark.parametrize("sensitive", [False, True])
def test_the_others_get_the_same_values_at_the_same_times(
    sensitive, settings, redis_url, monkeypatch
):
    def on_the_engine(scheduler, _costs):
        for ticket in list(engine._seqs):  # of the run before
            engine.cancel(ticket)
        engine.scheduler = scheduler
        return engine

    def submit(ticket):
        tickets.append(ticket)
        return Engine.submit(engine, ticket)

    engine, tickets = Engine(settings), []
    engine.submit = submit
    limits = AdapterLimits(5, 8, adaptable_layers(Path(settings.model_dir)))
    lora = engine.runner.load_lora(synthetic_pairs(limits))
    replica = {"executor": on_the_engine, "lora_of": lambda _: lora}
    scene = Scene(
        UNPACED | {"public_prefixes": [PREFIX]},
        {"bank": MEMBER | {"reserved_share": 0.3, "sensitive": sensitive}},
        CALLS,
        ends_s=3,
        more={"replicas": [replica], "costs": SLOW_STEPS, "model_dir": settings.model_dir},
    )
    idle, busy = (play(scene, secret, redis_url, monkeypatch) for secret in ([], BANKS))
    assert differences(idle, busy) == []
    assert busy.world.replicas["0"].executor.dummy_tokens > 100
    first, hexadecimal, _, clinics, repeated = busy.seen["calls"]
    assert [each.usage.cached_tokens for each in (first, clinics, repeated)] == [32, 32, 48]
    assert set("".join(frame.text for frame in hexadecimal.frames)) <= set("abcdef")
    on_the_engine(None, None)
    for asked, transcript in zip(CALLS + BANKS[:1], busy.seen["calls"] + busy.own, strict=False):
        key = asked["tenant"], tuple(asked["prompt"].encode())
        ticket = next(each for each in tickets if (each.request.tenant, each.request.prompt) == key)
        alone = tokens_when_alone(engine, ticket.request, ticket.lora)
        assert [token for frame in transcript.frames for token in frame.tokens] == alone
        assert len(alone) == asked["max_tokens"] and all(each.logprob for each in alone)


async def test_the_engines_thread_keeps_the_clock_and_its_feed_ends_with_it(settings):
    """Nothing here depends on the machine's speed: a stall moves times, and never a token."""

    async def tokens_of(request):
        request = replace(request, route=Route(arrival_s=time.monotonic()))
        return [output.token async for (output,) in feed.call(request)]

    def request_of(tenant, max_tokens):
        sampling, party = SamplingParams(max_tokens, seed=1, ignore_eos=True), f"tenant:{tenant}"
        prompt = tuple(STORY[:40].encode())
        return EngineRequest(
            "id", prompt, sampling, tenant, b"", party, is_reserved=tenant == "bank"
        )

    reservations, costs = [Reservation("tenant:bank", 0.3)], replace(SLOW_STEPS, step_s=0.03)
    terms = ClockTerms.of(
        reservations, costs, settings, context_tokens=1024, is_invariant=True, on_gpu=False
    )
    worker, replicas, ingresses = EngineWorker(settings), EndlessLedger(), EndlessLedger()
    clock = FrontClock(pool="", front_s=0.03, dither_s=0, sleep_until=sleep_until, count_late=print)
    expected = [output.token async for output in worker.generate(request_of("plain", 4))]
    host = await keep_model_clock(worker, terms, replicas, replicas.allowances, lambda _: True)
    link = Link(SimpleNamespace(host=host, has_reserved_work=False))
    feed, is_open = Feed(link, ingresses, lambda: clock), asyncio.Event()
    feeding = asyncio.create_task(feed.run(ingresses.allowances, is_open.set))
    filling = [asyncio.create_task(each.keep_up()) for each in (replicas, ingresses)]
    try:
        await is_open.wait()
        asked = [tokens_of(request_of(tenant, 4)) for tenant in ("a", "bank")]
        assert await asyncio.gather(*asked) == [expected, expected]
        unfinished = asyncio.create_task(tokens_of(request_of("a", 900)))
    finally:
        await asyncio.to_thread(worker.close)
    with pytest.raises(ReplicaError):
        await unfinished
    await feeding
    for each in filling:
        each.cancel()
