"""The check of a server's cache, on the virtual clock, with and without noise."""

import itertools
import random

import pytest

from sordino.replicas.backends.upstream.server import UpstreamError
from tests.replicas.backends.modelled import ModelledServer, backend_on
from tests.virtual_clock import run

REPORTS = {"true": {}, "none": {"reports": False}, "always 0": {"hides_hits": True}}
CACHES = {
    "salted": {},
    "off": {"block": 10**6},
    "shared": {"salted": False},
    "always shared": {"salted": False, "obeys": False},
}


@pytest.fixture
def verdict(tmp_path, monkeypatch):
    def verdict(seed=0, context_tokens=16_000, **traits):
        async def check():
            vars(server := ModelledServer()).update(traits)
            backend = backend_on(server, tmp_path, monkeypatch, context_tokens=context_tokens)
            try:
                found = await backend.capabilities()
            except UpstreamError:
                return "refused", 0
            if server.block < context_tokens and not server.salted:
                assert found.prefix_cache == "shared" or (server.obeys and not server.may_cache)
            return found.prefix_cache, backend._queue.limits.block_tokens

        random.seed(seed)
        return run(check())

    return verdict


@pytest.mark.parametrize(
    ("traits", "found"),
    [
        ({}, ("salted", 16)),
        ({"block": 1056}, ("salted", 1056)),
        ({"reports": False, "call_s": 0.1}, ("salted", 0)),  # a short repeat is hardly quicker
        ({"salted": False}, ("off", 0)),
        ({"salted": False, "block": 1056}, ("off", 0)),
        ({"salted": False, "reports": False, "call_s": 0.1}, ("off", 0)),
        ({"salted": False, "hides_hits": True}, ("off", 0)),
        ({"salted": False, "obeys": False, "block": 1056}, ("refused", 0)),
        ({"salted": False, "obeys": False, "block": 1056, "reports": False}, ("refused", 0)),
        ({"block": 10**6}, ("off", 0)),
        ({"block": 10**6, "reports": False}, ("off", 0)),
    ],
)
def test_the_check_lengthens_its_prompt_until_it_can_tell(verdict, traits, found):
    assert verdict(**traits) == found


def test_a_server_of_which_nothing_can_be_told_is_refused(verdict):
    rng = random.Random(0)
    noise = {"noise_s": lambda: rng.uniform(0, 100), "reports": False}
    assert verdict(context_tokens=700, **noise) == ("refused", 0)


@pytest.mark.slow
@pytest.mark.parametrize("reports", REPORTS)
@pytest.mark.parametrize("cache", CACHES)
def test_noise_changes_no_verdict(verdict, cache, reports):
    """Each call waits about as long as a short prompt takes, and one in ten far longer."""

    def noise_s():
        return rng.expovariate(1 / 0.005) + rng.expovariate(1 / 0.1) * (rng.random() < 0.1)

    rng, traits = random.Random(0), CACHES[cache] | REPORTS[reports]
    found = {verdict(seed, 2600, noise_s=noise_s, **traits)[0] for seed in range(6)}
    assert found == {{"always shared": "refused", "shared": "off"}.get(cache, cache)}


@pytest.mark.parametrize("reports", REPORTS)
@pytest.mark.parametrize("period", [2, 3, 4])
@pytest.mark.slow
def test_noise_that_keeps_time_with_the_calls_hides_no_shared_cache(verdict, reports, period):
    """If the calls had a fixed order, it would always fall on the one with another salt."""
    for phase in range(period):
        delays_s = itertools.cycle(0.5 * (n == phase) for n in range(period))
        traits = CACHES["always shared"] | REPORTS[reports]
        assert verdict(phase, 700, noise_s=delays_s.__next__, **traits)[0] == "refused"


def test_a_shared_cache_that_loses_half_its_prompts_is_found(verdict):
    rng = random.Random(0)
    traits = CACHES["always shared"] | {"evicts": lambda: rng.random() < 0.5}
    assert {verdict(seed, 700, **traits)[0] for seed in range(20)} == {"refused"}


@pytest.mark.slow
def test_one_slow_call_never_makes_a_cache_that_is_off_look_shared(verdict):
    def noise_s():
        return rng.uniform(0, 0.001) + (rng.random() < 0.1)

    rng = random.Random(0)
    assert {verdict(seed, 700, noise_s=noise_s, **CACHES["off"])[0] for seed in range(30)} == {
        "off"
    }


def test_hits_are_passed_on_from_a_server_that_reports_them_in_larger_blocks(tmp_path, monkeypatch):
    class Rounding(ModelledServer):
        async def events(self, *args):
            async for event in super().events(*args):
                if details := event.get("usage", {}).get("prompt_tokens_details"):
                    details["cached_tokens"] -= details["cached_tokens"] % 128
                yield event

    async def found():
        backend = backend_on(Rounding(), tmp_path, monkeypatch)
        return (await backend.capabilities()).prefix_cache, backend._queue.limits.block_tokens

    assert run(found()) == ("salted", 128)
