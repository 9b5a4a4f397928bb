"""The scheduler class, on both of the stand-in's model runners.

Given `--vllm`, the tests that take `pair` also run on a real vLLM, which they share.
"""

import asyncio
import contextlib
import itertools
import logging
import random
import threading
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest

from sordino.replicas.backends.upstream.backend import ServedModel
from sordino.replicas.backends.upstream.server import UpstreamError
from sordino.replicas.backends.vllm import process, scheduled
from sordino.replicas.backends.vllm.backend import VllmBackend
from sordino.replicas.backends.vllm.launch import Launch
from sordino.replicas.backends.vllm.passes import Passes
from sordino.replicas.backends.vllm.sampling import sampling_fields
from sordino.replicas.backends.vllm.start import start_vllm
from sordino.replicas.engine.pass_runner import ModelFacts
from sordino.replicas.engine.ticket import EngineError
from sordino.replicas.engine.worker import EngineWorker
from sordino.replicas.model.adapter import Pair, synthetic_pairs
from sordino.replicas.model.checkpoint import inspect_checkpoint
from sordino.replicas.protocol.adapters import AdapterLimits, AdapterRef
from sordino.replicas.protocol.settings import EngineSettings
from sordino.replicas.scheduler.block_pool import BlockPool
from tests.replicas.models import (
    EOS,
    SMOLLM,
    collect,
    download,
    ids,
    make_request,
    random_prompt,
    reference_greedy,
    reference_model,
    save_tiny,
    start,
    together,
)
from tests.server import eventually, still_running
from tests.stand_in_vllm import COMMAND
from tests.stand_in_vllm.arguments import projections
from tests.stand_in_vllm.threaded import ThreadedVllm
from tests.stand_in_vllm.worker import Worker
from tests.vllm import cpu_engine, servers_among

V1 = "env", "VLLM_BATCH_INVARIANT=1", *COMMAND
V2 = "env", "VLLM_USE_V2_MODEL_RUNNER=1", *V1[1:]
VARIANT_V2 = *V2[:2], *COMMAND
CONTEXT_TOKENS, BLOCK_TOKENS, ROWS, STEP_TOKENS = 384, 32, 3, 48
PUBLIC = random_prompt(70, seed=99)  # two whole blocks
# Sixteen for requests, beside the public ones, the spare one and vLLM's null block.
BLOCKS = "--num-gpu-blocks-override", "20"

_seeds = itertools.count(100)


class Engines(NamedTuple):
    vllm: scheduled.ScheduledVllmBackend
    own: EngineWorker  # the built-in engine, with room for everything
    launch: Launch
    eos: int


def pytest_generate_tests(metafunc):
    if "pair" in metafunc.fixturenames:
        kinds = ["V1", "V2", *["real"] * bool(metafunc.config.getoption("--vllm"))]
        metafunc.parametrize("pair", kinds, indirect=True, scope="module")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny"), vocab_size=EOS + 1)


@pytest.fixture(scope="module")
def pair(request, folder):
    """The backend with a small cache and few rows, and the built-in engine to compare it with."""
    with (
        pytest.MonkeyPatch.context() as patch,
        asyncio.Runner(loop_factory=asyncio.new_event_loop) as loop,
    ):
        if request.param == "real":
            engine = cpu_engine([str(Path(request.config.getoption("--vllm")).absolute())])
            launch = launch_of(download(SMOLLM), engine["command"], *engine["args"])
        else:
            launch = launch_of(folder, {"V1": V1, "V2": V2}[request.param])
            patch.setattr(scheduled, "VllmProcess", ThreadedVllm)
        model = served(launch)
        backend = loop.run(scheduled.ScheduledVllmBackend.start(launch, model))
        patch.undo()
        try:
            with start(model.folder, adapters=launch.settings.adapters, threads=1) as own:
                yield Engines(backend, own, launch, model.eos_ids[0])
        finally:
            loop.run(backend.stop())


@pytest.fixture
def threaded(monkeypatch):
    monkeypatch.setattr(scheduled, "VllmProcess", ThreadedVllm)


@pytest.fixture
def passes(monkeypatch):
    """Every pass that is sent to vLLM, as a list of its rows."""
    sent, run = [], Passes.run

    def noting(self, rows, *args):
        sent.append(rows)
        return run(self, rows, *args)

    monkeypatch.setattr(Passes, "run", noting)
    return sent


