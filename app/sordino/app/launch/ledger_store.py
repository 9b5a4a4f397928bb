"""Chooses and checks the ledger's store: the operator's Redis, or the embedded one."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from redis.exceptions import RedisError

from sordino.app.config.schema import Config
from sordino.app.launch.console import warn
from sordino.app.launch.embedded_redis import InUseError, embedded_redis, running_url
from sordino.app.protocol.errors import SetupError
from sordino.metering.budget import LedgerUnavailableError
from sordino.metering.log import Log
from sordino.metering.store import check_format, connect

_RESTART_TRIES = 30


@contextmanager
def ledger_store(config: Config) -> Iterator[str]:
    """Yields the URL of a server that answers."""
    if config.redis is None:
        with embedded_redis(config.state_dir) as url:
            _check(url, "state_dir: the ledger")
            yield url
    else:
        check_external(config.redis)
        yield config.redis


@contextmanager
def any_ledger_store(config: Config, accepts_loss: bool = False) -> Iterator[str]:
    """For commands that run beside a server: its embedded store if it is up, else their own."""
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
        _check(url, "redis: the server" if config.redis else "state_dir: the ledger")
        yield url


def last_signer(url: str) -> str | None:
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
    """A bucket that Redis forgets is a full one."""
    info = _check(url, "redis: the server")
    if not info.get("aof_enabled"):
        warn("Redis reports no append-only file, so its restart may refill every budget.")
    # The volatile policies evict the markers that keep a repeated call from counting twice.
    if info.get("maxmemory_policy") != "noeviction":
        warn("Redis may evict keys, which would falsify budgets. Set maxmemory-policy noeviction.")


def _check(url: str, what: str) -> dict[str, Any]:
    """Returns what the server says of itself, if it will."""

    async def ask() -> dict[str, Any]:
        async with connect(url) as redis:
            await check_format(redis)
            with suppress(RedisError):
                return dict(await redis.info())
        return {}

    try:
        return asyncio.run(ask())
    except LedgerUnavailableError as error:
        raise SetupError(f"{what} cannot be used: {str(error).rstrip('.')}.") from None
    except TypeError:  # the library hands a URL's options to a constructor
        raise SetupError("redis: the URL has an option that is not known.") from None
