"""The check of invariance, on a server whose sampling changes in a step of more than 64 rows."""

import asyncio
import random

import pytest

from sordino.replicas.backends.upstream import checks
from sordino.replicas.backends.upstream.server import StalledError
from tests.replicas.backends.modelled import ModelledServer, backend_on
from tests.virtual_clock import run


class SwitchingServer(ModelledServer):
    """Above 64 rows, one in `1 / chance` of the tokens that `top_p` cuts is another.

    Calls reach it one after another, so short ones would never all meet.
    """

    def __init__(self, chance, slots=1000, world=0):
        super().__init__()
        self.chance, self.world, self.rows, self.most_rows = chance, world, 0, 0
        self._door, self._slots = asyncio.Lock(), asyncio.Semaphore(slots)

    async def events(self, prompt, sampling, salt, _adapter):
        async with self._door:
            await asyncio.sleep(0.01)
        try:
            await asyncio.wait_for(self._slots.acquire(), 10)
        except TimeoutError:
            raise StalledError from None
        self.rows += 1
        self.most_rows = max(self.most_rows, self.rows)
        draws = random.Random(hash((self.world, prompt, sampling.seed)))
        try:
            for _ in range(sampling.max_tokens):
                await asyncio.sleep(0.01)
                changes = draws.random() < self.chance and sampling.top_p < 1 and self.rows > 64
                # A token that ties with another has the same logprob.
                choice = {"text": "gh"[changes], "logprobs": {"token_logprobs": [-1]}}
                yield {"choices": [choice]}
        finally:
            self.rows -= 1
            self._slots.release()


@pytest.fixture
def checked(tmp_path, monkeypatch):
    async def checked(max_rows, chance, **traits):
        server = SwitchingServer(chance, **traits)
        backend = backend_on(server, tmp_path, monkeypatch, max_rows)
        fingerprint = await checks.invariant_fingerprint(backend._calls)
        assert server.rows == 0
        return fingerprint, server.most_rows

    return lambda *args, **traits: run(checked(*args, **traits))


@pytest.mark.parametrize("max_rows", [65, 80, 256])
@pytest.mark.slow
def test_a_rare_change_is_found_within_the_servers_rows(checked, max_rows):
    fingerprint, most_rows = checked(max_rows, chance=0.005)
    assert not fingerprint
    assert 64 < most_rows <= max_rows


@pytest.mark.slow
def test_it_is_found_wherever_it_falls(checked):
    assert not any(checked(256, chance=0.005, world=world)[0] for world in range(10))


def test_a_server_that_never_switches_keeps_its_fingerprint(checked, caplog):
    small, _ = checked(64, chance=1)
    large, most_rows = checked(256, chance=0)
    assert small == large != ""
    assert most_rows > 64
    assert not caplog.text


@pytest.mark.parametrize("slots", [8, 64])
def test_a_server_with_fewer_rows_than_the_config_says_still_starts(checked, slots, caplog):
    assert checked(256, chance=1, slots=slots)[0]
    assert "Set engine.max_rows" in caplog.text
