"""Who holds another server's rows and cache."""

from collections import defaultdict
from collections.abc import Iterable

from sordino.replicas.scheduler.sequence import SequenceState

# Pre-emption wastes the server's work, so room is kept for newcomers: a party may hold this many
# times what is free. Alone, that is four fifths of the server. All flex work may hold half.
_HELD_FOR_FREE, _FLEX_HELD_FOR_FREE = 4, 1


class ServerRoom:
    """A count of the rows and cache tokens that these holders take, in all and by party."""

    def __init__(
        self,
        max_rows: int,
        cache_tokens: float,
        answer_tokens: float,
        holders: Iterable[SequenceState],
    ) -> None:
        self._max_rows, self._cache_tokens = max_rows, cache_tokens
        self._answer_tokens = int(answer_tokens)
        self.holders: list[SequenceState] = []
        self.tokens = 0
        self._rows: defaultdict[object, int] = defaultdict(int)
        self._tokens: defaultdict[object, int] = defaultdict(int)
        for seq in holders:
            self.take(seq)

    def take(self, seq: SequenceState) -> None:
        self.holders.append(seq)
        self._count(seq, 1)

    def give_back(self, seq: SequenceState) -> None:
        self.holders.remove(seq)
        self._count(seq, -1)

    def fits(self, seq: SequenceState) -> bool:
        has_cache = self.tokens + self._size(seq) <= self._cache_tokens
        return not self.holders or (has_cache and len(self.holders) < self._max_rows)

    def leaves_room_for_newcomers(self, seq: SequenceState) -> bool:
        """Say whether this request's party holds little enough to be given more."""
        times = _FLEX_HELD_FOR_FREE if seq.is_flex else _HELD_FOR_FREE * seq.party.weight
        free_rows = self._max_rows - len(self.holders)
        free_tokens = self._cache_tokens - self.tokens
        rows, tokens = self._rows[_sharer(seq)], self._tokens[_sharer(seq)]
        return not rows or (rows < times * free_rows and tokens < times * free_tokens)

    def part_of(self, seq: SequenceState) -> float:
        """Return a request's part of the rows or of the cache, whichever is more."""
        return max(1 / self._max_rows, self._size(seq) / self._cache_tokens)

    def _count(self, seq: SequenceState, rows: int) -> None:
        sharer, tokens = _sharer(seq), rows * self._size(seq)
        self.tokens += tokens
        self._rows[sharer] += rows
        self._tokens[sharer] += tokens

    def _size(self, seq: SequenceState) -> int:
        """Return the tokens that a request will hold, if a typical answer is ahead of it."""
        left = seq.request.sampling.max_tokens - seq.generated
        return len(seq.tokens) + min(left, self._answer_tokens)


def _sharer(seq: SequenceState) -> object:
    """Return whose holdings a request counts towards. All flex work counts as one."""
    return "flex" if seq.is_flex else seq.party