def launch_of(folder, command, *args, **changes):
    settings = EngineSettings(
        model_dir=folder,
        device="cpu",
        kv_cache_tokens=16 * BLOCK_TOKENS,
        max_rows=ROWS,
        max_step_tokens=STEP_TOKENS,
        threads=1,
        public_prefixes=(PUBLIC,),
        adapters=AdapterLimits(2, 8, projections(Path(folder))),
    )
    settings = replace(settings, **changes)
    return Launch(tuple(command), (*BLOCKS, *args), 0, CONTEXT_TOKENS, settings, has_class=True)


def served(launch):
    checkpoint = inspect_checkpoint(folder := launch.settings.model_dir)
    return ServedModel(folder, checkpoint.vocab_size, tuple(checkpoint.eos_ids), CONTEXT_TOKENS)


@contextlib.asynccontextmanager
async def started(launch, needs_class=("a test",)):
    backend = await start_vllm(launch, served(launch), needs_class)
    try:
        yield backend
    finally:
        await backend.stop()


def fresh(length):
    """Make a prompt that no other test has left in the cache."""
    return random_prompt(length, next(_seeds))


def by_a_stranger(request):
    """Give a request a tenant that has nothing in the cache."""
    name = f"tenant {next(_seeds)}"
    return replace(request, tenant=name, scope=name.encode(), party=name)


def prompt_of(row):
    return tuple(row.text.tokens[: row.text.prompt_tokens])


async def crowded(pair, requests, passes, monkeypatch):
    """Answer requests together, and make sure that they met all that the scheduler can do."""
    twins, publish = [], BlockPool.publish

    def noting(self, block, key):
        twins.append((used := publish(self, block, key)) != block)
        return used

    monkeypatch.setattr(BlockPool, "publish", noting)
    before = pair.vllm.stats().preemptions
    passes.clear()
    answers = await together(pair.vllm, requests)
    turns = defaultdict(list)
    for number, rows in enumerate(passes):
        for row in rows:
            turns[row.text].append((number, row))
    steps = [step for own in turns.values() for step in itertools.pairwise(own)]
    assert any(row.end < row.text.prompt_tokens for (_, row), _ in steps), "no chunks"
    assert any(b > a + 1 and new.start == old.end for (a, old), (b, new) in steps), "no pause"
    assert any(new.start < old.end for (_, old), (_, new) in steps), "nothing was computed again"
    assert pair.vllm.stats().preemptions > before and any(twins)
    assert len(requests) > max(map(len, passes)) == ROWS
    return answers


def crowd(**sampling):
    """Make requests that outgrow the cache. The last two are the same, so they fill twins."""
    lengths = 125, 120, 115, 20
    others = [
        by_a_stranger(make_request(random_prompt(length, seed), 80, seed=seed, **sampling))
        for seed, length in enumerate(lengths)
    ]
    return [*others, others[-1]]


async def test_greedy_answers_are_the_engines_own_in_a_crowd(pair, passes, monkeypatch):
    requests = crowd()
    answers = await crowded(pair, requests, passes, monkeypatch)
    assert answers == await together(pair.own, requests)
    model = reference_model(pair.launch.settings.model_dir)
    expected = reference_greedy(model, list(requests[2].prompt), 12)
    assert ids(answers[2])[: len(expected)] == expected


async def test_a_sampled_answer_is_the_same_alone_and_in_a_crowd(pair, passes, monkeypatch):
    sampling = {"temperature": 1, "top_k": 8, "frequency_penalty": 0.5}
    answers = await crowded(pair, crowd(**sampling), passes, monkeypatch)
    for request, answer in list(zip(crowd(**sampling), answers, strict=True))[:-1]:
        assert await collect(pair.vllm, request) == answer
    reseeded = replace(request, sampling=replace(request.sampling, seed=99, max_tokens=20))
    assert ids(await collect(pair.vllm, reseeded)) != ids(answer)[:20]


@pytest.mark.parametrize("penalty", ["frequency_penalty", "presence_penalty", "repetition_penalty"])
async def test_penalties_count_the_tokens_from_before_a_failover(pair, penalty):
    # A negative penalty favours what the answer already has, and not what the prompt has.
    value = 0.3 if penalty == "repetition_penalty" else -2
    request = make_request(random_prompt(40), 16, **{penalty: value})
    whole = await collect(pair.own, request)
    assert ids(whole) != ids(await collect(pair.own, make_request(request.prompt, 16)))
    assert await collect(pair.vllm, request) == whole
    assert await collect(pair.vllm, replace(request, produced=tuple(ids(whole)[:6]))) == whole[6:]


