"""Finds where a chat's answer starts, after any thoughts and the markup round them."""

from sordino.replicas.protocol.thoughts import Thoughts

_MOST_LEADING_SPACES = 8  # before the first mark. The front's reader allows as many


class AnswerStart:
    """Follows the model's text up to the answer's first character."""

    def __init__(self, thoughts: Thoughts) -> None:
        self._closes = dict.fromkeys(thoughts.filler, "") | dict(thoughts.marks)
        self._awaited_close = thoughts.awaited_close
        self._has_seen_markup = bool(thoughts.awaited_close)
        self._recent = ""  # the end of a thought, or what may become a mark
        self.is_found = False

    def take(self, text: str) -> int:
        """Read more, and return how many of the latest characters are, or may be, the answer's.

        They can include characters of earlier calls, which looked like the start of a mark.
        """
        for at, character in enumerate(text):
            self._recent += character
            if self._awaited_close:
                self._look_for_close()
            else:
                self._look_for_mark()
            if self.is_found:
                return len(self._recent) + len(text) - at - 1
        return 0 if self._awaited_close else len(self._recent)

    def _look_for_close(self) -> None:
        self._recent = self._recent[-len(self._awaited_close) :]
        if self._recent == self._awaited_close:
            self._recent = self._awaited_close = ""

    def _look_for_mark(self) -> None:
        begun = self._recent.lstrip()
        if self._has_seen_markup:  # the white space after markup belongs to it
            self._recent = begun
        if len(self._recent) - len(begun) > _MOST_LEADING_SPACES:
            self.is_found = True
        elif begun in self._closes:
            self._recent, self._awaited_close = "", self._closes[begun]
            self._has_seen_markup = True
        elif not any(mark.startswith(begun) for mark in self._closes):
            self.is_found = True
