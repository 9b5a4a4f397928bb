"""What the Responses API hands a client to send back, and what it makes of a conversation."""

import json
import re

import pytest

from sordino.app.api.openai.responses.sealing import Seal
from tests.app.api.scripted import answering, call, refusal, respond, thought
from tests.app.inputs.templates import Model, real_template

USER = {"role": "user", "content": "Hi"}
TOOLS = [
    {"type": "function", "name": "find", "parameters": {"type": "object"}},
    {"type": "custom", "name": "patch"},
]
ANSWER = f"{thought('Hm, é.')}Wait.\n{call('patch', input='x')}"
AI_SDK = {"user-agent": "ai/6.0.0 ai-sdk/provider-utils/4.0.0 runtime/node.js/20"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("model"), real_template("qwen3"))


def result_of(item, text="4"):
    return {"type": "function_call_output", "call_id": item["call_id"], "output": text}


def reference(item):
    return {"type": "item_reference", "id": item["id"]}


async def test_a_summary_is_the_whole_thought_and_comes_only_if_asked_for(model):
    body = {"input": "Hi", "reasoning": {"summary": "auto"}}
    async with answering(model, thought("Add them.") + "4") as front:
        unasked, _ = await respond(front, {"input": "Hi"})
        whole, _ = await respond(front, body)
        streamed, events = await respond(front, body, stream=True)
    summary = [{"type": "summary_text", "text": "Add them."}]
    assert [each["output"][0]["summary"] for each in (unasked, whole, streamed)] == [
        [],
        summary,
        summary,
    ]
    own = [each for each in events if "summary" in each["type"]]
    assert list(
        dict.fromkeys(each["type"].removeprefix("response.reasoning_") for each in own)
    ) == [
        "summary_part.added",
        "summary_text.delta",
        "summary_text.done",
        "summary_part.done",
    ]
    assert "".join(each.get("delta", "") for each in own) == "Add them."


@pytest.mark.parametrize("kept", ["content", "summary", "encrypted_content"])
async def test_reasoning_reaches_the_next_prompt_in_any_of_its_forms(model, kept):
    body = {"input": "Hi", "tools": TOOLS, "reasoning": {"summary": "auto"}}
    async with answering(model, ANSWER) as front:
        reasoning, *rest = (await respond(front, body))[0]["output"]
        back = {"type": "reasoning", kept: reasoning[kept]}
        await respond(front, body | {"input": [USER, back, *rest, result_of(rest[-1])]})
    assert ANSWER in front.prompts[1]


@pytest.mark.parametrize("stream", [False, True])
async def test_the_ai_sdks_references_are_resolved_from_its_own_request(model, stream):
    body = {"input": "Hi", "tools": TOOLS}
    async with answering(model, ANSWER) as front:
        output = (await respond(front, body, stream, AI_SDK))[0]["output"]
        unstored = (await respond(front, body | {"store": False}, stream, AI_SDK))[0]["output"]
        of_another = (await respond(front, body, stream))[0]["output"]
    items = [USER, *map(reference, output), result_of(output[2])]
    async with answering(model, "Done.") as another_server:
        await respond(another_server, body | {"input": items})
    assert ANSWER in another_server.prompts[0]
    assert (len(output), len(unstored), len(of_another)) == (4, 3, 3)


async def test_what_cannot_be_resolved_is_refused(model):
    async with answering(model, ANSWER) as front:
        response, _ = await respond(front, {"input": "Hi", "tools": TOOLS}, headers=AI_SDK)
        reasoning, text, _, carrier = response["output"]
        damaged = {"id": carrier["id"][:-8]}
        for items, index in [
            ([reference(text)], 1),
            ([{"id": text["id"]}], 1),
            ([reference(text), reference(damaged)], 2),
            ([reference(text), reference(text), reference(carrier)], 2),
        ]:
            error = await refusal(front, {"input": [USER, *items]})
            assert re.match(f"input: the item at index {index} .*`store: false`", error["message"])
        foreign = {"type": "reasoning", "encrypted_content": reasoning["encrypted_content"][4:]}
        error = await refusal(front, {"input": [USER, foreign, USER]})
    assert error["param"] == "input.1.encrypted_content"


