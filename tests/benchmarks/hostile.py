"""What a hostile client does to another tenant's paced streams, and to the ingress's memory.

./run bench hostile [ARM ...]
"""

import asyncio
import contextlib
import json
import multiprocessing
import socket
import sys
import time
from collections import Counter
from functools import partial

import aiohttp
import grpc
import numpy as np

from sordino.client import AsyncClient
from sordino.v1.inference_pb2 import GenerateRequest
from tests.benchmarks.harness import UNLIMITED, cpu_of, process, running
from tests.server import key_of

PACE = {"first_ms": 1500, "prompt_token_ms": 0, "token_ms": 100}
DITHER_MS, TOKENS, ROUNDS = 10, 80, 3
ONSET_S = 2
# When honest calls are sent. Those just after the attack's onset meet its worst burst.
STARTS_S = {"before": [0.13, 0.77], "at the onset": [2.03, 2.1], "later": [3.35, 4.19]}
TENANTS = {"honest": {}, "hostile": {}, "spent": {"budget": UNLIMITED | {"queries": 0}}}
KEYS = {"hostile": key_of("p-hostile"), "spent": key_of("p-spent"), "wrong": "sk-wrong"}
HUGE_TEXT = " ".join(f"w{n}" for n in range(500_000))


async def over_http(callers, who, body, _, url, outcomes):
    async def caller():
        while True:
            async with session.post(f"{url}/v1/completions", data=body) as reply:
                outcomes[(await reply.json())["error"]["code"]] += 1

    headers, unlimited = {"authorization": f"Bearer {KEYS[who]}"}, aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(headers=headers, connector=unlimited) as session:
        await asyncio.gather(*(caller() for _ in range(callers)))


async def over_grpc(callers, who, message, address, _, outcomes):
    async def caller():
        while True:
            try:
                await call(message, metadata=[("authorization", f"Bearer {KEYS[who]}")])
            except grpc.aio.AioRpcError as error:
                outcomes[error.code().name] += 1

    async with grpc.aio.insecure_channel(address) as channel:
        call = channel.unary_unary("/sordino.v1.InferenceService/Complete")
        await asyncio.gather(*(caller() for _ in range(callers)))


async def never_reading(_, url, outcomes):
    """Two streams and a thousand connections that send half a request. None reads, or closes."""
    body = json.dumps({"prompt": "Hi", "stream": True, "ignore_eos": True, "logprobs": 20})
    head = f"POST /v1/completions HTTP/1.1\r\nhost: h\r\nauthorization: Bearer {KEYS['hostile']}"
    whole = f"{head}\r\ncontent-length: {len(body)}\r\n\r\n{body}"
    with contextlib.ExitStack() as held:
        for text in [whole] * 2 + [head] * 1000:
            connection = socket.create_connection(url.removeprefix("http://").split(":"))
            held.enter_context(connection).sendall(text.encode())
            outcomes["connections"] += 1
            await asyncio.sleep(0.005)
        await asyncio.Event().wait()


def body(prompt):
    return json.dumps({"prompt": prompt}, separators=(",", ":")).encode()


def message(prompt):
    return GenerateRequest(prompt=prompt).SerializeToString()


ARMS = {
    "quiet": lambda *_: asyncio.Event().wait(),
    "huge-prompts-http": partial(over_http, 32, "hostile", body(HUGE_TEXT)),
    "huge-prompts-grpc": partial(over_grpc, 32, "hostile", message(HUGE_TEXT)),
    "many-values-http": partial(over_http, 32, "hostile", body([[]] * 1_300_000)),
    "many-values-grpc": partial(over_grpc, 32, "hostile", b"\x1a\x00" * 2_000_000),
    "never-reading": never_reading,
    "bad-keys-http": partial(over_http, 200, "wrong", body("Hi")),
    "bad-keys-grpc": partial(over_grpc, 200, "wrong", message("Hi")),
    "refused-http": partial(over_http, 200, "spent", body("Hi")),
    "refused-grpc": partial(over_grpc, 200, "spent", message("Hi")),
}


def attack(arm, addresses, pipe):
    """In a process of its own, so that it does not delay the honest client's clock."""

    async def until_told():
        pipe.send("ready")
        await asyncio.sleep(ONSET_S)
        attacking = asyncio.ensure_future(ARMS[arm](*addresses, outcomes := Counter()))
        await asyncio.to_thread(pipe.recv)
        pipe.send(repr(attacking.exception()) if attacking.done() else dict(outcomes))

    asyncio.run(until_told())


async def honest_streams(service):
    """How late each token is beyond the dither, counted from the client's own send."""

    async def stream(when, start_s):
        await asyncio.sleep(start_s)
        sent_s, late_ms = time.monotonic(), []
        async for response in client.generate("Hello", max_tokens=TOKENS, ignore_eos=True):
            due_ms = PACE["first_ms"] + len(late_ms) * PACE["token_ms"]
            late_ms.append(1000 * (time.monotonic() - sent_s) - due_ms - DITHER_MS)
            slips = response.usage.leakage.slips
        return when, late_ms, slips

    async with AsyncClient(service.grpc_address, key_of("p-honest")) as client:
        await client.budget()
        starts = [(when, each) for when, times_s in STARTS_S.items() for each in times_s]
        return await asyncio.gather(*(stream(*start) for start in starts))


def turn(service, arm):
    ours, theirs = multiprocessing.Pipe()
    addresses = service.grpc_address, service.http_url
    attacker = multiprocessing.get_context("forkserver").Process(
        target=attack, args=(arm, addresses, theirs)
    )
    attacker.start()
    ours.recv()
    with cpu_of("sordino:ingress") as used:
        started_s, streams = time.monotonic(), asyncio.run(honest_streams(service))
    share = used["sordino:ingress"] / (time.monotonic() - started_s)
    memory_mb = process("sordino:ingress").memory_info().rss / 1e6
    ours.send("stop")
    print(f"{arm}: {ours.recv()}, ingress at {share:.0%} of a core and {memory_mb:.0f} MB")
    attacker.kill()
    time.sleep(8 if "hostile" in getattr(ARMS[arm], "args", ()) else 1)  # for its debt to clear
    return streams


def main():
    multiprocessing.set_forkserver_preload(["tests.benchmarks.harness"])
    streams = {arm: [] for arm in sys.argv[1:] or ARMS}
    with running(TENANTS, {"p": {"pace": PACE}}) as service:
        for _ in range(ROUNDS):
            for arm, seen in streams.items():
                seen += turn(service, arm)
    for arm, seen in streams.items():
        print(f"{arm}: {sum(slips for *_, slips in seen)} slips; median, p99 and worst")
        for group in STARTS_S:
            late_ms = np.quantile([late for when, late, _ in seen if when == group], [0.5, 0.99, 1])
            print(f"  sent {group}:", *(f"{each:.1f}" for each in late_ms), "ms")


if __name__ == "__main__":
    main()
