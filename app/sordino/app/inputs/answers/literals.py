"""Reads values in JSON's, Python's or Gemma's notation, and writes them as JSON with no loss.

A library's parser would round numbers and keep only one value of a repeated key.
"""

import json
import re
import unicodedata
from typing import Any

from sordino.app.protocol.limits import JSON_DEPTH

NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_SPACE = re.compile(r"\s*")
_SCALAR = re.compile(r"[\w.+-]+")
_KEYWORD = re.compile(r"[\w$@.-]+")
_BARE_KEY = re.compile(r"""[^\s:,{}\[\]<>"']+(?: [^\s:,{}\[\]<>"']+)*""")
_STRINGS = {
    quote: re.compile(rf"{quote}((?:[^\\{quote[0]}]++|\\.|(?!{quote}){quote[0]})*+){quote}", re.S)
    for quote in ('"""', "'''", '"', "'")
}
_ESCAPE = re.compile(
    r"\\(x[0-9a-fA-F]{2}|[uU][0-9a-fA-F]{4,8}|[0-7]{1,3}|N\{[^{}]{1,99}\}|.)", re.S
)
_ESCAPED = dict(zip("\\'\"abfnrtv", "\\'\"\a\b\f\n\r\t\v", strict=True)) | {"\n": ""}
_JSON_ESCAPE_LETTERS = frozenset('"\\/bfnrtu')
_KNOWN_ESCAPE_LETTERS = _JSON_ESCAPE_LETTERS.union(_ESCAPED, "01234567xNU")
_CONSTANTS = {"true": True, "false": False, "null": None}
_CONSTANTS |= {"True": True, "False": False, "None": None}
_SURROGATE = re.compile("[\ud800-\udfff]")


class UnreadableError(ValueError):
    """The text is damaged, or could be read in more than one way."""


class Number(str):
    """A number as it was written, since a float would round it."""

    __slots__ = ()


class Literals:
    """Reads from a place in a text, and moves that place on."""

    def __init__(
        self, text: str, at: int = 0, raw_quote: str = "", is_python: bool = False
    ) -> None:
        """Start reading `text` at `at`.

        With `raw_quote`, that mark encloses strings that have no escapes, and keys are bare.
        Unless the text `is_python`, a string in double quotes is read as JSON's.
        """
        self._text, self._raw_quote, self._is_python = text, raw_quote, is_python
        self.at = at

    def value(self, depth: int = 0) -> Any:
        if self.takes("{"):
            return self._pairs(":", "}", depth + 1)
        if self.takes("["):
            return self._items("]", depth + 1)
        if self._is_python and self.takes("("):
            return self._tuple(depth + 1)
        if (string := self._string()) is not None:
            return string
        scalar = self._matched(_SCALAR)
        if scalar in _CONSTANTS:
            return _CONSTANTS[scalar]
        if not NUMBER.fullmatch(scalar):
            raise UnreadableError
        return Number(scalar)

    def keyword_arguments(self) -> dict[str, Any]:
        """Read `(a=1, b=2)`. An argument with no name is unreadable, since its name is a guess."""
        self._expect("(")
        return self._pairs("=", ")", depth=1)

    def takes(self, mark: str) -> bool:
        """Skip white space, and then `mark` if it comes next."""
        self._matched(_SPACE)
        if is_next := self._text.startswith(mark, self.at):
            self.at += len(mark)
        return is_next

    def _expect(self, mark: str) -> None:
        if not self.takes(mark):
            raise UnreadableError

    def _matched(self, pattern: re.Pattern[str], group: int = 0) -> str:
        if not (found := pattern.match(self._text, self.at)):
            raise UnreadableError
        self.at = found.end()
        return found[group]

    def _has_more(self, close: str, is_first: bool, depth: int) -> bool:
        if depth >= JSON_DEPTH:
            raise UnreadableError
        if self.takes(close):
            return False
        if is_first:
            return True
        self._expect(",")
        return not self.takes(close)

    def _items(self, close: str, depth: int) -> list[Any]:
        items: list[Any] = []
        while self._has_more(close, not items, depth):
            items.append(self.value(depth))
        return items

    def _tuple(self, depth: int) -> list[Any]:
        start = self.at
        items = self._items(")", depth)
        if len(items) == 1 and not self._text[start : self.at - 1].rstrip().endswith(","):
            raise UnreadableError  # Python would read no list, but a model may have meant one
        return items

    def _pairs(self, assignment: str, close: str, depth: int) -> dict[str, Any]:
        pairs: dict[str, Any] = {}
        while self._has_more(close, not pairs, depth):
            key = self._matched(_KEYWORD) if assignment == "=" else self._key()
            if key in pairs:
                raise UnreadableError
            self._expect(assignment)
            pairs[key] = self.value(depth)
        return pairs

    def _key(self) -> str:
        if (key := self._string()) is not None:
            return key
        if not self._raw_quote:
            raise UnreadableError
        return self._matched(_BARE_KEY)

    def _string(self) -> str | None:
        if self._raw_quote and self.takes(self._raw_quote):
            if (end := self._text.find(self._raw_quote, self.at)) < 0:
                raise UnreadableError
            string, self.at = self._text[self.at : end], end + len(self._raw_quote)
            return string
        for quote, pattern in _STRINGS.items():
            if self._text.startswith(quote, self.at):
                is_json = quote == '"' and not self._is_python
                return _unescaped(self._matched(pattern, 1), is_json)
            if self._is_python and self._text.startswith(f"r{quote}", self.at):
                self.at += 1
                return self._matched(pattern, 1)
        return None


def whole_value(text: str, raw_quote: str = "") -> Any:
    """Read a text that is one value and no more."""
    literals = Literals(text, raw_quote=raw_quote)
    value = literals.value()
    if text[literals.at :].strip():
        raise UnreadableError
    return value


def as_json(value: Any) -> str:
    """Write a value as JSON. Half a character stays an escape, since UTF-8 cannot hold it."""
    if isinstance(value, dict):
        pairs = (f"{as_json(key)}: {as_json(each)}" for key, each in value.items())
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(as_json, value)) + "]"
    if isinstance(value, Number):
        return str(value)
    written = json.dumps(value, ensure_ascii=False)
    return _SURROGATE.sub(lambda half: f"\\u{ord(half[0]):04x}", written)


def _unescaped(body: str, is_json: bool) -> str:
    """Return the text that a string's body stands for.

    An escape that JSON lacks shows that the model did not escape its backslashes, as in a path or
    a regex. Then the string has one meaning only if no notation knows any of its escapes.
    """
    letters = {escape[0] for escape in _ESCAPE.findall(body)}
    if is_json and not letters <= _JSON_ESCAPE_LETTERS and letters & _KNOWN_ESCAPE_LETTERS:
        raise UnreadableError

    def character(escape: re.Match[str]) -> str:
        letter, rest = escape[1][0], escape[1][1:]
        if letter in "01234567":
            return chr(int(escape[1], 8))
        if letter == "N" and rest:
            return unicodedata.lookup(rest[1:-1])
        if digits := {"x": 2, "u": 4, "U": 8}.get(letter):
            if len(rest) < digits:
                raise UnreadableError
            return chr(int(rest[:digits], 16)) + rest[digits:]
        if letter == "/" and is_json:
            return letter
        return _ESCAPED.get(letter, escape[0])  # Python keeps an unknown escape as it is

    try:
        text = _ESCAPE.sub(character, body)
    except (KeyError, OverflowError, ValueError):
        raise UnreadableError from None
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")  # joins halves
