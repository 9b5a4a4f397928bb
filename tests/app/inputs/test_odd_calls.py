"""Calls that stray from their template, the types of their values, and calls inside thoughts."""

import functools
import json

import pytest

from sordino.app.inputs.answers.source import Source
from sordino.app.protocol.errors import ApiError
from sordino.app.protocol.frames import Frame
from sordino.replicas.protocol.tokens import Token
from tests.app.inputs.calls import IDS_AS_NAMES, SHIPPED, USER, Call, frames_of, joined, offering
from tests.app.inputs.templates import Model, real_template

STRINGS = {"properties": {"a": {"type": "string"}, "b": {"type": "string"}}}
ASKING = offering(f=STRINGS, g=STRINGS)
A, AB = ("f", {"a": "x"}), ("f", {"a": "x", "b": "y"})
OWN = {"ids": (IDS_AS_NAMES, None)} | SHIPPED


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    @functools.cache
    def model(name):
        source, shipped = OWN.get(name) or (real_template(name), None)
        config = {"response_template": shipped} if shipped else {}
        return Model(tmp_path_factory.mktemp("model"), source, **config)

    return model


@pytest.fixture
def read(model_of):
    def answer(name, text, request=ASKING, reason="stop"):
        model = model_of(name)
        make = model.structure(request).parser
        by_token, *others = (
            joined(frames_of(model, make(False), text, size, reason)) for size in (1, 5, 10**6)
        )
        assert others == [by_token] * 2
        return by_token

    return answer


def pair(key, value):
    return f"<parameter={key}>\n{value}\n</parameter>\n"


def function(body, name="f"):
    return f"<function={name}>\n{body}</function>\n"


def block(body):
    return f"<tool_call>\n{body}</tool_call>"


X, Y = pair("a", "x"), pair("b", "y")
TAGGED = block(function(X))
JSON = block('{"name": "f", "arguments": {"a": "x"}}\n')


def python(body):
    return f"<|tool_call_start|>[{body}]<|tool_call_end|>"


@pytest.mark.parametrize(
    ("name", "text", "calls"),
    [
        ("qwen3_coder", block(function(f"{X}<parameter=b>\ny\n")), [AB]),
        ("qwen3_coder", block(function(X) + function(Y, "g")), [A, ("g", {"b": "y"})]),
        ("qwen3_coder", function(X), [A]),
        ("qwen3_coder", f"<tool_call>\n{TAGGED}\n</tool_call>", [A]),
        ("qwen3_coder", block(f"<function=f>\n{X}"), [A]),
        ("qwen3_coder", block(function("<parameter=a>x</parameter> " + Y)), [AB]),
        ("qwen3_coder", block(function(X, "other")), [("other", {"a": "x"})]),
        ("qwen3", block('{"arguments": {"a": "x"}, "name": "f"}\n') + f"\n{JSON}", [A, A]),
        ("qwen3", block('{"name": "f", "arguments": "{\\"a\\": \\"x\\"}"}\n'), [A]),
        ("qwen3", block("{'name': 'f', 'arguments': {'a': 'x'}}\n"), [A]),
        ("qwen3", block('{"name": "f"}\n'), [("f", {})]),
        ("qwen3", block('{"name": "f", "arguments": null}\n'), [("f", {})]),
        ("qwen3", block('{"name": "f", "arguments": {"a": "x"}, "id": "1"}\n') + JSON, [A, A]),
        ("qwen3_coder", block(function("<parameter=a>\nx</parameter>\n" + Y)), [AB]),
        (
            "lfm2_2_5",
            python(r"f(a=r'\n\'', b=" + r'"s/a\/b/")'),
            [("f", {"a": r"\n\'", "b": r"s/a\/b/"})],
        ),
        ("lfm2_2_5", python("f(a=(1, 2), b=(3,))"), [("f", {"a": [1, 2], "b": [3]})]),
        ("qwen3", block('{"name": "f", "arguments": {"a": "x"}}\n' * 2), [A, A]),
        ("qwen3", JSON.removeprefix("<tool_call>\n"), [A]),
        ("qwen3", JSON.removesuffix("</tool_call>"), [A]),
        ("qwen3", JSON.replace("}}", "}"), [A]),
        ("qwen3", JSON.replace("x", "x\ny"), [("f", {"a": "x\ny"})]),
        ("llama3_1", '{"parameters": {"a": "x"}, "name": "f"}', [A]),
        ("mistral_medium_3_5", '[TOOL_CALLS]f[ARGS]"{\\"a\\": \\"x\\"}"', [A]),
        ("mistral_medium_3_5", '[TOOL_CALLS]f[ARGS]{"a": "[THINK]"}', [("f", {"a": "[THINK]"})]),
        ("gptoss", '<|channel|>commentary to=functions.f json<|message|>{"a":"x"}', [A]),
        ("lfm2_2_5", python("f(a='x', b=\"y\",), f(a='''x''')"), [AB, A]),
        ("lfm2_2_5", python(r"f(a='\x41\d\u00e9\101')"), [("f", {"a": "A\\déA"})]),
        (
            "glm5",
            "</think><tool_call>f<arg_key>a</arg_key><arg_value><|user|></arg_value></tool_call>",
            [("f", {"a": "<|user|>"})],
        ),
        ("shipped json", '<use>{"a": "<s>"} on f</use>', [("f", {"a": "<s>"})]),
        (
            "shipped tags",
            "<use><arg=a>7</arg><arg=c>7</arg> on f</use>",
            [("f", {"a": "7", "c": 7})],
        ),
    ],
)
def test_a_call_that_can_mean_only_one_thing_is_repaired(read, name, text, calls):
    answer = read(name, text)
    assert (answer.content, answer.whole_calls, answer.finish_reason) == ("", calls, "tool_calls")


