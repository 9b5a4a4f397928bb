"""Reads a call by a `response_template`, and makes sure that transformers' parser lost nothing.

That parser skips text between tags, keeps one value of a repeated key, and rounds numbers.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

import regex
from transformers.utils.chat_parsing.content_parsers import process_field
from transformers.utils.chat_parsing.response_templates import ResponseTemplateField

from sordino.app.inputs.answers.calls import Offered, as_arguments
from sordino.app.inputs.answers.literals import Literals, UnreadableError, as_json, whole_value
from sordino.app.inputs.answers.parameter_kinds import ParameterKinds
from sordino.app.inputs.answers.tagged import as_told, typed

_BETWEEN_PAIRS = re.compile(r"[\s,]*")
_ROUND_PAIRS = re.compile(r"[\s,]*+(?:</?[^<>=\s]+>\s*+)?")  # such as `</function>`
_PYTHON_NAME = re.compile(r"[\s\[,]*[\w.-]+")


def calls_in(
    field: ResponseTemplateField, body: str, captures: dict[str, str], offered: Offered
) -> Iterator[tuple[str, str]]:
    """Give the name and the arguments of each call in a region, or raise UnreadableError."""
    try:
        # First, since the library's search for tags that never close takes quadratic time.
        pairs = _tagged_pairs(field, body) if field.content == "xml-inline" else None
        value = process_field(body, field, captures)
        calls = [each["function"] for each in (value if isinstance(value, list) else [value])]
        for call, written in zip(calls, _as_written(field, body, len(calls)), strict=True):
            if not isinstance(name := call["name"], str) or not name:
                raise UnreadableError
            arguments = as_arguments(call["arguments"])
            if pairs is not None:
                kinds = ParameterKinds(offered.parameters.get(name, {}))
                arguments = _retyped(field, arguments, pairs, kinds)
            elif written is not None:
                arguments = _found_in(written, name, call["arguments"])
            yield name, as_json(arguments)
    except (ValueError, LookupError, TypeError, RecursionError):
        raise UnreadableError from None


def tag_pattern(field: ResponseTemplateField) -> regex.Pattern[str]:
    return regex.compile(field.content_args.get("tag_pattern", "(?!)"), regex.DOTALL)


def _tagged_pairs(field: ResponseTemplateField, body: str) -> dict[str, str]:
    """Return each key's text, if the pairs cover the body and none has swallowed another."""
    pattern, pairs, at = tag_pattern(field), dict[str, str](), 0
    while pair := _next_pair(pattern, body, at):
        if pair["key"] in pairs:
            raise UnreadableError
        if pattern.search(body, pair.start("value"), pair.end()):
            whole_value(pair["value"])  # raises, unless the other pair is inside quotes
        pairs[pair["key"]], at = pair["value"], pair.end()
    if not _ROUND_PAIRS.fullmatch(body, at):
        raise UnreadableError
    return pairs


def _next_pair(pattern: regex.Pattern[str], body: str, at: int) -> regex.Match[str] | None:
    gaps = (each.match(body, at) for each in (_BETWEEN_PAIRS, _ROUND_PAIRS)[: 1 if at else 2])
    pairs = (pattern.match(body, start) for start in (at, *(gap.end() for gap in gaps if gap)))
    return next((pair for pair in pairs if pair and pair[0]), None)


def _retyped(
    field: ResponseTemplateField,
    arguments: dict[str, Any],
    pairs: dict[str, str],
    kinds: ParameterKinds,
) -> dict[str, Any]:
    """Give each value the type that its schema wants, and the digits that the model wrote."""
    if arguments.keys() != pairs.keys():
        raise UnreadableError
    parser = (field.content_args.get("value_parser") or {}).get("name", "text")
    is_text = parser == "text" and "value_parser_by" not in field.content_args
    retyped = dict(arguments)
    for key, text in pairs.items():
        allowed = kinds.allowed(key, text)
        if is_text:
            retyped[key] = typed(arguments[key], allowed)
        elif not isinstance(arguments[key], str):
            retyped[key] = as_told(text, allowed, is_string=False)
    return retyped


def _as_written(field: ResponseTemplateField, body: str, count: int) -> list[Any]:
    """Return for each call the part of the body that holds its arguments, read with no loss."""
    if field.content == "json":
        quotes = field.content_args.get("string_delims") or [[""]]
        has_bare_keys = field.content_args.get("unquoted_keys")
        value = whole_value(body, raw_quote=quotes[0][0] or ("\0" if has_bare_keys else ""))
        return value if isinstance(value, list) else [value]
    if field.content == "python-call-list":
        literals, written = Literals(body, is_python=True), list[Any]()
        while len(written) < count and (name := _PYTHON_NAME.match(body, literals.at)):
            literals.at = name.end()
            written.append(literals.keyword_arguments())
        return written
    if field.content == "kv-lines":
        lines = body.split(field.content_args.get("line_sep", "\n"))
        parts = [each.partition(field.content_args.get("kv_sep", ":")) for each in lines]
        keys = [key.strip() if has_value else "" for key, has_value, _ in parts if key.strip()]
        if "" in keys or len(set(keys)) < len(keys):
            raise UnreadableError
    return [None] * count


def _found_in(written: Any, name: str, arguments: Any) -> dict[str, Any]:
    """Find the library's arguments in what was written, beside nothing that it would drop."""
    if json.loads(as_json(written)) == arguments:
        return as_arguments(written)
    if not isinstance(written, dict):
        raise UnreadableError
    rest = [each for key, each in written.items() if key not in ("id", "type") and each != name]
    if len(rest) != 1:
        raise UnreadableError
    return _found_in(rest[0], name, arguments)
