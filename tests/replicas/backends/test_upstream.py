"""A paced pool in front of another server, over real sockets."""

import asyncio
import contextlib
import random
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer

from sordino.app.hosting.startup_checks import Promise
from sordino.app.protocol.errors import Kind
from sordino.app.serving.reports import isolation_report
from sordino.replicas.backends.upstream import watch
from sordino.replicas.backends.upstream.backend import ServedModel, UpstreamBackend
from sordino.replicas.backends.upstream.retokenise import Retokeniser
from sordino.replicas.backends.upstream.server import Address, UpstreamError
from sordino.replicas.model.text import Vocabulary
from sordino.replicas.pool import failover
from sordino.replicas.scheduler.server_queue import ServerLimits
from tests.app.front import Front, make_plan
from tests.replicas.deadlines import due_in
from tests.replicas.models import (
    DISTILGPT2,
    EOS,
    SMOLLM,
    byte_level_tokenizer,
    collect,
    download,
    make_request,
    sentencepiece_tokenizer,
)
from tests.server import eventually
from tests.upstream import GARBAGE, WORDS, letters, untimed_upstream_server

POOL = {
    "pace": {"first_ms": 150, "prompt_token_ms": 0, "token_ms": 10},
    "give_up_s": 1.2,
    "upstream": {"urls": ["http://unused"], "exclusive": True},
}


@pytest.fixture
def relayed(tmp_path, monkeypatch):
    @contextlib.asynccontextmanager
    async def relayed(pool=POOL, prefix_cache=True, stall_s=30, context_tokens=4096, **traits):
        vocab_size = traits.pop("vocab_size", EOS + 1)
        with untimed_upstream_server(**traits) as upstream:
            address = Address(upstream.url, "m", stall_s, prefix_cache)
            model = ServedModel(str(tmp_path), vocab_size, (EOS,), context_tokens)
            relay = UpstreamBackend(address, model, ServerLimits(64, 256))
            engine = SimpleNamespace(generate=partial(failover.resuming, relay.generate))
            front = Front(make_plan(pool, {"a": {}, "b": {}}), engine)
            try:
                yield SimpleNamespace(front=front, upstream=upstream, backend=relay)
            finally:
                await relay.stop()

    byte_level_tokenizer().save(str(tmp_path / "tokenizer.json"))
    monkeypatch.setattr(failover, "_PAUSES_S", (0, 0))
    return relayed


@pytest.mark.parametrize("fault", [None, "stalls", "dies", 429, 500, *GARBAGE])
async def test_a_passing_fault_shows_as_slips_at_most(relayed, fault):
    patient = POOL | {"give_up_s": 60}
    async with relayed(patient, faults=[fault] * (2 if fault == 429 else 1), chunk=2) as s:
        seen = await s.front.call(12)
    assert [frame.text for frame in seen.frames] == list(letters(5, 12))
    assert (seen.error, seen.usage.completion_tokens, seen.usage.bounded) == (None, 12, False)
    assert seen.usage.slips >= (fault in ("stalls", 429))
    assert s.front.charged()["microbits"] == seen.usage.microbits >= seen.usage.slips * 17 * 10**6
    assert len(s.upstream.bodies) == {None: 1, "stalls": 1, 429: 3}.get(fault, 2)


@pytest.mark.parametrize(
    "faults", [["dies", *[429] * 99], ["stalls", 500, 500], ["broken JSON", 404, 500]]
)
async def test_a_lasting_fault_shows_as_the_one_unavailable(relayed, faults, caplog):
    async with relayed(faults=faults, stall_s=0.2) as s:
        seen = await s.front.call(40)
    assert (seen.error["kind"], seen.error["reason"]) == (Kind.UNAVAILABLE, "gave_up")
    assert "".join(frame.text for frame in seen.frames) == letters(5, len(seen.frames))
    assert s.front.charged()["microbits"] == seen.usage.microbits > 20 * 10**6
    assert WORDS not in repr(seen) + caplog.text


async def test_each_tenant_has_a_salt_that_it_cannot_choose(relayed):
    async with relayed() as s:
        await s.front.call(1, "a")
        salt = s.upstream.bodies[0]["cache_salt"]
        for tenant, own_salt in [("a", ""), ("b", ""), ("b", salt)]:
            await s.front.call(1, tenant, cache_salt=own_salt)
    assert [body["cache_salt"] == salt for body in s.upstream.bodies] == [True, True, False, False]


@pytest.mark.parametrize(
    ("traits", "found"),
    [
        ({}, ("salted", True, True)),
        ({"cache": "shared", "noise": 1e-9}, ("off", False, True)),
        ({"cache": "shared", "prefix_cache": False}, ("off", True, True)),
        ({"prefix_cache": False, "follows_schemas": "with endless spaces"}, ("off", True, True)),
        ({"cache": "off", "follows_schemas": False}, ("off", True, False)),
    ],
)
async def test_the_checks_find_what_an_upstream_does(relayed, traits, found):
    async with relayed(**traits) as s:
        can = await s.backend.capabilities()
    assert (can.prefix_cache, can.invariant, can.follows_schemas) == found
    assert not (can.logprobs or can.grammars or can.reproducible)