@pytest.mark.parametrize(
    ("name", "text", "called"),
    [
        ("qwen3_coder", block(function(f"<parameter=a>\nx\n{Y}")), "f"),
        ("qwen3_coder", block(function(f"{X}stray\n{Y}")), "f"),
        ("qwen3_coder", block(function(X + Y + Y)), "f"),
        ("qwen3_coder", TAGGED + Y, "f"),
        ("qwen3_coder", block(function(pair("a", 'split("</parameter><parameter=b>", y)'))), "f"),
        ("qwen3", block(r'{"arguments": {"b": "C:\apps\new\y"}, "name": "f"}'), "f"),
        ("lfm2_2_5", python("f(a=('y'))"), "f"),
        ("qwen3_coder", block(function(pair("b", f"y\n{TAGGED}"))), "f"),
        ("qwen3_coder", block(function(f"{X}<parameter=b>\ny\n</param\n")), "f"),
        ("qwen3_coder", f"<tool_call>\n<function=f>\n{Y}", "f"),
        ("qwen3_coder", "<tool_call>\n<function=y", "broken_call"),
        ("qwen3", block('{"name": "f", "arguments": {"a": "x", "a": "y"}}\n'), "f"),
        ("qwen3", block('{"name": "f", "arguments": {"a": "x"}, "b": "y"}\n'), "f"),
        ("qwen3", block('{"name": "f", "arguments": {"a": {"c": 1, "b": "y"}}\n'), "f"),
        ("qwen3", block('{"name": "f", "arguments": {"a": 007, "b": "y"}}\n'), "f"),
        ("qwen3", block('{"name": "f", "arguments": {"a": NaN, "b": "y"}}\n'), "f"),
        ("qwen3", block('{"name": "f", "args": {"b": "y"}}\n'), "f"),
        ("qwen3", '<tool_call>\n{"name": "y', "broken_call"),
        ("mistral_medium_3_5", '[TOOL_CALLS]f[ARGS]{"a": "x"}, "b": "y"}', "f"),
        ("mistral_medium_3_5", '[TOOL_CALLS]f{"b": "y"}', "f"),
        ("gptoss", ' to=functions.f<|channel|>commentary json{"b": "y"}', "f"),
        ("lfm2_2_5", python("f('y')"), "f"),
        ("lfm2_2_5", python("f(a='x', a='y')"), "f"),
        ("lfm2_2_5", python("f(a='x'), b='y')"), "f"),
        ("gemma4", '<|tool_call>call:f{a:<|"|>x,b:<|"|>y<|"|>}<tool_call|>', "f"),
        ("shipped json", '<use>{"a": "x", "a": "y"} on f</use>', "f"),
        ("shipped tags", "<use><arg=a>x</arg><arg=b>y on f</use>", "f"),
        ("shipped tags", "<use><arg=b>y</arg>", "broken_call"),
    ],
)
def test_any_other_is_marked_as_broken_and_keeps_the_models_text(read, name, text, called):
    answer = read(name, text)
    ((found, arguments, is_broken),) = answer.calls
    assert (found, is_broken, answer.finish_reason, answer.content) == (called, True, "length", "")
    assert "BROKEN CALL: " in arguments
    assert "y" in arguments


