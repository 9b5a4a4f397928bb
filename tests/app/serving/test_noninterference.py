"""What a tenant can get is the same whatever else goes on, unless it pays for the difference.

The first tests vary the load on the real scheduler. The rest vary everything on real engines.
"""

import asyncio
import html
import itertools
import json
import random
import re
from dataclasses import asdict, replace
from functools import partial

import pytest
import torch

from sordino.app.api.openai.requests import Body
from sordino.app.api.openai.responses.items import OutputOptions
from sordino.app.api.openai.responses.reply import ResponsesReply
from sordino.app.api.openai.responses.sealing import Seal
from sordino.app.inputs.model_files import find_model
from sordino.app.inputs.prompts import PromptEncoder
from sordino.app.inputs.tenant_executor import TenantExecutor
from sordino.app.planning.calibration import Target, capacity_per_s, choose_pace
from sordino.app.protocol.request import EmbedRequest, Request
from sordino.metering.bound import hold
from sordino.metering.bound.look import MICROBITS_PER_BIT
from sordino.metering.log import export, signed_log
from sordino.replicas.backends.embedding import EmbeddingBackend
from sordino.replicas.executor.logits_processors import LogitsProcessor
from sordino.replicas.protocol.settings import EngineSettings
from sordino.replicas.scheduler.costs import StepCosts
from sordino.replicas.scheduler.simulation import simulate
from tests.app.api.test_embeddings import edit
from tests.app.front import Front, ScriptedEngine, at_once, make_plan
from tests.app.serving import world
from tests.app.serving.world import Secret
from tests.replicas.models import save_tiny_embedder
from tests.virtual_clock import now, run

COSTS = StepCosts(step_s=0.04, token_s=0.003, sample_s=0.001, key_s=5e-6, pair_s=1e-6)
NEIGHBOURS = [f"n{n}" for n in range(16)]


def observers_calls(seed):
    rng = random.Random(seed)
    return [
        (10.0 * turn + rng.random(), "observer", "x" * rng.randrange(20, 150), rng.randrange(1, 30))
        for turn in range(6)
    ]


def neighbours_calls(seed, load):
    """Some of them send the observer's own prompt."""
    rng, at_s, calls = random.Random(seed), 0, []
    while load and (at_s := at_s + rng.expovariate(load * capacity_per_s(COSTS, Target()))) < 60:
        prompt = rng.choice(["x" * 128, rng.randbytes(64).hex()])
        calls.append((at_s, rng.choice(NEIGHBOURS), prompt, 64))
    return calls


class SimulatedEngine:
    """Records what the front asks, then plays back what the scheduler does with it."""

    def __init__(self, recorded=None):
        self.arrivals = []
        ready_s = simulate(COSTS, EngineSettings(""), recorded or [])
        self._ready_s = {
            (at_s, request.tenant): ready_s[request.request_id] for at_s, request in recorded or []
        }

    def generate(self, request):
        self.arrivals.append((at_s := now(), request))
        ready_s = self._ready_s.get((at_s, request.tenant))
        return ScriptedEngine(lambda n: ready_s[n] - at_s if ready_s else 0).generate(request)


def observe(pool, calls):
    roomy = {"budget": {"bits": 10**6, "concurrent": 1000}}
    plan = make_plan(pool, dict.fromkeys(["observer", *NEIGHBOURS], roomy))

    async def play(engine):
        front = Front(plan, engine)

        async def call_at(at_s, tenant, prompt, max_tokens):
            await asyncio.sleep(at_s)
            return await front.call(max_tokens, tenant, prompt)

        seen = await asyncio.gather(*(call_at(*call) for call in calls))
        return [
            transcript
            for call, transcript in zip(calls, seen, strict=True)
            if call[1] == "observer"
        ]

    run(play(recorder := SimulatedEngine()))
    return run(play(SimulatedEngine(recorder.arrivals)))


