import asyncio

from sordino.app.serving.tasks import repeating
from sordino.metering.bound.budget import LedgerUnavailableError
from tests.virtual_clock import run


def test_a_chore_logs_each_outage_of_the_ledger_once(caplog):
    failures = ["full", "full", None, "read only", "read only"]

    async def work():
        if failure := failures.pop(0):
            raise LedgerUnavailableError(failure)

    async def five_rounds():
        chore = repeating(1, work)
        await asyncio.sleep(4.5)
        chore.cancel()

    run(five_rounds())
    assert [message.split(": ")[1] for message in caplog.messages] == ["full", "read only"]
