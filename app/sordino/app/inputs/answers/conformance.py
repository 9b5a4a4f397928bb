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
from sordino.app.inputs.answers.grammar import UnenforceableError, json_grammar
from sordino.app.inputs.answers.literals import Number
from sordino.app.inputs.answers.pieces import NAMELESS
from sordino.app.inputs.answers.text_constraints import follows_constraint
from sordino.app.protocol.errors import ApiError, Kind
from sordino.app.protocol.frames import ToolCall
from sordino.app.protocol.request import Request
from sordino.replicas.model.grammar import byte_matcher

_MOST_EXPONENT = 40  # a number with a larger one is left as it is, or its digits could fill memory


class Conformance:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._names = {each.name for each in request.may_call}

    @classmethod
    def of(cls, request: Request) -> "Conformance | None":
        """Return the checker for a request, or None if it has no constraint that must hold."""
        has_constraint = request.must_call or request.text_constraint or strict_schemas(request)
        return cls(request) if has_constraint else None

    def check(self, content: str, calls: Sequence[ToolCall], reason: str) -> None:
        """Raise if the answer breaks a constraint.

        Of an answer that was cut short, and so ends with `length`, only whole calls are checked.
        """
        request, is_cut = self._request, reason == "length"
        named = [each for each in calls if not (each.is_broken and each.name == NAMELESS)]
        for call in named:
            if call.name not in self._names:
                raise self._broken("tools", "called a function that was not offered")
            if call.is_broken and (is_cut or request.stop or request.stop_token_ids):
                continue  # the parser ends it with `length`
            if call.is_broken or not keeps_strict_schema(request, call.name, call.arguments):
                raise self._broken("tools", "made a call whose arguments break their schema")
        if named or is_cut:
            return
        if request.must_call:
            raise self._broken("tool_choice", "made no call")
        if (wanted := request.schema_wanted) is not None and not conforms(content, wanted):
            raise self._broken(request.format_field, "gave an answer that breaks the schema")
        if not follows_constraint(content, request):
            raise self._broken(request.format_field, "gave an answer that does not match it")

    def _broken(self, field: str, what: str) -> ApiError:
        message = f"{field}: the model {what}, which this pool's engine cannot prevent"
        may_differ = self._request.seed is None and self._request.temperature > 0
        return ApiError(
            Kind.UNAVAILABLE, "constraint_not_met", message, field=field, may_retry=may_differ
        )


def strict_schemas(request: Request) -> list[Schema]:
    """Return the schemas that an answer may never break."""
    schemas = [each.parameters | {"type": "object"} for each in request.may_call if each.strict]
    return schemas if request.schema_wanted is None else [*schemas, request.schema_wanted]


def keeps_strict_schema(request: Request, name: str, arguments: str) -> bool:
    """Say whether a call's arguments keep to its function's schema, if that is strict."""
    strict = (each for each in request.may_call if each.name == name and each.strict)
    try:
        return all(conforms(arguments, each.parameters | {"type": "object"}) for each in strict)
    except UnenforceableError:  # it is too large as a whole, and was enforced part by part
        return True


def conforms(text: str, schema: Schema) -> bool:
    """Say whether `text` is JSON that the schema allows, in time that the schema cannot blow up.

    A grammar takes an object's keys only in its schema's order, with undeclared ones last. So if
    the model's order fails, the keys of both are sorted.
    """
    declared = _property_names(schema)
    try:
        value = json.loads(text, parse_float=_plain_number, parse_int=Number)
        return _matches(_written(value, list), schema) or _matches(
            _written(value, lambda keys: sorted(keys, key=lambda key: (key not in declared, key))),
            json.loads(json.dumps(schema, sort_keys=True)),
        )
    except (ValueError, InvalidOperation, RecursionError):
        return False


def _plain_number(text: str) -> Number:
    """Write a number with no exponent and no last zeros, as a grammar's ranges have it."""
    if not (number := Decimal(text)):
        return Number("0")
    if abs(number.adjusted()) > _MOST_EXPONENT:
        return Number(text)
    whole, _, fraction = f"{number:f}".partition(".")
    return Number(f"{whole}.{fraction.rstrip('0')}".removesuffix("."))


def _matches(text: str, schema: Schema) -> bool:
    matcher = byte_matcher(json_grammar(schema))
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def _written(value: Any, ordered: Callable[[Collection[str]], list[str]]) -> str:
    """Write JSON with the spaces and escapes that the grammar takes."""
    if isinstance(value, dict):
        pairs = (f"{_written(k, ordered)}: {_written(value[k], ordered)}" for k in ordered(value))
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(_written(each, ordered) for each in value) + "]"
    if isinstance(value, Number):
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
