import asyncio

import pytest

from sordino.metering.bound.budget import LedgerUnavailableError
from sordino.metering.client import MeterClient
from tests.virtual_clock import now, run


class Meters:
    def __init__(self):
        self.faults = {}

    async def running(self):
        return ["a", "b", "c"]

    async def call(self, meter, _request):
        if self.faults.get(meter) == "dead":
            raise ConnectionResetError
        if self.faults.get(meter) == "cut off":
            raise RuntimeError
        await asyncio.sleep(10**6 if meter in self.faults else 0)
        yield meter


def test_calls_keep_to_one_meter_and_move_together_when_it_dies():
    async def ask():
        client = MeterClient(meters := Meters())
        before = {await client.ping() for _ in range(20)}
        meters.faults = dict.fromkeys(before, "dead")
        return before, set(await asyncio.gather(*(client.ping() for _ in range(20))))

    before, after = run(ask())
    assert len(before) == len(after) == 1 and before != after


@pytest.mark.parametrize("fault", ["frozen", "cut off"])
def test_a_meter_that_cannot_answer_is_unavailable_within_two_seconds_and_is_then_left(fault):
    async def ask():
        client = MeterClient(meters := Meters())
        meters.faults[first := await client.ping()] = fault
        with pytest.raises(LedgerUnavailableError):
            await client.ping()
        assert await client.ping() != first
        return now()

    assert run(ask()) < 2
