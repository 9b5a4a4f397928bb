"""Takes apart the JSON schema of a function's arguments."""

import re
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

# Else text that a grammar forces is tokenised ahead, and a short pattern can force gigabytes.
NO_FORCING = '%llguidance {"no_forcing": true}'
NOTES = frozenset({"title", "description", "default", "examples", "$schema", "deprecated"})
_MOST_BRANCHES, _MOST_REFERENCE_STEPS = 32, 32
_KINDS = "string", "integer", "number", "boolean", "array", "object", "null"
# What these mean depends on the keywords beside them.
_CONTEXTUAL = {"properties", "patternProperties", "additionalProperties", "items", "prefixItems"}


def properties_of(parameters: Schema) -> Schema:
    return found if isinstance(found := parameters.get("properties"), dict) else {}


def listed_strings(schema: Schema) -> list[str]:
    """Return the values that a schema lists, if all of them are strings."""
    choices = schema.get("enum", [schema.get("const")])
    return choices if isinstance(choices, list) and all(isinstance(c, str) for c in choices) else []


def referenced(reference: str, root: Schema) -> Any:
    """Return the part of `root` that a `$ref` points to, or None."""
    target: Any = root if reference.startswith("#") else None
    for escaped in unquote(reference).split("/", _MOST_REFERENCE_STEPS)[1:]:
        step = escaped.replace("~1", "/").replace("~0", "~")
        if isinstance(target, list):
            is_place = re.fullmatch("[0-9]{1,9}", step) and int(step) < len(target)
            target = target[int(step)] if is_place else None
        else:
            target = target.get(step) if isinstance(target, dict) else None
    return target


def branches(schema: Any, root: Schema) -> list[Schema]:
    """Return a schema's alternatives, each with one type at most and no reference at the top."""
    found, waiting = list[Schema](), [schema]
    for _ in range(_MOST_BRANCHES):  # references can loop
        if not waiting:
            break
        each = each if isinstance(each := waiting.pop(0), dict) else {}
        if isinstance(reference := each.get("$ref"), str):
            waiting.append(_in_place_of("$ref", each, referenced(reference, root)))
        elif isinstance(options := each.get("anyOf") or each.get("oneOf"), list):
            keyword = "anyOf" if each.get("anyOf") else "oneOf"
            waiting += [_in_place_of(keyword, each, part) for part in options[:_MOST_BRANCHES]]
        elif (flat := _without_all_of(each)) is not None:
            waiting.append(flat)
        elif isinstance(each.get("type"), list):
            waiting[:0] = _by_type(each)
        else:
            found += _strings_apart(each)
    return found


def _in_place_of(keyword: str, schema: Schema, part: Any) -> Any:
    """Return a part of a schema, with the keywords that stand beside it if they can be joined."""
    beside = {name: value for name, value in schema.items() if name != keyword}
    return _joined(beside, part) or part


def _without_all_of(schema: Schema) -> Schema | None:
    """Return one schema that says the same, or None if there is no `allOf` that can be joined."""
    if not isinstance(parts := schema.get("allOf"), list) or len(parts) > _MOST_BRANCHES:
        return None
    flat: Schema | None = {name: value for name, value in schema.items() if name != "allOf"}
    for part in parts:
        flat = None if flat is None else _joined(flat, part)
    return flat


def _joined(one: Schema, other: Any) -> Schema | None:
    if not isinstance(other, dict):
        return None
    one = {name: value for name, value in one.items() if name not in NOTES}
    if one and not _CONTEXTUAL.isdisjoint([*one, *other]):
        return None
    if any(one[name] != other[name] for name in one.keys() & other.keys()):
        return None
    return one | other


def _by_type(schema: Schema) -> list[Schema]:
    stated = schema["type"][: len(_KINDS) + 2]
    return [schema | {"type": kind} for kind in _KINDS if kind in stated]


def _strings_apart(schema: Schema) -> list[Schema]:
    """Split a list of values that mixes strings with others, which tags write differently."""
    if not isinstance(choices := schema.get("enum"), list):
        return [schema]
    strings = [each for each in choices if isinstance(each, str)]
    others = [each for each in choices if not isinstance(each, str)]
    if "type" in schema:
        return [schema | {"enum": strings if schema["type"] == "string" else others}]
    return [schema | {"enum": part} for part in (strings, others) if part] or [schema]
