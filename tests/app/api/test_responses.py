"""The Responses API and a chat's new parts on the wire, from a model that says what it is told."""

import contextlib
import json
import re

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from sordino.replicas.protocol.outputs import EngineOutput
from sordino.replicas.protocol.tokens import Token
from tests.app.api.served import serving
from tests.app.inputs.templates import Model, real_template

TOOL = {"type": "function", "name": "find", "parameters": {"properties": {"q": {"type": "string"}}}}
JSON_CALL = '<tool_call>\n{"name": "find", "arguments": {"q": "%s"}}\n</tool_call>'
TAG_CALL = (
    "<tool_call>\n<function=find>\n<parameter=q>\n%s\n</parameter>\n</function>\n</tool_call>"
)
ANSWER = f"<think>\nHm.\n</think>\n\nWait.\n{JSON_CALL % 'a'}\n{JSON_CALL % 'b'}"
ASK = {"model": "m", "input": "Hi", "tools": [TOOL]}


@contextlib.asynccontextmanager
async def saying(folder, family="qwen3", **settings):
    class Engine:
        async def generate(self, request):
            front.prompt = model.tokenizer.decode(request.prompt, skip_special_tokens=False)
            for character in front.says[: request.sampling.max_tokens]:
                yield EngineOutput(Token(model.ids(character)[0], character))
            if front.fails:
                raise ConnectionError
            yield EngineOutput(Token(model.ends[0], "", "stop"))

    model = Model(folder, real_template(family))
    async with serving(Engine(), model.encoder, **settings) as front:
        front.says, front.fails = ANSWER, False
        yield front


async def events_of(front, **fields):
    text = (await front.http.post("/v1/responses", json=ASK | {"stream": True} | fields)).text
    events = [json.loads(each) for each in re.findall(r"^data: (.*)", text, re.M)]
    assert re.findall(r"^event: (.*)", text, re.M) == [each["type"] for each in events]
    assert [each["sequence_number"] for each in events] == list(range(len(events)))
    return events


def said(response):
    return [
        (each.type, getattr(each, "arguments", None) or each.content[0].text)
        for each in response.output
    ]


@pytest.mark.parametrize(
    "settings", [{}, {"pool": {"frame_tokens": 64}}, {"tenant": {"sensitive": True}}]
)
async def test_streamed_or_not_it_has_the_same_items_in_openais_own_types(tmp_path, settings):
    async with saying(tmp_path, **settings) as front:
        whole = Response.model_validate((await front.http.post("/v1/responses", json=ASK)).json())
        events = TypeAdapter(list[ResponseStreamEvent]).validate_python(await events_of(front))
    expected = [
        ("reasoning", "Hm."),
        ("message", "Wait."),
        *(("function_call", f'{{"q": "{q}"}}') for q in "ab"),
    ]
    last = events[-1].response
    assert said(whole) == said(last) == expected
    assert (last.status, last.usage, whole.usage.output_tokens_details.reasoning_tokens) == (
        "completed",
        whole.usage,
        3,
    )
    for index, item in enumerate(last.output):
        own = [each for each in events if getattr(each, "output_index", None) == index]
        assert (own[0].type, own[-1].item) == ("response.output_item.added", item)
        assert "".join(getattr(each, "delta", "") for each in own) == expected[index][1]


async def test_its_own_output_goes_back_as_the_chat_that_it_was(tmp_path):
    async with saying(tmp_path) as front:
        user = {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]}
        output = (await front.sdk.responses.create(**ASK)).output
        results = [
            {"type": "function_call_output", "call_id": each.call_id, "output": "4"}
            for each in output[2:]
        ]
        items = [{"role": "developer", "content": "B"}, user, *output, *results]
        await front.sdk.responses.create(
            **ASK | {"input": items},
            instructions="A",
            store=False,
            include=["reasoning.encrypted_content"],
        )
    assert front.prompt.startswith("<|im_start|>system\nA\n\nB\n")
    assert f"Hi<|im_end|>\n<|im_start|>assistant\n{ANSWER}<|im_end|>" in front.prompt
    assert front.prompt.count("<tool_response>\n4") == 2