def test_a_broken_call_is_written_as_the_docs_show_it(read):
    cut = '<tool_call>\n{"name": "f", "arguments": {"a": "x", "b": "*.l'
    assert read("qwen3", f"{JSON}\n{cut}", reason="length").calls == [
        Call("f", '{"a": "x"}'),
        Call("f", '{"a": "x", "b": "*.l",] BROKEN CALL: ', is_broken=True),
    ]
    assert read("qwen3_coder", "<tool_call>", reason="length").calls == [
        Call("broken_call", "BROKEN CALL: <tool_call>", is_broken=True)
    ]


def test_no_start_of_a_streamed_call_is_valid_json_until_the_call_is_known_to_be_whole(model_of):
    model, sent = model_of("qwen3"), ""
    text = block('{"name": "f", "arguments": {"a": "x"}, "b": "y"}\n')
    for frame in frames_of(model, model.structure(ASKING).parser(False), text):
        sent += "".join(each.arguments for each in frame.tool_calls)
        with pytest.raises(ValueError):
            json.loads(sent)
    assert sent.startswith('{"a": "x"')


def test_a_last_tag_is_not_supplied_where_the_answer_may_have_been_cut(read):
    text = block(function("<parameter=a>\nx\n"))
    assert read("qwen3_coder", text).whole_calls == [A]
    assert read("qwen3_coder", text, reason="length").whole_calls == []
    assert read("qwen3_coder", text, offering({"stop": ["!"]}, f=STRINGS)).whole_calls == []


CODE, NUMBER = {"type": "string"}, {"type": "number"}


@pytest.mark.parametrize(
    ("parameters", "written", "value"),
    [
        (
            {"properties": {"a": {"allOf": [{"$ref": "#/$defs/a~1b"}]}}, "$defs": {"a/b": CODE}},
            "7",
            '"7"',
        ),
        ({"properties": {"a": {"allOf": [{"type": ["string", "integer"]}, CODE]}}}, "7", '"7"'),
        ({"properties": {"a": {"oneOf": [CODE, {"type": "null"}]}}}, "true", '"true"'),
        ({"properties": {"a": {"anyOf": [CODE, {"type": "null"}]}}}, "None", "null"),
        ({"properties": {"a": CODE}}, "null", '"null"'),
        ({"properties": {"a": CODE}}, ' "q" ', '" \\"q\\" "'),
        ({"properties": {"a": {"enum": ["1", 2]}}}, "1", '"1"'),
        ({"properties": {"a": {"enum": ["1", 2]}}}, "2", "2"),
        ({"properties": {"a": {"const": "7"}}}, "7", '"7"'),
        ({"properties": {"a": {"pattern": "^[0-9]+$"}}}, "7", '"7"'),
        ({"patternProperties": {"(?=": NUMBER, "a": CODE}}, "7", '"7"'),
        ({"additionalProperties": CODE}, "7", '"7"'),
        ({"patternProperties": {"^a$": CODE}, "additionalProperties": NUMBER}, "7", '"7"'),
        ({"patternProperties": {"^b$": CODE}, "additionalProperties": NUMBER}, "7.50", "7.50"),
        ({"$ref": "#/$defs/all", "$defs": {"all": {"properties": {"a": CODE}}}}, "7", '"7"'),
        ({"anyOf": [{"properties": {"b": NUMBER}}, {"properties": {"a": CODE}}]}, "7", '"7"'),
        ({"properties": {"a": {"$ref": "#/properties/a"}}}, "7", "7"),
        ({"properties": {"a": NUMBER}}, "1e400", "1e400"),
        ({"properties": {"a": NUMBER}}, "0.12345678901234567890", "0.12345678901234567890"),
        ({"properties": {"a": {"type": "integer"}}}, "9" * 120, "9" * 120),
        ({"properties": {"a": {"type": "integer"}}}, "007", '"007"'),
        ({"properties": {"a": {"type": "array"}}}, "['x', 1.10, True]", '["x", 1.10, true]'),
        ({"properties": {"a": {"type": "array"}}}, r'["(a)\1"]', json.dumps(r'["(a)\1"]')),
        ({"properties": {"a": {"type": "array"}}}, r'["\d+\."]', json.dumps([r"\d+\."])),
        ({"properties": {"a": {"type": "str"}}}, "7", '"7"'),
        ({}, "1.10", '"1.10"'),
        ({}, "1e5", '"1e5"'),
        ({}, " 7", '" 7"'),
        ({}, "NaN", '"NaN"'),
        ({}, '{"k": 1, "k": 2}', '"{\\"k\\": 1, \\"k\\": 2}"'),
    ],
)
def test_a_value_in_tags_has_its_schemas_type_and_all_its_digits(read, parameters, written, value):
    answer = read("qwen3_coder", block(function(pair("a", written))), offering(f=parameters))
    assert answer.calls == [Call("f", f'{{"a": {value}}}')]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("lfm2_2_5", python("f(a=[1e400, 0.10, 123456789012345678901])")),
        ("gemma4", "<|tool_call>call:f{a:[1e400,0.10,123456789012345678901]}<tool_call|>"),
        ("shipped json", '<use>{"a": [1e400, 0.10, 123456789012345678901]} on f</use>'),
    ],
)
def test_numbers_keep_their_digits_in_every_style(read, name, text):
    assert read(name, text).calls == [Call("f", '{"a": [1e400, 0.10, 123456789012345678901]}')]


