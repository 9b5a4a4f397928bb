"""Greedy tokens equal transformers' on real checkpoints."""

import pytest
from tokenizers import Tokenizer

from sordino.replicas.protocol.request import BLOCK_TOKENS
from sordino.replicas.scheduler.scheduler import Scheduler
from tests.replicas.models import (
    DISTILGPT2,
    SMOLLM,
    collect,
    download,
    ids,
    make_request,
    reference_greedy,
    reference_greedy_together,
    reference_model,
    start,
    together,
)

pytestmark = pytest.mark.slow

TEXTS = [
    "Hi",
    "The capital of France is",
    "def fibonacci(n):\n    if n < 2:\n        return n\n    return",
    "今天天气很好，我们一起去公园",
    "東京は日本の首都です。大阪は",
    "안녕하세요, 제 이름은",
    "I love pizza 🍕🍕 and cats 🐈‍⬛, so",
    "Привет! Как дела?",
    "مرحبا بالعالم",
    "1, 1, 2, 3, 5, 8, 13,",
    '{"name": "Ada", "languages": ["en", "fr"], "born":',
    "SELECT name, COUNT(*) FROM users WHERE",
    "   leading spaces\tand\ttabs\n\n\n",
    "Über den Wolken muss die Freiheit wohl",
    "<|im_start|>user\nSay yes.<|im_end|>\n<|im_start|>assistant\nYes.",
    "<|im_start|>user\nWhy is the sky blue?<|im_end|>\n<|im_start|>assistant\n",
    "Once upon a time, in a village at the foot of a mountain, there lived an old woman who",
    "∫ x² dx =",
    "a a a a a a a a a a a a a a a a",
]
LONG_TEXT = " ".join(f"Crate {n} holds {n * 7 % 31} apples." for n in range(200))
MAX_TOKENS = 8


def encode(folder, text):
    return Tokenizer.from_file(f"{folder}/tokenizer.json").encode(text).ids


@pytest.fixture(scope="module")
def cases():
    """Twenty prompts, each with transformers' answer."""
    folder = download(SMOLLM)
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    prompts = [tokenizer.encode(LONG_TEXT).ids[:1000], *(tokenizer.encode(t).ids for t in TEXTS)]
    assert (len(prompts), len(prompts[0])) == (20, 1000)
    model = reference_model(folder)
    answers = [reference_greedy(model, prompts[0], MAX_TOKENS)]
    answers += reference_greedy_together(model, prompts[1:], MAX_TOKENS)
    return list(zip(prompts, answers, strict=True))


def greedy(prompt, scope):
    return make_request(prompt, MAX_TOKENS, scope, ignore_eos=False, logprobs=0)


def logprobs(answers):
    return [[token.logprob for token in tokens] for tokens in answers]


async def test_smollm_alone_batched_and_from_cache(cases):
    expected = [answer for _, answer in cases]
    with start(download(SMOLLM)) as worker:
        alone = [await collect(worker, greedy(p, f"alone{n}")) for n, (p, _) in enumerate(cases)]
        requests = [greedy(prompt, f"batched{n}") for n, (prompt, _) in enumerate(cases)]
        batched = await together(worker, requests)
        cached = await together(worker, requests)
    for answers in (alone, batched, cached):
        assert [ids(tokens) for tokens in answers] == expected
    assert logprobs(alone) == logprobs(batched) == logprobs(cached)
    assert {tokens.cached_tokens for tokens in alone + batched} == {0}
    hits = [tokens.cached_tokens for tokens in cached]
    assert hits == [(len(prompt) - 1) // BLOCK_TOKENS * BLOCK_TOKENS for prompt, _ in cases]
    assert hits[0] == 992
    assert {tokens[-1].finish_reason for tokens in alone} == {"stop", "length"}


async def test_smollm_after_preemption(cases, monkeypatch):
    with start(download(SMOLLM), kv_cache_tokens=4096) as worker:
        preempt_everyone_once(monkeypatch, after_tokens=1)
        answers = await together(worker, [greedy(p, f"t{n}") for n, (p, _) in enumerate(cases)])
        assert worker.stats().preemptions == sum(len(answer) > 1 for _, answer in cases) >= 18
    assert [ids(tokens) for tokens in answers] == [answer for _, answer in cases]


def preempt_everyone_once(monkeypatch, after_tokens):
    """A small pool would pre-empt only a few of the prompts, and never the oldest."""
    plan = Scheduler.plan

    def preempt_then_plan(scheduler, now, unready):
        for request in list(scheduler._kv_cache.holders):
            if request.decoding and request.generated == after_tokens:
                scheduler._kv_cache._preempt(request)
        return plan(scheduler, now, unready)

    monkeypatch.setattr(Scheduler, "plan", preempt_then_plan)


async def test_smollm_passes_its_own_invariance_check():
    with start(download(SMOLLM)) as worker:
        assert await worker.check_invariance()


async def test_distilgpt2():
    folder = download(DISTILGPT2)
    prompts = [encode(folder, text) for text in (*TEXTS[1:4], TEXTS[6], LONG_TEXT[:600])]
    model = reference_model(folder)
    with start(folder) as worker:
        answers = await together(worker, [greedy(prompt, "a") for prompt in prompts])
        assert await worker.check_invariance()
    assert list(map(ids, answers)) == [reference_greedy(model, p, MAX_TOKENS) for p in prompts]
