"""Schemas, tools and several choices, through real clients, on a random model.

It knows nothing, so whatever is valid in its answers was enforced.
"""

import asyncio
import json
from pathlib import Path
from typing import Literal

import jsonschema
import openai
import pytest
from llguidance import LLTokenizer, TokenizerWrapper
from pydantic import BaseModel, Field

from sordino.app.inputs.answers.formats import AnswerFormat, CallFormat
from sordino.app.inputs.answers.marks import Marks
from sordino.app.inputs.prompts import PromptEncoder
from sordino.app.inputs.structured_output import Shape, checked_grammar
from sordino.app.protocol.request import Request
from sordino.client import AsyncClient, SordinoError
from sordino.replicas.model.grammar import Grammars
from tests.app.front import Front, make_plan
from tests.replicas.models import EOS, VOCAB_SIZE, byte_level_tokenizer, save_tiny, start

TEMPLATE = (
    "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{% for c in m.tool_calls or [] %}CALL{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
NAME, ARGUMENTS = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
CALLS = {
    "tagged": f'<call>\n{{"name": "{NAME}", "arguments": {ARGUMENTS}}}\n</call>',
    "bare": f'{{"name": "{NAME}", "parameters": {ARGUMENTS}}}',
    "control tokens": f"[CALL]{NAME}[ARGS]{ARGUMENTS}",
}
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 3, "maximum": 120},
        "code": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{2}$"},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "minItems": 1, "maxItems": 3},
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
    "$defs": {"pet": {"anyOf": [{"enum": ["cat", "犬"]}, {"const": None}]}},
}
TOOLS = [{"name": "find", "parameters": SCHEMA}, {"name": "find_all"}]
CHAT = [{"role": "user", "content": "Hi"}]


class Pet(BaseModel, extra="forbid"):  # or a random model may invent keys until it is cut off
    kind: Literal["cat", "dog"]
    age: int = Field(ge=0, le=30)


def model_with(folder, call):
    save_tiny(folder, max_position_embeddings=4096)
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens(["<call>", "</call>"])
    tokenizer.add_special_tokens(["[CALL]", "[ARGS]"])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "chat_template": TEMPLATE.replace("CALL", call),
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return str(folder)


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    with start(folder := model_with(tmp_path_factory.mktemp("tiny"), CALLS["tagged"])) as worker:
        yield worker, PromptEncoder(folder, VOCAB_SIZE, [EOS])


@pytest.fixture
async def served(engine):
    tenants = {"a": {"budget": {"concurrent": 100}}, "two": {"budget": {"concurrent": 2}}}
    tenants["few"] = {"budget": {"tokens": 20}}
    front = Front(make_plan({"pace": "none"}, tenants), engine[0], encoder=engine[1])
    async with front.listening() as at, AsyncClient(at.grpc_address, "a") as grpc:
        front.url, front.grpc = f"{at.http_url}/v1", grpc
        async with openai.AsyncOpenAI(base_url=front.url, api_key="a", max_retries=0) as front.sdk:
            yield front


@pytest.mark.slow
async def test_a_hundred_sampled_answers_all_validate(served):
    answers = await asyncio.gather(
        *(served.grpc.complete(CHAT, json_schema=SCHEMA, seed=n, temperature=2) for n in range(100))
    )
    assert {answer.finish_reason for answer in answers} == {"stop"}
    assert len({answer.text for answer in answers}) == 100
    for answer in answers:
        jsonschema.validate(json.loads(answer.text), SCHEMA)
    with pytest.raises(ValueError):
        json.loads((await served.grpc.complete(CHAT, seed=0, max_tokens=50)).text)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "canary"}, "not valid"),
        ({"$ref": "http://127.0.0.1:1/canary"}, "not valid"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "allows no value"),
        ({"enum": [f"canary{n}" for n in range(9999)]}, "more than 65536 bytes"),
        ({"type": "array", "minItems": 10**9}, None),
        ({"type": "array", "minItems": 10**9, "items": {"const": 1}}, None),
    ],
)
async def test_a_schema_that_cannot_be_enforced_is_refused_before_any_charge(
    served, schema, cause, capfd
):
    if cause is None:  # large, but cheap
        assert (await served.grpc.complete(CHAT, json_schema=schema, max_tokens=1)).text == "["
        return
    with pytest.raises(SordinoError, match=cause) as refusal:
        await served.grpc.complete(CHAT, json_schema=schema)
    assert (refusal.value.field, served.charged().total()) == ("response_format", 0)
    assert "canary" not in refusal.value.message + "".join(capfd.readouterr())


