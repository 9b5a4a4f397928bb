"""However a Responses body is damaged, it is read, or refused by one of its own fields."""

import copy
import json

import pytest

from sordino.app.api.openai.field_names import respell
from sordino.app.api.openai.requests import read_body
from sordino.app.api.openai.responses.request import as_chat
from sordino.app.api.openai.responses.sealing import CARRIER_PREFIX, Seal
from sordino.app.protocol.errors import ApiError

SEAL = Seal(b"secret", "a", "")
CARRIER = CARRIER_PREFIX + SEAL.close({"msg_1": {"role": "assistant", "content": "a"}}, "items")
FUNCTION = {"type": "function", "name": "f", "description": "d", "parameters": {}, "strict": False}
CUSTOM = {"type": "custom", "name": "c", "format": {"type": "grammar", "definition": "start: A"}}
NAMESPACE = {"type": "namespace", "name": "n", "description": "d", "tools": [FUNCTION, CUSTOM]}
BODY = {
    "instructions": "a",
    "input": [
        {"type": "additional_tools", "tools": [{"type": "tool_search", "execution": "client"}]},
        {"type": "configuration_update", "reasoning": {"effort": "low"}, "text": {}},
        {"role": "user", "name": "b", "content": [{"type": "input_text", "text": "a"}]},
        {"type": "agent_message", "author": "b", "content": [{"type": "input_text", "text": "a"}]},
        {"type": "reasoning", "summary": [], "encrypted_content": SEAL.close("a", "reasoning")},
        {"type": "item_reference", "id": "msg_1"},
        {"type": "item_reference", "id": CARRIER},
        {"type": "function_call", "call_id": "1", "name": "f", "namespace": "n", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "2", "name": "c", "input": "a"},
        {"type": "tool_search_call", "call_id": "3", "arguments": {}},
        {"type": "function_call_output", "call_id": "1", "output": "a"},
        {"type": "custom_tool_call_output", "call_id": "2", "output": "a"},
        {"type": "tool_search_output", "call_id": "3", "tools": [FUNCTION]},
    ],
    "tools": [{"type": "web_search"}, NAMESPACE, FUNCTION | {"allowed_callers": ["direct"]}],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [FUNCTION, NAMESPACE]},
    "reasoning": {"effort": "low", "summary": "auto", "context": "current_turn"},
    "text": {"verbosity": "low", "format": {"type": "json_schema", "name": "s", "schema": {}}},
    "include": ["reasoning.encrypted_content"],
    "max_output_tokens": 5,
    "store": False,
}


def paths_in(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from paths_in(value[key], (*path, key))


def error_of(body):
    def translate(fields):
        wire_names.update(as_chat(fields, SEAL, "")[1])
        return {}

    wire_names = {}
    try:
        read_body("input", translate, json.dumps(body).encode()).request.check()
    except ApiError as error:
        respell(error, wire_names)
        return error
    return None


def test_the_whole_body_is_read():
    assert error_of(BODY) is None


@pytest.mark.parametrize(
    "damage",
    [None, 7, True, "", "A SECRET" * 200, [], [[7]], {}, {"a": []}],
    ids=lambda each: repr(each)[:9],
)
def test_damage_anywhere_is_harmless_or_is_refused_where_it_is(damage):
    for *outer, last in paths_in(BODY):
        parent = body = json.loads(json.dumps(BODY))
        for key in outer:
            parent = parent[key]
        parent[last] = copy.deepcopy(damage)
        if error := error_of(body):
            # A damaged tool may be missed first by the choice that names it.
            assert error.field.split(".")[0] in ([*outer, last][0], "tool_choice"), (outer, last)
            assert "SECRET" not in error.message