@pytest.mark.slow
def test_the_transcript_is_the_same_whatever_the_neighbours_do_unless_a_token_slips():
    paces = ((Target.headroom, (0.2, 0.5, 0.8)), (0.8, (0.1, 1.5)))
    outcomes = set()
    for seed, (headroom, loads) in itertools.product(range(5), paces):
        own = observers_calls(seed)
        pool = {"pace": asdict(choose_pace(COSTS, Target(headroom=headroom)))}
        alone = observe(pool, own)
        assert not any(transcript.usage.slips for transcript in alone)
        for load in loads:
            seen = observe(pool, own + neighbours_calls(seed, load))
            slipped = any(transcript.usage.slips for transcript in seen)
            assert (seen == alone) != slipped
            outcomes.add(slipped)
    assert outcomes == {False, True}


def test_without_a_pace_the_lightest_neighbours_change_the_transcript():
    own, unpaced = observers_calls(0), {"pace": "none"}
    assert observe(unpaced, own) == observe(unpaced, own)
    assert observe(unpaced, own + neighbours_calls(0, 0.2)) != observe(unpaced, own)


SECRETS = {
    "neighbours": Secret(neighbours=(7, 0, 3)),
    "an evicted cache": Secret(evicts=True),
    "another replica, which drafts": Secret(replica=1),
    "failover": Secret(dies_after=7),
    "a slow Redis": Secret(redis_s=0.004),
    "all of them": Secret(neighbours=(2, 9), evicts=True, replica=1, dies_after=3, redis_s=0.003),
}


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    return world.load(tmp_path_factory.mktemp("world"))


@pytest.fixture
def seen_with(loaded, redis_url, monkeypatch):
    return partial(world.observe, loaded, redis_url, monkeypatch)


@pytest.fixture(scope="module")
def baselines():
    return {}


@pytest.fixture
def seen_alone(seen_with, baselines):
    """Observe a pool with no secret, once for all the tests that plant no flaw."""

    def seen_alone(pool=world.SLOW_PACE):
        if (key := repr(pool)) not in baselines:
            baselines[key] = seen_with(Secret(), pool)
        return baselines[key]

    return seen_alone


def differences(one, other):
    return [kind for kind in one if one[kind] != other[kind]]


@pytest.mark.parametrize("name", SECRETS)
def test_frames_values_usage_errors_reports_and_exports_are_all_the_same(
    seen_with, seen_alone, name
):
    (alone, undisturbed), secret = seen_alone(), SECRETS[name]
    seen, replicas = seen_with(secret)
    assert differences(seen, alone) == []

    errors = [call.error and call.error["reason"] for call in alone["calls"]]
    assert [each for each in errors if each] == ["context_length_exceeded", "queries_exhausted"]
    assert len(alone["export"]) == len(world.CALLS) + 1
    assert alone["reports"][1]["visibility"]["detail"] in html.unescape(alone["page"])
    billed = alone["usage"][-1][-1]
    told = [call.usage for call in alone["calls"] if call.frames and call.frames[-1].usage]
    assert (billed["requests"], billed["refusals"]) == (len(told) + 1, 1)  # one left early
    cut = alone["calls"][3]
    assert (cut.frames[-1].finish_reason, len(cut.frames) < 60) == ("length", True)
    assert any(each.cached_tokens for each in undisturbed.outputs)
    assert {
        "shared a pass": any(each.step.other_tenants for each in replicas.outputs),
        "lost its cache": not any(each.cached_tokens for each in replicas.outputs),
        "failed over": replicas.failovers > 0,
    } == {
        "shared a pass": bool(secret.neighbours),
        "lost its cache": secret.evicts,
        "failed over": bool(secret.dies_after),
    }
    assert any(each.step.drafted for each in replicas.outputs) >= (secret == Secret(replica=1))


def race_with(seen_with, refusals):
    """Each of a neighbour's refusals takes a flush, whose time in Redis puts off the next."""
    return seen_with(Secret(redis_s=world.RACE_GAP_S, refusals=refusals), calls=world.RACE)[0]