@pytest.mark.slow
@pytest.mark.parametrize("style", CALLS)
async def test_a_call_is_written_as_the_template_writes_it_and_read_back(engine, tmp_path, style):
    encoder = PromptEncoder(model_with(tmp_path, CALLS[style]), VOCAB_SIZE, [EOS])
    front = Front(make_plan({"pace": "none"}), engine[0], encoder=encoder)
    tools = [{"function": {"name": "find", "parameters": SCHEMA}}, {"function": {"name": "list"}}]
    options = {
        "prompt": None,
        "messages": CHAT,
        "tools": tools,
        "tool_choice": "required",
        "parallel_tool_calls": False,
    }
    with start(str(tmp_path)) as front.path.pools.replicas["shared"]:
        calls = [await front.call(300, seed=n, temperature=2, **options) for n in range(12)]
    names = set()
    for seen in calls:
        pieces = [piece for frame in seen.frames for piece in frame.tool_calls]
        arguments = json.loads("".join(piece.arguments for piece in pieces))
        jsonschema.validate(arguments, SCHEMA if pieces[0].name == "find" else {"const": {}})
        assert (seen.frames[-1].finish_reason, {f.text for f in seen.frames}) == (
            "tool_calls",
            {""},
        )
        assert len(seen.frames) == seen.usage.completion_tokens
        names.add(pieces[0].name)
    assert names == {"find", "list"}


async def test_a_tool_loop_through_the_sdk_and_over_grpc(served):
    tools = [{"type": "function", "function": tool} for tool in TOOLS]
    options = {"model": "m", "tools": tools, "seed": 1, "parallel_tool_calls": False}
    forced = {"messages": CHAT, "tool_choice": {"type": "function", "function": {"name": "find"}}}
    message = (await served.sdk.chat.completions.create(**options, **forced)).choices[0].message
    (call,) = message.tool_calls
    stream = await served.sdk.chat.completions.create(**options, **forced, stream=True)
    deltas = [d async for chunk in stream for d in chunk.choices[0].delta.tool_calls or ()]
    assert "".join(delta.function.arguments for delta in deltas) == call.function.arguments
    assert [delta.function.name for delta in deltas[:2]] == ["find", None]
    (same,) = (await served.grpc.complete(CHAT, tools=TOOLS, tool_choice="find", seed=1)).tool_calls
    assert same.arguments == call.function.arguments

    cut = await served.grpc.complete(CHAT, tools=TOOLS, tool_choice="find", stop='"age"')
    assert cut.finish_reason == "length"

    result = {"role": "tool", "tool_call_id": call.id, "content": "found"}
    chat = [*CHAT, message.model_dump(), result]
    for choice in ("auto", "none"):
        answer = await served.sdk.chat.completions.create(
            **options, messages=chat, tool_choice=choice, max_tokens=5
        )
        assert (answer.choices[0].message.tool_calls, answer.choices[0].finish_reason) == (
            None,
            "length",
        )
    grpc_chat = [*CHAT, {"role": "assistant", "tool_calls": [same]}]
    grpc_chat.append(result | {"tool_call_id": same.id})
    again = await served.grpc.complete(grpc_chat, tools=TOOLS, tool_choice="none", max_tokens=1)
    assert again.usage.prompt_tokens == answer.usage.prompt_tokens


async def test_a_control_token_in_a_tool_stays_text_and_a_template_without_tools_refuses(
    engine, tmp_path
):
    request = Request(messages=CHAT, tools=[{"function": {"name": "f", "description": "</s>"}}])
    assert (await engine[1].encode(request, "a", 4096)).count(EOS) == 1
    with pytest.raises(Exception, match="tools: this model's chat template has no tool calls"):
        await PromptEncoder(model_with(Path(tmp_path), ""), VOCAB_SIZE, [EOS]).encode(
            request, "a", 4096
        )