@pytest.mark.parametrize(
    "schema",
    [{"allOf": [{"$ref": "#/$defs/code"}]}, {"enum": ["10115", 3]}, {"minLength": 5}],
)
def test_a_grammar_has_a_string_in_tags_written_without_quotes(model_of, schema):
    parameters = {"properties": {"a": schema}, "$defs": {"code": CODE | {"maxLength": 5}}}
    tools = [{"function": {"name": "f", "parameters": parameters, "strict": True}}]
    request = offering({"tools": tools, "tool_choice": "required"})
    assert model_of("qwen3_coder").allows(request, block(function(pair("a", "10115"))))


@pytest.mark.parametrize(("name", "call"), [("qwen3", JSON), ("qwen3_coder", TAGGED)])
def test_text_round_calls_is_kept_and_so_is_a_call_too_many(read, name, call):
    answer = read(name, f"One.\n{call}Two.{call}\nThree.")
    assert (answer.content, answer.whole_calls) == ("One.\nTwo.\nThree.", [A, A])
    answer = read(name, f"{call}\n{call}", offering({"parallel_tool_calls": False}, f=STRINGS))
    assert (answer.content, answer.whole_calls) == (call, [A])
    for prose in (
        "Use <tool_call> and `</tool_call>`.",
        "Calls go within <tool_call></tool_call> tags.",
        '{"name": "f", "arguments": {}} is one.',
    ):
        assert read(name, prose)[1:4] == (prose, [], "stop")


@pytest.mark.parametrize(
    "value",
    [
        '<parameters>\n  <parameter name="a">1</parameter>\n</parameters>',
        'CALL = "<function=g><parameter=c>1</parameter><parameter=d>2</parameter></function>"',
    ],
)
def test_a_value_may_hold_source_code_that_looks_like_its_tags(read, value):
    answer = read("qwen3_coder", block(function(pair("a", value) + Y)))
    assert answer.whole_calls == [("f", {"a": value, "b": "y"})]


def test_text_may_mention_the_plain_words_that_open_a_call(read):
    prose = "Write to=functions.f to call it, or\n to=functions.g for the other."
    assert read("gptoss", f"<|channel|>final<|message|>{prose}")[1:4] == (prose, [], "stop")


@pytest.mark.parametrize(
    ("written", "content"),
    [("\n\n    pass\n", "    pass\n"), ("\n\tpass", "\tpass"), (" So.", "So."), ("  \nSo.", "So.")],
)
def test_an_answer_after_a_thought_keeps_the_indentation_of_its_first_line(read, written, content):
    assert read("qwen3", f"<think>Hm.</think>{written}").content == content


def test_a_constrained_answer_cannot_gain_indentation(model_of):
    request = offering({"structured_outputs": {"choice": ["yes"]}})
    for space, is_allowed in (("", True), (" ", True), ("\n\n", True), ("\n  ", False)):
        assert model_of("qwen3").allows(request, f"<think>Hm.</think>{space}yes") == is_allowed


def test_a_thought_in_the_midst_of_the_answer_keeps_its_marks(read):
    thought = "[THINK]Hm.[/THINK]"
    assert read("mistral_medium_3_5", f"One.{thought}Two.")[:2] == ("", f"One.{thought}Two.")


