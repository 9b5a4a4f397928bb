"""Refuses a Redis that can forget: a lost charge refills a budget, and a lost revocation a key."""

import logging
from contextlib import suppress

from redis.asyncio import Redis
from redis.exceptions import ResponseError

from sordino.metering.bound.budget import LedgerUnavailableError
from sordino.metering.store import sentinel_replicas, unavailable_on_error

REQUIRED_SETTINGS = {
    "appendonly": "yes",
    "appendfsync": "always",
    "no-appendfsync-on-rewrite": "no",
    # Even the volatile policies evict the markers that keep a repeated call from counting twice.
    "maxmemory-policy": "noeviction",
}

_ON_AWS = "ElastiCache and MemoryDB cannot do that: on AWS, run Valkey yourself on an EBS volume"

_log = logging.getLogger(__name__)


class ForgetfulStoreError(LedgerUnavailableError):
    """Redis answers, but its settings do not show that it keeps every write."""


async def check_durability(redis: Redis) -> None:
    """Raise ForgetfulStoreError, saying what to change, unless the server keeps every write."""
    settings = await _read_settings(redis)
    if settings.get("cluster-enabled") == "yes":
        raise ForgetfulStoreError(
            "it runs in cluster mode, where the ledger's scripts do not work. Use a server with "
            f"`cluster-enabled no` and `appendfsync always`. {_ON_AWS}"
        )
    if not settings.keys() >= REQUIRED_SETTINGS.keys():
        raise ForgetfulStoreError(
            "it hides its settings, so nothing shows that it keeps every write. It must answer "
            f"CONFIG GET: in an ACL, add `+config|get`. {_ON_AWS}"
        )
    wrong = {name: value for name, value in REQUIRED_SETTINGS.items() if settings[name] != value}
    if wrong:
        # CONFIG SET comes first, since a restart that turns `appendonly` on can drop the data.
        commands = ", ".join(f"`CONFIG SET {name} {value}`" for name, value in wrong.items())
        raise ForgetfulStoreError(
            f"it can forget charges and revocations. Run {commands}, and then put the same in its "
            "config file"
        )


async def check_replicas_durability(redis: Redis) -> None:
    """Check each replica that Sentinel could promote, since a failover would end the service."""
    for address, replica in (await sentinel_replicas(redis)).items():
        try:
            async with replica:
                await check_durability(replica)
        except ForgetfulStoreError as error:
            raise ForgetfulStoreError(f"its replica at {address} would not do: {error}") from None
        except LedgerUnavailableError:
            continue  # one that is down is checked if it is ever promoted


class DurabilityWatch:
    """Follows a server whose settings may change, or which may fail over to another."""

    def __init__(self, redis: Redis) -> None:
        self._redis = redis
        self._fault = ""

    async def check(self) -> None:
        """Read the settings again. While the server is away, the last finding stands."""
        with suppress(LedgerUnavailableError):
            try:
                await check_durability(self._redis)
            except ForgetfulStoreError as error:
                if str(error) != self._fault:
                    _log.error("No request is admitted, since Redis cannot be used: %s.", error)
                self._fault = str(error)
            else:
                self._fault = ""

    def require(self) -> None:
        """Raise if the last check found that the server can forget."""
        if self._fault:
            raise ForgetfulStoreError(self._fault)


async def _read_settings(redis: Redis) -> dict[str, str]:
    """Return the settings that the server shows. Redis 6 takes only one name in each CONFIG GET."""
    with unavailable_on_error():
        async with redis.pipeline(transaction=False) as together:
            for name in (*REQUIRED_SETTINGS, "cluster-enabled"):
                together.config_get(name)
            answers = await together.execute(raise_on_error=False)
        if any(isinstance(answer, ResponseError) for answer in answers):
            await redis.ping()  # raises if it refuses every command, as during a long script
    shown = (answer for answer in answers if isinstance(answer, dict))
    return {name: value for answer in shown for name, value in answer.items()}