def test_only_the_same_holder_of_a_name_can_open_what_was_sealed_for_it():
    sealed = Seal(b"secret", "a", "1").close("A thought", "reasoning")
    assert Seal(b"secret", "a", "1").open(sealed, "reasoning") == "A thought"
    assert Seal(b"secret", "a", "1").open(sealed, "items") is None
    for other in (Seal(b"secret", "b", "1"), Seal(b"secret", "a", "2"), Seal(b"other", "a", "1")):
        assert other.open(sealed, "reasoning") is None
    assert Seal(b"secret", "a", "1").open("é", "reasoning") is None


async def test_every_item_of_an_answer_is_shown_and_results_still_follow_their_calls(model):
    def said(text):
        return {"role": "assistant", "content": text, "phase": "commentary"}

    def thinking(text):
        return {"type": "reasoning", "summary": [{"type": "summary_text", "text": text}]}

    one, two = (
        {"type": "function_call", "call_id": n, "name": "find", "arguments": json.dumps({"q": n})}
        for n in ("w4", "w5")
    )
    answer = [thinking("w0"), thinking("w1"), said("w2"), one, said("w3"), two]
    other_agent = {"type": "agent_message", "author": "/root/w8", "content": "w9"}
    async with answering(model, "Done.") as front:
        items = [USER, *answer, result_of(two, "w7"), result_of(one, "w6")]
        await respond(front, {"input": items, "tools": TOOLS})
        await respond(front, {"input": [USER, said("w0"), said("w1"), other_agent]})
    assert re.findall(r"\bw(\d)", front.prompts[0]) == list("01234567")
    assert re.findall(r"\bw(\d)", front.prompts[1]) == list("0189")


async def test_settings_reach_the_prompt_and_hints_do_not(model):
    update = {"type": "configuration_update", "reasoning": {"effort": "none"}}
    hints = {"client_metadata": {"turn": "1"}, "include": ["web_search_call.action.sources"]}
    async with answering(model, "Done.") as front:
        for fields in (
            {},
            hints | {"text": {"verbosity": "medium"}, "reasoning": {"context": "all_turns"}},
            {"instructions": "Be kind.", "text": {"verbosity": "low"}},
            {"reasoning": {"effort": "none"}},
            {"reasoning": {"effort": "high"}, "input": [update, USER]},
        ):
            response, _ = await respond(front, {"input": "Hi"} | fields)
    plain, hinted, brief, thoughtless, updated = front.prompts
    assert plain == hinted
    assert brief == f"<|im_start|>system\nBe kind.\n\nKeep your answers short.<|im_end|>\n{plain}"
    assert updated == thoughtless != plain
    assert response["max_output_tokens"] is None


async def test_the_current_turn_as_context_leaves_out_earlier_reasoning(tmp_path):
    keeps_thoughts = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.reasoning_content %}"
        "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    earlier = [{"type": "reasoning", "content": "Hm."}, {"role": "assistant", "content": "Hello."}]
    async with answering(Model(tmp_path, keeps_thoughts), "Done.") as front:
        for context in ("all_turns", "current_turn"):
            body = {"input": [USER, *earlier, USER], "reasoning": {"context": context}}
            await respond(front, body)
    assert ["Hm." in each for each in front.prompts] == [True, False]


@pytest.mark.slow
@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("reasoning", [None, {"summary": "auto"}])
async def test_langchain_keeps_the_reasoning_in_a_tool_loop(model, reasoning, streaming):
    from langchain_openai import ChatOpenAI

    answer = f"{thought('I look.')}Wait.\n{call('find', q='a')}"
    async with answering(model, answer, "Done.") as front:
        address = {"model": "m", "base_url": front.url, "api_key": "a", "use_responses_api": True}
        llm = ChatOpenAI(**address, reasoning=reasoning, streaming=streaming).bind_tools(TOOLS[:1])
        first = await llm.ainvoke([USER])
        result = {"role": "tool", "tool_call_id": first.tool_calls[0]["id"], "content": "4"}
        assert (await llm.ainvoke([USER, first, result])).text == "Done."
    assert answer in front.prompts[1]
    if reasoning:
        assert first.content_blocks[0]["reasoning"] == "I look."
