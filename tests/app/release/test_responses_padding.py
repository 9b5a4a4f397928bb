"""A summary, sealed text and a carrier repeat an answer, and still no size shows its tokens."""

import re

import pytest

from sordino.replicas.protocol.outputs import EngineOutput
from sordino.replicas.protocol.tokens import Token
from tests.app.api.served import serving
from tests.app.inputs.templates import Model, real_template

TOKENS = 1200  # so that the copies of the text outweigh the room for the events' other fields
CALL_START = '<tool_call>\n{"name": "edit", "arguments": {"input": "'
ASKERS = {
    "plain": ({}, {}),
    "summary": ({"reasoning": {"summary": "auto"}}, {}),
    "summary and carrier": ({}, {"user-agent": "ai-sdk/openai/3"}),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("model"), real_template("qwen3"))


async def sizes_of(model, answers, asker, stream, **settings):
    """Return the sizes of each answer's writes."""

    class Engine:
        async def generate(self, request):
            for text in says:
                yield EngineOutput(Token(model.ids("a")[0], text))
            yield EngineOutput(Token(model.ends[0], "", "stop"))

    fields, headers = ASKERS[asker]
    tools = [{"type": "custom", "name": "edit"}]
    body = {"input": "Hi", "tools": tools, "stream": stream, "max_output_tokens": 2000} | fields
    sizes = []
    async with serving(Engine(), model.encoder, **settings) as front:
        for says in answers:  # noqa: B007
            reply = await front.http.post("/v1/responses", json=body, headers=headers)
            text = reply.raise_for_status().text
            writes = re.split(r"(?<=\n\n)(?<!}\n\n)", text) if stream else [text]
            sizes.append(list(map(len, writes)))
    return sizes


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("asker", ASKERS)
async def test_sizes_are_the_same_for_tokens_of_one_byte_and_of_eight(model, asker, stream):
    def answer(word):
        calling = [CALL_START, word, word, '"}}', "\n</tool_call>"]
        return ["<think>", *[word] * TOKENS, "</think>", word, word, *calling]

    answers = answer("a"), answer("abcdefgh")
    short, long = await sizes_of(model, answers, asker, stream, pool={"frame_tokens": 4})
    assert short == long
    assert len(short) > TOKENS // 4 if stream else len(short) == 1


@pytest.mark.parametrize("is_sensitive", [False, True])
@pytest.mark.parametrize("asker", ASKERS)
async def test_reasoning_and_text_have_frames_of_one_size(model, asker, is_sensitive):
    def answer(thought_tokens):
        return [
            "<think>",
            *["word"] * thought_tokens,
            "</think>",
            *["word"] * (20 - thought_tokens),
        ]

    early, late = await sizes_of(
        model, [answer(5), answer(15)], asker, True, tenant={"sensitive": is_sensitive}
    )
    assert early[10] == late[10]
    assert (early == late) == is_sensitive
