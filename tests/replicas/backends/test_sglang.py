"""A pool in front of a server that answers as SGLang does."""

import contextlib
import math
from dataclasses import replace
from types import SimpleNamespace

import pytest

from sordino.app.protocol.errors import Kind
from sordino.replicas.backends.base import OptionRange
from sordino.replicas.backends.upstream import stated_sizes
from sordino.replicas.backends.upstream.backend import ServedModel, UpstreamBackend
from sordino.replicas.backends.upstream.server import Address, UpstreamError
from sordino.replicas.protocol.refusal import RequestRefusedError
from sordino.replicas.scheduler.server_queue import ServerLimits
from tests.app.front import Front, make_plan
from tests.replicas.models import EOS, collect, make_request
from tests.sglang import CYCLE, LIKE_SGLANG, TOKENIZER, made_after
from tests.upstream import WORDS, untimed_upstream_server

POOL = {
    "pace": {"first_ms": 150, "prompt_token_ms": 0, "token_ms": 10},
    "give_up_s": 60,
    "upstream": {"urls": ["http://unused"], "exclusive": True},
}
STOPPING = make_request([1] * 10, 20, ignore_eos=False, stop_token_ids=(CYCLE[4],))


@pytest.fixture
def sglang(tmp_path):
    @contextlib.asynccontextmanager
    async def sglang(**traits):
        with untimed_upstream_server(**LIKE_SGLANG | traits) as server:
            model = ServedModel(str(tmp_path), EOS + 1, (EOS,), 256)
            backend = UpstreamBackend(Address(server.url, "m", 30), model, ServerLimits(8, 256))
            try:
                backend.join(found := await backend.capabilities())
                server.bodies.clear()
                plan = make_plan(POOL)
                policy = {"capabilities": found, "context_tokens": found.context_within(256)}
                plan.pools["shared"] = replace(plan.pools["shared"], **policy)
                front = Front(plan, backend)
                yield SimpleNamespace(server=server, backend=backend, found=found, front=front)
            finally:
                await backend.stop()

    TOKENIZER.save(str(tmp_path / "tokenizer.json"))
    return sglang


async def test_the_checks_find_what_it_does(sglang):
    async with sglang() as s:
        found = s.found
    assert (found.prefix_cache, found.answer_tokens) == ("salted", None)
    assert found.follows_schemas and found.follows_gbnf and found.follows_regexes
    assert not found.grammars
    assert found.option_ranges == (OptionRange("repetition_penalty", 0.01, 2),)


@pytest.mark.parametrize("gives_ids", [True, False])
async def test_its_own_tokens_are_passed_on_though_its_logprobs_are_not(sglang, gives_ids):
    async with sglang(ignores=() if gives_ids else ("return_token_ids",)) as s:
        tokens = await collect(s.backend, STOPPING)
        error = (await s.front.call(3, logprobs=1)).error
    assert ([token.id for token in tokens] == made_after(10, 7)) == gives_ids
    assert (s.found.invariant, s.found.logprobs, error["field"]) == (True, False, "logprobs")


async def test_an_answer_goes_on_from_its_ids_and_ends_at_a_stop_token(sglang):
    async with sglang() as s:
        whole = await collect(s.backend, STOPPING)
        produced = tuple(token.id for token in whole[:3])
        assert await collect(s.backend, replace(STOPPING, produced=produced)) == whole[3:]
    assert ([token.id for token in whole], whole[-1].finish_reason) == (made_after(10, 7), "stop")


@pytest.mark.parametrize(
    ("traits", "context", "cache"),
    [
        ({}, 251, 5000),
        ({"draft_tokens": 4}, 247, 5000),
        ({"cache_tokens": 200}, 195, 200),
        ({"page_fault": 403}, 251, math.inf),
        ({"context": 4096}, 256, 5000),
    ],
)
async def test_its_sizes_are_read_and_all_that_they_allow_is_served(sglang, traits, context, cache):
    async with sglang(**traits) as s:
        assert (s.found.context_within(256), s.backend.cache_tokens) == (context, cache)
        assert s.found.answer_tokens is None
        for prompt_tokens in (context - 1, context - 20):
            request = make_request([1] * prompt_tokens, context - prompt_tokens)
            assert len(await collect(s.backend, request)) == context - prompt_tokens


async def test_the_context_that_it_lists_would_let_in_a_prompt_that_it_refuses(sglang, monkeypatch):
    monkeypatch.setattr(stated_sizes, "_SGLANG_MARGIN_TOKENS", 4)
    async with sglang(page_fault=403) as s:
        with pytest.raises(RequestRefusedError) as refusal:
            await collect(s.backend, make_request([1] * (s.found.context_tokens - 1), 1))
    assert refusal.value.field == "prompt"


async def test_a_context_is_never_guessed_because_it_was_busy(sglang):
    with pytest.raises(UpstreamError, match="503 to /server_info"):
        async with sglang(page_fault=503):
            pass


async def test_both_of_its_limits_are_refused_before_admit(sglang):
    async with sglang() as s:
        for asked, field in [
            ({"repetition_penalty": 2.5}, "repetition_penalty"),
            ({"prompt": "x" * 251}, "prompt"),
        ]:
            error = (await s.front.call(1, **asked)).error
            assert (error["kind"], error["field"], error["usage"]) == (Kind.INVALID, field, None)
        assert not s.server.bodies
        assert not (await s.front.call(1, prompt="x" * 250, repetition_penalty=2.0)).error


@pytest.mark.parametrize(
    ("message", "field"),
    [
        ("Failed to compile json grammar:", "response_format"),
        ("Failed to compile ebnf grammar:", "structured_outputs"),
        ("Request prompt exceeds the KV memory budget:", "prompt"),
    ],
)
async def test_a_refusal_inside_its_stream_is_no_fault(sglang, message, field, caplog):
    async with sglang() as s:
        s.server.faults = [(400, message)]
        with pytest.raises(RequestRefusedError) as refusal:
            await collect(s.backend, make_request([1, 2], 3))
        assert (refusal.value.field, s.backend.fault(), len(s.server.bodies)) == (field, "", 1)
    assert WORDS not in caplog.text


@pytest.mark.slow
async def test_a_full_queue_is_asked_again_and_a_failure_is_not(sglang):
    async with sglang() as s:
        s.server.faults = [(503, "The request queue is full.")] * 2
        assert len(await collect(s.backend, make_request([1, 2], 3))) == 3
        s.server.faults = [(500, "Out of memory.")]
        with pytest.raises(UpstreamError, match="it sent an error"):
            await collect(s.backend, make_request([1, 2], 3))
        assert len(s.server.bodies) == 4
