"""Drafts a request's next tokens from its own text: what followed the last time it ended so."""

from collections.abc import Sequence

_SUFFIX_TOKENS = (4, 3, 2)
_FIRST_HIT_RATE = 0.5
_LEARNING_RATE = 0.25


class NgramProposer:
    """One request's source of drafts. It learns its hit rate from every token, drafted or not."""

    def __init__(self, prompt: Sequence[int]) -> None:
        self.hit_rate = _FIRST_HIT_RATE
        self._text = "".join(map(chr, prompt))  # a character a token, so that `rfind` searches
        self._source: int | None = None  # where the next token is expected to be copied from

    def append(self, token: int) -> None:
        self._text += chr(token)
        if self._source is not None:
            hit = self._text[self._source] == chr(token)
            self.hit_rate += _LEARNING_RATE * (hit - self.hit_rate)
            self._source = self._source + 1 if hit else None
        if self._source is None:
            self._source = self._search()

    def propose(self, count: int) -> tuple[int, ...]:
        if self._source is None:
            return ()
        # A source that runs into the text's end is a loop, and goes round again.
        copied = self._text[self._source : self._source + count]
        return tuple(ord(copied[n % len(copied)]) for n in range(count))

    def _search(self) -> int | None:
        """Return the position after the latest earlier match of the text's end."""
        for length in _SUFFIX_TOKENS:
            if (found := self._text.rfind(self._text[-length:], 0, -1)) >= 0:
                return found + length
        return None


def verified(drafts: Sequence[int], chosen: Sequence[int | None]) -> int:
    """Count the tokens of `chosen` that stand. Each after the first assumed the draft before it."""
    right = 0
    while right < len(drafts) and drafts[right] == chosen[right]:
        right += 1
    return right + 1
