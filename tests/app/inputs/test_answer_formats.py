"""What a real template writes is read back, and what a grammar allows is read as valid calls."""

import json
import os
import random

import jsonschema
import numpy as np
import pytest
from transformers import AutoTokenizer

from sordino.app.protocol.errors import ApiError
from sordino.app.protocol.request import Request
from tests.app.inputs.templates import Model, real_template

# With reasoning and two calls, with two calls alone, and with one call.
THINKERS = (
    "qwen3 qwen3_5_think glm4moe glm5 deepseekv4_1_flash gemma4 laguna_v4 lfm2_2_5 inkling "
    "mistral_medium_3_5 nemotron_3_nano muse_glimmer muse_spark"
)
FAMILIES = dict.fromkeys(THINKERS.split(), (True, 2))
FAMILIES |= dict.fromkeys(
    ["qwen2_5", "qwen3_coder", "deepseekv3_v2", "deepseekv3_v5", "olmo3_instruct"], (False, 2)
)
FAMILIES |= {"gptoss": (True, 1), "llama3_1": (False, 1)}
NO_TEXT_BESIDE_CALLS = "gptoss", "llama3_1", "muse_glimmer"

PLACE = {
    "type": "object",
    "properties": {"x": {"type": "integer", "minimum": -9, "maximum": 9}},
    "required": ["x"],
    "additionalProperties": False,
}
PARAMETERS = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "description": "It.", "maxLength": 40},
        "count": {"type": "integer", "description": "It.", "minimum": 0, "maximum": 99},
        "digits": {"type": "string", "description": "It.", "pattern": "^[0-9]{3}$"},
        "place": {"$ref": "#/$defs/place"},
        "unit": {"anyOf": [{"enum": ["C", "F"]}, {"type": "null"}]},
        "yes": {"type": "boolean", "description": "It."},
    },
    "required": ["code", "count"],
    "additionalProperties": False,
    "$defs": {"place": PLACE},
}
TOOLS = [
    {"function": {"name": "find", "parameters": PARAMETERS}},
    {"function": {"name": "find_all"}},
]
STRICT = [{"function": each["function"] | {"strict": True}} for each in TOOLS]
FIRST = {
    "code": '  if a < "犬":\n    b}',
    "count": 7,
    "digits": "123",
    "place": {"x": 1},
    "unit": "C",
    "yes": True,
}
CALLS = [("find", FIRST), ("find_all", {})]
USER = [{"role": "user", "content": "Hi"}]
THOUGHT, TEXT = "It wants <two> things.\nSo call.", "One moment, to=you."


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    model = Model(folder := tmp_path_factory.mktemp("model"), real_template(request.param))
    model.name, model.reference = request.param, AutoTokenizer.from_pretrained(folder)
    return model


def asking(**fields):
    return Request(**{"messages": USER, "tools": TOOLS} | fields)


def written(model, thought="", text="", calls=(), **variables):
    """By transformers alone: the answer's turn, from the prompt's end up to an end token."""
    message = {"role": "assistant", "content": text}
    if thought:
        message |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), thought)
    for n, (name, arguments) in enumerate(calls):
        if model.name.startswith("deepseekv3"):  # these take them as text
            arguments = json.dumps(arguments, ensure_ascii=False)
        call = {
            "id": f"abcdefgh{n}",
            "type": "function",
            "function": {"name": name, "arguments": arguments},
        }
        message.setdefault("tool_calls", []).append(call)
    tools = [
        {"type": "function", "function": {"name": "find", "description": "", "parameters": PLACE}}
    ]
    options = {"tools": tools, "tokenize": False, **variables}
    prompt = model.reference.apply_chat_template(USER, add_generation_prompt=True, **options)
    whole = model.reference.apply_chat_template([*USER, message], **options)
    prompt, whole = (each.rpartition("Hi")[2] for each in (prompt, whole))
    assert whole.startswith(prompt.rstrip())
    answer = whole[len(os.path.commonprefix([prompt, whole])) :]  # noqa: RUF071
    for end in map(model.tokenizer.id_to_token, model.ends):
        answer = answer.partition(end)[0]
    return answer


def parsed(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]


def test_a_rendered_answer_is_read_back_however_it_is_cut_and_its_grammar_allows_it(family):
    thinks, count = FAMILIES[family.name]
    thought, text = THOUGHT * thinks, TEXT * (family.name not in NO_TEXT_BESIDE_CALLS)
    calls = [("find", FIRST | {"code": "a b"}), CALLS[1]] if family.name == "lfm2_2_5" else CALLS
    answer = written(family, thought, text, calls[:count])
    for frame_tokens in (1, 2, 7, 64, 10**6):
        *texts, found, reason = family.read(asking(), answer, frame_tokens)
        assert (texts, parsed(found), reason) == ([thought, text], calls[:count], "tool_calls")
    assert family.read(asking(parallel_tool_calls=False), answer)[2] == found[:1]
    if family.name not in ("gemma4", "lfm2_2_5", "inkling"):  # they quote or space JSON otherwise
        assert family.allows(
            asking(tools=STRICT, tool_choice="required"),
            written(family, thought, "", calls[:count]).rstrip(),
        )


