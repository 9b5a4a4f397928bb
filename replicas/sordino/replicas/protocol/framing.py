"""How an answer is cut into frames. It follows from the config and the kind of call alone."""

from typing import NamedTuple

MOST_FRAME_TOKENS = 64

_UNARY_PART = 8


class Framing(NamedTuple):
    tokens: int = 1
    is_unary: bool = False

    def size(self, before: int) -> int:
        """Of the frame that has this many tokens before it.

        Nobody sees a unary call's frames, so they double as it goes on. An answer that ends within
        one waits for the rest of it, so none grows past an eighth of the tokens before it.
        """
        size, most = self.tokens, min(before // _UNARY_PART, MOST_FRAME_TOKENS) * self.is_unary
        while 2 * size <= most:
            size *= 2
        return size

    def ends_after(self, tokens: int) -> bool:
        return tokens % self.size(tokens - 1) == 0

    def awaited(self, max_tokens: int, before: int) -> int:
        """The tokens whose time a frame waits for. A stream keeps its beat to the end."""
        return min(self.size(before), max_tokens - before) if self.is_unary else self.size(before)
