"""A job's tokens and logprobs are the same bits, however it is run."""

from dataclasses import replace

import pytest
import torch
from llguidance import LLMatcher

from sordino.replicas.executor.cpu.attention import Attention
from sordino.replicas.executor.cpu.matmul import Linear
from sordino.replicas.executor.runner import Runner
from tests.replicas.executor.test_families import FAMILIES
from tests.replicas.models import (
    EOS,
    collect,
    ids,
    load_runner,
    logits_in_chunks,
    make_request,
    random_prompt,
    save_tiny,
    start,
    together,
)

# Experts and their router multiply with torch's own kernels.
DENSE = [name for name in FAMILIES if name != "mixtral"]


def save(folder, name):
    family, overrides = FAMILIES[name]
    return save_tiny(folder, family, **overrides)


@pytest.fixture(scope="module", params=["llama", "qwen3 window", "gpt2"])
def folder(request, tmp_path_factory):
    return save(tmp_path_factory.mktemp("model"), request.param)


@pytest.fixture(autouse=True)
def set_torch_threads():
    """Start every engine here with two threads, however many tests run at once."""
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield torch.set_num_threads
    torch.set_num_threads(before)


def bits(tokens):
    return [(token.id, token.text, token.logprob, token.alternatives) for token in tokens]


def sampled(length, scope, max_tokens=40):
    return make_request(
        random_prompt(length), max_tokens, scope, temperature=0.9, seed=7, logprobs=3
    )


@pytest.mark.parametrize("context", [200, 300, 700])
@pytest.mark.slow
async def test_alone_batched_chunked_cached_and_preempted(folder, context):
    request = sampled(context, "a")
    with start(folder) as worker:
        alone = await collect(worker, request)
        cached = await collect(worker, request)
        assert cached.cached_tokens > context - 17
        assert bits(cached) == bits(alone)
        mates = [sampled(length, f"mate{length}", 20) for length in (3, 65, 190, context + 1, 450)]
        batched = await together(worker, [*mates[:3], sampled(context, "b"), *mates[3:]])
        assert bits(batched[3]) == bits(alone)
    for step_tokens in (7, 61, 1024):
        with start(folder, max_step_tokens=step_tokens) as worker:
            assert bits(await collect(worker, request)) == bits(alone)
    with start(folder, kv_cache_tokens=2 * context + 48) as worker:
        crowded = await together(worker, [sampled(context, scope) for scope in "abc"])
        assert worker.stats().preemptions > 0
        assert [bits(tokens) for tokens in crowded] == [bits(alone)] * 3


@pytest.mark.parametrize("grammar", ["", LLMatcher.grammar_from_regex("[a-z0-9]+")], ids=bool)
async def test_biases_and_stops_in_a_batch_with_drafts_preempted_and_resumed(folder, grammar):
    def steered(scope):
        return make_request(
            random_prompt(20) * 5,
            60,
            scope,
            temperature=0.9,
            seed=7,
            logprobs=3,
            ignore_eos=False,
            logit_bias=((EOS, 30), (5, 100), (70, 2.5), (71, -100)),
            stop_token_ids=(5,),
            min_tokens=40,
            grammar=grammar,
        )

    with start(folder) as worker:
        alone = await collect(worker, steered("a"))
    assert (len(alone), alone[-1].id, alone[-1].finish_reason) == (41, 5, "stop")
    with start(folder, kv_cache_tokens=256, speculation=True, max_step_tokens=61) as worker:
        *crowded, _ = await together(worker, [*map(steered, "abc"), sampled(30, "plain")])
        assert worker.stats().preemptions > 0
        assert [bits(tokens) for tokens in crowded] == [bits(alone)] * 3
        for made in (1, 39, 40):
            resumed = replace(steered("a"), produced=tuple(ids(alone)[:made]))
            assert bits(await collect(worker, resumed)) == bits(alone)[made:]


async def test_the_check_passes_and_leaves_nothing_behind(folder):
    with start(folder) as worker:
        before = worker.stats()
        assert await worker.check_invariance()
        assert worker.stats() == before


async def test_the_check_catches_a_linear_that_rounds_by_row_count(tiny, monkeypatch):
    multiply = Linear.__call__

    def last_bit_off_for_one_row(linear, rows):
        product = multiply(linear, rows)
        return product.nextafter(product + 1) if len(rows) == 1 else product

    monkeypatch.setattr(Linear, "__call__", last_bit_off_for_one_row)
    with start(tiny) as worker:
        assert not await worker.check_invariance()


async def test_the_check_catches_attention_that_splits_long_contexts(tmp_path, monkeypatch):
    attend = Attention.__call__

    def last_bit_off_for_a_late_token_alone(attention, *arguments):
        result, positions = attend(attention, *arguments), attention._layout.positions
        return result.nextafter(result + 1) if positions.min() > 512 else result

    monkeypatch.setattr(Attention, "__call__", last_bit_off_for_a_late_token_alone)
    with start(save(tmp_path, "gpt2")) as worker:
        assert not await worker.check_invariance()


@pytest.mark.slow
@pytest.mark.parametrize("name", DENSE)
def test_chunks_mates_threads_and_stale_slots_change_no_bit(tmp_path, name, set_torch_threads):
    folder, tokens = save(tmp_path, name), random_prompt(700)
    set_torch_threads(1)
    expected = logits_in_chunks(load_runner(folder, threads=1), tokens, 700)
    set_torch_threads(3)
    runner = load_runner(folder, threads=3)
    assert torch.equal(logits_in_chunks(runner, tokens, 699, stale=torch.inf), expected)
    assert torch.equal(logits_in_chunks(runner, tokens, 61, torch.nan, stranger=5), expected)
    assert torch.equal(logits_in_chunks(runner, tokens[:5], 1, torch.nan), expected[:5])


@pytest.mark.slow
async def test_the_fingerprint_follows_the_outputs_bits_and_no_setting(tiny, monkeypatch):
    async def fingerprint(**settings):
        with start(tiny, **settings) as worker:
            return await worker.check_invariance()

    usual = await fingerprint(threads=1)
    assert await fingerprint(threads=3, max_step_tokens=33, speculation=True) == usual != ""
    run = Runner.run
    monkeypatch.setattr(Runner, "run", lambda *args: (x := run(*args)).nextafter(x + 1))
    assert await fingerprint(threads=1) not in (usual, "")