def test_text_and_a_schema_follow_the_reasoning(family):
    thought = THOUGHT * (FAMILIES[family.name][0] and family.name != "gemma4")  # shown with calls
    for request in (asking(), asking(tools=[]), asking(tools=STRICT)):
        assert family.read(request, answer := written(family, thought, TEXT)) == (
            thought,
            TEXT,
            [],
            "stop",
        )
    assert family.allows(request, answer)
    request = asking(
        tools=[], response_format={"type": "json_schema", "json_schema": {"schema": PLACE}}
    )
    assert family.allows(request, written(family, thought, '{"x": 1}'))
    assert not family.allows(request, written(family, thought, '{"x": "1"}'))


def test_a_strict_call_cannot_escape_its_schema(family):
    thought = THOUGHT * FAMILIES[family.name][0]
    for arguments in ({"code": "a"}, {"code": "a", "count": 100}, FIRST | {"digits": "12"}):
        assert not family.allows(
            asking(tools=STRICT), written(family, thought, "", [("find", arguments)]).rstrip()
        )


@pytest.mark.slow
def test_whatever_a_forced_grammar_allows_is_read_as_valid_calls(family):
    request, rng = (
        asking(tools=STRICT, tool_choice="required", reasoning_effort="none"),
        random.Random(0),
    )
    grammar, names = family.structure(request).grammar, set()
    form = family.encoder._format.shape("").form
    closers = [form.thinking.close] if form.thinking else []
    closers += [form.calls.pairs.string[1]] if form.calls.style in ("tags", "braces") else []
    for _ in range(12):
        matcher, ids = family.encoder._grammars.matcher(grammar), []
        while not ids or ids[-1] not in family.ends:
            bits = np.unpackbits(
                np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little"
            )
            allowed = np.flatnonzero(bits).tolist()
            # Free text would never end by chance.
            spelled = family.encoder._format.marks.spelled
            endings = (
                map(family.ids, map(spelled, rng.sample(closers, len(closers))))
                if len(allowed) > 150 and rng.random() < 0.3
                else ()
            )
            more = next(
                (each for each in endings if matcher.validate_tokens(each) == len(each)), None
            )
            ids += (more := more or [rng.choice(allowed)])
            assert (
                matcher.is_accepting() if ids[-1] in family.ends else matcher.consume_tokens(more)
            )
        *_, calls, reason = family.read(
            request, family.tokenizer.decode(ids[:-1], skip_special_tokens=False)
        )
        assert reason == "tool_calls"
        for name, arguments in parsed(calls):
            jsonschema.validate(arguments, PARAMETERS if name == "find" else {"const": {}})
            names.add(name)
    assert names == {"find", "find_all"}


def test_a_cut_call_is_not_valid_and_goes_back_into_the_chat_with_any_schema(family):
    answer = written(family, THOUGHT * FAMILIES[family.name][0], "", CALLS[:1])
    *_, ((name, cut),), reason = family.read(asking(), answer.partition("123")[0], reason="length")
    assert (name, reason) == ("find", "length")
    with pytest.raises(ValueError):
        json.loads(cut)
    odd = [
        True,
        {},
        {"type": ["string", "null"]},
        {"type": "array"},
        {"oneOf": [{}, {}]},
        {"$ref": "#"},
        {"type": 7},
    ]
    tools = [
        {
            "function": {
                "name": "odd",
                "parameters": {"properties": dict(zip("abcdefg", odd, strict=True))},
            }
        }
    ]
    ids = ["call_" + each * 24 for each in "ab"]
    calls = [
        {"id": n, "function": {"name": "find", "arguments": a}}
        for n, a in zip(ids, (cut, ""), strict=True)
    ]
    chat = [*USER, {"role": "assistant", "content": "Wait", "reasoning": "Hm", "tool_calls": calls}]
    chat += [
        {"role": "tool", "tool_call_id": each, "content": f"Result {each[-1]}"} for each in ids
    ]
    request = asking(messages=chat, tools=tools, tool_choice="required")
    prompt = family.tokenizer.decode(family.encoder._encode(request), skip_special_tokens=False)
    assert "Result a" in prompt.partition("Result b")[0]
    assert family.structure(request).grammar


