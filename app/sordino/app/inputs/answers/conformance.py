"""Holds an answer to its request's constraints, where the engine takes no grammar.

Such an engine can only be steered, and a server that takes a schema may ignore parts of it. So the
finished answer is checked, by the grammar that would have enforced it. That happens after the gate,
on the tenant's own tokens.
"""

import json
from collections.abc import Callable, Collection, Sequence
from decimal import Decimal, InvalidOperation
from typing import Any

from sordino.app.inputs.answers.arguments import Schema
from sordino.app.inputs.answers.grammar import json_grammar
from sordino.app.protocol.errors import ApiError, Kind
from sordino.app.protocol.json_input import is_json_object
from sordino.app.protocol.request import Request
from sordino.replicas.model.grammar import byte_matcher

_MOST_EXPONENT = 40  # a number with a larger one is left as it is, or its digits could fill memory


class Conformance:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._functions = {each.name: each for each in request.may_call}

    @classmethod
    def of(cls, request: Request) -> "Conformance | None":
        """Returns None if the request has no constraint that must hold."""
        return cls(request) if request.must_call or strict_schemas(request) else None

    def check(self, content: str, calls: Sequence[tuple[str, str]], reason: str) -> None:
        """Raises if the answer breaks a constraint. `calls` are names with their arguments.

        Of an answer that was cut short, and so ends with `length`, only whole calls are checked.
        """
        is_cut = reason == "length"
        for place, (name, arguments) in enumerate(calls, 1):
            if name not in self._functions:
                raise self._broken("tools", "called a function that was not offered")
            is_whole = is_json_object(arguments)
            if not is_whole and place == len(calls) and (is_cut or self._request.stop):
                continue  # the parser ends it with `length`
            function = self._functions[name]
            schema = function.parameters | {"type": "object"}
            if not is_whole or (function.strict and not conforms(arguments, schema)):
                raise self._broken("tools", "made a call whose arguments break their schema")
        if calls or is_cut:
            return
        if self._request.must_call:
            raise self._broken("tool_choice", "made no call")
        if (wanted := self._request.schema_wanted) is not None and not conforms(content, wanted):
            raise self._broken("response_format", "gave an answer that breaks the schema")

    def _broken(self, field: str, what: str) -> ApiError:
        message = f"{field}: the model {what}, which this pool's engine cannot prevent"
        may_differ = self._request.seed is None and self._request.temperature > 0
        return ApiError(
            Kind.UNAVAILABLE, "constraint_not_met", message, field=field, may_retry=may_differ
        )


def strict_schemas(request: Request) -> list[Schema]:
    """Returns the schemas that an answer may never break."""
    schemas = [each.parameters | {"type": "object"} for each in request.may_call if each.strict]
    return schemas if request.schema_wanted is None else [*schemas, request.schema_wanted]


def conforms(text: str, schema: Schema) -> bool:
    """Says whether `text` is JSON that the schema allows, in time that the schema cannot blow up.

    A grammar takes an object's keys only in its schema's order, with undeclared ones last. So if
    the model's order fails, the keys of both are sorted.
    """
    declared = _property_names(schema)
    try:
        value = json.loads(text, parse_float=_plain_number, parse_int=_Number)
        return _matches(_written(value, list), schema) or _matches(
            _written(value, lambda keys: sorted(keys, key=lambda key: (key not in declared, key))),
            json.loads(json.dumps(schema, sort_keys=True)),
        )
    except (ValueError, InvalidOperation, RecursionError):
        return False


class _Number(str):
    """A number as text, since a float would round it."""

    __slots__ = ()


def _plain_number(text: str) -> _Number:
    """Writes it with no exponent and no last zeros, as a grammar's ranges and constants have it."""
    if not (number := Decimal(text)):
        return _Number("0")
    if abs(number.adjusted()) > _MOST_EXPONENT:
        return _Number(text)
    whole, _, fraction = f"{number:f}".partition(".")
    return _Number(f"{whole}.{fraction.rstrip('0')}".removesuffix("."))


def _matches(text: str, schema: Schema) -> bool:
    matcher = byte_matcher(json_grammar(schema))
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def _written(value: Any, ordered: Callable[[Collection[str]], list[str]]) -> str:
    """Writes JSON with the spaces and escapes that the grammar takes."""
    if isinstance(value, dict):
        pairs = (f"{_written(k, ordered)}: {_written(value[k], ordered)}" for k in ordered(value))
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(_written(each, ordered) for each in value) + "]"
    if isinstance(value, _Number):
        return value
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _property_names(schema: Schema) -> set[str]:
    names, waiting = set[str](), list[Any]([schema])
    while waiting:
        if isinstance(each := waiting.pop(), list):
            waiting += each
        elif isinstance(each, dict):
            waiting += each.values()
            if isinstance(properties := each.get("properties"), dict):
                names.update(properties)
    return names