def place_of_refusal(seen):
    return [json.loads(line)["event"] for line in seen["export"]].index("refused")


def test_a_refusal_keeps_its_place_in_an_export_whatever_the_neighbours_are_refused(seen_with):
    alone, *others = (race_with(seen_with, refusals) for refusals in (0, 1, 3, 7))
    assert [place_of_refusal(seen) for seen in others] == [place_of_refusal(alone)] * 3
    assert [differences(seen, alone) for seen in others] == [[]] * 3


def test_the_comparison_sees_a_refusal_that_takes_its_place_when_it_is_flushed(
    seen_with, monkeypatch
):
    def undated(record):
        return usual({name: value for name, value in record.items() if name != "ended_s"})

    usual = signed_log._noted
    monkeypatch.setattr(signed_log, "_noted", undated)
    assert place_of_refusal(race_with(seen_with, 3)) > place_of_refusal(race_with(seen_with, 0))


@pytest.mark.slow
def test_the_comparison_sees_a_redis_that_is_slower_than_the_fronts_clock(seen_with, seen_alone):
    assert "calls" in differences(seen_with(Secret(redis_s=0.04))[0], seen_alone()[0])


@pytest.mark.slow
def test_all_is_the_same_with_the_same_levels_and_the_same_early_looks(seen_with, seen_alone):
    alone, _ = seen_alone(world.LEVELLED)
    seen, replicas = seen_with(SECRETS["all of them"], world.LEVELLED)
    assert differences(seen, alone) == []

    assert {each["levels"]["level"] for each in alone["reports"][1::2]} == {0, 1, 2, 4, 12}
    assert alone["calls"][4].error["reason"] == "pool_overloaded"
    assert alone["calls"][1].usage.cached_tokens > 0
    assert not any(each.cached_tokens for each in replicas.outputs)


@pytest.mark.parametrize("pool", [world.SLOW_PACE, world.LEVELLED])
@pytest.mark.slow
def test_all_is_the_same_with_tiers_and_flex_requests_that_wait(seen_with, pool):
    alone, _ = seen_with(Secret(), pool, True)
    assert differences(seen_with(SECRETS["all of them"], pool, True)[0], alone) == []

    assert alone["flex"][1].began_at > alone["flex"][0].ended_at - 0.03 > 10
    assert alone["flex"][-1].error["reason"] == "flex_queue_exhausted"
    records = [json.loads(line) for line in alone["export"][:-1]]
    assert {each["tier"] for each in records} == {*world.TIERS}
    assert max(each.get("waited_ms", 0) for each in records) > 10_000


@pytest.mark.slow
def test_the_comparison_sees_flex_requests_wait_for_an_engine_with_no_gate(seen_with):
    seen = [seen_with(Secret(first_token_s=s), {"pace": "none"}, True)[0] for s in (0.5, 1)]
    assert seen[0]["flex"][1].began_at != seen[1]["flex"][1].began_at


@pytest.mark.slow
def test_the_comparison_sees_other_levels(seen_with, seen_alone):
    seen, _ = seen_with(Secret(level_changes=((0, 0),)), world.LEVELLED)
    assert {"calls", "reports"} <= {*differences(seen_alone(world.LEVELLED)[0], seen)}


def test_the_comparison_sees_an_early_look_that_misses_and_the_tenant_pays_for_it(seen_with):
    quick, slow = (
        seen_with(Secret(first_token_s=s), world.LEVELLED)[0]["calls"] for s in (0.001, 1.0)
    )
    assert quick[0] == slow[0]
    assert (slow[1].usage.cached_tokens, slow[1].usage.slips) == (0, 0)
    assert slow[1].times[0] > quick[1].times[0]
    assert slow[1].usage.microbits >= 2 * MICROBITS_PER_BIT > quick[1].usage.microbits


