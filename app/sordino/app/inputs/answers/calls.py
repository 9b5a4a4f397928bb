"""Reads an answer's calls. Each is given out whole, or else is marked as broken.

A repair is made only where the text can mean one thing. After damage nothing shows whether markup
is the model's own or part of a value, so a broken call takes all the rest of the answer.
"""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from sordino.app.inputs.answers.arguments import Schema
from sordino.app.inputs.answers.json_stream import JsonStream
from sordino.app.inputs.answers.literals import (
    Literals,
    Number,
    UnreadableError,
    as_json,
    whole_value,
)
from sordino.app.inputs.answers.marks import Marks
from sordino.app.inputs.answers.parameter_kinds import ParameterKinds
from sordino.app.inputs.answers.pieces import BROKEN_MARK, NAMELESS, Piece
from sordino.app.inputs.answers.source import Match, Source, Waiting
from sordino.app.inputs.answers.syntax import CallSyntax

_NAME = re.compile(r"[\w.-]{1,64}")
_HEAD_CHARACTERS = 300  # in which a damaged head is searched for a function's name


@dataclass(frozen=True)
class Offered:
    """The functions that an answer may call."""

    parameters: Mapping[str, Schema] = field(default_factory=dict)  # by name
    is_single: bool = False  # a second call is given as text
    # Says whether a function may be called with these arguments. It is asked where a grammar
    # cannot have seen to that, and refuses only calls of the `strict` functions.
    accepts: Callable[[str, str], bool] = lambda name, arguments: True
    strict: frozenset[str] = frozenset()

    def name_in(self, head: str) -> str:
        """Return the function that a damaged head names."""
        words = _NAME.findall(head[:_HEAD_CHARACTERS])
        names = (name for word in words for name in (word, word.partition(".")[2]))
        return next((name for name in names if name in self.parameters), NAMELESS)


