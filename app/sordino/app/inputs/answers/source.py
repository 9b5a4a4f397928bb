"""An answer's text as it arrives, for readers that are written as generators.

A reader yields when it needs more text. So it reads like a parser that has all of the text, and
what it finds cannot depend on how the text was cut.
"""

from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

import regex

from sordino.app.inputs.answers.marks import Marks
from sordino.app.inputs.answers.pieces import Ending

_T = TypeVar("_T")
Waiting: TypeAlias = Generator[None, None, _T]
Pattern: TypeAlias = regex.Pattern[str]
Match: TypeAlias = regex.Match[str]


class Source:
    """Holds what is not yet read, and one character before it. A yield makes places stale."""

    def __init__(self, marks: Marks, prefill: str = "") -> None:
        self._marks = marks
        self.text, self.at = "\n" + prefill, 1
        self._dropped = -len(self.text)  # so that the model's own text starts at place 0
        self._kept: list[str] | None = None
        self.ending: Ending | None = None
        self.is_whole = False  # it has all the rest, with control tokens spelled out

    @property
    def kept_tokens(self) -> int:
        return len(self._kept or ())

    @property
    def place(self) -> int:
        """Return how many of the answer's characters have been read."""
        return self._dropped + self.at

    def add(self, text: str) -> None:
        if self._kept is None:
            self._replace_rest(self.text[self.at :] + text)
        else:
            self._kept.append(text)

    def set_whole(self, text: str) -> None:
        """Make `text` all that is left to read."""
        self._replace_rest(self._marks.spelled(text))
        self._kept, self.is_whole = None, True

    def wait_for_end(self) -> Waiting[None]:
        if self.is_whole:
            return
        kept: list[str] = []
        self._kept = kept
        while not self.ending:
            yield
        self.set_whole(self.text[self.at :] + "".join(kept))

    def take(self, end: int) -> str:
        taken, self.at = self.text[self.at : end], end
        return taken

    def match(self, pattern: Pattern) -> Waiting[Match | None]:
        """Return the pattern's match here, as soon as the text decides it. It reads nothing."""
        while found := pattern.match(self.text, self.at, partial=not self.ending):
            if not found.partial:
                break
            yield
        return found

    def skip(self, pattern: Pattern) -> Waiting[Match | None]:
        """Read past the pattern, if it matches here."""
        if found := (yield from self.match(pattern)):
            self.at = found.end()
        return found

    def up_to(self, pattern: Pattern | None, sink: Callable[[str], None]) -> Waiting[Match | None]:
        """Give `sink` the text before the pattern, and return its match, or None at the end."""
        while True:
            found = self._search(pattern) if pattern else None
            sink(self.take(found.start() if found else len(self.text)))
            if found and not found.partial:
                return found
            if self.ending:
                return None
            yield

    def _search(self, pattern: Pattern) -> Match | None:
        found = pattern.search(self.text, self.at, partial=not self.ending)
        if not found or found.partial or self.ending:
            return found
        # The library prefers a whole match to an earlier one that is still growing.
        places = range(self.at, found.start())
        earlier = (pattern.match(self.text, at, partial=True) for at in places)
        return next(filter(None, earlier), found)

    def _replace_rest(self, rest: str) -> None:
        self._dropped += self.at - 1
        self.text, self.at = self.text[self.at - 1] + rest, 1
