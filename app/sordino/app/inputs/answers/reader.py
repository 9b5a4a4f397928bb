"""Splits an answer's text into reasoning, content and calls, a token at a time."""

from collections.abc import Callable, Iterator, Mapping
from typing import Literal, NamedTuple

import regex

from sordino.app.inputs.answers.arguments import ArgumentSyntax, Brackets, Schema
from sordino.app.inputs.answers.formats import USUAL_THINKING, AnswerFormat, CallFormat, Thinking
from sordino.app.inputs.answers.marks import Marks, atoms, is_markup, visible

_SPACE, _NAME = r"\s{0,8}", r"(?P<name>[\w.-]{1,64})"
_END_CHARACTERS = 100  # more than the end of a call has


class Piece(NamedTuple):
    kind: Literal["reasoning", "content", "name", "arguments"]
    text: str


class Syntax:
    """A format's patterns. They hold nothing of a request, since compiled ones are cached."""

    def __init__(self, form: AnswerFormat, marks: Marks) -> None:
        self.form, self.marks = form, marks
        usual = [Thinking(*map(marks.marked, each)) for each in USUAL_THINKING]
        self.thinkings = list(dict.fromkeys(filter(None, [form.thinking, *usual])))
        self.opens = [regex.compile(_SPACE + marks.pattern(each.open)) for each in self.thinkings]
        self.closes = [regex.compile(_SPACE + marks.pattern(each.close)) for each in self.thinkings]
        # Plain words that the template puts before any text, such as functionary's "all".
        lead = form.around_text[0]
        is_plain = lead and not any(map(is_markup, atoms(lead)))
        self.lead = regex.compile(rf"{_SPACE}{marks.pattern(lead)}(?=\W)") if is_plain else None
        filler = [marks.pattern(each) for each in form.filler]
        # gpt-oss also writes these, and a call's channel before its name, unlike its template.
        channel, message = (
            marks.pattern(marks.marked(f"<|{each}|>")) for each in ("channel", "message")
        )
        is_harmony = "<|channel|>" in marks.spelled(form.around_text[0])
        if is_harmony:
            filler += [
                marks.pattern(form.reopen),
                rf"{channel}(?:commentary|final)(?! to=)[^\n]{{0,30}}?{message}",
            ]
        self.in_text = self.in_text_or_call = self._any_of(filler)
        if calls := form.calls:
            self.arguments = calls.pairs and ArgumentSyntax(calls, calls.pairs, marks)
            heads = [self._head(marks.pattern(calls.first), calls)]
            if is_harmony:
                to = rf"(?:{channel}\w{{1,12}})? to=functions\.{_NAME}(?![\w.-])"
                heads.append(rf"{to}[^{{]{{0,60}}?{message}{_SPACE}(?P<next>\{{)")
            self.head = regex.compile(_SPACE + f"(?:{'|'.join(heads)})")
            self.in_text_or_call = self._any_of(filler + heads * (not calls.is_bare))
            end = self.arguments.end if self.arguments else ""
            between = calls.between or f"{calls.last} {calls.first}"
            self.next_head = regex.compile(
                _SPACE
                + self._head(
                    marks.pattern(between.removeprefix(end)).replace(_SPACE, r"[\s;]{0,8}"), calls
                )
            )
            self.last = regex.compile(
                _SPACE + marks.pattern(last := calls.last.removeprefix(end).rstrip())
            )
            steps = [f"(?:{marks.pattern(each)}" for each in atoms(last)]
            self.part_of_last = regex.compile(
                f"(?:{self.last.pattern}|{''.join(steps)}{')?' * len(steps)})"
            )

    def _head(self, before: str, calls: CallFormat) -> str:
        following = r"[^\w.-]" if calls.pairs else r"\{"
        middle = self.marks.pattern(calls.middle) + _SPACE * (not calls.pairs)
        return f"{before}{_NAME}{middle}(?P<next>{following})"

    def _any_of(self, patterns: list[str]) -> "regex.Pattern[str] | None":
        return regex.compile(f"{_SPACE}(?:{'|'.join(patterns)})") if patterns else None

    def open_at_end(self, prompt_end: str) -> Thinking | None:
        return next((t for t in self.thinkings if prompt_end.rstrip().endswith(t.open)), None)


