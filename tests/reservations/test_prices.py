"""What the model clock charges a row for its way of sampling."""

import pytest

from sordino.replicas.protocol.settings import EngineSettings
from sordino.replicas.reservations.slices import SlicedScheduler
from sordino.replicas.reservations.terms import ClockTerms, Reservation
from sordino.replicas.scheduler.costs import StepCosts
from tests.reservations.test_floods import request_of

COSTS = StepCosts(step_s=0.01, token_s=1e-3, sample_s=2e-3, key_s=1e-6, pair_s=1e-7)


def step_s(sampling, *, on_gpu=False, vocab_size=100_000):
    settings = EngineSettings("", kv_cache_tokens=4096)
    facts = {"context_tokens": 1024, "is_invariant": True, "vocab_size": vocab_size}
    terms = ClockTerms.of([Reservation("bank", 0.1)], COSTS, settings, on_gpu=on_gpu, **facts)
    scheduler = SlicedScheduler(terms, settings, b"secret")
    scheduler.add(request_of(0, 4, 2, **sampling), 0)
    return scheduler.plan_unreserved(0, (), stretch=1, entries_s=0).duration_s


@pytest.mark.parametrize(
    ("sampling", "saved_s"),
    [({"top_k": 5}, 0), ({}, 0.00045), ({"temperature": 0}, 0.0009), ({"logprobs": 1}, -0.00165)],
)
def test_a_row_on_a_cpu_pays_only_for_the_draw_that_it_asks_for(sampling, saved_s):
    assert step_s({"top_p": 0.9}) - step_s(sampling) == pytest.approx(saved_s)


def test_a_greedy_row_never_saves_more_than_was_measured():
    saved_s = step_s({"top_p": 0.9}) - step_s({"temperature": 0}, vocab_size=10**7)
    assert saved_s == pytest.approx(COSTS.sample_s)


def test_every_draw_costs_the_same_on_a_gpu():
    assert step_s({"temperature": 0}, on_gpu=True) == step_s({"top_p": 0.9}, on_gpu=True)