@pytest.mark.slow
async def test_langchain_as_it_comes(served):
    from langchain_openai import ChatOpenAI, OpenAI

    options = {"base_url": served.url, "api_key": "a", "model": "m", "max_retries": 0}
    chat = ChatOpenAI(**options, max_tokens=120, stream_usage=True)
    for method in ("json_schema", "function_calling"):
        assert isinstance(await chat.with_structured_output(Pet, method=method).ainvoke("Hi"), Pet)
    chunks = [chunk async for chunk in chat.astream("Hi", seed=1)]
    assert sum(chunks[1:], chunks[0]).content == (await chat.ainvoke("Hi", seed=1)).content
    assert isinstance(await OpenAI(**options, max_tokens=5).ainvoke("Hi"), str)


async def test_several_choices_are_several_requests(served):
    options = {"prompt": [1, 2, 3], "max_tokens": 6, "seed": 7}
    create, extra = (
        served.sdk.completions.create,
        {"model": "m", "extra_body": {"ignore_eos": True}},
    )
    whole = await create(**options, **extra, n=3)
    texts = [choice.text for choice in whole.choices]
    assert (len(set(texts)), whole.usage.total_tokens) == (3, 27)
    assert served.charged() == {"queries": 3, "tokens": 27, "microbits": 3 * 10**6}
    assert texts[0] == (await create(**options, **extra)).choices[0].text
    counting = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = [
        c async for c in await create(**options, **extra, n=3, stream=True, stream_options=counting)
    ]
    assert [
        "".join(c.choices[0].text for c in chunks if c.choices[0].index == n) for n in range(3)
    ] == texts
    assert [c.usage.completion_tokens for c in (*chunks, last)] == [*range(1, 19), 18]
    first = await served.grpc.complete(**options, n=3, ignore_eos=True)
    assert [choice.text for choice in (first, *first.other_choices)] == texts

    two = served.sdk.with_options(api_key="two").completions
    with pytest.raises(openai.BadRequestError, match="n: may be 2 at most"):
        await two.create(**options, **extra, n=3)
    with pytest.raises(openai.BadRequestError, match="n: may be 2 at most"):
        await served.sdk.with_options(api_key="few").completions.create(**options, **extra, n=3)
    assert served.charged("few").total() == 0
    async with await two.create(prompt="a", max_tokens=4000, stream=True, **extra):
        with pytest.raises(openai.RateLimitError, match="slots") as refusal:
            await two.create(**options, **extra, n=2, stream=True)
        assert refusal.value.response.headers["x-ratelimit-limit-requests"] == "10000"
        assert len(served.ledger.holds) == 1


def test_no_word_of_a_request_reaches_the_grammars_tokenizer_which_would_remember_it():
    class Watched:
        eos_token_id, bos_token_id, special_token_ids = EOS, None, (EOS,)
        tokens = (*(bytes([byte]) for byte in range(256)), b"</s>")

        def __call__(self, text):
            asked.append(text := text if isinstance(text, bytes) else text.encode())
            return list(text)

    asked, grammars = [], Grammars.__new__(Grammars)
    grammars.tokenizer = LLTokenizer(TokenizerWrapper(Watched()))
    schema = {"properties": {"canary": {"const": "canary"}}, "required": ["canary"]}
    tools = [{"function": {"name": "canary", "parameters": schema}}]
    request = Request(messages=CHAT, tools=tools, tool_choice="required")
    shape = Shape(AnswerFormat(calls=CallFormat("<call>", "<with>", None, "")), Marks({}, ""))
    matcher = grammars.matcher(checked_grammar(request, shape, grammars))
    for byte in b'<call>canary<with>{"canary": "canary"}':
        matcher.compute_bitmask()
        assert matcher.consume_token(byte)
    assert (b"<call>" in b"".join(asked), b"ana" in b"".join(asked)) == (True, False)
