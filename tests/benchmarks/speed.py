"""Tokens a second over HTTP, unpaced, against transformers' `generate` and any other servers.

The peers run before Sordino starts and again after it has stopped, so that neither its idle load
nor a drift in the machine's speed counts against them. Each keeps the better of its two turns.
"""

import argparse
import asyncio
import statistics
import time
from pydoc_data.topics import topics

import torch
from torch.nn.functional import cross_entropy
from transformers import AutoTokenizer

from tests.benchmarks.harness import ANSWER_TOKENS, MODEL, PROMPT_TOKENS, Endpoint, Words, running
from tests.replicas.models import download, load_runner, logits_in_chunks, reference_model

CONCURRENCIES = (1, 16)
REPEATS = 3
PASSAGES, PASSAGE_TOKENS = 32, 512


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


def report_perplexity(reference):
    """On passages spread evenly over the language reference that comes with Python."""
    folder = download(MODEL)
    ids = AutoTokenizer.from_pretrained(folder).encode("".join(topics.values()), verbose=False)
    runner, losses = load_runner(folder, quantization="int8"), []
    for start in range(0, len(ids) - PASSAGE_TOKENS, len(ids) // PASSAGES):
        passage = torch.tensor(ids[start : start + PASSAGE_TOKENS])
        with torch.no_grad():
            exact = reference(passage[None]).logits[0]
        both = exact, logits_in_chunks(runner, passage.tolist(), PASSAGE_TOKENS)
        losses.append([cross_entropy(each[:-1], passage[1:]).item() for each in both])
    exact, rounded = torch.tensor(losses).mean(0).exp().tolist()
    print(f"\nPerplexity: {exact:.3f} in float32, {rounded:.3f} in int8 ({rounded / exact:.4f})")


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
    parser.add_argument("--int8", action="store_true", help="with 8-bit weights, and perplexity")
    args, reference = parser.parse_args(), reference_model(download(MODEL))
    peers = {"transformers": (generate_rate, reference)} | {
        name: (server_rate, Endpoint(url)) for name, url in args.peer
    }
    pool = {"pace": "none", "engine": {"quantization": "int8" if args.int8 else "none"}}
    before = {name: rates(name, *peer) for name, peer in peers.items()}
    with running({"a": {}}, pools={"unpaced": pool}) as service:
        if not service.policies["unpaced"].capabilities.invariant:
            raise SystemExit("The engine is not batch-invariant here.")
        results = {"Sordino": rates("Sordino", server_rate, Endpoint.of(service, "unpaced-a"))}
    for name, peer in peers.items():
        results[name] = list(map(max, before[name], rates(name, *peer)))

    print(f"\nTokens a second (and times transformers') at concurrency {CONCURRENCIES}")
    for name, row in results.items():
        pairs = zip(row, results["transformers"], strict=True)
        print(f"{name:<24}", *(f"{rate:7.1f} ({rate / base:.2f})" for rate, base in pairs))
    if args.int8:
        report_perplexity(reference)


if __name__ == "__main__":
    main()
