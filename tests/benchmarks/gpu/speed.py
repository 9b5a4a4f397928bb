"""The engine's speed through its own thread, beside the device's limits, transformers and vLLM."""

import asyncio
import statistics
import time
from array import array
from collections import Counter
from itertools import cycle, pairwise
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile
from transformers import DynamicCache

from sordino.replicas.backends.builtin import BuiltinBackend
from sordino.replicas.backends.upstream.backend import ServedModel
from sordino.replicas.backends.vllm.backend import VllmBackend
from sordino.replicas.backends.vllm.launch import Launch
from sordino.replicas.executor.batch import Chunk
from sordino.replicas.executor.cuda import overlap
from sordino.replicas.model.outline import outline
from sordino.replicas.protocol.request import blocks_for
from sordino.replicas.protocol.settings import EngineSettings
from tests.benchmarks.gpu.bits import SIZES, free_memory, load_stock
from tests.benchmarks.gpu.timing import ceilings
from tests.replicas.models import load_runner, make_request, random_prompt, start, together

# On an H100.
MOST_STEP_MS, LEAST_PROMPT_TOKENS_PER_S, MOST_OVER_BANDWIDTH = 6.5, 35_000, 1.3
SAMPLINGS = {
    "greedy": {"temperature": 0},
    "sampled": {"temperature": 1},
    "top_p": {"temperature": 0.7, "top_p": 0.9},
    "top_logprobs": {"temperature": 1, "logprobs": 20},
}
TIMED_STEPS, REPEATS = 48, 3
LONGEST_GAP_US = 10  # between two kernels that were launched in time


class Bytes(NamedTuple):
    weights: int  # that a step reads
    token: int  # of the cache


class Loads(NamedTuple):
    streams: int
    context: int
    long_context: int
    prompts: int

    @classmethod
    def of(cls, job):
        return job.size(cls(128, 2000, 30_000, 16), cls(8, 200, 1000, 2))


def measure_speed(job):
    bytes_per_s = ceilings(job).bytes_per_s
    free_memory()
    sizes = measure_transformers(job, Loads.of(job))
    free_memory()
    asyncio.run(measure_engine(job, Loads.of(job), sizes, bytes_per_s))


@torch.no_grad()
def measure_transformers(job, loads):
    model = load_stock(job, torch.bfloat16)
    config = model.config

    def seconds(count, length, **options):
        tokens = torch.randint(256, (count, length), device=job.device)
        started_s = time.perf_counter()
        model(tokens, logits_to_keep=1, **options).logits.argmax(-1).tolist()
        return time.perf_counter() - started_s

    for count in (1, loads.streams):
        cache = DynamicCache(config=config)
        shape = count, config.num_key_value_heads, loads.context, config.head_dim
        for layer in range(config.num_hidden_layers):
            cache.update(*torch.randn(2, *shape, device=job.device, dtype=torch.bfloat16), layer)
        steps_s = [seconds(count, 1, past_key_values=cache) for _ in range(12)]
        job.report(f"transformers, {count} streams", step_ms=1e3 * statistics.median(steps_s))
    prompt_s = statistics.median(seconds(1, loads.context, use_cache=False) for _ in range(5))
    job.report("transformers, prompts", tokens_per_s=loads.context / prompt_s)

    read = sum(each.nbytes for each in model.parameters())
    if not config.tie_word_embeddings:
        read -= model.get_input_embeddings().weight.nbytes
    token = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * 2
    return Bytes(read, token)


