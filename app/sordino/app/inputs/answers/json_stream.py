"""Passes on a JSON object as the model writes it, but only for as long as it is sound."""

import json
import re
from typing import Literal

from sordino.app.inputs.answers.literals import NUMBER
from sordino.app.inputs.answers.marks import Marks
from sordino.app.protocol.limits import JSON_DEPTH

_Wanted = Literal["value", "first value", "key", "first key", "colon", "comma"]

_WHOLE_ESCAPE = re.compile(r'\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})')
_BEGUN_ESCAPE = re.compile(r"\\(?:u[0-9a-fA-F]{0,3})?")
_SCALAR_CHARACTERS = frozenset("0123456789+-.Etruefalsn")
_SPACES = frozenset(" \t\r\n")


class JsonStream:
    """It never passes on the last brace: a client may run a call as soon as its JSON is valid."""

    def __init__(self, marks: Marks) -> None:
        self._marks = marks
        self._open: list[set[str] | None] = []  # for an object its keys so far, for an array None
        self._wanted: _Wanted = "value"
        self._string: list[str] | None = None  # the string that is open, as JSON
        self._unsure: list[str] = []  # an escape, a number or a constant that is not yet whole
        self._passed: list[str] = []
        self.is_closed = self.is_damaged = False
        self.has_inner_braces = False  # of an object, or in a string

    def read(self, text: str, at: int) -> tuple[str, int]:
        """Read from `at` up to the object's end or its damage. Return the JSON, and the place."""
        while at < len(text) and not (self.is_closed or self.is_damaged):
            step = self._outside_string if self._string is None else self._inside_string
            if step(text[at]):
                at += 1
            else:
                self.is_damaged = True
        passed, self._passed = "".join(self._passed), []
        return passed, at

    def spoiler(self) -> str:
        """Return text that makes the JSON so far invalid, also for a parser of partial JSON.

        Such parsers close whatever is open, but give up at a comma before the wrong bracket.
        """
        quote = "" if self._string is None else '"'
        wrong_bracket = "}" if self._open and self._open[-1] is None else "]"
        return f"{quote},{wrong_bracket} "

    def unpassed(self) -> str:
        """Return what it has read and not passed on."""
        return "}" if self.is_closed else "".join(self._unsure)

    def _inside_string(self, character: str) -> bool:
        if self._unsure or character == "\\":
            escape = "".join(self._unsure) + character
            if _WHOLE_ESCAPE.fullmatch(escape):
                self._unsure = []
                return self._add_to_string(escape)
            if is_begun := bool(_BEGUN_ESCAPE.fullmatch(escape)):
                self._unsure.append(character)
            return is_begun
        if character == '"':
            return self._end_string()
        self.has_inner_braces |= character == "}"
        if not character.isprintable():  # a raw line break, or the mark of a control token
            character = json.dumps(self._marks.spelled(character), ensure_ascii=False)[1:-1]
        return self._add_to_string(character)

    def _add_to_string(self, text: str) -> bool:
        if self._string is not None and self._wanted == "colon":  # only keys need keeping
            self._string.append(text)
        self._passed.append(text)
        return True

    def _end_string(self) -> bool:
        if self._wanted == "colon" and (keys := self._open[-1]) is not None:
            key = json.loads('"' + "".join(self._string or ()) + '"')
            if key in keys:  # a client would keep one of its values and lose the other
                return False
            keys.add(key)
        self._string = None
        self._passed.append('"')
        return True

    def _outside_string(self, character: str) -> bool:
        if character in _SCALAR_CHARACTERS and self._wanted in ("value", "first value"):
            self._unsure.append(character)
            return True
        if self._unsure and not self._end_scalar():
            return False
        if not (character in _SPACES or self._punctuation(character)):
            return False
        if not self.is_closed:
            self._passed.append(character)
        return True

    def _end_scalar(self) -> bool:
        scalar = "".join(self._unsure)
        if not (scalar in ("true", "false", "null") or NUMBER.fullmatch(scalar)):
            return False
        self._passed.append(scalar)
        self._unsure, self._wanted = [], "comma"
        return True

    def _punctuation(self, character: str) -> bool:
        is_in_array = bool(self._open) and self._open[-1] is None
        match character, self._wanted:
            case '"', "key" | "first key":
                self._string, self._wanted = [], "colon"
            case '"', "value" | "first value":
                self._string, self._wanted = [], "comma"
            case ":", "colon":
                self._wanted = "value"
            case ",", "comma":
                self._wanted = "value" if is_in_array else "key"
            case "{", "value" | "first value" if len(self._open) < JSON_DEPTH:
                self.has_inner_braces |= bool(self._open)
                self._open.append(set())
                self._wanted = "first key"
            case "[", "value" | "first value" if len(self._open) < JSON_DEPTH:
                self._open.append(None)
                self._wanted = "first value"
            case ("]", "comma" | "first value") if is_in_array:
                self._close()
            case ("}", "comma" | "first key") if not is_in_array:
                self._close()
            case _:
                return False
        return True

    def _close(self) -> None:
        self._open.pop()
        self._wanted, self.is_closed = "comma", not self._open
