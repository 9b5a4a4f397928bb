import asyncio
import sys
import time
from unittest.mock import patch

import pytest

from sordino.app.release.timer import ExactTimer


@pytest.mark.skipif(sys.platform != "linux", reason="timerfd is Linux's")
async def test_sleepers_wake_in_order_never_early_and_a_cancelled_one_holds_nobody_up():
    async def sleep(wait_s):
        await timer.sleep_until(started_s + wait_s)
        woken.append((wait_s, time.monotonic() - started_s >= wait_s))

    timer, woken, started_s = ExactTimer(), [], time.monotonic() + 0.01
    tasks = [asyncio.create_task(sleep(wait_s)) for wait_s in (0.03, 0.0001, 0.0203, 0.0201, -9)]
    with patch("time.monotonic", return_value=started_s - 0.01):  # until all are asleep
        await asyncio.sleep(0)
    tasks.pop(1).cancel()
    await asyncio.gather(*tasks)
    assert woken == [(-9, True), (0.0201, True), (0.0203, True), (0.03, True)]