def test_reasoning_in_the_history_reaches_the_template(family):
    call = {"id": "abcdefghi", "function": {"name": "find", "arguments": "{}"}}
    chat = [*USER, {"role": "assistant", "reasoning": THOUGHT, "tool_calls": [call]}]
    chat.append({"role": "tool", "tool_call_id": call["id"], "content": "4"})
    prompt = family.tokenizer.decode(family.encoder._encode(asking(messages=chat)))
    assert (THOUGHT in prompt) == FAMILIES[family.name][0]


def test_tags_that_are_tokens_but_not_control_tokens(tmp_path):
    model = Model(
        tmp_path, real_template("qwen3"), ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    )
    model.name, model.reference = "qwen3", AutoTokenizer.from_pretrained(tmp_path)
    answer = written(model, THOUGHT, TEXT, CALLS)
    assert parsed(model.read(asking(), answer)[2]) == CALLS
    assert model.allows(asking(), answer)
    assert not model.allows(asking(), answer.replace('"count": 7', '"count": "7"'))
    assert model.read(asking(tool_choice="none"), answer)[1].endswith("</tool_call>")
    assert (
        model.read(asking(), " Use <think> or <tool_call> tags. ")[1]
        == " Use <think> or <tool_call> tags. "
    )


def test_a_format_that_cannot_be_derived_is_read_by_the_response_template_that_it_ships(tmp_path):
    template = (
        "{{ tools | tojson }}{% for m in messages %}{{ m.content }}"
        "{% for c in m.tool_calls or [] %}"
        "<use>{{ c.function.arguments | tojson }} on {{ c.function.name }}</use>{% endfor %}"
        "</s>{% endfor %}"
    )
    with pytest.raises(ApiError, match="no tool calls that Sordino can read"):
        Model(tmp_path, template).structure(asking())
    calls = {
        "open": "<use>",
        "close_pattern": r" on (?P<name>\w+)</use>",
        "content": "json",
        "repeats": True,
    }
    calls["transform"] = {
        "type": "function",
        "function": {"name": "{name}", "arguments": "{content}"},
    }
    shipped = {"start_anchor": "</s>", "fields": {"tool_calls": calls, "content": {}}}
    model = Model(tmp_path, template, response_template=shipped)
    assert model.read(asking(), 'So<use>{"a": 1} on find</use>') == (
        "",
        "So",
        [("find", '{"a": 1}')],
        "tool_calls",
    )
    assert model.read(asking(), "So<use>{ on find</use>!")[1:] == (
        "So!",
        [("find", "BROKEN CALL: <use>{ on find</use>")],
        "length",
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_coder"])
@pytest.mark.parametrize("count", [320, 490, 990, 1700])
def test_no_schema_overflows_the_grammars_stack(tmp_path, name, count):
    def chain(link):
        links = {f"{n}": link({"$ref": f"#/$defs/{n + 1}"}) for n in range(count)}
        return {"properties": {"a": {"$ref": "#/$defs/0"}}, "$defs": links | {f"{count}": {}}}

    names, model = [f"{n:x}" for n in range(count)], Model(tmp_path, real_template(name))
    for schema in [
        chain(lambda link: {"items": link}),
        chain(lambda link: {"properties": {"a": link}}),
        {"properties": dict.fromkeys(names, True)},
        {"required": names},
        {"properties": {"a": {"prefixItems": [True] * count, "type": ["array"] * count}}},
    ]:
        tools = [{"function": {"name": "f", "parameters": schema}}]
        assert model.structure(asking(tools=tools, tool_choice="required")).grammar
        wanted = {"type": "json_schema", "json_schema": {"schema": schema}}
        if count > 1000:
            with pytest.raises(ApiError, match="1000 subschemas"):
                model.structure(asking(tools=[], response_format=wanted))


def test_values_in_tags_are_kept_as_they_were_written(tmp_path):
    def arguments(body):
        text = f"<tool_call>\n<function=f>\n{body}\n</function>\n</tool_call>"
        return model.read(asking(tools=tools), text)[2][0][1]

    model = Model(tmp_path, real_template("qwen3_coder"))
    tools = [
        {"function": {"name": "f", "parameters": {"properties": {"a": {"enum": ["1", "None"]}}}}}
    ]
    for value in ("1", "None", "x</parameter>y", "\n a\n"):
        assert json.loads(arguments(f"<parameter=a>\n{value}\n</parameter>")) == {"a": value}
    assert (
        arguments("<parameter=a>1</parameter> <parameter=b>2</parameter>") == '{"a": "1", "b": 2}'
    )
    text = r'<|tool_call>call:find{a:"\ud83d"}<tool_call|>'
    assert Model(tmp_path, real_template("gemma4")).read(asking(), text)[2] == [
        ("find", r'{"a": "\ud83d"}')
    ]
