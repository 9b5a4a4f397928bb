"""Levels while Redis is frozen, with real feeds, scripts and schedulers on the virtual clock."""

import asyncio

import pytest

from sordino.app.inputs.tenant_executor import TenantExecutor
from sordino.metering.levels import board
from tests.app.front import at_once
from tests.reservations.store import Store
from tests.reservations.world import READY_S, Pool
from tests.virtual_clock import run

LEVELLED = {"pace": {"first_ms": 300, "prompt_token_ms": 1, "token_ms": 50}, "adapt_bits": 2048}
TENANTS = {"a": {"prompt_lanes": 8}, "bank": {"reserved_share": 0.1}}


def play(redis_url, frozen_s):
    """Returns the slips of streams that run through a freeze, and the levels at each ingress."""

    async def scene():
        store = Store(redis_url)
        pool = await Pool(LEVELLED, TENANTS, store=store, ingresses=2).ready()
        calls = [
            asyncio.create_task(
                pool.call_at(0.1 + n / 1000, 40, tenant="a", prompt=str(n) * 400, ingress=n)
            )
            for n in range(8)
        ]
        await pool.until(5)
        store.frozen_until_s = READY_S + 5 + frozen_s
        seen = await asyncio.gather(*calls)
        assert all(each.times[0] < READY_S + 5 < READY_S + 6 < each.times[-1] for each in seen)
        levels = [[each.levels.at(READY_S + n / 10) for n in range(65)] for each in pool.ingresses]
        return [each.usage.slips for each in seen], levels

    return run(scene())


@pytest.fixture(autouse=True)
def no_threads(monkeypatch):
    monkeypatch.setattr(TenantExecutor, "run", at_once)


def test_a_ledger_that_is_frozen_for_a_second_makes_no_running_stream_slip(redis_url):
    slips, (levels, other_ingresss) = play(redis_url, 1)
    assert slips == [0] * 8
    assert levels == other_ingresss
    assert None not in levels and levels[50] > 0


def test_an_ingress_with_no_cover_must_wait_for_the_ledger(redis_url, monkeypatch):
    monkeypatch.setattr(board, "LEASE_TICKS", 0)
    assert all(play(redis_url, 1)[0])
    assert not any(play(redis_url, 0)[0])
