import json
import random
from dataclasses import asdict

import pytest

from sordino.replicas.scheduler.costs import LEAST_NOISE, CostEstimate, StepCosts, Work, fit_costs
from tests.replicas.models import start
from tests.replicas.scheduler.traffic import COSTS

WORKS = [
    Work.of([(255, 1, True)]),
    Work.of([(255, 1, True)] * 16),
    Work.of([(0, 1, True)] * 16),
    Work.of([(1023, 1, True)] * 4),
    Work.of([(0, 128, True)]),
    Work.of([(992, 32, True)]),
]


def test_the_shorthands_agree_with_the_model():
    assert COSTS.decode_s(16, 256) == pytest.approx(COSTS.work_s(WORKS[1]))
    assert COSTS.prefill_s(128) == pytest.approx(COSTS.work_s(WORKS[4]))
    limits = (0, COSTS.chunk_s(500, 37), 99)
    assert [COSTS.tokens_within(500, limit, 256) for limit in limits] == [0, 37, 256]


def test_a_fit_recovers_the_prices():
    fitted = fit_costs(WORKS, [COSTS.work_s(work) for work in WORKS])
    assert fitted.prices() == pytest.approx(COSTS.prices())


def test_noise_never_makes_a_price_negative():
    source = random.Random(0)
    for _ in range(50):
        fitted = fit_costs(WORKS, [COSTS.work_s(w) * source.uniform(0.7, 1.3) for w in WORKS])
        assert min(fitted.prices()) > 0
        assert fitted.prefill_s(128) == pytest.approx(COSTS.prefill_s(128), rel=0.4)


def test_an_unseeded_estimate_learns_very_different_hardware():
    gpu = StepCosts(step_s=0.008, token_s=2e-5, sample_s=5e-5, key_s=1e-7, pair_s=2e-9)
    estimate = CostEstimate()
    for work in random.Random(0).choices(WORKS, k=1000):
        estimate.observe(work, gpu.work_s(work))
    for work in WORKS:
        assert estimate.costs.work_s(work) == pytest.approx(gpu.work_s(work), rel=0.25)


def test_one_stall_barely_moves_an_estimate():
    estimate = CostEstimate(COSTS)
    estimate.observe(WORKS[1], 60.0)
    assert 1 < estimate.costs.decode_s(16, 256) / COSTS.decode_s(16, 256) < 1.1


def test_an_estimate_remembers_its_worst_surprise_for_a_while():
    def observe(factor, steps=1):
        for _ in range(steps):
            estimate.observe(WORKS[1], factor * estimate.costs.work_s(WORKS[1]))
        return estimate.noise

    estimate = CostEstimate(COSTS)
    assert observe(1.3) == LEAST_NOISE
    assert observe(2.2) == pytest.approx(2.2)
    assert observe(1, steps=100) > 2
    assert observe(1, steps=5000) == pytest.approx(LEAST_NOISE, abs=0.01)
    assert observe(1000) == 3


@pytest.mark.parametrize(("cache_tokens", "load"), [(4096, (16, 256)), (64, (500, 99_999))])
@pytest.mark.slow
async def test_measure_gives_plain_floats_and_leaves_the_cache_empty(tiny, cache_tokens, load):
    with start(tiny, kv_cache_tokens=cache_tokens) as worker:
        costs = await worker.measure(*load)
        assert worker.stats().free_blocks == cache_tokens // 16
    assert StepCosts(**json.loads(json.dumps(asdict(costs)))) == costs
    assert min(costs.prices()) > 0
