"""The Responses API's kinds of tools, as the model is shown them and as their calls come back."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sordino.app.api.openai.responses.tools import Toolbox
from sordino.app.protocol.request import Tool
from tests.app.api.scripted import answering, call, refusal, respond
from tests.app.inputs.templates import Model, real_template

USER = {"role": "user", "content": "Hi"}
PATCH = {
    "type": "custom",
    "name": "patch",
    "description": "Edits files.",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: HUNK+"},
}


def function(name, **more):
    return {"type": "function", "name": name, "parameters": {"type": "object"}} | more


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "description": f"All of {name}.", "tools": [*tools]}


def offered(prompt):
    listed = prompt.partition("<tools>\n")[2].partition("\n</tools>")[0]
    return [json.loads(line)["function"]["name"] for line in listed.splitlines()]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("model"), real_template("qwen3"))


@pytest.mark.parametrize("stream", [False, True])
async def test_a_call_in_a_namespace_comes_back_with_it_and_goes_back_as_it_was(model, stream):
    tools = [
        function("add"),
        namespace("notes", function("add")),
        namespace("sums", function("add")),
    ]
    said = f"{call('sums__add', a=1)}\n{call('add', a=2)}"
    async with answering(model, said) as front:
        response, _ = await respond(front, {"input": "Hi", "tools": tools}, stream)
        results = [
            {"type": "function_call_output", "call_id": each["call_id"], "output": "4"}
            for each in response["output"]
        ]
        await respond(front, {"input": [USER, *response["output"], *results], "tools": tools})
    calls = [(each.get("namespace"), each["name"]) for each in response["output"]]
    assert calls == [("sums", "add"), (None, "add")]
    assert offered(front.prompts[0]) == ["add", "notes__add", "sums__add"]
    assert "All of notes." in front.prompts[0]
    assert said in front.prompts[1]


names = st.sampled_from(["a", "a_", "a__b", "b", "_b", "functions", "x" * 64, "x" * 63 + "y"])


@given(st.lists(st.tuples(st.none() | names | st.just("a."), names), unique=True, max_size=12))
def test_every_tool_gets_a_valid_name_of_its_own(keys):
    plain = [function(name) for space, name in keys if space is None]
    inside = [namespace(space, function(name)) for space, name in keys if space is not None]
    toolbox = Toolbox([("tools", inside + plain)])
    shown = [Tool.model_validate(each).function.name for each in toolbox.functions()]
    assert {toolbox.target_of(each).key for each in shown} == set(keys)
    assert {each["name"] for each in plain} <= set(shown)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_custom_tool_gets_its_free_text(model, stream):
    text = '*** "a"\n\\b'
    async with answering(model, call("patch", input=text)) as front:
        response, events = await respond(front, {"input": "Hi", "tools": [PATCH]}, stream)
        (item,) = response["output"]
        parts = [{"type": "input_text", "text": word} for word in ("Applied", "well")]
        result = {"type": "custom_tool_call_output", "call_id": item["call_id"], "output": parts}
        await respond(front, {"input": [USER, item, result], "tools": [PATCH]})
    assert (item["type"], item["input"], item["status"]) == ("custom_tool_call", text, "completed")
    assert "".join(each.get("delta", "") for each in events) == (text if stream else "")
    assert "start: HUNK+" in front.prompts[0]
    assert call("patch", input=text) in front.prompts[1]
    assert "<tool_response>\nApplied\nwell\n" in front.prompts[1]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", ["patch", "find"])
async def test_a_broken_call_is_incomplete_and_a_whole_one_before_it_is_not(model, name, stream):
    whole = call(name, input="rm logs")
    body = {"input": "Hi", "tools": [PATCH, function("find")]}
    async with answering(model, f"{whole}\n{whole[: whole.index(' logs')]}") as front:
        response, _ = await respond(front, body, stream)
        results = [
            {"type": "function_call_output", "call_id": each["call_id"], "output": "No."}
            for each in response["output"]
        ]
        await respond(front, body | {"input": [USER, *response["output"], *results]})
    assert front.prompts[1].count("<tool_response>") == 2
    assert response["status"] == "incomplete"
    assert [each["status"] for each in response["output"]] == ["completed", "incomplete"]
    broken = response["output"][1]
    text = broken.get("input", broken.get("arguments"))
    assert text.startswith('{"input": "rm')
    with pytest.raises(json.JSONDecodeError):
        json.loads(text)


async def test_a_custom_call_with_other_arguments_loses_none(model):
    async with answering(model, call("patch", input="rm", only="logs")) as front:
        response, _ = await respond(front, {"input": "Hi", "tools": [PATCH]})
    (item,) = response["output"]
    assert item["status"] == "incomplete"
    assert json.loads(item["input"]) == {"input": "rm", "only": "logs"}


async def test_tools_may_come_in_the_input_and_from_a_search(model):
    search = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
    added = {"type": "additional_tools", "role": "developer", "tools": [search, function("old")]}
    async with answering(model, call("tool_search", query="notes")) as front:
        response, _ = await respond(front, {"input": [added, USER]}, stream=True)
        (item,) = response["output"]
        found = [
            namespace("notes", function("add", defer_loading=True)),
            function("old", description=None),
        ]
        result = {"type": "tool_search_output", "call_id": item["call_id"], "tools": found}
        await respond(front, {"input": [added, USER, item, result]})
    assert (item["type"], item["arguments"]) == ("tool_search_call", {"query": "notes"})
    assert offered(front.prompts[1]) == ["tool_search", "old", "notes__add"]
    assert "You can now call: notes__add, old" in front.prompts[1]


async def test_a_search_with_a_number_that_json_cannot_hold_is_incomplete(model):
    tools = [{"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}]
    async with answering(model, call("tool_search", limit=7).replace("7", "1e400")) as front:
        response, _ = await respond(front, {"input": "Hi", "tools": tools})
    (item,) = response["output"]
    assert (item["status"], item["arguments"]) == ("incomplete", '{"limit": 1e400}')


async def test_a_past_call_in_the_usual_namespace_is_one_of_the_plain_function(model):
    past = {"type": "function_call", "call_id": "c", "name": "add", "namespace": "functions"}
    result = {"type": "function_call_output", "call_id": "c", "output": "4"}
    async with answering(model, "Hello.") as front:
        await respond(front, {"input": [USER, past, result], "tools": [function("add")]})
    assert call("add") in front.prompts[0]


async def test_words_in_a_field_that_an_item_does_not_have_are_refused(model):
    past = {"type": "function_call", "call_id": "c", "name": "add"}
    async with answering(model, "Hello.") as front:
        for item, name in [(USER, "refusal"), ({"type": "reasoning"}, "text"), (past, "input")]:
            error = await refusal(front, {"input": [USER, item | {name: "Words."}]})
            assert error["param"] == f"input.1.{name}"


async def test_a_turn_goes_on_without_web_search_and_its_reply_says_so(model):
    tools = [{"type": "web_search"}, function("find"), {"type": "web_search_preview"}]
    async with answering(model, "Hello.") as front:
        response, _ = await respond(front, {"input": "Hi", "tools": tools})
    assert offered(front.prompts[0]) == [each["name"] for each in response["tools"]] == ["find"]


async def test_a_choice_can_name_any_kind_of_tool_or_allow_some(model):
    body = {"input": "Hi", "tools": [function("a"), namespace("n", function("b")), PATCH]}
    allowed = [{"type": "function", "name": "b"}, {"type": "web_search"}]
    async with answering(model, call("n__b"), call("patch", input=""), call("n__b")) as front:
        choices = allowed[0], {"type": "custom", "name": "patch"}
        for choice in choices:
            response, _ = await respond(front, body | {"tool_choice": choice})
            assert response["tool_choice"] == choice
        choice = {"type": "allowed_tools", "mode": "required", "tools": allowed}
        response, _ = await respond(front, body | {"tool_choice": choice})
    assert (offered(front.prompts[2]), response["tool_choice"]) == (["n__b"], "required")


async def test_a_tool_that_cannot_be_offered_is_refused_by_its_place(model):
    twins = [namespace(each, function("f")) for each in "ab"]
    unknown = {"type": "allowed_tools", "tools": [{"type": "namespace", "name": "c"}]}
    many = [namespace(f"n{n}", *(function(f"f{m}") for m in range(65))) for n in range(2)]
    async with answering(model, "Hello.") as front:
        for fields, param, words in [
            ({"tools": [function("a"), {"type": "file_search"}]}, "tools.1", "type file_search"),
            ({"tools": [{"type": "A secret"}]}, "tools.0", "an unknown tool type"),
            ({"tools": [namespace("n", PATCH, {"type": "mcp"})]}, "tools.0.tools.1", "type mcp"),
            ({"tools": [{"type": "web_search"}, function("a b")]}, "tools.1.name", "pattern"),
            ({"tools": [function("a", parameter={})]}, "tools.0.parameter", "not a supported"),
            ({"tools": [function("a"), PATCH | {"name": "a"}]}, "tools", "the same name"),
            ({"tools": many}, "tools", "at most 128"),
            ({"tool_choice": {"type": "web_search"}}, "tool_choice", "type web_search"),
            ({"tools": twins, "tool_choice": unknown}, "tool_choice.tools.0", "namespaces"),
            ({"tools": twins, "tool_choice": function("f")}, "tool_choice", "namespace"),
            ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice", "tool"),
        ]:
            error = await refusal(front, {"input": "Hi"} | fields)
            assert error["param"] == param
            assert re.match(f"{param}: .*{words}", error["message"])
    assert not front.prompts
