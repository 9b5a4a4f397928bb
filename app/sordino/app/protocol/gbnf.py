"""Reads a caller's GBNF, the grammar notation of llama.cpp and xgrammar, and writes it out again.

llguidance has a converter too. Its time grows with the square of the grammar, it breaks some
escapes, and it cuts even a regular language into greedy words, which loses valid answers.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from sordino.app.protocol import limits

_TOKEN = re.compile(
    r"""\s+ | \#[^\n]*
    | (?P<head>[\w-]++)\s*+::= | (?P<name>[\w-]++)
    | "(?P<text>(?:[^"\\]|\\.)*+)" | \[(?P<set>(?:[^\]\\]|\\.)*+)\]
    | (?P<count>[?*+] | \{\s*\d{1,9}\s*(?:,\s*(?:\d{1,9}\s*)?)?\})
    | (?P<sign>[()|.])""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_CHARACTER = re.compile(r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|.", re.DOTALL)
_ESCAPES = dict(zip("abefnrtv0", "\a\b\x1b\f\n\r\t\v\0", strict=True))
_COUNTS = {"?": (0, 1), "*": (0, None), "+": (1, None)}
_LAST_CHARACTER = 0x10FFFF
_MOST_PORTABLE_COUNT = 1000  # llama.cpp writes each repeat out, and refuses many more


class GbnfError(ValueError):
    """Its message quotes nothing of the grammar."""


class _Set(NamedTuple):
    ranges: tuple[tuple[int, int], ...]
    is_negated: bool = False


class _Item(NamedTuple):
    part: str | _Set | int  # a text, one character of a set, or a rule by its number
    least: int = 1
    most: int | None = 1


_Rule = list[list[_Item]]  # its alternatives


class Gbnf:
    """A grammar's rules by number, with `root` as 0. A group in parentheses is a rule too."""

    def __init__(self, source: str) -> None:
        self._numbers: dict[str | int, int] = {"root": 0}  # a group goes by its place in the source
        self._rules: dict[int, _Rule] = {}
        self._open: list[_Rule] = []  # the rule being read, and the groups that are open in it
        at = 0
        try:
            while at < len(source):
                if not (token := _TOKEN.match(source, at)):
                    raise GbnfError("has something that is not GBNF")
                self._read(token)
                at = token.end()
            self._end_rule()
        except GbnfError as error:
            line = source.count("\n", 0, at) + 1
            raise GbnfError(f"{error}, on line {line}") from None
        if 0 not in self._rules:
            raise GbnfError("has no rule named root")
        if len(self._rules) < len(self._numbers):
            raise GbnfError("uses a rule that it does not define")

    def as_lark(self) -> str:
        """Write it in llguidance's Lark. A rule with no recursion is a terminal, which is fast."""
        regular = self._regular_rules()

        def name(number: int) -> str:
            return f"R{number}" if number in regular else f"r{number}"

        def spell(part: str | _Set | int) -> str:
            if isinstance(part, _Set):
                return f"/{_spelled_set(part, _regex_escape)}/"
            return name(part) if isinstance(part, int) else lark_string(part)

        rules = (f"{name(n)}: {_spelled_rule(rule, spell)}" for n, rule in self._rules.items())
        return "\n".join([f"start: {name(0)}", *rules])

    def as_portable(self) -> str | None:
        """Write it in the GBNF that every server reads, or return None if one would refuse it."""

        def spell(part: str | _Set | int) -> str:
            if isinstance(part, _Set):
                return _spelled_set(part, _gbnf_escape)
            return f"r{part}" if isinstance(part, int) else gbnf_string(part)

        try:
            known: dict[int, bool | None] = {}
            for number in self._rules:
                self._may_be_empty(number, known)
        except (GbnfError, RecursionError):
            return None
        if any(max(i.least, i.most or 0) > _MOST_PORTABLE_COUNT for _, i in self._items()):
            return None
        rules = (f"r{n} ::= {_spelled_rule(rule, spell)}" for n, rule in self._rules.items())
        return "\n".join(["root ::= r0", *rules])

    def _read(self, token: re.Match[str]) -> None:
        if token.lastgroup is None:  # white space, or a comment
            return
        kind, text = token.lastgroup, token[token.lastgroup]
        if kind == "head":
            self._end_rule()
            self._begin_rule(self._number(text))
            return
        if not self._open:
            raise GbnfError("must begin with `NAME ::=`")
        items = self._open[-1][-1]
        match kind, text:
            case "name", _:
                items.append(_Item(self._number(text)))
            case "text", _:
                items.append(_Item("".join(map(_unescaped, _CHARACTER.findall(text)))))
            case "set", _:
                items.append(_Item(_read_set(text)))
            case "count", _:
                if not items or (items[-1].least, items[-1].most) != (1, 1):
                    raise GbnfError("has a repeat that follows no text, set, name or group")
                least, most = _read_count(text)
                items[-1] = _Item(items[-1].part, least, most)
            case _, ".":
                items.append(_Item(_Set(((0, _LAST_CHARACTER),))))
            case _, "|":
                self._open[-1].append([])
            case _, "(":
                items.append(_Item(group := self._number(token.start())))
                self._begin_rule(group)
            case _:
                self._open.pop()
                if not self._open:
                    raise GbnfError("closes a parenthesis that is not open")

    def _number(self, name: str | int) -> int:
        number = self._numbers.setdefault(name, len(self._numbers))
        if number >= limits.GRAMMAR_PARTS:
            raise GbnfError(f"has more than {limits.GRAMMAR_PARTS} rules and groups")
        return number

    def _begin_rule(self, number: int) -> None:
        if number in self._rules:
            raise GbnfError("defines a rule twice")
        self._rules[number] = [[]]
        self._open.append(self._rules[number])

    def _end_rule(self) -> None:
        if len(self._open) > 1:
            raise GbnfError("leaves a parenthesis open")
        self._open.clear()

    def _items(self) -> Iterator[tuple[int, _Item]]:
        for number, rule in self._rules.items():
            yield from ((number, item) for items in rule for item in items)

    def _regular_rules(self) -> set[int]:
        """Find the rules that lead to no cycle."""
        order = TopologicalSorter[int](dict.fromkeys(self._rules, ()))
        for number, item in self._items():
            if isinstance(item.part, int):
                order.add(number, item.part)
        with suppress(CycleError):  # it still gives all that the cycles do not block
            order.prepare()
        regular = set[int]()
        while ready := order.get_ready():
            regular.update(ready)
            order.done(*ready)
        return regular

    def _may_be_empty(self, number: int, known: dict[int, bool | None]) -> bool:
        """Say whether a rule matches the empty text. Raises if it can begin with itself."""
        if number not in known:
            known[number] = None
            options = [
                all(self._may_be_skipped(item, known) for item in items)
                for items in self._rules[number]
            ]
            known[number] = any(options)
        if (found := known[number]) is None:
            raise GbnfError("is left-recursive")
        return found

    def _may_be_skipped(self, item: _Item, known: dict[int, bool | None]) -> bool:
        part = item.part
        is_empty = self._may_be_empty(part, known) if isinstance(part, int) else part == ""
        if is_empty and item.most is None:
            raise GbnfError("is left-recursive")
        return is_empty or item.least == 0


def lark_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def gbnf_string(text: str) -> str:
    return '"' + re.sub(r'["\\\x00-\x1f]', lambda found: _gbnf_escape(ord(found[0])), text) + '"'


def _regex_escape(code: int) -> str:
    return rf"\x{{{code:x}}}"


def _gbnf_escape(code: int) -> str:
    return rf"\U{code:08x}"


def _unescaped(character: str) -> str:
    if len(character) == 1:
        return character
    if len(character) == 2:
        if character[1].isalnum() and character[1] not in _ESCAPES:
            raise GbnfError("has an unknown escape")
        return _ESCAPES.get(character[1], character[1])
    code = int(character[2:], 16)
    if code > _LAST_CHARACTER or 0xD800 <= code <= 0xDFFF:
        raise GbnfError("has an escape that is no character")
    return chr(code)


def _read_set(text: str) -> _Set:
    written, ranges, at = _CHARACTER.findall(text.removeprefix("^")), [], 0
    while at < len(written):
        is_range = at + 2 < len(written) and written[at + 1] == "-"
        last = at + 2 if is_range else at
        ranges.append((ord(_unescaped(written[at])), ord(_unescaped(written[last]))))
        at = last + 1
    if text == "^":
        return _Set(((0, _LAST_CHARACTER),))
    if not ranges or any(low > high for low, high in ranges):
        raise GbnfError("has a set or a range with no character in it")
    return _Set(tuple(ranges), is_negated=text.startswith("^"))


def _read_count(text: str) -> tuple[int, int | None]:
    if text in _COUNTS:
        return _COUNTS[text]
    bounds = [each.strip() for each in text[1:-1].split(",")]
    least, most = int(bounds[0]), int(bounds[-1]) if bounds[-1] else None
    if most is not None and most < least:
        raise GbnfError("has a repeat whose first number is the larger")
    return least, most


def _spelled_set(characters: _Set, escape: Callable[[int], str]) -> str:
    ranges = "".join(f"{escape(low)}-{escape(high)}" for low, high in characters.ranges)
    return f"[^{ranges}]" if characters.is_negated else f"[{ranges}]"


def _spelled_rule(rule: _Rule, spell: Callable[[str | _Set | int], str]) -> str:
    """Write a rule's body. Both notations write sequences, alternatives and repeats alike."""

    def spelled(item: _Item) -> str:
        if (item.least, item.most) == (1, 1):
            return spell(item.part)
        return f"{spell(item.part)}{{{item.least},{'' if item.most is None else item.most}}}"

    present = ([item for item in items if item.most != 0] for items in rule)
    return " | ".join(" ".join(map(spelled, items)) or '""' for items in present)