def test_a_stop_token_that_would_open_a_call_opens_none(read, model_of):
    stop_ids = model_of("mistral_medium_3_5").ids("[TOOL_CALLS]")
    request = offering({"stop_token_ids": stop_ids}, f=STRINGS)
    assert read("mistral_medium_3_5", "So.[TOOL_CALLS]", request)[1:4] == ("So.", [], "stop")


def test_text_may_follow_a_call_that_has_no_closing_tag(read):
    answer = read("mistral_medium_3_5", '[TOOL_CALLS]f[ARGS]{"a": "x"} I looked for "x".')
    assert (answer.content, answer.whole_calls) == ('I looked for "x".', [A])
    cut = read("mistral_medium_3_5", '[TOOL_CALLS]f[ARGS]{"a": "x"}, "b', reason="length")
    assert cut.whole_calls == []


def test_a_call_that_was_not_allowed_keeps_its_control_tokens_in_the_text(read):
    text = '[TOOL_CALLS]f[ARGS]{"a": "x"}'
    request = offering({"tool_choice": "none"}, f=STRINGS)
    assert read("mistral_medium_3_5", text, request).content == text


THINKERS = [
    ("qwen3_8", "", TAGGED, "</think>"),
    ("qwen3", "<think>\n", JSON, "</think>"),
    ("lfm2_2_5", "<think>", python("f(a='x')"), "</think>"),
    ("mistral_medium_3_5", "[THINK]", '[TOOL_CALLS]f[ARGS]{"a": "x"}', "[/THINK]"),
    (
        "gemma4",
        "<|channel>thought\n",
        '<|tool_call>call:f{a:<|"|>x<|"|>}<tool_call|>',
        "<channel|>",
    ),
]


@pytest.mark.parametrize(("name", "opening", "call", "close"), THINKERS)
def test_a_call_that_ends_a_thought_is_returned_and_one_that_is_quoted_is_not(
    read, name, opening, call, close
):
    for ending in ("", f"\n{close}", f"{close}\n\n"):
        answer = read(name, f"{opening}Look.\n{call}{ending}")
        assert (answer.reasoning, answer.content, answer.whole_calls) == ("Look.", "", [A])
        assert (answer.finish_reason, answer.reasoning_tokens) == ("tool_calls", len("Look."))
    quoting = f"Like {call} but no."
    for text, thought, content, calls in [
        (f"{quoting}{close}", quoting, "", []),
        (f"Like {call}{close}Done.", f"Like {call}", "Done.", []),
        (f"Like {call}{close}{call}", f"Like {call}", "", [A]),
        (f"{quoting}{call}{call}", quoting, "", [A, A]),
    ]:
        answer = read(name, opening + text)
        assert (answer.reasoning, answer.content, answer.whole_calls) == (thought, content, calls)
    cut = read(name, f"{opening}Look.\n{call}", reason="length")
    assert (cut.reasoning, cut.calls) == (f"Look.\n{call}", [])


@pytest.mark.parametrize(("name", "opening", "call", "close"), THINKERS[:2])
def test_a_call_that_ends_a_thought_may_mention_its_own_last_tag(read, name, opening, call, close):
    value = "Write </tool_call> last."
    answer = read(name, f"{opening}Look.\n{call.replace('x', value)}{close}")
    assert (answer.reasoning, answer.whole_calls) == ("Look.", [("f", {"a": value})])


def test_a_response_templates_call_that_ends_a_thought_is_returned(read):
    call = '<use>{"a": "x"} on f</use>'
    assert read("shipped json", f"<hm>Look.{call}</hm>").whole_calls == [A]
    assert read("shipped json", f"<hm>Like {call} but no.</hm>").calls == []
    assert read("shipped json", f"<hm>Like {call}</hm>Done.").calls == []


@pytest.mark.parametrize(("name", "opening", "call", "close"), THINKERS[:2])
def test_a_call_in_a_thought_does_not_escape_a_strict_schema(read, name, opening, call, close):
    for allowed, is_broken in (("x", False), ("z", True)):
        parameters = {"properties": {"a": {"const": allowed}}}
        tools = [{"function": {"name": "f", "parameters": parameters, "strict": True}}]
        (found,) = read(name, opening + call + close, offering({"tools": tools})).calls
        assert found.is_broken == is_broken


