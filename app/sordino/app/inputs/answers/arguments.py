"""Reads one call's arguments as JSON text, in pieces as the model writes them."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from transformers.utils.chat_parsing.content_parsers import parse_content

from sordino.app.inputs.answers.formats import CallFormat, KeyValues
from sordino.app.inputs.answers.marks import Marks, common_start, visible
from sordino.app.protocol.errors import ApiError
from sordino.app.protocol.json_input import read_json

Schema = dict[str, Any]

_MOST_BRANCHES = 32
_KINDS = "string", "integer", "number", "boolean", "array", "object", "null"


def branches(schema: Any, root: Schema) -> list[Schema]:
    """Its alternatives, each with one type at most, and with no reference at the top."""
    found, waiting = list[Schema](), [schema]
    for _ in range(_MOST_BRANCHES):  # references can loop
        if not waiting:
            break
        each = each if isinstance(each := waiting.pop(0), dict) else {}
        if isinstance(reference := each.get("$ref"), str):
            target: Any = root
            for step in reference.split("/", 9)[1:]:
                target = target.get(step) if isinstance(target, dict) else None
            waiting.append(target)
        elif isinstance(options := each.get("anyOf") or each.get("oneOf"), list):
            waiting += options[:_MOST_BRANCHES]
        elif isinstance(each.get("type"), list):
            found += [each | {"type": kind} for kind in _KINDS if kind in each["type"][:9]]
        else:
            found.append(each)
    return found


def listed_strings(schema: Schema) -> list[str]:
    choices = schema.get("enum", [schema.get("const")])
    return choices if isinstance(choices, list) and all(isinstance(c, str) for c in choices) else []


def properties_of(parameters: Schema) -> Schema:
    return found if isinstance(found := parameters.get("properties"), dict) else {}


class Brackets:
    """Finds where the bracket closes that a text begins with."""

    def __init__(self, pair: str, quotes: str) -> None:
        self._pair, self._quotes = pair, quotes
        self._depth, self._quote, self._escaped = 0, "", False

    def end_in(self, text: str) -> int | None:
        for at, character in enumerate(text):
            if self._escaped:
                self._escaped = False
            elif self._quote:
                self._escaped = character == "\\"
                self._quote = "" if character == self._quote else self._quote
            elif character in self._quotes:
                self._quote = character
            else:
                self._depth += (character == self._pair[0]) - (character == self._pair[1])
                if not self._depth:
                    return at + 1
        return None


class ArgumentSyntax:
    """For the styles that are not JSON. transformers' parsers read them, once they are whole."""

    def __init__(self, form: CallFormat, pairs: KeyValues, marks: Marks) -> None:
        self._style, self._marks = form.style, marks
        self.end = (
            ")"
            if form.style == "python"
            else common_start(form.last, form.between or form.last).rstrip()
        )
        self.end_pattern = re.compile(marks.pattern(self.end))
        self._quote = marks.spelled(pairs.string[1])
        join, kinds = marks.pattern(pairs.join.strip()), (pairs.string, pairs.other)
        starts = "|".join(dict.fromkeys(_before_value(marks, each[0]) for each in kinds))
        closes = "|".join(dict.fromkeys(_after_value(marks, each[1], join) for each in kinds))
        key, self._close = r"(?P<key>[^<>\n\ud800-\udfff]{1,200}?)", re.compile(closes)
        self._tags = f"{join}{key}(?:{starts})(?P<value>.*?)(?:{closes})"

    def as_json(self, text: str, parameters: Schema) -> str:
        """What cannot be parsed is passed on as it is, and the caller finds that it is not JSON."""
        with suppress(ValueError, RecursionError):
            return json.dumps(self._parsed(text, parameters), ensure_ascii=False)
        return visible(text)

    def _parsed(self, text: str, parameters: Schema) -> Any:
        if self._style == "python":
            return parse_content(f"[f{visible(text)}]", "python-call-list", {})[0]["arguments"]
        if self._style == "braces":
            dialect = {"unquoted_keys": True, "string_delims": [[self._quote] * 2]}
            return parse_content(self._marks.spelled(text) + "}", "json", dialect)
        # Past the last value's end, each tag that opens would search all the rest.
        text = text[: max((each.end() for each in self._close.finditer(text)), default=0)]
        written = parse_content(text, "xml-inline", {"tag_pattern": self._tags})
        return dict(_typed(written, parameters))


def _before_value(marks: Marks, markup: str) -> str:
    """Only one line break is the markup's. Any more white space is the value's own."""
    return marks.pattern(markup.rstrip()) + "\n?" * markup.endswith("\n")


def _after_value(marks: Marks, markup: str, join: str) -> str:
    """Without its line break, the tag ends a value only if no more of the value follows."""
    tag = marks.pattern(markup.strip())
    return rf"\n{tag}|{tag}(?=\s{{0,8}}(?:{join}|\Z))" if markup.startswith("\n") else tag


def _typed(written: dict[str, str], parameters: Schema) -> Iterator[tuple[str, Any]]:
    """Tags quote nothing, so only the schema tells 7 from "7"."""
    for key, marked in written.items():
        value = text = visible(marked)
        options = branches(properties_of(parameters).get(key), parameters)
        kinds = ["string" if listed_strings(each) else each.get("type") for each in options]
        with suppress(ApiError):
            python = {"True": "true", "False": "false", "None": "null"}  # as some templates write
            parsed = read_json(python.get(text.strip(), text).encode(), "")
            if "string" not in kinds or any(kind in _JSON_TYPES[type(parsed)] for kind in kinds):
                value = parsed
        yield key.strip(), value


_JSON_TYPES: dict[type, tuple[str, ...]] = {
    str: (),
    bool: ("boolean",),
    int: ("integer", "number"),
    float: ("number",),
    list: ("array",),
    dict: ("object",),
    type(None): ("null",),
}
