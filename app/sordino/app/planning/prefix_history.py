"""A stand-in for what the ledger keeps of one tenant's prefixes, and of its early looks."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from itertools import takewhile

from sordino.metering.bound.budget import History, PromptWork
from sordino.metering.bound.look import EARLY_MICROBITS, MICROBITS_PER_BIT

# As in holds.lua, which counts a chance in millionths.
_CERTAIN_PPM, _FIRST_MISS_PPM, _MOST_LOOKS = 1_000_000, 250_000, 64
_LEAST_PPM = math.ceil(_CERTAIN_PPM * 2 ** (-EARLY_MICROBITS / MICROBITS_PER_BIT))

_Blocks = OrderedDict[str, float]  # when each digest expires, from the oldest


class PrefixHistory:
    """The prefixes that a tenant may expect to find cached, and how often it was wrong."""

    def __init__(self) -> None:
        self._known: _Blocks = OrderedDict()
        self._guaranteed: _Blocks = OrderedDict()  # the newest of those
        self._looks, self._miss_ppm = 1, _FIRST_MISS_PPM

    @property
    def miss_chance(self) -> float:
        """What prices the tenant's next early look."""
        return max(_LEAST_PPM, min(self._miss_ppm, _CERTAIN_PPM - _LEAST_PPM)) / _CERTAIN_PPM

    def tokens_of(self, prompt: PromptWork, now_s: float) -> tuple[int, int]:
        """Count a prompt's tokens that a guarantee backs, and all that are in the history."""

        def tokens_in(blocks: _Blocks) -> int:
            found = takewhile(lambda digest: blocks.get(digest, 0) > now_s, prompt.block_digests)
            return len(list(found)) * prompt.block_tokens

        return tokens_in(self._guaranteed), tokens_in(self._known)

    def add(self, history: History, guaranteed_blocks: int, now_s: float) -> None:
        """Remember the blocks of a request that has ended."""
        expires_s = now_s + history.lifetime_s
        _renew(self._known, history.block_digests, expires_s, history.max_blocks)
        _renew(self._guaranteed, history.block_digests, expires_s, guaranteed_blocks)

    def note_look(self, was_early: bool) -> None:
        self._looks = min(self._looks + 1, _MOST_LOOKS)
        self._miss_ppm += ((0 if was_early else _CERTAIN_PPM) - self._miss_ppm) // self._looks


def _renew(blocks: _Blocks, digests: Sequence[str], expires_s: float, most: int) -> None:
    """Make these the newest blocks, and keep only `most`. Later ones leave before their parents."""
    for digest in reversed(digests[:most]):
        blocks[digest] = expires_s
        blocks.move_to_end(digest)
    while len(blocks) > most:
        blocks.popitem(last=False)