async def measure_engine(job, loads, sizes, bytes_per_s):
    one, many = [loads.context], [loads.context] * loads.streams
    with start(job.model, device=job.device, **SIZES) as worker:
        job.report("engine", hardware=worker.hardware, blocks=worker.stats().free_blocks)
        rates = [await prompt_tokens_per_s(worker, loads) for _ in range(REPEATS)]
        rate = statistics.median(rates)
        job.report("prompts", tokens_per_s=rate, runs=rates, met=rate >= LEAST_PROMPT_TOKENS_PER_S)

        async def time_steps(name, lengths, sampling):
            step_s, context = await decode(worker, lengths, SAMPLINGS[sampling])
            over = step_s * bytes_per_s / (sizes.weights + context * sizes.token)
            figures = {"step_ms": 1e3 * step_s, "over_bandwidth": over}
            if len(lengths) == 1:
                figures["met"] = 1e3 * step_s <= MOST_STEP_MS
            elif lengths == many:
                figures["met"] = over <= MOST_OVER_BANDWIDTH
            job.report(f"{name}, {sampling}", **figures, context=context // len(lengths))

        await time_steps("1 short stream", [128], "sampled")
        for sampling in SAMPLINGS:
            await time_steps("1 stream", one, sampling)
        await time_steps("16 short streams", [128] * 16, "sampled")
        await time_steps("the same, but one long", [loads.long_context] + [128] * 15, "sampled")
        for sampling in SAMPLINGS:
            await time_steps(f"{loads.streams} streams", many, sampling)
        await time_steps(f"{loads.streams + 1} streams", [*many, loads.context], "sampled")

        # Last, since the profiler slows what follows it.
        await report_kernels(job, "1 stream", decode(worker, one, SAMPLINGS["sampled"]))
        await report_kernels(job, "many streams", decode(worker, many, SAMPLINGS["sampled"]))
        await report_kernels(job, "prompts", prompt_tokens_per_s(worker, loads))


async def prompt_tokens_per_s(worker, loads):
    prompts = (random_prompt(loads.context, time.time_ns() + n) for n in range(loads.prompts))
    requests = [make_request(prompt, 1, temperature=1) for prompt in prompts]
    started_s = time.perf_counter()
    await together(worker, requests)
    return loads.prompts * loads.context / (time.perf_counter() - started_s)


async def decode(worker, lengths, sampling):
    """Time the steps in which every stream makes a token, as their reader sees them.

    Returns the mean step, and the sum of the streams' contexts. The prompts are cached first.
    """
    prompts = [random_prompt(length, seed) for seed, length in enumerate(lengths)]
    await together(worker, [make_request(prompt, 1) for prompt in prompts])

    async def stream(seed, prompt):
        request = make_request(prompt, TIMED_STEPS, seed=seed, **sampling)
        return [(time.perf_counter(), each.step) async for each in worker.generate(request)]

    first, *_ = await asyncio.gather(*(stream(*each) for each in enumerate(prompts)))
    times_s = [at_s for at_s, step in first if step.rows == len(lengths) and not step.prompt_tokens]
    # The last may come with the one before it, since no pass follows it.
    step_s = (times_s[-2] - times_s[0]) / (len(times_s) - 2)
    return step_s, sum(lengths) + len(lengths) * TIMED_STEPS // 2


async def report_kernels(job, name, work):
    """Say where a step's time goes, in microseconds, over the middle half of the work's steps."""
    with profile(activities=[job.size(ProfilerActivity.CUDA, ProfilerActivity.CPU)]) as profiler:
        await work
    kind = job.size(DeviceType.CUDA, DeviceType.CPU)
    events = (each for each in profiler.events() if each.device_type == kind)
    kernels = sorted((each.time_range.start, each.time_range.end, each.name) for each in events)
    job.report(f"profile, {name}", **step_profile(kernels))


def step_profile(kernels):
    """From each kernel's start, end and name. A step ends with sampling, just after its head."""
    ends = [n for n, (_, _, name) in enumerate(kernels) if name == "_choose"]
    ends = ends[len(ends) // 4 : len(ends) - len(ends) // 4]
    if len(ends) < 2:
        return {"kernels": len(kernels)}
    spent_us = Counter()
    for before, last in pairwise(ends):
        products = [n for n in range(before, last) if kernels[n][2] == "_multiply"]
        names = dict(zip(products, cycle(("qkv", "output", "gate_up", "down"))))
        names |= dict.fromkeys(products[-1:], "head")
        for n in range(before + 1, last + 1):
            start_us, end_us, name = kernels[n]
            gap_us = start_us - kernels[n - 1][1]
            spent_us[names.get(n, name if name.startswith("_") else "others")] += end_us - start_us
            spent_us["waiting_for_python" if gap_us > LONGEST_GAP_US else "gaps"] += gap_us
    steps = len(ends) - 1
    return {"step": spent_us.total() / steps} | {k: us / steps for k, us in spent_us.most_common()}


def compare_overlap(job):
    """Time whole passes with and without cuda/overlap.py. Both must give the same bits."""
    runner, loads = load_runner(job.model, device=job.device, **SIZES), Loads.of(job)
    count, all_logits = blocks_for(loads.context), []
    for is_wanted in (False, True):
        with mock.patch.object(overlap, "IS_WANTED", is_wanted):
            cache = runner.new_cache(loads.streams * count)
            torch.manual_seed(0)
            for pages in cache:
                pages.normal_()
            figures, logits = {}, []
            for streams in (1, loads.streams // 8, loads.streams):
                tables = (array("q", range(n * count, (n + 1) * count)) for n in range(streams))
                chunks = [Chunk([n], loads.context - 1, t, 1) for n, t in enumerate(tables)]
                times_s = []
                for _ in range(TIMED_STEPS):
                    started_s = time.perf_counter()
                    (last := runner.run(chunks, cache))[0, 0].item()
                    times_s.append(time.perf_counter() - started_s)
                figures[f"{streams}_streams_ms"] = 1e3 * statistics.median(times_s)
                logits.append(last.cpu())
        job.report(f"a pass with IS_WANTED = {is_wanted}", **figures)
        all_logits.append(torch.cat(logits))
        del cache, pages
        free_memory()
    job.check("overlapping changes no bit", torch.equal(*all_logits))


def compare_with_vllm(job):
    settings = EngineSettings(job.model, job.device, **SIZES)
    _, vocab_size, eos_ids = outline(Path(job.model))
    served = ServedModel(job.model, vocab_size, tuple(eos_ids), 2048)
    launch = Launch(tuple(job.vllm), (), job.size(1.0, 0.0), 2048, settings)
    asyncio.run(report_rates(job, "Sordino", lambda: BuiltinBackend(settings)))
    free_memory()
    asyncio.run(report_rates(job, "vLLM", lambda: VllmBackend(launch, served)))


async def report_rates(job, name, make_backend):
    """Tokens a second: of the answers, or of the prompts where an answer is one token."""
    backend = make_backend()
    try:
        job.report(name, invariant=(await backend.capabilities()).invariant)
        for count, prompt, answer in [(1, 128, 64), (16, 128, 64), (128, 128, 64), (16, 2000, 1)]:
            rates = []
            for _ in range(REPEATS):
                prompts = (random_prompt(prompt, time.time_ns() + n) for n in range(count))
                requests = [make_request(each, answer, temperature=1) for each in prompts]
                started_s = time.perf_counter()
                await together(backend, requests)
                tokens = count * (answer if answer > 1 else prompt)
                rates.append(tokens / (time.perf_counter() - started_s))
            load = f"{count} requests of {prompt} tokens in and {answer} out"
            job.report(f"{name}, {load}", tokens_per_s=statistics.median(rates))
    finally:
        await backend.stop()
