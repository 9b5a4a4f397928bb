"""What the scheduler class costs unpaced: tokens a second against vLLM's own scheduler, in turns.

Neither has Sordino's front before it. vLLM's own streams over its socket, as it would for a client.
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import psutil

from sordino.replicas.backends.upstream.backend import ServedModel
from sordino.replicas.backends.vllm.launch import Launch
from sordino.replicas.backends.vllm.scheduled import ScheduledVllmBackend
from sordino.replicas.model.checkpoint import inspect_checkpoint
from sordino.replicas.protocol.settings import EngineSettings
from tests.benchmarks.harness import MODEL, Words
from tests.replicas.models import collect, download, make_request
from tests.vllm import CONTEXT_TOKENS, cpu_engine, running_vllm

# Requests at once, and the tokens of each one's prompt and answer.
LOADS = [(1, 128, 64), (16, 128, 64), (48, 64, 32)]
SPIN_S = 1.5  # the other vLLM's worker polls for a second after its last pass


async def with_the_class(backend, prompt, tokens):
    return len(await collect(backend, make_request(prompt, tokens)))


async def with_its_own(session, prompt, tokens):
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    async with session.post("http://vllm/v1/completions", json=body | {"stream": True}) as reply:
        reply.raise_for_status()
        assert b'"finish_reason":"length"' in await reply.read()
    return tokens


async def tokens_per_s(ask, streams, prompt_tokens, tokens):
    prompts = [Words().prompt(prompt_tokens)[1] for _ in range(streams)]
    await asyncio.sleep(SPIN_S)
    started_s = time.monotonic()
    made = await asyncio.gather(*(ask(prompt, tokens) for prompt in prompts))
    return sum(made) / (time.monotonic() - started_s)


async def compare(arms, rounds):
    for load in LOADS:
        rates = {name: [] for name in arms}
        for turn in range(rounds + 1):
            for name in sorted(arms, reverse=turn % 2):
                rates[name].append(await tokens_per_s(arms[name], *load))
        ours, own = (rates[name][1:] for name in arms)  # the first turn warms them up
        ratios = [round(a / b, 3) for a, b in zip(ours, own, strict=True)]
        medians = f"{statistics.median(ours):.1f} against {statistics.median(own):.1f}"
        print(load, medians, "ratio", statistics.median(ratios), ratios, flush=True)


async def measure(args):
    folder, engine = download(MODEL), cpu_engine([args.vllm])
    checkpoint = inspect_checkpoint(folder)
    settings = EngineSettings(folder, threads=psutil.cpu_count(), low_priority=True)
    launch = Launch(engine["command"], engine["args"], 0, CONTEXT_TOKENS, settings, has_class=True)
    model = ServedModel(folder, checkpoint.vocab_size, tuple(checkpoint.eos_ids), CONTEXT_TOKENS)
    backend = await ScheduledVllmBackend.start(launch, model)
    try:
        with tempfile.TemporaryDirectory() as private:
            async with running_vllm([args.vllm], folder, Path(private)) as session:
                arms = {
                    "class": partial(with_the_class, backend),
                    "own": partial(with_its_own, session),
                }
                await compare(arms, args.rounds)
    finally:
        await backend.stop()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vllm", help="its program")
    parser.add_argument("--rounds", type=int, default=6)
    asyncio.run(measure(parser.parse_args()))


if __name__ == "__main__":
    main()
