"""Says which JSON types a function's schema allows for one of its parameters."""

import json
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

from llguidance import LLMatcher

from sordino.app.inputs.answers.arguments import NO_FORCING, Schema, properties_of, referenced
from sordino.app.inputs.answers.literals import Number
from sordino.replicas.model.grammar import byte_matcher

Kinds = frozenset[str]

ANY_KIND = frozenset({"string", "integer", "number", "boolean", "array", "object", "null"})
_STRING = frozenset({"string"})
_OTHER_NAMES_OF_STRING = "str", "String", "STRING", "text"  # in schemas that are not quite valid
_OF_STRINGS_ALONE = frozenset({"pattern", "format", "minLength", "maxLength"})
_KIND_OF: dict[type, str] = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
# References can loop and multiply, so the work has limits, for one parameter and for all.
_MOST_STEPS_IN_ALL = 100_000
_MOST_STEPS, _MOST_DEPTH, _MOST_LISTED = 256, 32, 1024
_MOST_PATTERNS, _MOST_PATTERN_CHARACTERS = 16, 256


def kind_of(value: Any) -> str:
    """Return a value's type, by its name in JSON Schema."""
    if isinstance(value, Number):
        return "integer" if value.lstrip("-").isdigit() else "number"
    return _KIND_OF[type(value)]


class ParameterKinds:
    """The types of one function's parameters, in one answer."""

    def __init__(self, parameters: Schema) -> None:
        self._root = parameters
        self._patterns: dict[str, LLMatcher] = {}
        self._steps_left = self._steps_in_all = 0

    def allowed(self, key: str, text: str) -> Kinds:
        """Return the types that `key` may have, when its value is written as `text`."""

        def of_value(schema: Schema) -> Kinds:
            return _stated_kinds(schema, text)

        def of_object(schema: Schema) -> Kinds:
            described = self._subschemas(schema, key)
            if described == [False]:
                return frozenset()
            return _common(self._combined(each, of_value) for each in described)

        self._begin_parameter()
        return self._combined(self._root, of_object) or ANY_KIND

    def is_string(self, schema: Schema) -> bool:
        """Say whether a schema, which may refer to the parameters' own, is for strings alone."""
        self._begin_parameter()
        return self._combined(schema, lambda each: _stated_kinds(each, None)) == _STRING

    def _combined(self, schema: Any, own: Callable[[Schema], Kinds], depth: int = 0) -> Kinds:
        """Join what `own` says of a schema with what it says of those that the schema names."""
        self._steps_left -= 1
        self._steps_in_all += 1
        if not isinstance(schema, dict) or self._steps_left < 0 or depth > _MOST_DEPTH:
            return ANY_KIND
        parts = _listed(schema, "allOf")
        if isinstance(reference := schema.get("$ref"), str):
            parts.append(referenced(reference, self._root))
        limits = [own(schema), *(self._combined(each, own, depth + 1) for each in parts)]
        for keyword in ("anyOf", "oneOf"):
            options = [self._combined(each, own, depth + 1) for each in _listed(schema, keyword)]
            # An option that is silent must not hide the type that another one states.
            if stated := [each for each in options if each != ANY_KIND]:
                limits.append(frozenset().union(*stated))
        kinds = _common(limits)
        return kinds | {"null"} if schema.get("nullable") is True else kinds

    def _subschemas(self, schema: Schema, key: str) -> list[Any]:
        """Return the schemas that an object's schema applies to the value of `key`."""
        found = [properties_of(schema)[key]] if key in properties_of(schema) else []
        if isinstance(patterns := schema.get("patternProperties"), dict):
            for pattern in islice(patterns, _MOST_PATTERNS):
                if self._matches(pattern, key):
                    found.append(patterns[pattern])
        return found or [schema.get("additionalProperties", schema.get("unevaluatedProperties"))]

    def _matches(self, pattern: str, key: str) -> bool:
        """Match by llguidance, whose work has limits, and which has no cache that tenants share."""
        if pattern not in self._patterns:
            if len(self._patterns) >= _MOST_PATTERNS or len(pattern) > _MOST_PATTERN_CHARACTERS:
                return False
            self._patterns[pattern] = byte_matcher(_of_strings(pattern))
        matcher = self._patterns[pattern].deep_copy()
        written = json.dumps(key, ensure_ascii=False).encode()
        return matcher.consume_tokens(list(written)) and matcher.is_accepting()

    def _begin_parameter(self) -> None:
        self._steps_left = min(_MOST_STEPS, _MOST_STEPS_IN_ALL - self._steps_in_all)


def _of_strings(pattern: str) -> str:
    """Return a grammar for the JSON strings that a pattern matches."""
    schema = json.dumps({"type": "string", "pattern": pattern})
    return f"{NO_FORCING}\nstart: %json {schema}"


def _stated_kinds(schema: Schema, text: str | None) -> Kinds:
    """Return the types that a schema's own keywords allow."""
    choices = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(choices, list) and choices:
        if text is not None and text in choices[:_MOST_LISTED]:
            return _STRING
        return _with_integers(map(kind_of, choices[:_MOST_LISTED]))
    stated = schema.get("type")
    names = stated[: len(ANY_KIND)] if isinstance(stated, list) else [stated]
    if known := _with_integers(each for each in ANY_KIND if each in names):
        return known
    if any(each in _OTHER_NAMES_OF_STRING for each in names):
        return _STRING
    return _STRING if any(each in schema for each in _OF_STRINGS_ALONE) else ANY_KIND


def _with_integers(names: Iterable[str]) -> Kinds:
    kinds = frozenset(names)
    return kinds | {"integer"} if "number" in kinds else kinds


def _listed(schema: Schema, keyword: str) -> list[Any]:
    return found[:_MOST_STEPS] if isinstance(found := schema.get(keyword), list) else []


def _common(limits: Iterable[Kinds]) -> Kinds:
    return ANY_KIND.intersection(*limits)
