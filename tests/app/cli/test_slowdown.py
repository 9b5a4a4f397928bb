"""The slowdown of a modelled service, on a virtual clock."""

import asyncio

import pytest

from sordino.app.cli.planning.slowdown import Round
from sordino.replicas.protocol.settings import EngineSettings
from sordino.replicas.scheduler.costs import StepCosts
from tests.virtual_clock import now, run

ALONE = StepCosts(step_s=0.012, token_s=0.0012, sample_s=0.001, key_s=3e-6, pair_s=1e-6)


class Service:
    """It takes one prompt at a time, and then gives all its streams a token in each step."""

    def __init__(self, costs, pause_s=lambda step: 0):
        self.costs, self.pause_s = costs, pause_s
        self.prompts, self.streams, self.steps, self.engine = [], 0, 0, asyncio.Lock()

    async def send(self, prompt, tokens):
        self.prompts.append(tuple(prompt))
        self.streams += 1
        for made in range(tokens):
            async with self.engine:
                own_s = self.costs.chunk_s(len(prompt) + made, 1)
                own_s = own_s if made else self.costs.chunk_s(0, len(prompt))
                self.steps += 1
                shared_s = self.costs.step_s / self.streams
                await asyncio.sleep(own_s + shared_s + self.pause_s(self.steps))
        self.streams -= 1


def timed(service, alone=ALONE):
    """Return the slowdown, and the seconds that it took to find."""

    async def time():
        requests = Round.of(alone, EngineSettings(""), context_tokens=8192)
        return await requests.slowdown(service.send, vocab_size=1000), now()

    return run(time())


@pytest.mark.parametrize("factor", [0.8, 1, 1.3])
def test_it_finds_how_much_slower_the_service_is(factor):
    assert timed(Service(ALONE.times(factor)))[0] == pytest.approx(factor, rel=0.04)


def test_frequent_pauses_count_and_one_stall_does_not():
    usual, _ = timed(Service(ALONE))
    assert timed(Service(ALONE, lambda step: 0.02 * (step % 10 == 0)))[0] > 1.15 * usual
    assert timed(Service(ALONE, lambda step: 5 * (step == 3)))[0] == pytest.approx(usual)


def test_it_keeps_to_its_time_and_repeats_no_prompt():
    _, seconds = timed(service := Service(ALONE))
    assert 20 <= seconds < 24
    assert len(set(service.prompts)) == len(service.prompts)


@pytest.mark.parametrize(("factor", "rounds"), [(0.1, 9), (6, 3)])
def test_a_quick_engine_ends_early_and_a_slow_one_still_gives_a_median(factor, rounds):
    timed(service := Service(ALONE.times(factor)), ALONE.times(factor))
    assert len(service.prompts) == 8 * rounds


@pytest.mark.parametrize(("cache", "context"), [(128, 128), (512, 512), (32_768, 8)])
def test_a_small_engine_holds_a_whole_round(cache, context):
    requests = Round.of(ALONE, EngineSettings("", kv_cache_tokens=cache), context).requests
    lengths = [each.prompt_tokens + each.output_tokens for each in requests]
    assert max(lengths) <= context
    assert sum(lengths) <= cache
    assert min(each.output_tokens for each in requests) >= 1