def test_the_comparison_sees_an_export_that_counts_everyone(seen_with, monkeypatch):
    monkeypatch.setattr(export, "_own_line", lambda entry, *_: (entry.line, json.loads(entry.line)))
    assert differences(seen_with(SECRETS["neighbours"])[0], seen_with(Secret())[0]) == [
        "export",
        "page",
    ]


@pytest.mark.slow
def test_the_comparison_sees_a_resumed_grammar_that_skips_its_masks(seen_with, monkeypatch):
    def skipping(self, grammars, tokens, may_stop):
        self._matcher = self._matcher or grammars.matcher(self._sampling.grammar)
        self._matcher.consume_tokens(tokens)
        self._bitmask = None
        return usual(self, grammars, [], may_stop)

    usual = LogitsProcessor._next_mask
    monkeypatch.setattr(LogitsProcessor, "_next_mask", skipping)
    assert "calls" in differences(seen_with(SECRETS["failover"])[0], seen_with(Secret())[0])


@pytest.mark.slow
def test_the_comparison_sees_an_eviction_without_a_pace(seen_with):
    seen = [seen_with(secret, {"pace": "none"})[0] for secret in (Secret(), Secret(evicts=True))]
    assert "calls" in differences(*seen)


@pytest.mark.parametrize("pool", [world.SLOW_PACE, {"pace": "none"}])
@pytest.mark.slow
def test_prompt_logprobs_parsed_answers_and_responses_events_are_the_same_too(seen_with, pool):
    def observed(secret):
        seen, _ = seen_with(secret, pool, calls=world.AGENTS_CALLS)
        for call in seen["calls"][3:]:
            reply = ResponsesReply(Body(Request(), True, False, False), "id", "m", None)
            call.frames = [(frame, reply.events(frame, 0)) for frame in call.frames]
        return seen | {"calls": [(c.times, repr(c.error), c.frames) for c in seen["calls"]]}

    alone = observed(Secret())
    is_same = differences(observed(replace(SECRETS["all of them"], first_token_s=0.2)), alone) == []
    assert is_same == (pool is world.SLOW_PACE)

    scored, silent, both, thinking, calling = (frames for *_, frames in alone["calls"])
    assert len(scored[0].prompt) == len(silent[0].prompt) == silent[0].usage.total_tokens
    assert {each.index for each in both} == {0, 1}
    assert "reasoning_text.delta" in thinking[0][1]
    assert (calling[0][1], calling[-1][0].finish_reason) == (":\n\n", "tool_calls")


@pytest.mark.parametrize("pool", [world.SLOW_PACE, {"pace": "none"}])
@pytest.mark.slow
def test_steered_answers_broken_calls_summaries_and_sealed_text_are_the_same_too(seen_with, pool):
    def observed(secret):
        seen, _ = seen_with(secret, pool, calls=world.STEERED_CALLS, budget={"queries": 99})
        options = OutputOptions(seal=Seal(b"s", "a", ""), has_summary=True, has_carrier=True)
        for call in seen["calls"][3:]:
            reply = ResponsesReply(Body(Request(), True, False, False), "id", "m", None, options)
            call.events = "".join(reply.events(frame, 0) for frame in call.frames)
        return seen | {"events": [call.events for call in seen["calls"][3:]]}

    alone = observed(Secret())
    is_same = differences(observed(replace(SECRETS["all of them"], first_token_s=0.2)), alone) == []
    assert is_same == (pool is world.SLOW_PACE)

    biased, stopped, matched, continued, thinking, cut, refused = alone["calls"]
    for each, tokens in ((biased, 10), (stopped, 9)):
        assert (each.usage.completion_tokens, each.frames[-1].finish_reason) == (tokens, "stop")
    assert re.fullmatch("[a-f]{24}", "".join(frame.text for frame in matched.frames))
    assert continued.usage.completion_tokens == 9
    assert thinking.usage.reasoning_tokens == 12
    assert {*"aeiou"} & {*"".join(frame.reasoning for frame in thinking.frames)}
    assert "reasoning_summary_text.delta" in thinking.events and "encrypted" in thinking.events
    assert any(call.is_broken for call in cut.frames[-1].tool_calls)
    assert refused.error["field"].startswith("messages.1")


