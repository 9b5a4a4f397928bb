import asyncio
from types import SimpleNamespace

import pytest

from sordino.app.launch.local_ray import configure_ray
from sordino.metering.budget import LedgerUnavailableError
from tests.virtual_clock import now, run


def test_a_meter_that_never_answers_is_unavailable_within_two_seconds():
    configure_ray()
    from sordino.metering.client import MeterClient

    silent = SimpleNamespace(admit=SimpleNamespace(remote=lambda claim: asyncio.sleep(10**6)))

    async def ask():
        with pytest.raises(LedgerUnavailableError):
            await MeterClient(silent).admit(None)
        return now()

    assert 1 < run(ask()) < 2
