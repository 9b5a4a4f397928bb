"""Tokens a second over HTTP, unpaced, against transformers' `generate` and any other servers.

The peers run before Sordino starts and again after it has stopped, so that neither its idle load
nor a drift in the machine's speed counts against them. Each keeps the better of its two turns.
"""

import argparse
import asyncio
import statistics
import time

import torch

from tests.benchmarks.harness import ANSWER_TOKENS, MODEL, PROMPT_TOKENS, Endpoint, Words, running
from tests.replicas.models import download, reference_model

CONCURRENCIES = (1, 16)
REPEATS = 3


def generate_rate(model, concurrency):
    ids = torch.tensor([Words().prompt(PROMPT_TOKENS)[1] for _ in range(concurrency)])
    started_s = time.monotonic()
    model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        do_sample=False,
        min_new_tokens=ANSWER_TOKENS,
        max_new_tokens=ANSWER_TOKENS,
    )
    return concurrency * ANSWER_TOKENS / (time.monotonic() - started_s)


def server_rate(endpoint, concurrency):
    prompts = [Words().prompt(PROMPT_TOKENS)[0] for _ in range(concurrency)]
    return asyncio.run(endpoint.tokens_per_s(prompts))


def rates(name, measure, subject):
    measure(subject, 1)  # warms it up
    medians = [
        statistics.median(measure(subject, c) for _ in range(REPEATS)) for c in CONCURRENCIES
    ]
    print(f"{name}: {', '.join(f'{rate:.1f}' for rate in medians)}", flush=True)
    return medians


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--peer",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "URL"),
        help=f"an OpenAI-compatible server of {MODEL}, such as http://127.0.0.1:8080/v1",
    )
    peers = {"transformers": (generate_rate, reference_model(download(MODEL)))} | {
        name: (server_rate, Endpoint(url)) for name, url in parser.parse_args().peer
    }
    before = {name: rates(name, *peer) for name, peer in peers.items()}
    with running({"a": {}}, pools={"unpaced": {"pace": "none"}}) as service:
        if not service.policies["unpaced"].capabilities.invariant:
            raise SystemExit("The engine is not batch-invariant here.")
        results = {"Sordino": rates("Sordino", server_rate, Endpoint.of(service, "unpaced-a"))}
    for name, peer in peers.items():
        results[name] = list(map(max, before[name], rates(name, *peer)))

    print(f"\nTokens a second (and times transformers') at concurrency {CONCURRENCIES}")
    for name, row in results.items():
        pairs = zip(row, results["transformers"], strict=True)
        print(f"{name:<24}", *(f"{rate:7.1f} ({rate / base:.2f})" for rate, base in pairs))


if __name__ == "__main__":
    main()
