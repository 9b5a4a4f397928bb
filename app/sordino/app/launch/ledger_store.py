"""Chooses and checks the ledger's store: the operator's Redis, or the embedded one."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from sordino.app.config.schema import Config
from sordino.app.launch.console import warn
from sordino.app.launch.embedded_redis import embedded_redis, running_url
from sordino.app.launch.state_dir import InUseError
from sordino.app.protocol.errors import SetupError
from sordino.metering.bound.budget import LedgerUnavailableError
from sordino.metering.durability import (
    ForgetfulStoreError,
    check_durability,
    check_replicas_durability,
)
from sordino.metering.log.signed_log import Log
from sordino.metering.store import check_format, connect

_RESTART_TRIES = 30


@contextmanager
def ledger_store(config: Config) -> Iterator[str]:
    """Yield the URL of the operator's Redis, or of an embedded one that it starts."""
    if config.redis is None:
        with embedded_redis(config.state_dir) as url:
            _check(url, "state_dir: the ledger")
            yield url
    else:
        check_external(config.redis)
        yield config.redis


@contextmanager
def any_ledger_store(
    config: Config, accepts_loss: bool = False, only_reads: bool = False
) -> Iterator[str]:
    """Yield a ledger's URL for a command: a running server's, or else one that it starts.

    A command that `only_reads` may use a Redis that can forget, or its data would be out of reach.
    """
    with ExitStack() as stack:
        for _ in range(_RESTART_TRIES):  # the server may be starting or restarting it
            with suppress(InUseError):
                url = config.redis or running_url(config.state_dir)
                url = url or stack.enter_context(embedded_redis(config.state_dir, accepts_loss))
                break
            time.sleep(1)
        if url is None:
            raise SetupError(
                f"state_dir: a Sordino runs on {config.state_dir}, but its ledger does not answer. "
                "See ledger.log there."
            )
        what = "redis: the server" if config.redis else "state_dir: the ledger"
        _check(url, what, only_reads=only_reads)
        yield url


def last_signer(url: str) -> str | None:
    """Return which key signed the log's last record, if there is one."""

    async def ask() -> str | None:
        async with connect(url) as redis:
            return (await Log(redis).head()).signer

    return asyncio.run(ask())


def external_url(config: Config) -> str:
    if config.redis is None:
        raise SetupError(
            "redis: a cluster needs an external Redis, which all its nodes can reach. "
            "The embedded one serves only `sordino serve`."
        )
    return config.redis


def check_external(url: str) -> None:
    """Refuse a Redis that cannot be used, or that could fail over to one that cannot."""
    _check(url, "redis: the server", with_replicas=True)


def _check(url: str, what: str, with_replicas: bool = False, only_reads: bool = False) -> None:
    async def ask() -> None:
        async with connect(url) as redis:
            try:
                await check_durability(redis)
            except ForgetfulStoreError as error:
                if not only_reads:
                    raise
                warn(f"{what} can only be read: {error}.")
            if with_replicas:
                await check_replicas_durability(redis)
            await check_format(redis)

    try:
        asyncio.run(ask())
    except LedgerUnavailableError as error:
        raise SetupError(f"{what} cannot be used: {str(error).rstrip('.')}.") from None
    except TypeError:  # the library hands a URL's options to a constructor
        raise SetupError("redis: the URL has an option that is not known.") from None