@pytest.mark.parametrize("produced", [0, 4, 9])
async def test_min_tokens_counts_the_tokens_from_before_a_failover(pair, produced):
    eager = {"logit_bias": ((pair.eos, 100),), "ignore_eos": False}
    request = make_request(random_prompt(40), 20, min_tokens=9, **eager)
    whole = await collect(pair.own, request)
    assert (len(whole), whole[-1].id) == (10, pair.eos)
    resumed = replace(request, produced=tuple(ids(whole)[:produced]))
    assert await collect(pair.vllm, resumed) == whole[produced:]


async def test_masks_and_logprobs_go_to_their_own_rows(pair):
    requests = [
        make_request(fresh(9), 20, grammar="start: /[0-9]{12}/", ignore_eos=False),
        make_request(fresh(60), 20, grammar="start: /[a-f]{12}/", ignore_eos=False, logprobs=0),
        make_request(fresh(5), 20, logprobs=3),
        make_request(fresh(5), 20),
    ]
    answers, expected = await together(pair.vllm, requests), await together(pair.own, requests)
    assert list(map(ids, answers)) == list(map(ids, expected))
    digits, letters = ("".join(token.text for token in answer) for answer in answers[:2])
    assert digits.isdigit() and letters.isalpha() and len(digits) == len(letters) == 12
    for token, wanted in zip(answers[2], expected[2], strict=True):
        listed = [each.logprob for each in (token.logprob, *token.alternatives)]
        wanted = [each.logprob for each in (wanted.logprob, *wanted.alternatives)]
        assert len(listed) == 4 and listed == pytest.approx(wanted, abs=1e-3)
    assert all(token.logprob and not token.alternatives for token in answers[1][:-1])
    assert not any(token.logprob for token in answers[3])


async def test_the_extremes_that_a_tenant_may_ask_for_are_answered(pair):
    tokens = random.Random(0).sample(range(EOS), 250)
    samplings = [
        {"top_k": 2**31 - 1},
        {"top_k": -1, "top_p": 0},
        {"top_p": 1e-60},
        {"min_p": 1},
        {"temperature": 1e-60},
        {"seed": -(2**63)},
        {"repetition_penalty": 0.01, "frequency_penalty": 2, "logprobs": 20},
        {"logit_bias": tuple((token, -100.0) for token in tokens)},
        {"min_tokens": 4, "stop_token_ids": tuple(tokens[:64])},
    ]
    requests = [make_request(fresh(5), 4, **{"temperature": 2} | each) for each in samplings]
    requests.append(make_request(fresh(CONTEXT_TOKENS - 4), 4))
    assert [len(answer) for answer in await together(pair.vllm, requests)] == [4] * len(requests)


async def test_sampling_that_vllm_refuses_fails_that_request_alone(pair):
    mate, refused = make_request(fresh(5), 10), make_request(fresh(5), 4, min_tokens=5)
    answer, error = await asyncio.gather(
        collect(pair.vllm, mate), collect(pair.vllm, refused), return_exceptions=True
    )
    assert isinstance(error, EngineError) and answer == await collect(pair.own, mate)


async def test_adapters_and_the_bare_model_share_a_pass_and_keep_apart(pair, passes):
    requests = [bare := make_request(PUBLIC + fresh(5), 8)]
    for seed, name in enumerate(("first", "second"), 1):
        pairs = synthetic_pairs(pair.launch.settings.adapters, seed)
        for engine in pair.vllm, pair.own:
            await engine.add_adapter(name, {n: Pair(3 * a, 3 * b) for n, (a, b) in pairs.items()})
        requests.append(replace(bare, adapter=AdapterRef(name, "", "")))
    answers = await together(pair.vllm, requests)
    assert answers == await together(pair.own, requests)
    assert len({tuple(ids(answer)) for answer in answers}) == 3
    assert max(len({row.text.adapter for row in rows}) for rows in passes) == 3
    assert [answer.cached_tokens for answer in answers] == [2 * BLOCK_TOKENS, 0, 0]