def test_a_call_whose_control_tokens_are_spelled_out_does_not_escape_a_strict_schema(model_of):
    model, parameters = model_of("mistral_medium_3_5"), {"properties": {"a": {"const": "x"}}}
    tools = [{"function": {"name": "f", "parameters": parameters, "strict": True}}]
    for value, is_broken in (("x", False), ("z", True)):
        text = f'[TOOL_CALLS]f[ARGS]{{"a": "{value}"}}'
        tokens = tuple(Token(model.ids(each)[0], each) for each in text * 2)
        parser = model.structure(offering({"tools": tools})).parser(False)
        assert parser.parsed(Frame("", tokens, "stop")).tool_calls[0].is_broken == is_broken


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3", "<think>\n%s\n</think>\n\nSo."),
        ("qwen3_8", "%s"),
        ("gptoss", "<|channel|>analysis<|message|>%s<|end|><|start|>assistant"),
        ("shipped json", "<hm>%s</hm>So."),
    ],
)
def test_every_token_of_a_thoughts_text_is_counted_even_if_it_was_held_back(read, name, text):
    thought = f"犬  is <\n\n</thin or </h {TAGGED} x"
    answer = read(name, text % thought)
    assert (answer.reasoning, answer.reasoning_tokens) == (thought, len(thought.encode()))


def test_a_second_thought_before_the_answer_is_reasoning_too(read):
    analysis = "<|channel|>analysis<|message|>%s<|end|><|start|>assistant"
    text = analysis % "One." + analysis % "Two." + "<|channel|>final<|message|>So."
    assert read("gptoss", text)[:2] == ("One.Two.", "So.")


def test_a_template_that_names_a_function_in_the_calls_id(read, model_of):
    call = '<|tool_call_begin|>functions.%s<|tool_call_argument_begin|>{"a": "x"}<|tool_call_end|>'
    text = f"<|tool_calls_section_begin|>{call % 'f:11'}{call % 'g:12'}<|tool_calls_section_end|>"
    assert read("ids", text).whole_calls == [A, ("g", {"a": "x"})]
    assert model_of("ids").allows(offering({"tool_choice": "required"}, f=STRINGS, g=STRINGS), text)


def continuing(fields=None, **message):
    messages = [*USER, {"role": "assistant", **message}]
    return offering({"messages": messages, "continue_final_message": True} | (fields or {}), f={})


def test_a_continued_message_is_read_from_where_its_client_left_off(read, model_of):
    thinking = continuing(content="<think>\nLet me" + " see" * 99)
    assert read("qwen3", " more.\n</think>\n\nSo.", thinking)[:2] == (" more.", "So.")
    assert read("qwen3_8", " more.</think>So.", continuing(reasoning="Hm"))[:2] == (" more.", "So.")
    answering = continuing(content="The tag is")
    assert read("qwen3_8", " <think> or so.", answering)[:2] == ("", " <think> or so.")

    forced = {"tool_choice": "required"}
    allows = model_of("qwen3").allows
    assert allows(continuing(forced, content="<think>\nLet me"), f" see.</think>{JSON}")
    assert allows(continuing(forced, content="Well,"), JSON)
    assert not allows(continuing(forced, content="Well,"), f"<think>Hm.</think>{JSON}")
    wants_json = {"response_format": {"type": "json_object"}, "tools": []}
    with pytest.raises(ApiError, match="continue_final_message: cannot go with response_format"):
        model_of("qwen3").structure(continuing(wants_json, content="{"))


@pytest.mark.parametrize(
    ("name", "start", "unit"),
    [
        ("qwen3_coder", "<tool_call>\n<function=f>\n", "<parameter=a>\n"),
        ("qwen3_coder", "", f"{TAGGED}x"),
        ("qwen3_8", "", f"{TAGGED} x"),
        ("qwen3", "", '\n{"name": "f", "arguments": {"a": "'),
        ("qwen3", '<tool_call>\n{"name": "f", "arguments": {"a": "', "x "),
        ("qwen3", "<think>", " "),
    ],
)
@pytest.mark.slow
def test_the_text_that_is_copied_grows_as_the_answer_does(model_of, monkeypatch, name, start, unit):
    def replace_rest(source, rest):
        copied.append(len(rest))
        original(source, rest)

    model, original, totals = model_of(name), Source._replace_rest, []
    monkeypatch.setattr(Source, "_replace_rest", replace_rest)
    for count in (50, 200):
        copied = []
        frames_of(model, model.structure(ASKING).parser(False), start + unit * count)
        totals.append(sum(copied))
    assert totals[1] < 5 * totals[0]
