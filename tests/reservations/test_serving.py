"""What a pool with a reservation does for its tenants."""

import asyncio

import pytest

from tests.reservations.world import Pool
from tests.virtual_clock import run

TENANTS = {"bank": {"reserved_share": 0.2}, "a": {}, "b": {}}
UNPACED = {"pace": "none"}
PACED = {"pace": {"first_ms": 1000, "prompt_token_ms": 2, "token_ms": 100}}


@pytest.mark.parametrize("pool", [UNPACED, PACED])
def test_the_others_get_the_same_whether_or_not_the_bank_is_busy(pool):
    async def play(bursts):
        world = await Pool(pool, TENANTS).ready()
        others = [
            world.call_at(n / 3, 20, tenant="ab"[n % 2], prompt="x" * 90 * n + "!")
            for n in range(6)
        ]
        banks = [world.call_at(0.1, 30, tenant="bank", prompt=f"{n}" * 200) for n in range(bursts)]
        transcripts = await asyncio.gather(*others, *banks)
        assert [each.error for each in transcripts] == [None] * len(transcripts)
        assert {each.usage.slips for each in transcripts} == {0}
        return transcripts[: len(others)]

    assert run(play(0)) == run(play(10))


def test_a_stream_goes_on_elsewhere_when_its_replica_dies():
    async def play(tenant):
        world = await Pool(UNPACED, TENANTS, replicas=[{}, {}]).ready()
        calling = asyncio.create_task(world.call_at(0, 100, tenant=tenant))
        await asyncio.sleep(1)
        (busy,) = [each for each in world.replicas.values() if each.executor._seqs]
        busy.die()
        return await calling

    for tenant in ("bank", "a"):
        assert run(play(tenant)).usage.completion_tokens == 100
