"""`sordino migrate`."""

import asyncio
import math
import time

from sordino.app.cli.session import ConfigOption
from sordino.app.config.loading import load_config
from sordino.app.launch.console import out, progress
from sordino.app.launch.ledger_store import any_ledger_store
from sordino.app.protocol.errors import SetupError
from sordino.metering.bound.budget import LedgerUnavailableError
from sordino.metering.directory.directory import Directory
from sordino.metering.store import Scripts, connect

_PROGRESS_EVERY_S = 1


def migrate(config: ConfigOption) -> None:
    """Index the tenants and keys that an earlier release stored. Stop that release first."""
    with any_ledger_store(load_config(config)) as url:
        try:
            total = asyncio.run(_build_indexes(url))
        except LedgerUnavailableError as error:
            raise SetupError(f"The ledger failed. Run this again to go on: {error}") from None
    out.print(f"The indexes cover all {total:,} stored tenants and keys.")


async def _build_indexes(url: str) -> int:
    shown_s = -math.inf
    async with connect(url) as redis:
        async for done, total in Directory(Scripts(redis)).build_indexes():
            if done < total and time.monotonic() >= shown_s + _PROGRESS_EVERY_S:
                progress(f"Indexed {done:,} of {total:,} tenants and keys")
                shown_s = time.monotonic()
    return total
