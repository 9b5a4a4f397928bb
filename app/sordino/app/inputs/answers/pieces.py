"""What a reader makes of an answer's text."""

from collections import deque
from typing import Literal, NamedTuple, Protocol

BROKEN_MARK = "BROKEN CALL: "  # in a broken call's arguments, before the text that was not read
NAMELESS = "broken_call"  # the name of a call whose own name cannot be read

# How an answer ended. `cut` is by a limit. A `stop` that is `unsure` may be a stop string's.
Ending = Literal["stop", "unsure", "cut"]


class Piece(NamedTuple):
    """A call is its `name` and its `arguments`. A damaged one goes on with `broken` pieces."""

    kind: Literal["reasoning", "content", "name", "arguments", "broken"]
    text: str


class ThoughtTokens:
    """Counts the tokens that hold some of a thought's text, however late that text is given out."""

    def __init__(self) -> None:
        self.count = 0
        self._waiting: deque[tuple[int, int, int]] = deque()  # start, end and number of tokens
        self._length = self._without_text = 0

    def add_token(self, characters: int) -> None:
        """Note a token. One with no text is part of a character, and goes with the next."""
        self._without_text += 1
        if characters:
            self._waiting.append((self._length, self._length + characters, self._without_text))
            self._length, self._without_text = self._length + characters, 0

    def add_thought(self, start: int, end: int) -> None:
        """Note that the answer's characters from `start` up to `end` are a thought's."""
        while self._waiting and self._waiting[0][0] < end:
            _, token_end, tokens = self._waiting.popleft()
            if token_end > start:
                self.count += tokens


class PieceReader(Protocol):
    thought_tokens: ThoughtTokens

    @property
    def unparsed(self) -> int:
        """Count the tokens that it keeps, to parse all at once."""

    def feed(self, text: str) -> list[Piece]:
        """Read one token's text, in which control tokens are marks."""

    def finish(self, ending: Ending) -> list[Piece]:
        """Read all that was held back."""


class PlainReader:
    """For a raw prompt, whose answer is all content."""

    unparsed = 0

    def __init__(self) -> None:
        self.thought_tokens = ThoughtTokens()

    def feed(self, text: str) -> list[Piece]:
        return [Piece("content", text)]

    def finish(self, ending: Ending) -> list[Piece]:
        return []