async def test_a_cut_or_failed_answer_says_so(tmp_path):
    async with saying(tmp_path) as front:
        cut = (await events_of(front, max_output_tokens=24))[-1]
        front.fails = True
        failed = (await events_of(front))[-1]
    assert (cut["type"], [each["status"] for each in cut["response"]["output"]]) == (
        "response.incomplete",
        ["completed", "incomplete"],
    )
    error = TypeAdapter(ResponseStreamEvent).validate_python(failed).response.error
    assert (failed["type"], error.code, error.reason) == (
        "response.failed",
        "server_error",
        "engine_unavailable",
    )


async def test_what_cannot_be_honoured_is_refused_by_name(tmp_path):
    async with saying(tmp_path) as front:
        for name, value in [
            ("previous_response_id", "resp_1"),
            ("tools", 7),
            ("tool_choice", {"type": "web_search"}),
            ("input", [{"type": "item_reference", "id": "msg_1"}]),
            ("input", [{"role": "user", "content": [{"type": "input_image"}]}]),
            ("input", [7]),
            ("input", []),
            ("max_output_tokens", -1),
            ("text", 7),
            ("n", 2),
            ("top_logprobs", 1),
            ("temprature", 0),
        ]:
            reply = await front.http.post("/v1/responses", json=ASK | {name: value})
            assert (reply.status_code, reply.json()["error"]["param"]) == (400, name)
        assert front.charged().total() == 0


@pytest.mark.slow
@pytest.mark.parametrize("is_sensitive", [True, False])
@pytest.mark.parametrize(("family", "call"), [("qwen3", JSON_CALL), ("qwen3_coder", TAG_CALL)])
async def test_no_write_of_a_sensitive_stream_shows_where_a_part_ends(
    tmp_path, family, call, is_sensitive
):
    async def sizes(route, body):
        async with front.http.stream("POST", route, json=body | {"stream": True}) as reply:
            text = (await reply.aread()).decode()
        writes = re.findall(
            r".*?^:[\w-]*\n\n" if "input" in body else r".*?\n\n", text, re.M | re.S
        )
        return list(map(len, writes))

    chat, found = (
        {"messages": [{"role": "user", "content": "Hi"}], "tools": [{"function": TOOL}]},
        [],
    )
    async with saying(tmp_path, family, tenant={"sensitive": is_sensitive}) as front:
        for thought, query in (("a" * 900, "b"), ("a", "b" * 900)):
            front.says = f"<think>{thought}</think>{call % query}!"
            stream = front.grpc.generate(
                chat["messages"], tools=[{"name": "find"}], max_tokens=2000
            )
            over_grpc = [each.ByteSize() async for each in stream]
            found.append(
                (
                    await sizes("/v1/chat/completions", chat),
                    await sizes("/v1/responses", ASK),
                    over_grpc,
                )
            )
    assert [one == other for one, other in zip(*found, strict=True)] == [is_sensitive] * 3


async def test_reasoning_and_calls_over_grpc_and_a_model_by_its_id(tmp_path):
    async with saying(tmp_path, pool={"aliases": ["org/name"]}) as front:
        chat = [{"role": "user", "content": "Hi"}]
        answer = await front.grpc.complete(chat, tools=[{"name": "find"}], parallel_tool_calls=True)
        assert len((await front.grpc.complete(chat, tools=[{"name": "find"}])).tool_calls) == 1
        assert (answer.reasoning, answer.text, [c.index for c in answer.tool_calls]) == (
            "Hm.",
            "Wait.",
            [0, 1],
        )
        chat.append({"role": "assistant", "reasoning": answer.reasoning, "content": answer.text})
        await front.grpc.complete(chat, chat_template_kwargs={"enable_thinking": False})
        assert re.search(r"<think>\nHm\.\n</think>.*<think>\n\n</think>\n\n$", front.prompt, re.S)
        assert (await front.sdk.models.retrieve("org/name")).id == "org/name"
        with pytest.raises(openai.NotFoundError):
            await front.sdk.models.retrieve("org")
