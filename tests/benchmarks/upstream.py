"""Probes a running server directly, and then through a paced Sordino.

./run bench upstream FOLDER URL [SAMPLES]
"""

import asyncio
import sys
from pathlib import Path

import aiohttp

from sordino.metering.ledger import Ledger
from sordino.metering.store import connect
from tests.benchmarks.harness import MODEL, Words, running
from tests.benchmarks.probe import probe
from tests.server import key_of

PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):",
    "Emoji: 🍕🍕🍕",
    "東京は日本の",
    "1, 2, 3,",
]


async def greedy(url, key, prompt):
    body = {"model": MODEL, "prompt": prompt, "max_tokens": 24, "temperature": 0}
    async with aiohttp.ClientSession(headers={"authorization": f"Bearer {key}"}) as session:
        reply = await (await session.post(f"{url}/completions", json=body)).json()
    return reply["choices"][0]["text"], reply["usage"]["completion_tokens"]


def main(folder, url, samples="100"):
    (folder := Path(folder)).mkdir(exist_ok=True)
    probe(folder / "direct", url, "sk-victim", "sk-observer", ["cache", "load"], 30)
    pool = {"pace": "auto", "upstream": {"urls": [url], "exclusive": True}}
    with running({"victim": {"prompt_lanes": 2}, "observer": {}}, {"p": pool}) as service:
        found, own = service.policies["p"], f"{service.http_url}/v1"
        print(f"cache {found.capabilities.prefix_cache}, invariant {found.capabilities.invariant}")
        keys = key_of("p-victim"), key_of("p-observer")
        for prompt in [*PROMPTS, *(Words().prompt(16)[0] for _ in range(5))]:
            direct, through = (asyncio.run(greedy(each, keys[0], prompt)) for each in (url, own))
            print(
                f"same text: {direct[0] == through[0]}; tokens {direct[1]} and {through[1]}",
                flush=True,
            )
        probe(folder / "through", own, *keys, ["cache", "load"], int(samples))
        causes = asyncio.run(Ledger(connect(service.redis_url)).causes("p-observer"))
        print("the observer's micro-bits:", dict(causes))


if __name__ == "__main__":
    main(*sys.argv[1:])
