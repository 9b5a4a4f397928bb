"""On the full-size model: that logits are transformers', and that nothing else changes a bit."""

import asyncio
import gc
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
import transformers

from sordino.replicas.model.adapter import synthetic_pairs
from sordino.replicas.model.transformers_config import adaptable_layers
from sordino.replicas.protocol.adapters import AdapterLimits, AdapterRef
from tests.replicas.models import (
    collect,
    ids,
    load_runner,
    logits_in_chunks,
    make_request,
    random_prompt,
    start,
    together,
)

SIZES = {"max_rows": 256, "max_step_tokens": 2048}  # a GPU's defaults
PROMPT_TOKENS = (200, 700, 3000)
ANSWER_TOKENS = 60  # so that the first two answers cross a segment's border
WRONG_DRAFT_EVERY = 5


def check_bits(job):
    compare_logits(job)
    free_memory()
    expected = asyncio.run(batches_and_the_cache(job))
    free_memory()
    asyncio.run(speculation_and_adapters(job, expected))


def free_memory():
    gc.collect()
    torch.cuda.empty_cache()


def load_stock(job, dtype):
    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(job.model, dtype=dtype, device_map=job.device).eval()


def compare_logits(job):
    """In bfloat16 a deep model drifts, so transformers' own drift from float32 is the yardstick."""
    tokens, stock = random_prompt(600), {}
    model = load_stock(job, torch.float32)
    for dtype in (torch.float32, torch.bfloat16):
        for parameter in model.parameters():  # but not its rotations, as when it loads in bfloat16
            parameter.data = parameter.data.to(dtype)
        with torch.no_grad():
            logits = model(torch.tensor([tokens], device=job.device)).logits[0]
        stock[dtype] = logits.float().cpu()
    del model, parameter, logits
    free_memory()
    ours = logits_in_chunks(load_runner(job.model, device=job.device), tokens, 197, torch.nan, 5)
    exact = stock[torch.float32]
    our_error, their_error = (
        float((each - exact).std() / exact.std()) for each in (ours, stock[torch.bfloat16])
    )
    job.report("logits' error against float32", sordino=our_error, transformers=their_error)
    job.check("logits are as close as transformers' own in bfloat16", our_error < 1.5 * their_error)


def requests(scope):
    sampling = {"temperature": 0.9, "top_p": 0.95, "seed": 7, "logprobs": 5}
    return [
        make_request(random_prompt(length, seed=length), ANSWER_TOKENS, scope, **sampling)
        for length in PROMPT_TOKENS
    ]


def mates(count):
    """They end at different steps, so that the batch passes through many sizes."""
    return [
        make_request(random_prompt(5 + 7 * n % 300, n), 1 + n % 90, f"mate{n}", temperature=n % 2)
        for n in range(count)
    ]


async def one_by_one(worker, all_requests):
    return [await collect(worker, request) for request in all_requests]


async def among(worker, others, own):
    half = len(others) // 2
    answers = await together(worker, [*others[:half], *own, *others[half:]])
    return answers[half : half + len(own)]


async def batches_and_the_cache(job):
    with start(job.model, device=job.device, **SIZES) as worker:
        job.check("the start-up check passes", await worker.check_invariance())
        alone = await one_by_one(worker, requests("alone"))
        reseeded = [replace(r, sampling=replace(r.sampling, seed=8)) for r in requests("alone")]
        job.check("another seed differs", await one_by_one(worker, reseeded) != alone)
        cached = await one_by_one(worker, requests("alone"))
        job.check("a repeat came from the cache", all(each.cached_tokens for each in cached))
        job.check("the cache changes no bit", cached == alone)
        for count in job.size((5, 60, 250), (5, 20)):
            batched = await among(worker, mates(count), requests(f"among {count}"))
            job.check(f"{count} batch mates change no bit", batched == alone)
    return alone


def oracle_for(answers):
    """A random model never repeats itself. This proposer knows its answers, and errs at times."""
    by_length = dict(zip(PROMPT_TOKENS, map(ids, answers), strict=True))

    class Oracle:
        hit_rate = 0.99

        def __init__(self, prompt):
            self._answer, self._made = by_length.get(len(prompt), []), 0

        def append(self, token):
            self._made += 1

        def propose(self, count):
            coming = list(enumerate(self._answer))[self._made : self._made + count]
            return tuple(token if n % WRONG_DRAFT_EVERY else 0 for n, token in coming)

    return Oracle


async def speculation_and_adapters(job, expected):
    limits = AdapterLimits(slots=4, max_rank=16, layers=adaptable_layers(Path(job.model)))
    settings = SIZES | {"max_step_tokens": 300, "speculation": True, "adapters": limits}

    def adapted(name, plain):
        return [replace(request, adapter=AdapterRef(name, "", "")) for request in plain]

    with (
        start(job.model, device=job.device, **settings) as worker,
        mock.patch("sordino.replicas.scheduler.scheduler.NgramProposer", oracle_for(expected)),
    ):
        job.check("the start-up check passes with adapters", await worker.check_invariance())
        drafted = await one_by_one(worker, requests("drafted"))
        stats = worker.stats()
        job.check("drafts were right and wrong", 0 < stats.right_guesses < stats.guesses)
        job.check("drafts, other chunks and room for adapters change no bit", drafted == expected)

        for seed, name in enumerate(("own", "other")):
            await worker.add_adapter(name, synthetic_pairs(limits, seed))
        alone = await one_by_one(worker, adapted("own", requests("alone")))
        job.check("an adapter changes the answers", alone != expected)
        cached = await one_by_one(worker, adapted("own", requests("alone")))
        job.check("with an adapter, the cache changes no bit", cached == alone)
        others = [*adapted("other", mates(20)[::2]), *mates(20)[1::2]]
        batched = await among(worker, others, adapted("own", requests("a")) + requests("b"))
        job.check("others' adapters change no bit", batched == alone + expected)
