"""The ingress's CPU against the first release's, and the most tokens that it keeps punctual.

./run bench ingress [cpu] [punctual] [--rounds N]
"""

import argparse
import asyncio
import contextlib
import gc
import random
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import aiohttp
import numpy as np

from sordino.client import AsyncClient
from tests.benchmarks.harness import UNLIMITED, first_release
from tests.replicas.models import save_tiny
from tests.server import config_of, key_of, serving, write_config

FIRST_MS, TOKEN_MS, DITHER_MS = 1000, 100, 10
ENGINE = {"threads": 1, "max_rows": 256, "kv_cache_tokens": 2**18}
STREAMS, TOKENS, REQUESTS_A_SECOND, REQUESTS = 100, 128, 100, 800
IDLE_S = 8


class Arm:
    def __init__(self, server, pool):
        self.server, self.key = server, key_of(pool)
        titled = ((each, " ".join(each.cmdline())) for each in server.descendants())
        self.ingress = next(each for each, title in titled if "sordino:ingress" in title)

    def cpu_s(self):
        return sum(self.ingress.cpu_times()[:2])

    async def cpu_us(self, call, count, over_s):
        """For each call, with all else that the process does meanwhile."""

        async def later():
            await asyncio.sleep(random.uniform(0, over_s))
            return await call(self)

        async with (
            AsyncClient(self.server.grpc_address, self.key) as self.client,
            aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as self.session,
        ):
            before_s = self.cpu_s()
            self.results = await asyncio.gather(*(later() for _ in range(count)))
            return 1e6 * (self.cpu_s() - before_s) / count


async def grpc_stream(arm):
    responses = arm.client.generate("Hello", max_tokens=TOKENS, ignore_eos=True)
    assert [each async for each in responses][-1].usage.completion_tokens == TOKENS


async def http_stream(arm):
    body = {"prompt": "Hello", "max_tokens": TOKENS, "ignore_eos": True, "stream": True}
    url, headers = f"{arm.server.http_url}/v1/completions", {"authorization": f"Bearer {arm.key}"}
    async with arm.session.post(url, json=body, headers=headers) as response:
        assert f'"completion_tokens":{TOKENS},' in await response.text()


async def unary(arm):
    response = await arm.client.complete("Hello", max_tokens=TOKENS, ignore_eos=True)
    assert response.usage.completion_tokens == TOKENS


async def request(arm):
    assert (await arm.client.complete("Hello", max_tokens=1)).usage.completion_tokens == 1


LOADS = {
    "a request": (request, REQUESTS, REQUESTS / REQUESTS_A_SECOND, 1),
    "a streamed token, gRPC": (grpc_stream, STREAMS, 2, TOKENS),
    "a streamed token, HTTP": (http_stream, STREAMS, 2, TOKENS),
    "a unary token": (unary, STREAMS, 2, TOKENS),
}


@contextlib.contextmanager
def server_with(folder, model, pools, token_ms=TOKEN_MS, **env):
    """A pool, and a tenant of the same name, for each of `pools`."""
    pace = {"first_ms": FIRST_MS, "prompt_token_ms": 0, "token_ms": token_ms}
    config = config_of(
        model,
        {name: {"pool": name, "budget": UNLIMITED | {"concurrent": 10**4}} for name in pools},
        pools={name: {"pace": pace, "engine": ENGINE} | own for name, own in pools.items()},
    )
    with serving(write_config(Path(tempfile.mkdtemp(dir=folder)), config), **env) as server:
        yield server


FRAMED = {"frames-8": {"frame_tokens": 8}, "frames-1": {}}


async def idle_shares(arms):
    before_s = [arm.cpu_s() for arm in arms.values()]
    await asyncio.sleep(IDLE_S)
    return {n: (arms[n].cpu_s() - s) / IDLE_S for n, s in zip(arms, before_s, strict=True)}


async def cpu(arms, rounds):
    """All that the process uses, and then what is left without its idle use and the requests."""
    whole_us, net_us = defaultdict(list), defaultdict(list)
    for arm in arms.values():
        await arm.cpu_us(request, 50, 1)
    for _ in range(rounds):
        idle = await idle_shares(arms)
        for load, (call, count, over_s, units) in LOADS.items():
            for name, arm in arms.items():
                started_s, used_us = time.monotonic(), await arm.cpu_us(call, count, over_s)
                whole_us[load, name].append(used_us / units)
                used_us -= 1e6 * idle[name] * (time.monotonic() - started_s) / count
                used_us -= 0 if call is request else net_us["a request", name][-1]
                net_us[load, name].append(used_us / units)
        print("idle, of a core:", {name: f"{share:.1%}" for name, share in idle.items()})
    for kind, figures_us in (("whole", whole_us), ("net", net_us)):
        for (load, name), each in figures_us.items():
            ratios = np.round(np.divide(figures_us[load, "0.1"], each), 1)
            print(f"{kind}: {load}, {name}: {statistics.median(each):.0f} us, times less: {ratios}")


async def punctual(name, arm, frame_tokens, token_ms):
    """How late frames reach the client, counted from its own send, beyond the dither."""

    async def stream(_):
        sent_s, late_ms = time.monotonic(), []
        async for response in arm.client.generate("Hello", max_tokens=256, ignore_eos=True):
            due_ms = FIRST_MS + ((len(late_ms) + 1) * frame_tokens - 1) * token_ms
            late_ms.append(1000 * (time.monotonic() - sent_s) - due_ms - DITHER_MS)
            slips = response.usage.leakage.slips
        return late_ms, slips

    misses = 0
    for count in (40, 60, 80, 120, 160, 240, 320, 480, 640):
        used_us = await arm.cpu_us(stream, count, 3) / 256
        p99 = np.quantile([late for late, slips in arm.results if not slips] or [np.inf], 0.99)
        slipped, rate = sum(slips > 0 for _, slips in arm.results), 1000 * count // token_ms
        print(f"{name}, {rate} tokens a second: p99 {p99:.1f} ms late, {slipped} slipped,", end=" ")
        print(f"{used_us:.0f} us a token", flush=True)
        if (misses := misses + (p99 > 10 or slipped > 0)) == 2:
            return


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", default=["cpu", "punctual"])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    gc.freeze()  # or the client's own collections would be timed
    with tempfile.TemporaryDirectory() as folder, first_release() as old_code:
        model = save_tiny(Path(tempfile.mkdtemp(dir=folder)))
        for part in args.parts:
            token_ms = TOKEN_MS if part == "cpu" else 40
            with (
                server_with(folder, model, {"0.1": {}}, token_ms, **old_code) as old,
                server_with(folder, model, FRAMED, token_ms) as new,
            ):
                arms = {"0.1": Arm(old, "0.1")} | {name: Arm(new, name) for name in FRAMED}
                if part == "cpu":
                    asyncio.run(cpu(arms, args.rounds))
                    continue
                for name, arm in arms.items():
                    frame_tokens = FRAMED.get(name, {}).get("frame_tokens", 1)
                    asyncio.run(punctual(name, arm, frame_tokens, token_ms))


if __name__ == "__main__":
    main()
