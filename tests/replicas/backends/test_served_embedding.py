"""Embedding pools on an upstream and on vLLM, against a stand-in for both."""

import asyncio
import contextlib
import json
import shutil
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest.mock import AsyncMock

import numpy as np
import psutil
import pytest
from aiohttp import web

from sordino.replicas.backends.upstream import embedding
from sordino.replicas.backends.upstream.embedding import UpstreamEmbedding
from sordino.replicas.backends.upstream.server import Address, UpstreamError
from sordino.replicas.backends.vllm.embedding import VllmEmbedding
from sordino.replicas.backends.vllm.launch import Launch
from sordino.replicas.model.embedder import inspect_embedder
from sordino.replicas.pool.failover import resuming
from sordino.replicas.protocol.pooling import Pooling
from sordino.replicas.protocol.refusal import RequestRefusedError
from sordino.replicas.protocol.settings import EngineSettings
from tests import stand_in_embedder
from tests.replicas.backends.test_embedding import asking, embed
from tests.replicas.deadlines import due_in
from tests.replicas.models import MINILM, collect, download
from tests.stand_in_embedder import CANARY, WIDTH, StandInEmbedder, unit, vector_of
from tests.virtual_clock import use_idle_clock
from tests.vllm import servers_among

INPUTS = [[101, 7, 102], [101, *range(2000, 2200), 102], [101, 9, 9, 102]]
EXPECTED = np.stack([unit(vector_of(each)) for each in INPUTS])
MARKED = [101, 4242, 102]
DUE = due_in(9, 0.1, 0.5, 1e-4, 1)


@cache
def minilm():
    return inspect_embedder(Path(download(MINILM)))


@pytest.fixture(autouse=True)
def _one_vocabulary(monkeypatch, read=cache(embedding.Vocabulary)):  # noqa: B008
    monkeypatch.setattr(embedding, "Vocabulary", read)


@contextlib.asynccontextmanager
async def served(model=None, step_tokens=256, stall_s=30, **faults):
    """Yield a backend that has not been checked, and its server."""
    use_idle_clock()
    async with StandInEmbedder(download(MINILM), **faults).listening() as server:
        address = Address(server.url, "m", stall_s)
        backend = UpstreamEmbedding(address, server.folder, model or minilm(), step_tokens)
        try:
            yield backend, server
        finally:
            await backend.stop()


async def declines(backend, **terms):
    return not [each async for each in backend.generate(asking(INPUTS, **terms))]


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.02)


@pytest.mark.parametrize("sends_lists", [False, True])
async def test_vectors_come_in_order_over_many_steps_and_calls(sends_lists):
    many = [[101, n, 102] for n in range(150)]
    async with served(sends_lists=sends_lists) as (backend, server):
        few, all_of_them = await asyncio.gather(embed(backend, INPUTS), embed(backend, many, "b"))
    assert np.allclose(few, EXPECTED, atol=1e-6)
    assert np.allclose(all_of_them, [unit(vector_of(each)) for each in many], atol=1e-6)
    assert max(sum(map(len, body["input"])) for body in server.bodies) <= 256


@pytest.mark.parametrize("normalises", [True, False])
async def test_a_vector_is_cut_here_and_normalised_only_if_the_model_does(normalises):
    async with served(replace(minilm(), normalises=normalises)) as (backend, _):
        (token,) = await collect(backend, asking([MARKED], pooling=Pooling(dimensions=16)))
    cut = vector_of(MARKED)[:16]
    assert np.allclose(np.frombuffer(token.vectors, "<f4"), unit(cut) if normalises else cut)


async def test_no_call_holds_two_requests_or_repeats_a_salt_and_a_flood_waits_its_turn():
    async with served(step_tokens=40) as (backend, server):
        flood = embed(backend, [[1] * 20] * 10, "flood")
        await asyncio.gather(flood, *(embed(backend, [[n] * 20], str(n)) for n in (2, 3)))
    senders = [{each[0] for each in body["input"]} for body in server.bodies]
    assert senders[0] == {1}
    assert sorted(map(list, senders[1:3])) == [[2], [3]]
    assert len({body["cache_salt"] for body in server.bodies}) == len(server.bodies) == 7


@pytest.mark.parametrize("noise", ["", "call", "other calls", "repeats"])
async def test_the_check_finds_a_last_bit_that_follows_the_batch(noise):
    async with served(noise=noise) as (backend, _):
        found = await backend.capabilities()
    assert found.invariant == (not noise)
    assert (found.prefix_cache, found.is_builtin, found.caches) == ("off", False, False)
    assert (found.reproducible, found.managed, found.fingerprint) == (False, False, "")


@pytest.mark.slow
async def test_a_server_may_cache_by_salt_since_no_call_then_hits():
    async with served(cache="salted") as (backend, server):
        assert (await backend.capabilities()).prefix_cache == "off"
        server.bodies.clear()
        for _ in range(2):
            await embed(backend, INPUTS)
    first, second = server.bodies
    assert first["cache_salt"] != second["cache_salt"]
    assert not second["cache_prompt"]


@pytest.mark.slow
async def test_a_model_too_quick_to_time_on_one_input_is_timed_on_several():
    async with served(call_s=0.001, token_s=2e-6) as (backend, server):
        assert (await backend.capabilities()).prefix_cache == "off"
    assert sum(sum(map(len, body["input"])) > 1000 for body in server.bodies) > 50


