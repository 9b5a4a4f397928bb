"""Frames of several tokens: when they leave, and that they change nothing else."""

import asyncio
import json
import threading
from dataclasses import replace

import httpx
import pytest

from sordino.app.admission.modes import Mode
from sordino.app.api.openai import requests
from sordino.app.api.openai.chat import ChatReply
from sordino.app.inputs.prompts import PromptEncoder
from sordino.app.serving.context import RequestContext
from sordino.client import AsyncClient
from sordino.metering.bound.stream import Inbox
from sordino.replicas.protocol.outputs import EngineOutput
from sordino.replicas.protocol.tokens import Logprob, Token
from tests.app.front import Front, ScriptedEngine, UnaryTranscript, make_plan
from tests.replicas.models import EOS, VOCAB_SIZE, Replaying, save_tiny, start
from tests.virtual_clock import run, use_idle_clock

FOURS = {"frame_tokens": 4}


class Ending:
    """Its answer has `count` tokens. The last comes after `last_s`, or never."""

    def __init__(self, count, last_s=0):
        self._count, self._last_s = count, last_s

    async def generate(self, request):
        for _ in range(self._count - 1):
            yield EngineOutput(Token(1, "x"))
        if self._last_s is None:
            raise ConnectionError
        await asyncio.sleep(self._last_s)
        yield EngineOutput(Token(2, "", "stop"))


def frames(engine, max_tokens=99, pool=FOURS, **fields):
    seen = run(Front(make_plan(pool), engine).call(max_tokens, **fields))
    return [(at_s, len(f.tokens)) for at_s, f in zip(seen.times, seen.frames, strict=True)], seen


def test_a_short_last_frame_is_due_when_a_full_one_would_be():
    assert frames(Ending(6))[0] == frames(None, 6)[0] == [(5, 4), (9, 2)]


@pytest.mark.parametrize(("last_s", "last_at"), [(0, 9), (8.9, 9), (9.5, 10)])
def test_an_end_right_after_a_full_frame_is_the_next_frame_however_late_it_comes(last_s, last_at):
    assert frames(Ending(5, last_s))[0] == [(5, 4), (last_at, 1)]


def test_tokens_before_an_abort_are_not_here():
    sent, seen = frames(Ending(7, None))
    assert (sent, seen.error["reason"], seen.usage.completion_tokens) == ([(5, 4)], "gave_up", 4)


def test_an_unpaced_pool_sends_each_frame_once_it_is_whole():
    unpaced = FOURS | {"pace": "none"}
    assert frames(ScriptedEngine(lambda n: n), 10, unpaced)[0] == [(3, 4), (7, 4), (9, 2)]


def test_a_unary_call_looks_seldom_and_waits_at_most_an_eighth_longer(monkeypatch):
    def counted(stream, wanted):
        looks.append(wanted)
        return usual(stream, wanted)

    looks, usual = [], Inbox.tokens_here
    monkeypatch.setattr(Inbox, "tokens_here", counted)
    assert frames(None, 1000, {}, into=UnaryTranscript())[0] == [(1001, 1000)]
    assert len(looks) == 64
    for count in (1, 16, 17, 33, 100, 513):
        [(at_s, tokens)], _ = frames(Ending(count), 1000, {}, into=UnaryTranscript())
        assert tokens == count <= at_s - 1 <= count * 9 / 8


def test_unary_calls_look_on_one_grid(monkeypatch):
    async def main():
        async def call(n):
            await asyncio.sleep(n / 1000)
            await front.call(1, into=UnaryTranscript())

        front = Front(make_plan({"front_ms": 30}))
        await asyncio.gather(*map(call, range(11, 19)))

    def noted(stream, wanted):
        wakes_s.add(asyncio.get_running_loop().time())
        return wanted

    wakes_s = set()
    monkeypatch.setattr(Inbox, "tokens_here", noted)
    run(main())
    assert [*wakes_s] == [pytest.approx(2.04)]


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    folder = save_tiny(tmp_path_factory.mktemp("model"))
    with start(folder) as worker:
        yield worker, PromptEncoder(str(folder), VOCAB_SIZE, [EOS])


