"""Gives requests their blocks, and decides who waits or is pre-empted when blocks run out.

Every request that fits in the pool finishes. A running request takes blocks only from those after
it in `_seniority`, and a waiting one only from requests beyond their share, so nobody pre-empts the
oldest. Once it is alone, guarantees give way too.
"""

from collections.abc import Container

from sordino.replicas.blocks import BlockPool, blocks_for
from sordino.replicas.job import BLOCK_TOKENS
from sordino.replicas.requests import Request


class Memory:
    def __init__(self, pool: BlockPool) -> None:
        self.pool = pool
        self.holders: dict[Request, None] = {}
        self.preemptions = 0

    def hits(self, request: Request) -> list[int]:
        """Cached blocks for all but the last token, which must be computed to give logits."""
        self.pool.extend_keys(request.keys, request.job.scope, request.tokens)
        return self.pool.match(request.keys[: (len(request.tokens) - 1) // BLOCK_TOKENS])

    def admit(self, request: Request, hits: list[int], planned: Container[Request]) -> bool:
        """Takes the blocks of the whole prompt at once, so that no two prefills can jam."""
        needed = blocks_for(len(request.tokens)) - len(hits)
        # A spare block for each running request, or admission would soon cause a pre-emption.
        while self.holders and not self._has(request, needed + len(self.holders), hits):
            victim = None if request.beyond_share else self._most_junior(planned)
            if victim is None or not victim.beyond_share:
                return False
            self._preempt(victim)
        self.pool.share(hits)
        request.blocks = hits + self.pool.allocate(request.job.owner, needed)
        request.computed = len(hits) * BLOCK_TOKENS
        if request.cached_tokens is None:
            request.cached_tokens = request.computed
        self.holders[request] = None
        return True

    def grow(self, request: Request, planned: Container[Request]) -> bool:
        """Finds room for a running request's newest token."""
        if len(request.tokens) <= len(request.blocks) * BLOCK_TOKENS:
            return True
        while len(self.holders) > 1 and not self._has(request, 1, []):
            victim = self._most_junior(planned)
            if victim is None or _seniority(victim) <= _seniority(request):
                return False
            self._preempt(victim)
        request.blocks += self.pool.allocate(request.job.owner, 1)
        return True

    def room_for_guesses(self, request: Request, count: int) -> int:
        """How many fit after its tokens. Guesses pre-empt nobody, and leave everyone a spare."""
        lacking = blocks_for(len(request.tokens) + count) - len(request.blocks)
        if lacking > 0 and self._has(request, lacking + len(self.holders), []):
            request.blocks += self.pool.allocate(request.job.owner, lacking)
        return min(count, len(request.blocks) * BLOCK_TOKENS - len(request.tokens))

    def advance(self, request: Request, tokens: int) -> None:
        """Counts tokens as computed, and offers the blocks that they fill to the cache."""
        full_before = request.computed // BLOCK_TOKENS
        request.computed += tokens
        for index in range(full_before, request.computed // BLOCK_TOKENS):
            self.pool.extend_keys(request.keys, request.job.scope, request.tokens)
            request.blocks[index] = self.pool.publish(request.blocks[index], request.keys[index])

    def release(self, request: Request) -> None:
        self.pool.release(request.blocks, request.job.owner, request.job.guaranteed_blocks)
        request.blocks = []
        request.computed = 0
        self.holders.pop(request, None)

    def _has(self, request: Request, count: int, hits: list[int]) -> bool:
        return self.pool.free >= count or self.pool.available(request.job.owner, hits) >= count

    def _most_junior(self, planned: Container[Request]) -> Request | None:
        return max((r for r in self.holders if r not in planned), key=_seniority, default=None)

    def _preempt(self, victim: Request) -> None:
        victim.charged_tokens = victim.pending  # what it must compute again is charged again
        self.release(victim)
        self.preemptions += 1


def _seniority(request: Request) -> tuple[bool, int]:
    return request.beyond_share, request.arrival