async def test_a_new_tenant_hits_a_public_prefix_and_never_what_follows_it(pair):
    owners = by_a_stranger(make_request(PUBLIC + fresh(70), 4))
    requests = owners, by_a_stranger(owners), owners
    answers = [await collect(pair.vllm, request) for request in requests]
    assert [answer.cached_tokens // BLOCK_TOKENS for answer in answers] == [2, 2, 4]
    assert answers == [await collect(pair.own, owners)] * 3


@pytest.mark.parametrize(("guaranteed_tokens", "hits"), [(96, 96), (48, 64), (0, 0)])
async def test_only_a_guaranteed_cache_survives_a_flood(pair, guaranteed_tokens, hits):
    request = by_a_stranger(make_request(fresh(100), 4))
    request = replace(request, guaranteed_blocks=guaranteed_tokens // 16)
    first = await collect(pair.vllm, request)
    for _ in range(3):
        await collect(pair.vllm, make_request(fresh(200), 1, scope="flood"))
    again = await collect(pair.vllm, request)
    await pair.vllm.purge(request.owner)
    assert (again, again.cached_tokens) == (first, hits)


@pytest.mark.parametrize("sensitive", [True, False])
async def test_only_a_sensitive_tenants_rows_never_share_a_pass(pair, passes, sensitive):
    own = replace(make_request(fresh(9), 20, scope="careful"), sensitive=sensitive)
    requests = [own, *(by_a_stranger(make_request(fresh(9), 20)) for _ in range(2))]
    answers = await together(pair.vllm, requests)
    sizes = [len(rows) for rows in passes if own.prompt in map(prompt_of, rows)]
    assert (max(sizes) == 1) == sensitive and max(map(len, passes)) > 1
    assert answers == await together(pair.own, requests)


@pytest.mark.usefixtures("threaded")
@pytest.mark.parametrize(
    ("command", "is_on_a_clock", "keeps_rows"),
    [(V1, False, True), (V1, True, False), (VARIANT_V2, True, False), (V2, True, True)],
)
async def test_on_a_model_clock_only_an_invariant_worker_keeps_rows_between_passes(
    folder, monkeypatch, command, is_on_a_clock, keeps_rows
):
    kept, update = [], Worker.update

    def noting(worker, cached):
        kept.extend(set(cached.req_ids) - getattr(cached, "resumed_req_ids", set()))
        update(worker, cached)

    def step(engine):
        engine.step()
        backend._deliver(engine)

    def own_steps(engine):
        return lambda: time.sleep(0.001) if engine.scheduler.idle else step(engine)

    async with started(launch_of(folder, command)) as backend:
        await backend.capabilities()
        expected = await collect(backend, request := make_request(fresh(9), 8, temperature=1))
        if is_on_a_clock:
            await backend.hand_over_steps(own_steps, on_stop=lambda _: None)
        monkeypatch.setattr(Worker, "update", noting)
        assert await collect(backend, request) == expected
    assert bool(kept) == keeps_rows


@pytest.mark.parametrize(("top_p", "top_k", "sent"), [(1, 0, 0), (0.9, 5, 5), (0.9, 0, 99)])
def test_top_p_always_goes_with_a_top_k_so_that_one_kernel_applies_it(top_p, top_k, sent):
    model = ModelFacts(Path(), vocab_size=100, eos_ids=frozenset(), context_tokens=9)
    sampling = make_request([1], top_p=top_p, top_k=top_k).sampling
    assert sampling_fields(sampling, model)["top_k"] == sent


async def test_a_measurement_spoils_nothing_even_in_a_full_cache(pair):
    for _ in range(2):
        await collect(pair.vllm, request := make_request(fresh(8 * BLOCK_TOKENS), 1))
    await pair.vllm.purge("nobody")  # so that the statistics are those after the last step
    assert pair.vllm.stats().free_blocks == 0
    await pair.vllm.measure(concurrency=100, context_tokens=64)
    again = await collect(pair.vllm, request := make_request(request.prompt, 8))
    assert (again, again.cached_tokens) == (await collect(pair.own, request), 7 * BLOCK_TOKENS)


@pytest.mark.usefixtures("threaded")
async def test_a_vllm_that_hangs_while_it_loads_an_adapter_is_noticed(folder, monkeypatch):
    async with started(launch := launch_of(folder, V2)) as backend:
        goes_on, execute = threading.Event(), Worker.execute
        monkeypatch.setattr(Worker, "execute", lambda *args: goes_on.wait() and execute(*args))
        monkeypatch.setattr(EngineSettings, "hung_s", 0)
        assert not backend.fault()
        pairs = synthetic_pairs(launch.settings.adapters)
        loading = asyncio.create_task(backend.add_adapter("new", pairs))
        await asyncio.to_thread(eventually, backend.fault)
        goes_on.set()
        await loading
        assert not backend.fault()


@pytest.mark.usefixtures("threaded")
@pytest.mark.parametrize(
    ("command", "args", "rows", "invariant"),
    [
        (V2, (), 80, True),
        (V1, (), 80, False),
        (V2, ("--flaw", "changes-above-64-rows"), 80, False),
        (V2, ("--flaw", "changes-above-64-rows"), 64, True),
        (VARIANT_V2, (), 8, False),
    ],
)
async def test_invariance_is_checked_on_the_largest_batch(folder, command, args, rows, invariant):
    launch = launch_of(folder, command, *args, max_rows=rows, max_step_tokens=128)
    async with started(launch) as backend:
        found = await backend.capabilities()
        assert found.invariant == found.reproducible == bool(found.fingerprint) == invariant


@pytest.mark.usefixtures("threaded")
async def test_a_cache_must_have_room_for_rounding_a_slice_down_to_whole_blocks(folder):
    with pytest.raises(UpstreamError, match=r"room for 512 tokens, .* needs 576"):
        async with started(replace(launch_of(folder, V2), reserved_shares=(0.5, 0.25))):
            pass


@pytest.mark.usefixtures("threaded")
async def test_the_invariance_check_spoils_no_public_prefix(folder):
    public = random_prompt(8 * BLOCK_TOKENS + 1)
    launch = launch_of(folder, V2, public_prefixes=(public,), kv_cache_tokens=10 * BLOCK_TOKENS)
    async with started(launch) as backend:
        before = await collect(backend, request := make_request(public, 8, logprobs=0))
        assert (await backend.capabilities()).invariant
        after = await collect(backend, by_a_stranger(request))
        assert (after, after.cached_tokens) == (before, 8 * BLOCK_TOKENS)


@pytest.mark.usefixtures("threaded")
@pytest.mark.parametrize(
    ("args", "reason"),
    [
        ("--flaw ignores-blocks", "its answers through the class differ from its own"),
        ("--flaw ignores-masks", "it ignores a grammar's mask"),
        ("--flaw ignores-biases", "it ignores logit_bias"),
        ("--flaw ignores-top-p", "it ignores top_p"),
        ("--flaw ignores-adapters", "it ignores an adapter"),
        ("--flaw ignores-the-class", "it did not load the class"),
        ("--flaw moved-a-module", "it ended with status 1: No module named 'vllm.lora'"),
        ("--flaw renamed-a-field", "it ended"),
        ("--pipeline-parallel-size 2", "it runs a pipeline"),
        ("--block-size 8", "its block size is no multiple of 16"),
        ("--num-gpu-blocks-override 19", "its cache has room for 480 tokens"),
    ],
)
async def test_a_vllm_that_fails_a_check_gets_a_queue_unless_the_class_is_needed(
    folder, caplog, args, reason
):
    launch = launch_of(folder, V2, *args.split())
    with pytest.raises(UpstreamError, match=f"since {reason}.*is needed for reservations$"):
        await start_vllm(launch, served(launch), ["reservations"])
    async with started(launch, needs_class=()) as backend:
        assert isinstance(backend, VllmBackend)
    (warning,) = (each.message for each in caplog.records if each.levelno == logging.WARNING)
    assert reason in warning and "queue" in warning


@pytest.mark.slow
async def test_the_queue_serves_after_the_class_could_not_be_imported(folder, caplog):
    launch = launch_of(folder, V1, "--flaw", "moved-a-module", adapters=None)
    request = make_request(fresh(40), 8)
    async with started(replace(launch, context_tokens=1024), needs_class=()) as backend:
        assert "ModuleNotFoundError: No module named 'vllm.lora'" in caplog.text
        backend.join(await backend.capabilities())
        (server,) = servers_among(psutil.Process().children())
        assert "--scheduler-cls" not in server.cmdline()
        with start(folder) as own:
            assert await collect(backend, request) == await collect(own, request)


@pytest.mark.slow
@pytest.mark.parametrize("is_killed", [True, False])
async def test_requests_fail_and_nothing_is_left_when_vllm_ends(
    folder, passes, caplog, monkeypatch, is_killed
):
    monkeypatch.setattr(process, "_GRACE_S", 0.5)
    before = set(psutil.Process().children(recursive=True))
    async with started(launch_of(folder, V2)) as backend:
        family = set(psutil.Process().children(recursive=True)) - before
        (server,) = servers_among(family)
        is_kept = Path(server.environ()["TMPDIR"]).exists
        request = make_request(fresh(40), 8)
        assert len(await collect(backend, request)) == 8
        assert len(family) > 1 and is_kept() and not backend.fault()
        server.suspend()
        passes.clear()
        waiting = asyncio.create_task(collect(backend, request))
        await asyncio.to_thread(eventually, lambda: passes)
        if is_killed:
            server.kill()
            await asyncio.wait([waiting])
            await asyncio.to_thread(eventually, backend.fault)
            with pytest.raises(EngineError):
                backend.check_health()
            assert [each async for each in backend.generate(request)] == []  # it is declined
    with pytest.raises(EngineError):
        await waiting
    assert ("vLLM is stopped, since" in caplog.text) == is_killed
    await asyncio.to_thread(eventually, lambda: not still_running(family))
    assert not is_kept()
