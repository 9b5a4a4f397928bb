"""Gives requests their blocks, and decides who waits or is pre-empted when blocks run out.

A running request takes blocks only from those after it in seniority, and a waiting one only from
those of a worse standing, so nobody pre-empts the first. Once it is alone, guarantees give way too.
A request that is beyond its share has no claim: it runs only while the others leave it room.
"""

from collections.abc import Container

from sordino.replicas.protocol.request import BLOCK_TOKENS, blocks_for
from sordino.replicas.scheduler.block_pool import BlockPool
from sordino.replicas.scheduler.sequence import SequenceState


class KVCacheManager:
    def __init__(self, pool: BlockPool) -> None:
        self.pool, self.block_tokens = pool, pool.block_tokens
        self.holders: dict[SequenceState, None] = {}
        self.preemptions = 0

    def hits(self, seq: SequenceState) -> list[int]:
        """Return the cached blocks of a request. Its last token must be computed, for logits."""
        self._extend_keys(seq)
        if seq.is_scoring:
            return []
        return self.pool.match(seq.keys[: (len(seq.tokens) - 1) // self.block_tokens])

    def admit(self, seq: SequenceState, hits: list[int], planned: Container[SequenceState]) -> bool:
        """Take the blocks of the whole prompt at once, so that no two prefills can jam.

        Return whether it got them. Requests in `planned` are never pre-empted for it.
        """
        needed = blocks_for(len(seq.tokens), self.block_tokens) - len(hits)
        # A spare block for each running request, or admission would soon cause a pre-emption.
        while self.holders and not self._has(seq, needed + len(self.holders), hits):
            victim = self._most_junior(planned)
            if victim is None or not seq.outranks(victim):
                return False
            self._preempt(victim)
        self.pool.share(hits)
        seq.blocks = hits + self.pool.allocate(seq.request.owner, needed)
        seq.computed = len(hits) * self.block_tokens
        if seq.cached_tokens is None:
            seq.cached_tokens = seq.computed
        self.holders[seq] = None
        return True

    def grow(self, seq: SequenceState, planned: Container[SequenceState]) -> bool:
        """Find room for a running request's newest token. Return whether there is any."""
        if len(seq.tokens) <= len(seq.blocks) * self.block_tokens:
            return True
        while len(self.holders) > 1 and not self._has(seq, 1, []):
            victim = self._most_junior(planned)
            if victim is None or victim.seniority <= seq.seniority:
                return False
            self._preempt(victim)
        seq.blocks += self.pool.allocate(seq.request.owner, 1)
        return True

    def room_for_drafts(self, seq: SequenceState, count: int) -> int:
        """Make room for up to `count` drafts, and return how many fit.

        Drafts pre-empt nobody, and leave everyone a spare block.
        """
        lacking = blocks_for(len(seq.tokens) + count, self.block_tokens) - len(seq.blocks)
        if lacking > 0 and self._has(seq, lacking + len(self.holders), []):
            seq.blocks += self.pool.allocate(seq.request.owner, lacking)
        return min(count, len(seq.blocks) * self.block_tokens - len(seq.tokens))

    def advance(self, seq: SequenceState, tokens: int) -> None:
        """Count tokens as computed, and offer the blocks that they fill to the cache."""
        full_before = seq.computed // self.block_tokens
        seq.computed += tokens
        for index in range(full_before, seq.computed // self.block_tokens):
            self._extend_keys(seq)
            seq.blocks[index] = self.pool.publish(seq.blocks[index], seq.keys[index])

    def release(self, seq: SequenceState) -> None:
        guaranteed = blocks_for(seq.request.guaranteed_blocks * BLOCK_TOKENS, self.block_tokens)
        self.pool.release(seq.blocks, seq.request.owner, guaranteed)
        seq.blocks = []
        seq.computed = 0
        self.holders.pop(seq, None)

    def _extend_keys(self, seq: SequenceState) -> None:
        adapter = seq.request.adapter
        self.pool.extend_keys(
            seq.keys, seq.request.scope, seq.tokens, adapter.id if adapter else ""
        )

    def _has(self, seq: SequenceState, count: int, hits: list[int]) -> bool:
        return self.pool.free >= count or self.pool.available(seq.request.owner, hits) >= count

    def _most_junior(self, planned: Container[SequenceState]) -> SequenceState | None:
        unplanned = (seq for seq in self.holders if seq not in planned)
        return max(unplanned, key=lambda seq: seq.seniority, default=None)

    def _preempt(self, victim: SequenceState) -> None:
        victim.charged_tokens = victim.pending  # what it must compute again is charged again
        self.release(victim)
        self.preemptions += 1
