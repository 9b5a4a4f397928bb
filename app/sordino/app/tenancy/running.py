"""The config in force, which the ingress leaves in Redis for the operator's commands.

The file may have been edited since, and does not show which nodes lie on one machine.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from pydantic import TypeAdapter, ValidationError
from redis.asyncio import Redis

from sordino.app.config.schema import Pool
from sordino.app.protocol.errors import SetupError
from sordino.app.tenancy.policy import TenancySpec
from sordino.metering.presence import Heartbeats
from sordino.metering.store import KEY_PREFIX, redis_key, unavailable_on_error

_IN_FORCE = f"{KEY_PREFIX}config"
_OUTLIVES_S = 180  # an ingress that is being replaced


@dataclass(frozen=True)
class RunningConfig:
    tenancy: TenancySpec
    pools: Mapping[str, Pool]

    @cached_property
    def stored(self) -> tuple[str, bytes]:
        """The key and the JSON to store. With a pickle, Redis could run code in a command."""
        own = RunningConfig(self.tenancy, {n: _outline(each) for n, each in self.pools.items()})
        text = TypeAdapter(RunningConfig).dump_json(own, exclude_defaults=True)
        return redis_key("config", hashlib.sha256(text).hexdigest()), text

    async def publish(self, redis: Redis) -> None:
        key, text = self.stored
        with unavailable_on_error():
            if not await redis.expire(key, _OUTLIVES_S):
                await redis.set(key, text, ex=_OUTLIVES_S)
            await redis.set(_IN_FORCE, key, ex=_OUTLIVES_S)


async def running_config(redis: Redis) -> RunningConfig | None:
    """Read the config in force. Return None if the service was stopped, or is long gone."""
    if not await Heartbeats(redis).silences_s("ingress"):
        return None
    with unavailable_on_error():
        text = (key := await redis.get(_IN_FORCE)) and await redis.get(key)
    try:
        return TypeAdapter(RunningConfig).validate_json(text) if text else None
    except ValidationError:
        raise SetupError("The service runs another release of Sordino. Use its commands.") from None


def _outline(pool: Pool) -> Pool:
    """Keep only what the commands read. The rest may hold prompts, or an engine's secrets."""
    return Pool(
        pace="auto" if pool.is_paced else "none",
        shadow=pool.shadow,
        adapt_bits=pool.adapt_bits if pool.adapts else 0,
        stall_bits=pool.stall_bits,
        replicas=pool.replicas,
        upstream=pool.upstream,
    )
