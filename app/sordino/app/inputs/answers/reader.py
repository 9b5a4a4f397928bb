"""Splits an answer's text into reasoning, content and calls, a token at a time."""

from dataclasses import dataclass
from typing import NamedTuple

import regex

from sordino.app.inputs.answers.calls import CallReader, Offered
from sordino.app.inputs.answers.formats import Thinking
from sordino.app.inputs.answers.marks import ANY_MARK
from sordino.app.inputs.answers.pieces import Ending, Piece, ThoughtTokens
from sordino.app.inputs.answers.source import Source, Waiting
from sordino.app.inputs.answers.syntax import Syntax

_SPACES, _MARK = regex.compile(r"\s+"), regex.compile(ANY_MARK)
_MOST_KEPT_SPACES = 16  # between two texts that markup parted
_MOST_INDENTATION = 32  # of the first line after markup


class Start(NamedTuple):
    """Where in an answer the prompt leaves off."""

    thought: Thinking | None = None  # that it ends inside
    is_mid_text: bool = False  # it ends in text that the client began


@dataclass
class _Quote:
    """A thought's text from a call on. It is held back, since that call may end the answer."""

    place: int
    parts: list[str]


class Reader:
    def __init__(self, syntax: Syntax, offered: Offered, start: Start, prefill: str = "") -> None:
        """Begin to read an answer.

        `prefill` is its start, which Sordino has put at the prompt's end.
        """
        self._syntax, self._offered = syntax, offered
        self._source = source = Source(syntax.marks, prefill)
        self._calls: CallReader | None = None
        if syntax.calls and offered.parameters:
            self._calls = CallReader(syntax.calls, syntax.marks, offered, source, self._give)
        self._pieces: list[Piece] = []
        self._quote: _Quote | None = None
        self._has_content = start.is_mid_text and not start.thought
        # The white space round the latest markup. None once text has followed it.
        self._spaces: str | None = "" if start.thought and not start.is_mid_text else None
        self._indentation = ""  # the part of that white space that is on the latest line
        self._last_calls_place: int | None = None  # of the calls that no text has yet followed
        self.thought_tokens = ThoughtTokens()
        self._steps = self._answer(start.thought)

    @property
    def unparsed(self) -> int:
        return self._source.kept_tokens + (len(self._quote.parts) if self._quote else 0)

    def feed(self, text: str) -> list[Piece]:
        self.thought_tokens.add_token(len(text))
        self._source.add(text)
        return self._go_on()

    def finish(self, ending: Ending) -> list[Piece]:
        self._source.ending = ending
        return self._go_on()

    def _go_on(self) -> list[Piece]:
        next(self._steps, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def _answer(self, begun: Thinking | None) -> Waiting[None]:
        if begun:
            yield from self._thought(begun)
        yield from self._text_and_calls()
        if self._quote and self._source.ending != "cut":
            yield from self._calls_that_end_the_thought(self._quote)
        self._release_quote()

    def _text_and_calls(self) -> Waiting[None]:
        source, syntax = self._source, self._syntax
        while True:
            yield from self._thoughts_before_the_answer()
            if (yield from self._calls_at_an_edge()):
                continue
            may_call = self._calls and self._calls.takes_more
            pattern = syntax.in_text_or_call if may_call else syntax.in_text
            if not (found := (yield from source.up_to(pattern, self._say))):
                return
            spaces = len(found[0]) - len(found[0].lstrip())
            if not may_call or found["call"] is None:
                self._pass_markup(source.take(found.end())[:spaces])
            elif not (yield from self._read_calls(found[0][:spaces])):
                yield from self._prose(spaces)

    def _prose(self, spaces: int) -> Waiting[None]:
        """Read past the start of what looked like a call and is none."""
        source, syntax = self._source, self._syntax.calls
        mention = (yield from source.match(syntax.mention)) if syntax else None
        self._say(source.take(mention.end() if mention else source.at + spaces + 1))

    def _thoughts_before_the_answer(self) -> Waiting[None]:
        if self._has_content or (self._calls and self._calls.count):
            return
        while thinking := (yield from self._opening()):
            self._pass_markup()
            yield from self._thought(thinking)
        if self._syntax.lead and (yield from self._source.skip(self._syntax.lead)):
            self._pass_markup()

    def _opening(self) -> Waiting[Thinking | None]:
        while self._spaces is not None and (spaces := (yield from self._source.skip(_SPACES))):
            self._pass_spaces(spaces[0])
        for thinking, pattern in self._syntax.opens.items():
            if (yield from self._source.skip(pattern)):
                return thinking
        return None

    def _calls_at_an_edge(self) -> Waiting[bool]:
        """Read calls that start the answer or follow markup, where less is needed to show one."""
        source, syntax = self._source, self._syntax.calls
        is_at_edge = self._spaces is not None or not self._has_content
        if not (syntax and self._calls and self._calls.takes_more and is_at_edge):
            return False
        while syntax.form.is_bare and (yield from source.skip(_MARK)):
            pass
        return bool((yield from source.match(syntax.at_edge)) and (yield from self._read_calls()))

    def _read_calls(self, spaces_before: str = "") -> Waiting[bool]:
        place = self._source.place
        if not (self._calls and (yield from self._calls.read())):
            return False
        if self._last_calls_place is None:
            self._last_calls_place = place
        self._pass_markup(spaces_before)
        return True

    def _thought(self, thinking: Thinking) -> Waiting[None]:
        """Read a thought up to and with its close."""
        source, syntax = self._source, self._syntax
        patterns = syntax.in_thought_or_call if self._calls else syntax.in_thought
        while found := (yield from source.up_to(patterns[thinking], self._think)):
            if self._calls and found["call"] is not None:
                self._release_quote()
                self._quote = quote = _Quote(source.place, [])
                found = yield from source.up_to(syntax.in_quote[thinking], quote.parts.append)
                if found and found["prose"] is not None:
                    quote.parts.append(source.take(found.end()))
                    self._release_quote()
                    continue
            if found:
                source.at = found.end()
            break
        self._pass_markup()

    def _calls_that_end_the_thought(self, quote: _Quote) -> Waiting[None]:
        """Give out as calls those at the quote's end, since no answer came after them."""
        text = self._syntax.marks.spelled("".join(quote.parts))
        trial = Reader(self._syntax, Offered(self._offered.parameters), Start())
        trial._source.set_whole(text)
        trial.finish(self._source.ending or "stop")
        if (place := trial._last_calls_place) is not None:
            quote.parts = [text[:place]]
            self._source.set_whole(text[place:])
            yield from self._text_and_calls()

    def _pass_markup(self, spaces_before: str = "") -> None:
        self._spaces = (self._spaces or "") + spaces_before
        self._indentation = ""

    def _pass_spaces(self, spaces: str) -> None:
        """Note white space that follows markup."""
        self._spaces = ((self._spaces or "") + spaces)[:_MOST_KEPT_SPACES]
        self._indentation = (self._indentation + spaces).rpartition("\n")[2][:_MOST_INDENTATION]

    def _after_markup(self, text: str) -> str:
        """Return text without the white space that follows markup.

        White space is kept where it parts two texts, or indents the first line.
        """
        if self._spaces is None:
            return text
        words = text.lstrip()
        self._pass_spaces(text[: len(text) - len(words)])
        if not words:
            return ""
        spaces, self._spaces = self._spaces, None
        if self._has_content:
            return spaces + words
        return words if self._indentation == " " else self._indentation + words

    def _say(self, marked: str) -> None:
        own = marked[max(0, len(marked) - self._source.place) :]  # and not the prefill
        if text := self._after_markup(self._syntax.shown(own)):
            self._give(Piece("content", text))
            self._has_content |= not text.isspace()
            self._last_calls_place = None

    def _think(self, marked: str) -> None:
        if text := self._after_markup(self._syntax.shown(marked)):
            self._give(Piece("reasoning", text))
            end = self._source.place
            self.thought_tokens.add_thought(max(end - len(text), end - len(marked)), end)

    def _release_quote(self) -> None:
        """Give out the held text as the reasoning that it has turned out to be."""
        quote, self._quote = self._quote, None
        if quote and (marked := "".join(quote.parts)):
            self._pieces.append(Piece("reasoning", self._syntax.shown(marked)))
            self.thought_tokens.add_thought(quote.place, quote.place + len(marked))
            if self._source.place == quote.place + len(marked):
                self._spaces = None

    def _give(self, piece: Piece) -> None:
        if piece.text:
            self._release_quote()
            self._pieces.append(piece)