async def test_a_hung_upstream_is_down_and_declines_until_it_answers(relayed, monkeypatch):
    async def until(is_down):
        async with asyncio.timeout(60):
            while bool(s.backend.fault()) != is_down:  # noqa: ASYNC110
                await asyncio.sleep(0.01)

    async def outputs(**terms):
        return [each async for each in s.backend.generate(replace(make_request([1], 3), **terms))]

    monkeypatch.setattr(watch, "_LOOK_EVERY_S", 0.01)
    async with relayed(stall_s=0.5) as s:
        s.backend.join(await s.backend.capabilities())
        assert await outputs()
        s.upstream.running.clear()
        await until(is_down=True)  # though no tenant called
        assert s.upstream.url in s.backend.fault()
        assert not await outputs(deadlines=due_in(1, 1, 1, 1, 1))
        with pytest.raises(UpstreamError, match="is down"):
            await outputs()
        s.upstream.running.set()
        await until(is_down=False)
        assert await outputs()


async def test_a_server_is_always_asked_for_as_many_logprobs(relayed):
    async with relayed() as s:
        for asked in (0, 5):
            await s.backend._calls.ask((1, 2), make_request([1], 1, logprobs=asked).sampling)
    assert [body["logprobs"] for body in s.upstream.bodies] == [20, 20]


@pytest.mark.parametrize("needs", [{}, {"logprobs": 1}, {"grammar": 'start: "a"'}])
async def test_a_server_declines_what_only_its_pools_others_can_do(relayed, needs):
    async with relayed() as s:
        own = await s.backend.capabilities()
        s.backend.join(replace(own, logprobs=True, grammars=True))
        outputs = [each async for each in s.backend.generate(make_request([1], 3, **needs))]
    assert bool(outputs) == (not needs)


def test_a_promise_that_an_earlier_release_stored_still_opens_and_says_shared():
    stored = (
        '{"invariant": false, "prefix_cache": "shared", "follows_schemas": false, '
        '"grammars": false, "logprobs": false, "reproducible": false, "managed": false, '
        '"fingerprint": "", "context_tokens": 2048, "pace": null}'
    )
    plan = make_plan(POOL)
    pool = replace(plan.pools["shared"], capabilities=Promise.parse(stored).capabilities)
    assert isolation_report(plan.tenants["a"], pool)["cache_scope"]["mode"] == "upstream_shared"


async def test_the_report_says_whether_an_upstream_is_exclusive(relayed):
    async with relayed(POOL | {"upstream": {"urls": ["http://unused"]}}) as s:
        usage = (await s.front.call(2)).usage
        refused = [await s.front.call(1, logprobs=1)]
    assert (usage.bounded, usage.microbits > 0) == (False, True)
    assert [each.error["field"] for each in refused] == ["logprobs"]
    tenant, pool = s.front.plan.tenants["a"], s.front.plan.pools["shared"]
    weak = isolation_report(
        tenant, replace(pool, capabilities=replace(pool.capabilities, prefix_cache="shared"))
    )
    strong = isolation_report(tenant, make_plan(POOL).pools["shared"])
    assert (weak["bounded"], weak["cache_scope"]["mode"]) == (False, "upstream_shared")
    assert (strong["bounded"], strong["cache_scope"]["mode"]) == (False, "upstream_salted")
    more = " ".join(set(weak["outside_the_bound"]) - set(strong["outside_the_bound"]))
    assert "reaches the upstream directly" in more
    assert "Your prompts" in more


@cache
def smollm():
    return Vocabulary(Path(download(SMOLLM), "tokenizer.json"))


async def recut(retokeniser, text, cuts, max_tokens=99, reason="length", **sampling):
    async def chunks():
        for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True):
            yield text[start:end], reason if end == len(text) and len(cuts) % 2 else None
        yield "", reason

    return [
        t async for t in retokeniser.tokens(make_request([9], max_tokens, **sampling), chunks())
    ]


@pytest.mark.parametrize("pieces", ["bytes", "sentencepiece"])
async def test_frames_follow_the_text_and_never_its_chunks(tmp_path, pieces):
    sentencepiece_tokenizer().save(str(path := tmp_path / "tokenizer.json"))
    retokeniser = Retokeniser(smollm() if pieces == "bytes" else Vocabulary(path), 2)
    text, rng = " The naïve cat said <|im_end|> 東京🍕\n\n  and went away", random.Random(0)
    for options in (
        {},
        {"reason": "stop"},
        {"max_tokens": 12 if pieces == "bytes" else 30},
        {"stop": ("nd we",)},
    ):
        whole = await recut(retokeniser, text, [], **options)
        for _ in range(30):
            cuts = sorted(rng.sample(range(1, len(text)), rng.randrange(len(text) - 1)))
            assert await recut(retokeniser, text, cuts, **options) == whole
        assert "".join(t.text for t in whole) == (text[:-12] if "stop" in options else text)
        assert [bool(t.finish_reason) for t in whole] == [False] * (len(whole) - 1) + [True]
        assert len(whole) <= options.get("max_tokens", 99)
    if pieces == "bytes":
        plain = await recut(retokeniser, " Paris is the capital of France.", [])
        assert [t.id for t in plain] == smollm().tokenizer.encode(
            " Paris is the capital of France."
        ).ids