class CallReader:
    def __init__(
        self,
        syntax: CallSyntax,
        marks: Marks,
        offered: Offered,
        source: Source,
        give: Callable[[Piece], None],
    ) -> None:
        self._syntax, self._marks, self._offered = syntax, marks, offered
        self._source, self._give = source, give
        self._kinds: dict[str, ParameterKinds] = {}
        self._may_be_unmarked = True  # until one such guess fails, which bounds the work
        self.count = 0

    @property
    def takes_more(self) -> bool:
        return not (self._offered.is_single and self.count)

    def read(self) -> Waiting[bool]:
        """Read the calls that start here, and their closers. Return False if none starts here."""
        source, syntax = self._source, self._syntax
        head = yield from source.match(syntax.head)
        if head and (head["name"] in self._offered.parameters or not syntax.form.is_bare):
            yield from self._call(head)
        elif not (yield from self._odd_call()):
            return False
        while self.takes_more and (head := (yield from source.match(syntax.next_head))):
            yield from self._call(head)
        yield from self._skip_closers()
        return True

    def _call(self, head: Match) -> Waiting[None]:
        source = self._source
        source.at = head.start("next")
        self._begin(name := head["name"])
        if self._syntax.form.style == "json":
            if name in self._offered.strict and self._syntax.is_spelled_out(head[0]):
                yield from source.wait_for_end()  # a grammar took it for text, so it is checked
            yield from self._stream_arguments(name)
            return
        # A value can hold any markup, so only the whole answer shows where the call ends.
        yield from source.wait_for_end()
        try:
            arguments, end = self._whole_arguments(name)
        except UnreadableError:
            yield from self._break()
        else:
            yield from self._conclude(name, arguments, end)

    def _begin(self, name: str) -> None:
        self.count += 1
        self._give(Piece("name", name))

    def _whole_arguments(self, name: str) -> tuple[dict[str, Any], int]:
        source, syntax = self._source, self._syntax
        if syntax.tagged:
            if name not in self._kinds:
                self._kinds[name] = ParameterKinds(self._offered.parameters.get(name, {}))
            is_finished = source.ending == "stop"
            return syntax.tagged.read(source.text, source.at, self._kinds[name], is_finished)
        is_python = syntax.form.style == "python"
        literals = Literals(source.text, source.at, syntax.raw_quote, is_python)
        value = literals.keyword_arguments() if is_python else literals.value()
        return as_arguments(value), literals.at

    def _conclude(self, name: str, arguments: dict[str, Any], end: int) -> Waiting[None]:
        """Give out arguments that were read up to `end`, unless what follows belies them."""
        written = as_json(arguments)
        if self._has_leftovers(end) or not self._offered.accepts(name, written):
            yield from self._break()
        else:
            self._source.at = end
            self._give(Piece("arguments", written))

    def _stream_arguments(self, name: str) -> Waiting[None]:
        source, stream = self._source, JsonStream(self._marks)
        comes_at_once = source.is_whole
        while True:
            passed, source.at = stream.read(source.text, source.at)
            self._give(Piece("arguments", passed))
            if stream.is_closed or stream.is_damaged or source.ending:
                break
            yield
        is_whole = stream.is_closed and (yield from self._ends_here(stream))
        if is_whole and (not comes_at_once or self._offered.accepts(name, passed + "}")):
            self._give(Piece("arguments", "}"))
        else:
            yield from self._break(stream.spoiler(), stream.unpassed())

    def _ends_here(self, stream: JsonStream) -> Waiting[bool]:
        """Say whether the brace that closed the JSON was meant to end the arguments."""
        source, syntax = self._source, self._syntax
        for pattern in (syntax.sure_end, syntax.next_head):
            if (yield from source.match(pattern)):
                return True
        yield from source.wait_for_end()
        if brace := syntax.outer_brace.match(source.text, source.at):
            if self._has_leftovers(brace.end()):
                return False
            source.at = brace.end() - len("}")  # past an id that the model gave its call
            return True
        # With inner braces, the one that is missing need not be the last.
        return not (stream.has_inner_braces or self._has_leftovers(source.at))

    def _has_leftovers(self, at: int) -> bool:
        """Say whether the text after a call holds what looks like more of its arguments."""
        text, syntax = self._source.text, self._syntax
        if syntax.form.pairs and syntax.next_head.match(text, at):
            return False
        while sign := syntax.closing_sign.match(text, at):
            if sign[0].strip() == "}":  # one too many, so the one that opened it was lost
                return True
            at = sign.end()
        marks = syntax.left_before_tag
        while tag := syntax.closing_tag.match(text, at):
            at, marks = tag.end(), syntax.left_after_tag
        following = syntax.next_start.search(text, at)
        return bool(marks.search(text, at, following.start() if following else len(text)))

    def _skip_closers(self) -> Waiting[None]:
        for pattern in (self._syntax.closing_sign, self._syntax.closing_tag):
            while (yield from self._source.skip(pattern)):
                pass

    def _odd_call(self) -> Waiting[bool]:
        """Read a call whose head is not as the template writes it. Return False for prose."""
        source, syntax = self._source, self._syntax
        is_marked = bool(
            (yield from source.match(syntax.opening))
            or syntax.lone_opener.match(source.text, source.at)
        )
        if not (is_marked or (yield from self._looks_like_a_call())):
            return False
        yield from source.wait_for_end()
        if head := syntax.loose_head.match(source.text, source.at):
            yield from self._call(head)
            return True
        with suppress(UnreadableError):
            name, arguments, end = self._odd_json()
            if is_marked or self._is_meant_as_a_call(name, end):
                self._begin(name)
                yield from self._conclude(name, arguments, end)
                return True
        if is_marked:
            self._begin(self._offered.name_in(source.text[source.at :]))
            yield from self._break()
        self._may_be_unmarked = False
        return is_marked

    def _looks_like_a_call(self) -> Waiting[bool]:
        found = yield from self._source.match(self._syntax.unmarked)
        if not (found and self._may_be_unmarked):
            return False
        return found["name"] is None or found["name"] in self._offered.parameters

    def _is_meant_as_a_call(self, name: str, end: int) -> bool:
        """Tell a call that lacks its opening tag from an answer that shows such an object."""
        is_closed = self._syntax.closing_tag.match(self._source.text, end)
        is_among_calls = is_closed or self._syntax.form.is_bare
        return name in self._offered.parameters and bool(is_among_calls)

    def _odd_json(self) -> tuple[str, dict[str, Any], int]:
        """Read a call whose arguments are in a string, come before its name, or are left out."""
        text, at, syntax = self._source.text, self._source.at, self._syntax
        if syntax.form.style != "json":
            raise UnreadableError
        if syntax.envelope_keys is None:
            if not (head := syntax.head_of_string.match(text, at)):
                raise UnreadableError
            literals = Literals(text, head.start("next"))
            return head["name"], as_arguments(literals.value()), literals.at
        openers = syntax.openers.match(text, at)
        literals = Literals(text, openers.end() if openers else at)
        return *_opened(literals.value(), *syntax.envelope_keys), literals.at

    def _break(self, spoiler: str = "", unpassed: str = "") -> Waiting[None]:
        def give(text: str) -> None:
            self._give(Piece("broken", self._marks.spelled(text)))

        give(spoiler + BROKEN_MARK + unpassed)
        yield from self._source.up_to(None, give)


def _opened(envelope: Any, name_key: str, arguments_key: str) -> tuple[str, dict[str, Any]]:
    """Return the name and the arguments of a call that is one object, with nothing else in it."""
    if not isinstance(envelope, dict):
        raise UnreadableError
    name = envelope.pop(name_key, None)
    key = next((k for k in (arguments_key, "arguments", "parameters") if k in envelope), None)
    arguments = None if key is None else envelope.pop(key)
    has_more = any(each != ("type", "function") for each in envelope.items())
    if has_more or type(name) is not str or not _NAME.fullmatch(name):
        raise UnreadableError
    return name, {} if arguments is None else as_arguments(arguments)


def as_arguments(value: Any) -> dict[str, Any]:
    """Return an object, which may have been written inside a string."""
    if isinstance(value, str) and not isinstance(value, Number):
        value = whole_value(value)
    if not isinstance(value, dict):
        raise UnreadableError
    return value
