"""The pool of KV blocks: which are free, which are in use, and which wait in the prefix cache.

A cache group counts here as one tenant.
"""

import hashlib
import heapq
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from sordino.replicas.protocol.request import BLOCK_TOKENS


@dataclass(slots=True)
class _LruCache:
    """A tenant's cached blocks, least recently used first, with when each was put there."""

    guaranteed: int = 0
    blocks: OrderedDict[int, int] = field(default_factory=OrderedDict)

    def oldest(self) -> int:
        """Return when its least recently used block was put there."""
        return next(iter(self.blocks.values()))


class BlockPool:
    def __init__(
        self,
        size: int,
        secret: bytes,
        model: str,
        own: range | None = None,
        block_tokens: int = BLOCK_TOKENS,
    ) -> None:
        """Take blocks numbered up to `size`, or only the `own` ones if several pools share them."""
        own = range(size) if own is None else own
        self.size, self.block_tokens = len(own), block_tokens
        self._first_pinned = size  # pinned blocks are extra
        self._secret = secret
        self._model = self._hash(model.encode(errors="surrogateescape"))
        self._free = list(reversed(own))
        self._users: dict[int, int] = {}  # of each block in use
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._public: dict[bytes, bytes] = {}  # keys, by their parent's key and their tokens
        self._caches: dict[str, _LruCache] = {}  # only of tenants that have cached blocks
        self._owner_of: dict[int, str] = {}  # of each cached block
        self._releases = 0

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def cached(self) -> int:
        return len(self._owner_of)

    @property
    def used(self) -> int:
        return len(self._users) - self.pinned

    @property
    def pinned(self) -> int:
        return len(self._public)

    def pin(self, tokens: Sequence[int]) -> tuple[list[int], int]:
        """Make the whole blocks of a prefix everyone's, for good. Call it before any request.

        Return them, and how many at their start were pinned already. The caller computes the rest.
        """
        keys: list[bytes] = []
        before = self.pinned
        for _ in range(len(tokens) // self.block_tokens):
            content = self._next_content(keys, tokens, self._model)
            if content not in self._public:
                block, key = self._first_pinned + self.pinned, self._hash(b"public" + content)
                self._public[content], self._block_of[key], self._users[block] = key, block, 1
            keys.append(self._public[content])
        return self.match(keys), len(keys) - (self.pinned - before)

    def is_pinned(self, block: int) -> bool:
        return block >= self._first_pinned

    def extend_keys(
        self, keys: list[bytes], scope: bytes, tokens: Sequence[int], adapter: str = ""
    ) -> None:
        """Append the keys of the whole blocks of `tokens` that `keys` does not cover yet.

        With an adapter, every key differs from the model's own, those of public prefixes too.
        """
        root = self._hash(self._model + adapter.encode()) if adapter else self._model
        for _ in range(len(keys), len(tokens) // self.block_tokens):
            content = self._next_content(keys, tokens, root)
            keys.append(self._public.get(content) or self._hash(b"scoped" + content + scope))

    def match(self, keys: Iterable[bytes]) -> list[int]:
        """Return the blocks of the longest known prefix. This changes nothing."""
        blocks = []
        for key in keys:
            if key not in self._block_of:
                break
            blocks.append(self._block_of[key])
        return blocks

    def available(self, tenant: str, hits: Sequence[int] = ()) -> int:
        """Count the new blocks that `tenant` could take beside `hits`, sparing guarantees."""
        counts = {owner: len(cache.blocks) for owner, cache in self._caches.items()}
        for block in hits:
            if block in self._owner_of:
                counts[self._owner_of[block]] -= 1
        own = counts.pop(tenant, 0)
        lent = sum(max(0, n - self._caches[owner].guaranteed) for owner, n in counts.items())
        return self.free + own + lent

    def guaranteed(self) -> dict[str, int]:
        """Count, for each tenant, the cached blocks that no other may take."""
        caches = ((owner, cache) for owner, cache in self._caches.items() if cache.guaranteed)
        return {owner: min(len(cache.blocks), cache.guaranteed) for owner, cache in caches}

    def share(self, blocks: Iterable[int]) -> None:
        """Add a user to blocks that `match` found."""
        for block in blocks:
            if block in self._owner_of:
                self._uncache(block)
            self._users[block] = self._users.get(block, 0) + 1

    def allocate(self, tenant: str, count: int) -> list[int]:
        """Take blocks. Others' guarantees give way only to a count beyond `available`."""
        if count > self.free + self.cached:
            raise RuntimeError("the block pool is overdrawn")
        if count > self.free:
            self._evict(tenant, count - self.free)
        blocks = [self._free.pop() for _ in range(count)]
        self._users.update(dict.fromkeys(blocks, 1))
        return blocks

    def publish(self, block: int, key: bytes) -> int:
        """Make a full block findable. Return the block to use, which is its twin if it has one."""
        twin = self._block_of.setdefault(key, block)
        if twin == block:
            self._key_of[block] = key
        else:
            self.share([twin])
            del self._users[block]
            self._free.append(block)
        return twin

    def release(self, blocks: Sequence[int], tenant: str, guaranteed: int) -> None:
        """Take a user off these blocks. A full block that has none left goes to the cache."""
        # Tails are cached first and so leave first: a block is useless without its parents.
        for block in reversed(blocks):
            self._users[block] -= 1
            if self._users[block]:
                continue
            del self._users[block]
            if block in self._key_of:
                self._releases += 1
                cache = self._caches.setdefault(tenant, _LruCache())
                cache.guaranteed = guaranteed
                cache.blocks[block] = self._releases
                self._owner_of[block] = tenant
            else:
                self._free.append(block)

    def purge(self, tenant: str) -> list[int]:
        """Free a tenant's cached blocks, and return them. Blocks in use are left."""
        blocks = list(self._caches.get(tenant, _LruCache()).blocks)
        for block in blocks:
            self._forget(block)
        return blocks

    def _forget(self, block: int) -> None:
        self._uncache(block)
        del self._block_of[self._key_of.pop(block)]
        self._free.append(block)

    def _evict(self, tenant: str, count: int) -> None:
        """Free cached blocks: those beyond a guarantee, then the tenant's own, then any."""

        def rank(owner: str) -> tuple[int, int, str]:
            cache = self._caches[owner]
            if len(cache.blocks) > cache.guaranteed:
                return 0, cache.oldest(), owner
            return 1 if owner == tenant else 2, cache.oldest(), owner

        queue = [rank(owner) for owner in self._caches]
        heapq.heapify(queue)
        for _ in range(count):
            *_, owner = heapq.heappop(queue)
            self._forget(next(iter(self._caches[owner].blocks)))
            if owner in self._caches:
                heapq.heappush(queue, rank(owner))

    def _uncache(self, block: int) -> None:
        owner = self._owner_of.pop(block)
        del self._caches[owner].blocks[block]
        if not self._caches[owner].blocks:
            del self._caches[owner]

    def _next_content(self, keys: list[bytes], tokens: Sequence[int], root: bytes) -> bytes:
        """Return the next block's parent key and tokens, as bytes to hash.

        They are always of one length, so that nothing can be mistaken for the scope after them.
        """
        start = len(keys) * self.block_tokens
        parent = keys[-1] if keys else root
        return parent + array("q", tokens[start : start + self.block_tokens]).tobytes()

    def _hash(self, message: bytes) -> bytes:
        return hashlib.blake2b(message, key=self._secret, digest_size=32).digest()