async def all_ways(engine, encoder, frame_tokens, options):
    """The text, logprobs and usage of streamed and unary calls on both transports."""
    use_idle_clock()
    pace = {"first_ms": 100, "prompt_token_ms": 0, "token_ms": 1}
    plan, seen = make_plan({"pace": pace, "frame_tokens": frame_tokens, "front_ms": 5}), []
    async with (
        Front(plan, engine, encoder=encoder).listening() as listen,
        AsyncClient(listen.grpc_address, "a") as client,
        httpx.AsyncClient(base_url=listen.http_url, headers={"authorization": "Bearer a"}) as http,
    ):
        for responses in (
            [each async for each in client.generate("Hi", **options)],
            [await client.complete("Hi", **options)],
        ):
            logprobs = [each for response in responses for each in response.logprobs]
            text, last = "".join(each.text for each in responses), responses[-1]
            seen.append((len(responses), (text, logprobs, last.usage, last.finish_reason)))
        for stream in (True, False):
            body = options | {"prompt": "Hi", "stream": stream}
            events = (await http.post("/v1/completions", json=body)).text.split("\n\n")
            chunks = [json.loads(e.removeprefix("data: ")) for e in events[: -2 if stream else 1]]
            choices = [chunk["choices"][0] for chunk in chunks]
            logprobs = {
                name: [each for choice in choices for each in choice["logprobs"][name]]
                for name in choices[0]["logprobs"]
            }
            text = "".join(choice["text"] for choice in choices)
            seen.append((len(chunks), (text, logprobs, chunks[-1]["usage"])))
    return zip(*seen, strict=True)


@pytest.mark.parametrize("stops", [False, True])
@pytest.mark.slow
async def test_text_usage_and_logprobs_are_the_same_for_every_frame_tokens(real, stops):
    engine, options = Replaying(real[0]), {"max_tokens": 43, "seed": 1, "logprobs": 2}
    _, [(text, *_), *_] = await all_ways(engine, real[1], 1, options)
    if stops:
        options["stop"] = [text[-9:-6]]
        await all_ways(engine, real[1], 1, options)
    (tokens, *_), expected = await all_ways(engine, real[1], 1, options)
    assert (expected[0][3] == "stop", len(expected[0][1])) == (stops, tokens)
    assert expected[::2] == expected[1::2]
    for size in (2, 7, 8, 64):
        counts, seen = await all_ways(engine, real[1], size, options)
        assert (seen, counts) == (expected, (-(-tokens // size), 1) * 2)


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("stream", [False, True])
async def test_work_on_anything_large_stays_off_the_loop(is_large, stream, monkeypatch):
    def watch(owner, name):
        def noted(*args):
            on_the_loop[name] = threading.current_thread() is threading.main_thread()
            return usual(*args)

        usual = getattr(owner, name)
        monkeypatch.setattr(owner, name, noted)

    class Wordy:
        async def generate(self, request):
            logprob = Logprob(b"x", -1.0)
            for _ in range(request.sampling.max_tokens):
                yield EngineOutput(Token(1, "x", None, logprob, (logprob,) * 20 * is_large))

    on_the_loop = {}
    watch(requests, "read_json"), watch(ChatReply, "body"), watch(Mode, "history")
    watch(RequestContext, "checked"), watch(RequestContext, "answered")
    front = Front(make_plan({"pace": "none", "frame_tokens": 8}), Wordy())
    front.path.pools.policies = {"shared": replace(front.plan.pools["shared"], context_tokens=9000)}
    body = {"messages": [{"role": "user", "content": "x" * (5000 if is_large else 5)}]}
    async with front.listening() as listen, httpx.AsyncClient() as client:
        reply = await client.post(
            f"{listen.http_url}/v1/chat/completions",
            json=body | {"max_tokens": 8, "stream": stream},
            headers={"authorization": "Bearer a"},
        )
    assert (reply.status_code, [*on_the_loop.values()]) == (200, [not is_large] * 5)