@pytest.mark.parametrize("is_paced", [True, False])
@pytest.mark.slow
def test_an_answer_with_no_limit_grows_and_ends_at_the_same_tokens(
    seen_with, monkeypatch, is_paced
):
    def observed(secret):
        return seen_with(secret, pool, calls=world.OPEN_ENDED_CALLS, budget={"tokens": 120})[0]

    monkeypatch.setattr(hold, "STEP_TOKENS", 8)
    pool = (world.SLOW_PACE if is_paced else {"pace": "none"}) | {
        "engine": {"kv_cache_tokens": 256}
    }
    alone = observed(Secret())
    assert (differences(observed(SECRETS["all of them"]), alone) == []) == is_paced

    endings = [(each.usage.total_tokens, each.frames[-1].finish_reason) for each in alone["calls"]]
    assert endings == [(42, "stop"), (78, "length")]


@pytest.mark.parametrize("is_paced", [True, False])
@pytest.mark.slow
def test_all_is_the_same_whoever_evicts_an_adapter_or_shares_its_pass(
    seen_with, seen_alone, is_paced
):
    pool = (world.SLOW_PACE if is_paced else {"pace": "none"}) | {"adapters": {}}
    alone, undisturbed = seen_with(Secret(), pool)
    seen, replicas = seen_with(Secret(neighbours=(2, 9), dies_after=3, load_s=1.5), pool)
    assert (differences(seen, alone) == []) == is_paced

    assert any(each.step.other_tenants for each in replicas.outputs) >= is_paced
    assert alone["reports"][1]["adapters"]["mode"] == ("masked" if is_paced else "visible")
    assert json.loads(alone["export"][0])["adapter"]["name"] == "own"
    assert undisturbed.outputs[0].token != seen_alone()[1].outputs[0].token


@pytest.mark.slow
@pytest.mark.parametrize("is_paced", [True, False])
def test_vectors_and_their_times_are_the_same_whatever_the_neighbours_embed(
    tmp_path, monkeypatch, is_paced
):
    async def on_the_virtual_clock(_backend, work):
        await asyncio.sleep(0.01)
        return work()

    async def seen(neighbours):
        backend = await EmbeddingBackend.load_model(EngineSettings(folder, "cpu", threads=threads))
        pool = {"task": "embed", "front_ms": 30} | ({} if is_paced else {"pace": "none"})
        front = Front(make_plan(pool, {"a": {}, "b": {}}), backend, encoder=encoder)
        calls = [("b", ["ferry " * n] * 9) for n in neighbours] + [("a", ["Hi", "tide " * 90] * 5)]
        *_, own = await asyncio.gather(
            *(
                front.call(1, name, request=EmbedRequest(input_texts=each, **own_terms))
                for name, each in calls
            )
        )
        assert len(own.frames[0].tokens[0].vectors) == 10 * 24 * 4
        return own, await front.report("budget"), await front.report("isolation")

    folder, threads = save_tiny_embedder(tmp_path), torch.get_num_threads()
    edit(tmp_path / "config.json", is_matryoshka=True)
    edit(tmp_path / "config_sentence_transformers.json", prompts={"query": "query: "})
    own_terms = {"input_type": "query", "dimensions": 24}
    model = find_model(folder, tmp_path, backend="embedder")
    encoder = PromptEncoder(folder, model.vocab_size, (), model.embedder)
    monkeypatch.setattr(TenantExecutor, "run", at_once)
    monkeypatch.setattr(EmbeddingBackend, "_on_thread", on_the_virtual_clock)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    assert (run(seen([])) == run(seen([1, 20, 70]))) == is_paced