class Reader:
    """Each state takes what it can of `_text`, and says whether the next may go on."""

    def __init__(
        self, syntax: Syntax, tools: Mapping[str, Schema], prompt_end: str = "", prefill: str = ""
    ) -> None:
        """`prefill` is the start of the answer that Sordino has put at the prompt's end."""
        self._syntax, self._tools = syntax, tools
        self._text, self._unsaid, self._is_last = prefill, len(prefill), False
        self._pieces: list[Piece] = []
        self._written: list[str] = []  # of arguments that are parsed only when whole
        self._after_markup, self._has_content = False, False
        self._state: Callable[[], bool] = self._start
        if thinking := syntax.open_at_end(prompt_end):
            self._think(syntax.thinkings.index(thinking))

    @property
    def unparsed(self) -> int:
        return len(self._written)

    def feed(self, text: str, is_last: bool = False) -> Iterator[Piece]:
        self._text, self._is_last = self._text + text, is_last
        while self._state():
            pass
        pieces, self._pieces = self._pieces, []
        return iter(pieces)

    def _start(self) -> bool:
        found = [each.match(self._text, partial=not self._is_last) for each in self._syntax.opens]
        for index, match in enumerate(found):
            if match and not match.partial:
                self._take(match.end())
                return self._think(index)
        self._state = self._start if any(found) else self._lead
        return not any(found)

    def _lead(self) -> bool:
        lead = self._syntax.lead
        if match := lead and lead.match(self._text, partial=not self._is_last):
            if match.partial:
                return False
            self._take(match.end())
            self._after_markup = True
        self._state = self._content
        return True

    def _think(self, index: int) -> bool:
        self._close, self._after_markup, self._state = (
            self._syntax.closes[index],
            True,
            self._reasoning,
        )
        return True

    def _reasoning(self) -> bool:
        if not self._up_to(self._close, "reasoning"):
            return False
        self._state = self._lead
        return True

    def _content(self) -> bool:
        syntax, calls = self._syntax, self._syntax.form.calls if self._tools else None
        if calls and calls.is_bare and not self._has_content:
            self._text = visible(self._text)
            if (head := syntax.head.match(self._text, partial=not self._is_last)) and head.partial:
                return False
            if head and head["name"] in self._tools:
                return self._begin_call(head)
        match = self._up_to(syntax.in_text_or_call if calls else syntax.in_text, "content")
        if match and match.groupdict().get("name"):
            self._text = match["next"] + self._text
            return self._begin_call(match, is_taken=True)
        return bool(match)

    def _begin_call(self, head: "regex.Match[str]", is_taken: bool = False) -> bool:
        if not is_taken:
            self._take(head.start("next"))
        self._pieces.append(Piece("name", name := head["name"]))
        self._parameters, self._written, self._state = (
            self._tools.get(name, {}),
            list[str](),
            self._arguments,
        )
        self._brackets = Brackets("()", "\"'") if self._syntax.arguments else Brackets("{}", '"')
        return True

    def _arguments(self) -> bool:
        own = self._syntax.arguments
        if own and own.end != ")":
            match = own.end_pattern.search(self._text)
            end = match.start() if match else None
            self._written.append(
                self._take(max(0, len(self._text) - _END_CHARACTERS) if end is None else end)
            )
            self._take(len(match[0]) if match else 0)
        else:
            end = self._brackets.end_in(self._text)
            self._written.append(self._take(len(self._text) if end is None else end))
        if not own:
            self._pieces.append(Piece("arguments", visible(self._written.pop())))
        elif end is not None:
            self._pieces.append(
                Piece("arguments", own.as_json("".join(self._written), self._parameters))
            )
        elif self._is_last:  # it was cut short, and must not pass for a call with no arguments
            self._pieces.append(
                Piece("arguments", "{" + visible("".join(self._written) + self._text))
            )
        if end is not None:
            self._written, self._state = [], self._after_call
        return end is not None

    def _after_call(self) -> bool:
        syntax, partial = self._syntax, not self._is_last
        head, last = (
            each.match(self._text, partial=partial) for each in (syntax.next_head, syntax.last)
        )
        if head and not head.partial:
            return self._begin_call(head)
        if head or (last and last.partial):
            return False
        rest = syntax.part_of_last.match(self._text)
        self._take(rest.end() if rest else 0)
        self._after_markup, self._state = True, self._content
        return True

    def _up_to(
        self, pattern: "regex.Pattern[str] | None", kind: Literal["reasoning", "content"]
    ) -> "regex.Match[str] | None":
        """Gives out the text before the pattern, and holds back what may turn out to be it."""
        match = pattern.search(self._text, partial=not self._is_last) if pattern else None
        if pattern and match and not (match.partial or self._is_last):
            # The library prefers a whole match to an earlier one that is still growing.
            earlier = (pattern.match(self._text, at, partial=True) for at in range(match.start()))
            match = next(filter(None, earlier), match)
        unsaid = self._unsaid
        text = visible(self._take(match.start() if match else len(self._text))[unsaid:])
        if text := text.lstrip() if self._after_markup else text:
            self._pieces.append(Piece(kind, text))
            self._after_markup, self._has_content = (
                False,
                kind == "content" and (self._has_content or not text.isspace()),
            )
        if not match or match.partial:
            return None
        self._take(len(match[0]))
        self._after_markup = True
        return match

    def _take(self, count: int) -> str:
        taken, self._text, self._unsaid = (
            self._text[:count],
            self._text[count:],
            max(0, self._unsaid - count),
        )
        return taken