@pytest.mark.parametrize(
    ("faults", "reason"),
    [
        ({"cache": "shared"}, "keeps tenants' cached prompts apart"),
        ({"shifts_ids": True}, "its tokenizer is not that of the pool's `model`"),
        ({"width": WIDTH + 1}, "do not have the model's 384 numbers"),
        ({"context_tokens": 128}, "set `upstream.context_tokens: 128`"),
        ({"context_tokens": 128, "too_long": "refused"}, "input of 256 tokens: it answered 400"),
        ({"context_tokens": 128, "too_long": "cut"}, "input of 256 tokens: it cut an input short"),
        ({"spoil": lambda _: web.Response(status=422, text=CANARY)}, "refuses even short inputs"),
    ],
)
async def test_a_server_that_is_not_what_the_config_says_does_not_start(faults, reason):
    async with served(**faults) as (backend, _):
        with pytest.raises(UpstreamError, match=reason) as refused:
            await backend.capabilities()
    assert CANARY not in str(refused.value)


async def test_a_server_may_not_normalise_what_the_model_does_not():
    async with served(replace(minilm(), normalises=False)) as (backend, server):
        await backend.capabilities()
        server.always_normalises = True
        with pytest.raises(UpstreamError, match="it normalises its vectors"):
            await backend.capabilities()


def vectors_of(*numbers):
    return json.dumps({"data": [{"index": 0, "embedding": list(numbers)}], "note": CANARY})


@pytest.mark.parametrize(
    ("status", "text", "kind"),
    [
        (400, CANARY, RequestRefusedError),
        (500, CANARY, UpstreamError),
        (200, CANARY, UpstreamError),
        (200, json.dumps({"error": CANARY}), UpstreamError),
        (200, json.dumps({"data": [{"index": 0, "embedding": CANARY}]}), UpstreamError),
        (200, vectors_of(*[CANARY] * WIDTH), UpstreamError),
        (200, vectors_of(*[None] * WIDTH), UpstreamError),
        (200, vectors_of(*[1e300] * WIDTH), UpstreamError),
        (200, vectors_of(0.5), UpstreamError),
        (200, vectors_of(*[0.5] * WIDTH) + " " * 10**5, UpstreamError),
    ],
    ids=lambda value: str(value)[:12],
)
async def test_a_bad_reply_fails_one_request_and_its_words_go_nowhere(status, text, kind, caplog):
    def spoil(body):
        return web.Response(status=status, text=text) if MARKED in body["input"] else None

    async with served(spoil=spoil) as (backend, _):
        bad, good = embed(backend, [MARKED], "b"), embed(backend, INPUTS)
        error, vectors = await asyncio.gather(bad, good, return_exceptions=True)
        assert (backend.stats().running, backend.stats().waiting, backend.fault()) == (0, 0, "")
    assert type(error) is kind
    assert CANARY not in f"{error!r} {error.__cause__!r} {caplog.text}"
    assert ("refused request job" in caplog.text) == (status == 400)
    assert np.allclose(vectors, EXPECTED, atol=1e-6)


async def test_a_request_goes_on_at_another_server_if_one_fails_halfway():
    def fail_later(_):
        return web.Response(status=500) if len(first_server.bodies) > 1 else None

    async with (
        served(step_tokens=16, spoil=fail_later) as (first, first_server),
        served() as (second, _),
    ):
        backends = iter((first, second))
        outputs = resuming(lambda request: next(backends).generate(request), asking(INPUTS))
        (output,) = [each async for each in outputs]
    assert len(first_server.bodies) == 2
    assert np.allclose(np.frombuffer(output.token.vectors, "<f4"), EXPECTED.ravel(), atol=1e-6)


async def test_a_server_that_is_down_declines_paced_requests_until_it_answers_again():
    async with served(stall_s=0.5, spoil=lambda _: web.Response(status=500)) as (backend, server):
        backend.join(None)
        use_idle_clock().skip(1)
        await until(backend.fault)
        assert await declines(backend, deadlines=DUE)
        with pytest.raises(UpstreamError, match="is down: it answered 500"):
            await embed(backend, INPUTS)
        server.spoil = None
        use_idle_clock().skip(1)
        await until(lambda: not backend.fault())
        assert not await declines(backend, deadlines=DUE)


@pytest.mark.slow
async def test_its_own_vllm_is_started_again_but_must_make_the_same_vectors(tmp_path, monkeypatch):
    def vllm():
        (process,) = servers_among(psutil.Process().children(recursive=True))
        return process

    monkeypatch.setattr(embedding.checks, "check_cache", AsyncMock())  # it takes seconds
    shutil.copyfile(Path(download(MINILM), "tokenizer.json"), tmp_path / "tokenizer.json")
    settings = EngineSettings(str(tmp_path), max_step_tokens=64)
    backend = VllmEmbedding(
        Launch(tuple(stand_in_embedder.COMMAND), (), 0, 9999, settings), minilm()
    )
    try:
        backend.join(found := await backend.capabilities())
        assert (found.invariant, found.reproducible, found.managed) == (True, True, True)
        words = " ".join(vllm().cmdline())
        assert '{"pooling_type": "MEAN"} --no-enable-prefix-caching' in words
        assert "--max-model-len 256 " in words

        vllm().kill()
        await until(backend.fault)
        assert await declines(backend)
        await until(lambda: not backend.fault())
        assert np.allclose(await embed(backend, INPUTS), EXPECTED, atol=1e-6)
        backend.check_health()

        (tmp_path / stand_in_embedder.VARIANT).touch()
        vllm().kill()
        await asyncio.wait_for(backend._watching, 60)
        with pytest.raises(UpstreamError, match="its outputs have changed"):
            backend.check_health()
    finally:
        await backend.stop()
    assert not servers_among(psutil.Process().children(recursive=True))
