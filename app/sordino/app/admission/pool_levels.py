"""What admission knows of one pool's levels, and how it uses them."""

import asyncio
import hmac
import json
import math

from sordino.app.protocol.errors import ledger_unavailable, overloaded
from sordino.metering.levels.history import LevelHistory
from sordino.replicas.protocol.request import Tier

_PATIENCE_S, _POLL_S = 1.8, 0.02


class PoolLevels:
    def __init__(self) -> None:
        self.history = LevelHistory()

    async def at(self, time_s: float) -> int:
        """It waits for the level of that very tick: an older one would show the ingress's lag."""
        for _ in range(round(_PATIENCE_S / _POLL_S)):
            if (level := self.history.at(time_s)) is not None:
                return level
            await asyncio.sleep(_POLL_S)
        raise ledger_unavailable()

    def check_not_shed(
        self, secret: bytes, tenant: str, tier: Tier, chance: float, arrival_s: float
    ) -> None:
        """A refusal follows the level and a coin, so it tells nothing that is not paid for."""
        second = math.floor(arrival_s + self.history.offset_s)
        # The coin is the same throughout a second, so that quick retries gain nothing.
        coin = hmac.digest(secret, json.dumps(["shed", tenant, tier, second]).encode(), "sha256")
        if int.from_bytes(coin[:8]) < chance * 2**64:
            raise overloaded(chance, tier)
