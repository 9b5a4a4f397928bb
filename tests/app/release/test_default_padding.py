"""Frame sizes of a tenant with default settings, on every route, through the real listeners."""

import contextlib
import json
import re
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sordino.app.protocol.frames import Collector, Frame, ToolCall
from sordino.app.release.carry_over import CarryOver
from sordino.replicas.protocol.outputs import EngineOutput
from sordino.replicas.protocol.tokens import Logprob, Token
from tests.app.api.served import serving
from tests.app.inputs.templates import Model, real_template
from tests.virtual_clock import run

TOOL = {"name": "find", "parameters": {"properties": {"q": {"type": "string"}}}}
CHAT = [{"role": "user", "content": "Hi"}]
CALL_START = '<tool_call>\n{"name": "find", "arguments": {"q": "'
# Each answer has as many tokens as the others. Some are empty, as within a split character.
WORDS = [
    ["a", "b", "c", "d", "e", "f"],
    ["x" * 16, "", "東京🍕", "y" * 16, "", "слово"],
    ["one", "z" * 60, "", "", "two", "3"],
]


def answer_of(words):
    return ["<think>", *words, "</think>", *words, CALL_START, *words, '"}}', "\n</tool_call>"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("model"), real_template("qwen3"))


@contextlib.asynccontextmanager
async def saying(model, **settings):
    class Engine:
        async def generate(self, request):
            wanted = request.sampling.logprobs
            for text in front.says:
                logprob = Logprob(text.encode()[:16], -1.2345678901234567e-100 if text else 0.0)
                logprobs = () if wanted is None else (logprob, (logprob,) * wanted)
                yield EngineOutput(Token(model.ids("a")[0], text, None, *logprobs))
            logprobs = () if wanted is None else (Logprob(b"", 0.0),)
            yield EngineOutput(Token(model.ends[0], "", "stop", *logprobs))

    async with serving(Engine(), model.encoder, **settings) as front:
        yield front


async def over_grpc(front, stream, logprobs, is_padded):
    options = {"tools": [{"name": "find"}]} | ({} if logprobs is None else {"logprobs": logprobs})
    options |= {} if is_padded else {"include_obfuscation": False}
    if stream:
        responses = [each async for each in front.grpc.generate(CHAT, **options)]
    else:
        responses = [await front.grpc.complete(CHAT, **options)]
    said = (
        each.reasoning + each.text + "".join(call.arguments for call in each.tool_calls)
        for each in responses
    )
    return [each.ByteSize() for each in responses], "".join(said)


async def over_http(route, front, stream, logprobs, is_padded):
    body = {
        "completions": {"prompt": "Hi", "logprobs": logprobs},
        "chat/completions": {"messages": CHAT, "tools": [{"function": TOOL}]}
        | {"logprobs": logprobs is not None, "top_logprobs": logprobs},
        "responses": {"input": "Hi", "tools": [TOOL | {"type": "function"}]},
    }[route]
    options = {"include_usage": True, "continuous_usage_stats": bool(logprobs)}
    options |= {} if is_padded else {"include_obfuscation": False}
    body |= {"stream": stream, "stream_options": options}
    text = (await front.http.post(f"/v1/{route}", json=body)).raise_for_status().text
    if not stream:
        return [len(text)], None
    one_write = r".*?^:[\w-]*\n\n" if route == "responses" and is_padded else r".*?\n\n"
    pieces = re.findall(r'"(?:delta|text|content|reasoning|arguments)":("(?:[^"\\]|\\.)*")', text)
    if route == "responses":
        pieces = re.findall(r'"delta":("(?:[^"\\]|\\.)*")', text)
    sizes = list(map(len, re.findall(one_write, text, re.M | re.S)))
    return sizes, "".join(map(json.loads, pieces))


ROUTES = {
    name: partial(over_http, name) for name in ("completions", "chat/completions", "responses")
} | {"grpc": over_grpc}


@pytest.mark.parametrize("frame_tokens", [1, 3])
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.slow
async def test_sizes_are_the_same_whatever_the_tokens_unless_a_call_opts_out(
    model, route, frame_tokens
):
    async def answers(*asked):
        found = []
        for words in WORDS:
            front.says = answer_of(words)
            found.append(await ROUTES[route](front, *asked))
        return {tuple(sizes) for sizes, _ in found}, [text for _, text in found]

    async with saying(model, pool={"frame_tokens": frame_tokens}) as front:
        for stream, logprobs in [(True, None), (True, 0), (True, 20), (False, None)]:
            padded_sizes, padded_texts = await answers(stream, logprobs, True)
            plain_sizes, plain_texts = await answers(stream, logprobs, False)
            assert (len(padded_sizes), len(plain_sizes)) == (1, len(WORDS)), (stream, logprobs)
            assert padded_texts == plain_texts


@pytest.mark.parametrize(
    ("route", "most_bytes"),
    [("completions", 70), ("chat/completions", 140), ("responses", 60), ("grpc", 55)],
)
async def test_padding_adds_few_bytes_to_a_frame(model, route, most_bytes):
    async with saying(model) as front:
        front.says = ["word"] * 20
        padded, _ = await ROUTES[route](front, True, None, True)
        plain, _ = await ROUTES[route](front, True, None, False)
    assert 0 < padded[10] - sorted(plain)[10] <= most_bytes


async def test_a_sensitive_tenants_call_cannot_opt_out(model):
    async with saying(model, tenant={"sensitive": True}) as front:
        front.says = answer_of(WORDS[1])
        sizes, _ = await over_grpc(front, True, None, False)
    assert len(set(sizes[:-1])) == 1  # the last has room for all that a call might hold back


async def test_tokenize_gives_a_size_that_follows_the_requests(model):
    async with saying(model) as front:
        replies = [
            await front.http.post("/tokenize", json={"prompt": each}) for each in ("aaaa", "</s>")
        ]
    assert [each.json()["count"] for each in replies] == [4, 1]
    assert len(replies[0].content) == len(replies[1].content)


texts = st.text(max_size=50)


@given(st.lists(st.tuples(texts, texts, st.lists(st.tuples(st.booleans(), texts), max_size=3))))
def test_text_that_is_carried_over_fits_its_frames_and_all_arrives_in_order(contents):
    def joined(frames):
        calls = {}
        for call in (call for frame in frames for call in frame.tool_calls):
            assert bool(call.name) == (call.index not in calls)
            calls[call.index] = calls.get(call.index, call.id + call.name) + call.arguments
        return "".join(f.reasoning for f in frames), "".join(f.text for f in frames), calls

    async def write():
        writer = CarryOver(sent, 32)
        for frame in frames:
            await writer.write(frame)

    frames, sent, index = [], Collector(), -1
    for reasoning, text, pieces in contents:
        calls = []
        for begins, arguments in pieces:
            if begins:
                calls.append(ToolCall("id", "name", arguments, index := index + 1))
            elif index >= 0 and not calls:
                calls.append(ToolCall(arguments=arguments, index=index))
        frames.append(Frame(text, (), reasoning=reasoning, tool_calls=tuple(calls)))
    frames.append(Frame("", (), "stop"))
    run(write())

    assert len(sent.frames) == len(frames)
    assert joined(sent.frames) == joined(frames)
    for frame in sent.frames[:-1]:
        text = frame.reasoning + frame.text + "".join(each.arguments for each in frame.tool_calls)
        assert len(json.dumps(text)) - 2 <= 32
