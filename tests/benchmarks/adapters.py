"""What tenants' adapters cost, and what the probe sees of them.

./run bench adapters speed|probe [--vllm PROGRAM] [--folder FOLDER]
"""

import argparse
import asyncio
import os
import statistics
import tempfile
import time
from pathlib import Path

from tests.benchmarks.harness import MODEL, UNLIMITED, Endpoint, Words, running
from tests.benchmarks.probe import QUICK, probe
from tests.replicas.adapters import save_adapter
from tests.replicas.models import download
from tests.server import config_of, key_of, serving, write_config
from tests.vllm import cpu_engine

TENANTS, ROUNDS = 16, 3
KINDS = {"q and v, rank 8": {"target_modules": None}, "every layer, rank 16": {"r": 16}}
SLOW = {"first_ms": 800, "prompt_token_ms": 15, "token_ms": 200}  # for vLLM on a CPU
SIZES = (128, 64), (8, 128)  # of the prompt and the answer


def saved(folder, count, **settings):
    return [
        save_adapter(download(MODEL), folder / f"{n}", n, 0.01, **settings) for n in range(count)
    ]


async def rate(endpoints, model, prompt_tokens, answer_tokens):
    started_s, prompts = time.monotonic(), [Words().prompt(prompt_tokens)[0] for _ in endpoints]
    await asyncio.gather(
        *(
            e.complete(p, answer_tokens, model=model)
            for e, p in zip(endpoints, prompts, strict=True)
        )
    )
    return len(endpoints) * answer_tokens / (time.monotonic() - started_s)


async def compare(endpoints):
    for kind in KINDS:
        times_s = [1 / await rate([each], kind, 8, 1) for each in endpoints * 2]
        cold_s, warm_s = map(statistics.median, (times_s[:TENANTS], times_s[TENANTS:]))
        print(f"{kind}: a load adds {1000 * (cold_s - warm_s):.0f} ms")
        for sizes in SIZES:
            pairs = [
                [await rate(endpoints, m, *sizes) for m in (MODEL, kind)] for _ in range(ROUNDS)
            ]
            print(
                f"  {sizes}:",
                *(f"{own:.0f}/{base:.0f} = {own / base:.2f}" for base, own in pairs),
                sep="   ",
                flush=True,
            )


def speed(folder, engine, _samples):
    folders = {kind: saved(folder / kind, TENANTS, **each) for kind, each in KINDS.items()}
    tenants = {
        f"{n}": {"adapters": {kind: {"path": folders[kind][n]} for kind in KINDS}}
        for n in range(TENANTS)
    }
    with running(tenants, {"p": {"pace": "none", "engine": engine}}) as service:
        asyncio.run(compare([Endpoint.of(service, f"p-{name}") for name in tenants]))


def eviction(folder, engine, samples):
    """A replica has two slots, and the victim two adapters."""
    own, *others = saved(folder, 3, r=16)
    adapters = {"victim": dict(zip("ab", others, strict=True)), "observer": {"own": own}}
    tenants = {
        name: {"budget": UNLIMITED, "adapters": {n: {"path": path} for n, path in each.items()}}
        for name, each in adapters.items()
    }
    named = "--observer-adapter", "own", "--victim-adapter", "a", "--victim-adapter", "b"
    for name, pace in {"unpaced": "none", "paced": SLOW if engine else QUICK}.items():
        pool = {"pace": pace, "engine": engine, "adapters": {"slots": 2}}
        with serving(
            write_config(folder, config_of(MODEL, tenants, pools={"shared": pool}))
        ) as server:
            probe(
                folder / name, server.http_url, *map(key_of, tenants), ["adapter"], samples, *named
            )


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("what", choices=["speed", "probe"])
    parser.add_argument("--vllm", type=os.path.abspath, help="its program, for the CPU")
    parser.add_argument("--folder", type=Path, help="to keep the probe's reports in")
    parser.add_argument("--samples", type=int, default=100)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        run = speed if args.what == "speed" else eviction
        run(
            (args.folder or Path(folder)).absolute(),
            cpu_engine([args.vllm]) if args.vllm else {},
            args.samples,
        )


if __name__ == "__main__":
    main()
