"""How a pool's cache is divided: into slices, and within each into its tenants' guarantees."""

import math
from collections import Counter, defaultdict

from sordino.app.config.schema import Config
from sordino.app.protocol.errors import SetupError
from sordino.replicas.protocol.request import BLOCK_TOKENS
from sordino.replicas.reservations.terms import Reservation

_UNRESERVED = ""


class CacheShares:
    def __init__(self, config: Config, pool: str) -> None:
        self.reservations, self._pool = config.reservations(pool), pool
        self._cache_tokens = config.pools[pool].engine.kv_cache_tokens
        blocks = self._cache_tokens // BLOCK_TOKENS
        # The blocks of each slice, by its party. A replica has at least as many.
        self._sizes = {each.party: each.part_of(blocks) for each in self.reservations}
        unreserved = blocks * (1 - sum(each.share for each in self.reservations))
        self._sizes[_UNRESERVED] = math.floor(round(unreserved, 6))
        asked: defaultdict[str, dict[str, int | None]] = defaultdict(dict)
        for name, tenant in config.tenants.items():
            if pool in config.pools_of(tenant, name) and config.pools[pool].task == "generate":
                party = _party_of(config.reservation_of(tenant, name))
                asked[party][name] = tenant.guaranteed_cache_tokens
        self._guaranteed: dict[str, int] = {}
        self._claimed: Counter[str] = Counter()
        for party, tokens in asked.items():
            self._guaranteed |= (own := self._divide(party, tokens))
            self._claimed[party] = sum(own.values())
        self._pooled: Counter[str | None] = Counter()
        for name, own_blocks in self._guaranteed.items():
            self._pooled[config.tenants[name].cache_group] += own_blocks

    def guaranteed_blocks(self, tenant: str) -> int:
        return self._guaranteed.get(tenant, 0)

    def share_blocks(self, tenant: str, cache_group: str | None) -> int:
        """Return a tenant's guarantee, or the sum of its cache group's."""
        return self._pooled[cache_group] if cache_group else self.guaranteed_blocks(tenant)

    def room_tokens(self, tenant: str, reservation: Reservation | None) -> int:
        """Return the most that one request may hold, beside the other tenants' guarantees."""
        party = _party_of(reservation)
        blocks = self._sizes[party] - self._claimed[party] + self.guaranteed_blocks(tenant)
        return blocks * BLOCK_TOKENS

    def _divide(self, party: str, asked: dict[str, int | None]) -> dict[str, int]:
        """Give each tenant of a slice its blocks. Those that state none split half of the rest."""
        tokens = self._sizes[party] * BLOCK_TOKENS if self.reservations else self._cache_tokens
        left = tokens - sum(each or 0 for each in asked.values())
        if left < 0:
            whose, cache = "its tenants'", "the cache"
            if party:
                whose, cache = f"{party}'s", "its reserved_share of the cache"
            raise SetupError(
                f"pools.{self._pool}.engine.kv_cache_tokens: {whose} guaranteed_cache_tokens "
                f"add up to {-left} more than {cache} holds."
            )
        default = left // 2 // max(1, sum(each is None for each in asked.values()))
        return {name: (default if n is None else n) // BLOCK_TOKENS for name, n in asked.items()}


def _party_of(reservation: Reservation | None) -> str:
    return reservation.party if reservation else _UNRESERVED