@pytest.mark.parametrize("name", ["max_model_len", "n_ctx"])
@pytest.mark.parametrize(("stated", "context"), [(None, 4096), (9000, 4096), (300, 300)])
async def test_a_server_that_states_a_shorter_context_is_held_to_it(relayed, name, stated, context):
    async with relayed(context=stated, lists=name) as s:
        assert (await s.backend.capabilities()).context_within(4096) == context
    assert max(len(body["prompt"]) + body["max_tokens"] for body in s.upstream.bodies) <= context


@pytest.mark.parametrize("context", [64, 300, 4000])
async def test_a_context_that_is_not_stated_is_advice_for_the_operator_alone(relayed, context):
    async with relayed(context=context, lists=None) as s:
        with pytest.raises(UpstreamError, match=f"upstream.context_tokens: {context}`"):
            await s.backend.capabilities()
    async with relayed(context=context, lists=None, context_tokens=context) as s:
        assert (await s.backend.capabilities()).context_tokens is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("busy_from", "busy_for"), [(0, 1), (1, 1), (1, 4), (2, 2), (6, 3), (9, 1)]
)
@pytest.mark.parametrize("status", [400, 500])
async def test_a_server_that_is_busy_at_start_shows_the_same_or_does_not_start(
    relayed, status, busy_from, busy_for
):
    async with relayed(context_tokens=512) as s:
        idle = await s.backend.capabilities()
    async with relayed(context_tokens=512, faults=[None] * busy_from + [status] * busy_for) as s:
        with contextlib.suppress(UpstreamError):
            assert await s.backend.capabilities() == idle
    assert not s.upstream.faults[busy_for - 1 :]


async def test_a_server_that_refuses_long_calls_for_load_is_not_taken_for_a_short_one(relayed):
    async with relayed(refuses=lambda body: len(body["prompt"]) > 500) as s:
        with pytest.raises(UpstreamError, match="refused a call of 4096"):
            await s.backend.capabilities()
    async with relayed(context=300, page_fault=503) as s:
        with pytest.raises(UpstreamError, match="503 to /v1/models"):
            await s.backend.capabilities()


async def test_a_cache_that_tenants_would_share_is_turned_off(relayed):
    async with relayed(cache="shared") as s:
        await s.backend.capabilities()
        requests = (make_request(range(60), 1, tenant) for tenant in "ab")
        for request in requests:
            await collect(s.backend, request)
    assert [body.get("cache_prompt") for body in s.upstream.bodies[-2:]] == [False, False]


@pytest.mark.parametrize("reports_hits", [True, False])
@pytest.mark.parametrize("prefix_cache", [True, False])
async def test_a_shared_cache_that_cannot_be_turned_off_stops_the_start(
    relayed, reports_hits, prefix_cache
):
    traits = {"cache": "always shared", "reports_hits": reports_hits, "context": 700}
    async with relayed(prefix_cache=prefix_cache, **traits) as s:
        with pytest.raises(UpstreamError, match="turn its prefix cache off"):
            await s.backend.capabilities()


@pytest.mark.slow
@pytest.mark.parametrize("detokenizes", [True, False])
async def test_a_server_with_another_tokenizer_stops_the_start(relayed, tmp_path, detokenizes):
    smollm().tokenizer.save(str(tmp_path / "tokenizer.json"))
    other = Tokenizer.from_file(str(Path(download(DISTILGPT2), "tokenizer.json")))
    traits = {"detokenizes": detokenizes, "vocab_size": 49152, "context": 256}
    async with relayed(tokenizer=smollm().tokenizer, **traits) as s:
        await s.backend.capabilities()
    async with relayed(tokenizer=other, **traits) as s:
        with pytest.raises(UpstreamError, match="its tokenizer is not that of the pool's `model`"):
            await s.backend.capabilities()


async def test_tokenizers_that_differ_only_in_a_control_token_are_told_apart(relayed):
    other = Tokenizer.from_str(byte_level_tokenizer().to_str().replace("</s>", "<eot>"))
    async with relayed(tokenizer=other, detokenizes=True) as s:
        with pytest.raises(UpstreamError, match="spells the same token ids differently"):
            await s.backend.capabilities()


async def test_the_watchs_probes_are_not_counted_among_a_servers_calls(relayed, monkeypatch):
    """A replica sends one after ten idle seconds, so it can land amid any test's calls."""
    monkeypatch.setattr(watch, "_LOOK_EVERY_S", 0.01)
    monkeypatch.setattr(watch, "_ASK_AFTER_S", 0)
    async with relayed() as s:
        s.backend.join(s.front.plan.pools["shared"].capabilities)
        await s.front.call(12)
        await asyncio.to_thread(eventually, lambda: s.upstream.probes)
    assert [body["max_tokens"] for body in s.upstream.bodies] == [12]
