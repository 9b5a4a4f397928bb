"""The check of a finished answer, against jsonschema."""

import json
import random

import jsonschema
import pytest

from sordino.app.inputs.answers.conformance import conforms

PET = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 3}, "age": {"type": "integer"}},
    "required": ["name"],
    "additionalProperties": False,
}
SCHEMA = {
    "type": "object",
    "properties": {
        "weight": {"type": "number", "minimum": 0.5, "maximum": 10},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "maxItems": 2},
        "code": {"anyOf": [{"type": "string", "pattern": "^[A-Z]{2}$"}, {"type": "null"}]},
    },
    "required": ["weight"],
    "$defs": {"pet": PET},
}


@pytest.mark.slow
def test_it_agrees_with_jsonschema_in_any_order_spacing_and_escaping():
    def some_of(**choices):
        names = rng.sample(sorted(choices), rng.randint(len(choices) - 1, len(choices)))
        return {name: rng.choice(choices[name]) for name in names}

    def pets():
        names, ages = ["Rex", "犬🍕", 'a"\n', "Fido"], [0, 12, -3, 2.5]
        return [some_of(name=names, age=ages) for _ in range(rng.choice([0, 1, 1, 2, 3]))]

    rng, verdicts = random.Random(0), []
    validator = jsonschema.Draft202012Validator(SCHEMA)
    for _ in range(400):
        weights, codes = [0.5, 3, 7.25, 10.0, 10.5, "3"], ["AB", None, "ABC"]
        value = some_of(weight=weights, pets=[pets()], code=codes, extra=[1e-9, {"b": 1, "a": []}])
        text = json.dumps(value, indent=rng.choice([None, 2]), ensure_ascii=rng.random() < 0.5)
        verdicts.append(conforms(text, SCHEMA))
        assert verdicts[-1] == validator.is_valid(value), text
    assert 50 < sum(verdicts) < 350


def test_text_that_is_no_json_or_is_costly_to_judge_does_not_conform():
    for text in ("", "{", '{"weight": NaN}', '{"weight": 1} more', "[" * 10**5, '"\\ud800"'):
        assert not conforms(text, {})
    assert not conforms(json.dumps("a" * 99 + "!"), {"type": "string", "pattern": "^(a+)+$"})


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": "number", "multipleOf": 0.5}, "1.50", "1.60"),
        ({"type": "number", "minimum": 0}, "1e-05", "-1e-05"),
        ({"type": "number", "maximum": 100}, "1E2", "100.00000000000000000001"),
        ({"type": "number", "minimum": 0}, "-0.0", "-0.1"),
        ({"enum": [0.5, 1.0]}, "1.0", "10.0"),
        ({"type": "integer"}, "50.0", "50.5"),
        ({"type": "number"}, "1e999999999", "1e"),
        ({"type": "string", "maxLength": 1}, '"\\u007f"', '"\\u007f\\u007f"'),
    ],
)
def test_a_value_is_judged_however_it_is_written(schema, valid, invalid):
    assert conforms(valid, schema)
    assert not conforms(invalid, schema)
