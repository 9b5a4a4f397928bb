"""Reads arguments that stand between tags, such as `<parameter=city>Oslo</parameter>`.

Tags quote nothing. So a value may hold markup only where no damaged call would look the same.
"""

import json
import re
from typing import Any

from sordino.app.inputs.answers.formats import KeyValues
from sordino.app.inputs.answers.literals import Number, UnreadableError, whole_value
from sordino.app.inputs.answers.marks import Marks, tags_in
from sordino.app.inputs.answers.parameter_kinds import Kinds, ParameterKinds, kind_of


class TaggedArguments:
    def __init__(self, pairs: KeyValues, last: str, marks: Marks) -> None:
        """Compile the patterns of a format's pairs.

        `last` is the markup after a turn's last call.
        """
        start = self._start_pattern(pairs, marks)
        join = marks.pattern(pairs.join.strip())
        close = marks.any_of(dict.fromkeys([pairs.string[1].strip(), pairs.other[1].strip()]))
        ends = tags_in(last) or [last.strip()]
        end = marks.any_of(ends)
        key = r'[^<>\n"]{1,200}?' if '"' in pairs.string[0] else r"[^<>\n]{1,200}?"
        self._has_own_lines = pairs.string[0].endswith("\n") and pairs.string[1].startswith("\n")
        self._tells_strings = pairs.string[0] != pairs.other[0]
        self._first = re.compile(rf"\s*+{marks.pattern(pairs.first.strip())}(?P<key>{key}){start}")
        self._next = re.compile(rf"\s*+{join}(?P<key>{key}){start}")
        self._no_pairs = re.compile(rf"\s*+{marks.pattern(pairs.none.strip())}\s*+{end}")
        self._end = re.compile(rf"\s*+{end}")
        self._own_end = re.compile(marks.pattern(ends[0]))
        line_break = "\n?" if pairs.string[1].startswith("\n") else ""
        self._close = re.compile(rf"{line_break}{close}(?=\s*+(?:{join}|{end}))")
        self.any_tag = re.compile(_traces_of_tags(pairs, marks))
        # In a value that has its own lines, a tag in the midst of a line is the value's own.
        self._tag_that_counts = re.compile(
            rf"^{self.any_tag.pattern}|{join}{key}{marks.pattern(pairs.string[0].strip())}$",
            re.MULTILINE,
        )
        self._close_or_tag_on_own_line = re.compile(
            rf"(?P<close>\n{close}(?=\s*+(?:{join}|{end})))|{self._tag_that_counts.pattern}",
            re.MULTILINE,
        )
        self._unclosed = re.compile(rf"([^<>\n]*[^<>\s])\n{marks.pattern(last.strip())}\s*\Z")

    @staticmethod
    def _start_pattern(pairs: KeyValues, marks: Marks) -> str:
        """Match what is between a key and its value. Only one line break belongs to the markup."""
        string, other = (marks.pattern(each[0].rstrip()) for each in (pairs.string, pairs.other))
        line_break = "\n?" if pairs.string[0].endswith("\n") else ""
        return f"(?:(?P<string>{string})|{other})(?P<line_break>{line_break})"

    def read(
        self, text: str, at: int, kinds: ParameterKinds, is_finished: bool
    ) -> tuple[dict[str, Any], int]:
        """Read from after a call's name, and return its arguments and the place after its end.

        `is_finished` says that the model itself ended the answer where `text` ends.
        """
        arguments: dict[str, Any] = {}
        start = at
        while pair := (self._next if arguments else self._first).match(text, at):
            if not (key := pair["key"].strip()) or key in arguments:
                raise UnreadableError
            written, at = self._value(text, pair, is_finished)
            allowed = kinds.allowed(key, written)
            if self._tells_strings:
                arguments[key] = as_told(written, allowed, is_string=pair["string"] is not None)
            else:
                arguments[key] = typed(written, allowed)
        if not (end := (self._end if arguments else self._no_pairs).match(text, at)):
            raise UnreadableError
        if not self._own_end.search(end[0]) and self._own_end.search(text, start, at):
            raise UnreadableError  # the call's end tag is not missing, but out of its place
        return arguments, end.end()

    def _value(self, text: str, pair: re.Match[str], is_finished: bool) -> tuple[str, int]:
        """Return a value's text, and the place after the tag that closes it."""
        close = self._close.search(text, pair.end())
        is_on_own_lines = self._has_own_lines and bool(pair["line_break"])
        if close and is_on_own_lines and not close[0].startswith("\n"):
            close = self._true_close(text, pair.end(), close)
        if close is None:
            # Models forget the last tag. After a value of one plain line, nothing else is meant.
            unclosed = self._unclosed.match(text, pair.end())
            if not (unclosed and is_on_own_lines and is_finished):
                raise UnreadableError
            return unclosed[1], unclosed.end(1)
        value = text[pair.end() : close.start()]
        is_on_own_lines &= close[0].startswith("\n")
        if (self._tag_that_counts if is_on_own_lines else self.any_tag).search(value):
            raise UnreadableError
        return value, close.end()

    def _true_close(self, text: str, start: int, in_a_line: re.Match[str]) -> re.Match[str]:
        """Choose between a closing tag in the midst of a line and a later one that starts a line.

        The first is the value's own if the value has opened a tag before it, as an example of a
        call does. Otherwise it could be either, and a wrong guess would cut or add an argument.
        """
        later = self._close_or_tag_on_own_line.search(text, start)
        if not (later and later["close"]):
            return in_a_line
        if not self.any_tag.search(text, start, in_a_line.start()):
            raise UnreadableError
        return later


def _traces_of_tags(pairs: KeyValues, marks: Marks) -> str:
    """Return a pattern for a pair's tags, and the parts by which a damaged one is still known."""
    tags = tags_in(pairs.join, *pairs.string, *pairs.other)
    traces = [tag.removesuffix(">") for tag in tags]
    starts = (pairs.string[0].strip(), pairs.other[0].strip())
    traces += [each for each in starts if re.search(r"\w", each)]
    # An element with a longer name, such as XML's `</parameters>`, is no trace of `</parameter>`.
    return rf"{marks.any_of(traces)}(?!(?<=\w)\w++>)"


def typed(text: str, allowed: Kinds) -> Any:
    """Return the value that unquoted text stands for. Only the schema tells 7 from "7"."""
    if allowed == {"string"}:
        return text
    try:
        value = whole_value(text)
    except UnreadableError:
        return text
    if kind_of(value) == "string":  # the quotes are its own
        return text
    if "string" not in allowed:
        return value
    return value if kind_of(value) in allowed and _loses_nothing(text, value) else text


def as_told(text: str, allowed: Kinds, is_string: bool) -> Any:
    """Return the value of a format in which the model says whether it wrote a string."""
    if is_string:
        return text if "string" in allowed else typed(text, allowed)
    if allowed == {"string"} and not text.startswith('"') and text != "null":
        return text
    return whole_value(text)


def _loses_nothing(text: str, value: Any) -> bool:
    """Say whether a text that could also be a string is its value's usual spelling."""
    if text != text.strip():
        return False
    if isinstance(value, Number):
        return text != "-0" if kind_of(value) == "integer" else repr(float(text)) == text
    if isinstance(value, dict | list):
        try:
            json.loads(text)
        except ValueError:
            return False
    return True
