"""What default padding hides, and what it costs, against calls that opt out of it.

./run bench padding live [--samples N]   the probe's `size` channel, and bytes, on the real service
./run bench padding cpu                  the front's CPU for each frame, with a scripted engine
"""

import argparse
import asyncio
import multiprocessing
import re
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import aiohttp

from sordino.app.probe.grpc_target import GrpcTarget
from sordino.app.probe.openai_target import OpenAiTarget
from sordino.client import AsyncClient
from tests.app.probe.sizes import OptingOutOverGrpc, OptingOutOverHttp, probe_sizes
from tests.server import key_of

ROUTES = ("completions", "chat/completions", "responses", "grpc")
QUESTION = "Tell me about the history of the violin."
PACE = {"first_ms": 600, "prompt_token_ms": 4, "token_ms": 80}
CPU_STREAMS, CPU_TOKENS, CPU_ROUNDS = 8, 256, 15


async def frame_sizes(at, key, route, tokens, is_padded):
    """Of one stream. A frame of the Responses API is a delta, with the comment that pads it."""
    options = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    chat = [{"role": "user", "content": QUESTION}]
    if route == "grpc":
        async with AsyncClient(at.grpc_address, key) as client:
            stream = client.generate(chat, include_obfuscation=is_padded, **options)
            return [each.ByteSize() async for each in stream]
    body = options | {"stream": True, "stream_options": {"include_obfuscation": is_padded}}
    if route == "responses":
        body |= {"input": QUESTION, "max_output_tokens": body.pop("max_tokens")}
    else:
        body |= {"prompt": QUESTION} if route == "completions" else {"messages": chat}
    async with (
        aiohttp.ClientSession(headers={"authorization": f"Bearer {key}"}) as session,
        session.post(f"{at.http_url}/v1/{route}", json=body, raise_for_status=True) as reply,
    ):
        text = await reply.text()
    return [len(each) for each in re.findall(r".*?\n\n(?::[\w-]*\n\n)?", text, re.S)]


async def print_bytes(service):
    async def measure(route):
        asked = [("usual", False), ("usual", True), ("sensitive", True)]
        streams = [
            await frame_sizes(service, key_of(f"shared-{tenant}"), route, 64, is_padded)
            for tenant, is_padded in asked
        ]
        plain, padded, sensitive = map(statistics.median, streams)
        print(
            f"{route}: the median frame has {plain:.0f} bytes. Padding adds {padded - plain:.0f}, "
            f"and for a sensitive tenant {sensitive - plain:.0f}. The whole stream grows by "
            f"{sum(streams[1]) - sum(streams[0])} bytes, from {sum(streams[0])}.",
            flush=True,
        )

    await asyncio.gather(*map(measure, ROUTES))


async def print_probes(service, model, samples):
    async def probe(name, target, address):
        keys = key_of("shared-usual"), key_of("shared-observer")
        found = await probe_sizes(target, address, model, keys, samples)
        figures = {each: found[each] for each in ("verdict", "auc", "bits_per_query")}
        print(name, figures, "control passed:", found["control"]["passed"], flush=True)

    await asyncio.gather(
        probe("HTTP, default:", OpenAiTarget, f"{service.http_url}/v1"),
        probe("HTTP, opted out:", OptingOutOverHttp, f"{service.http_url}/v1"),
        probe("gRPC, default:", GrpcTarget, service.grpc_address),
        probe("gRPC, opted out:", OptingOutOverGrpc, service.grpc_address),
    )


def live(samples):
    from tests.benchmarks.harness import MODEL, running

    tenants = {"usual": {"prompt_lanes": 4}, "observer": {}, "sensitive": {"sensitive": True}}
    with running(tenants, {"shared": {"pace": PACE}}) as service:
        asyncio.run(print_bytes(service))
        asyncio.run(print_probes(service, MODEL, samples))


def read_streams(at, route, is_padded):
    async def read():
        streams = (frame_sizes(at, "a", route, CPU_TOKENS, is_padded) for _ in range(CPU_STREAMS))
        await asyncio.gather(*streams)

    asyncio.run(read())


async def cpu():
    """The pool is unpaced, so no gate or link adds to the cost that padding is compared with."""
    from sordino.replicas.protocol.outputs import EngineOutput
    from sordino.replicas.protocol.tokens import Token
    from tests.app.front import Front, make_plan

    class Engine:
        async def generate(self, request):
            for _ in range(request.sampling.max_tokens):
                await asyncio.sleep(0)
                yield EngineOutput(Token(1, " word"))

    async def frame_us(route, is_padded):
        started_s = time.process_time()
        await loop.run_in_executor(clients, read_streams, at, route, is_padded)
        return 1e6 * (time.process_time() - started_s) / (CPU_STREAMS * CPU_TOKENS)

    loop = asyncio.get_running_loop()
    plan = make_plan({"pace": "none", "query_bits": 0})
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as clients:
        async with Front(plan, Engine()).listening() as at:
            for route in ROUTES:
                rounds = [
                    (await frame_us(route, False), await frame_us(route, True))
                    for _ in range(CPU_ROUNDS)
                ]
                plain, padded = map(statistics.median, zip(*rounds, strict=True))
                low, ratio, high = statistics.quantiles([on / off for off, on in rounds])
                print(
                    f"{route}: {plain:.1f} µs a frame, and {padded:.1f} padded. The median ratio "
                    f"is {ratio:.2f}, with quartiles {low:.2f} and {high:.2f}.",
                    flush=True,
                )


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("part", choices=["live", "cpu"])
    parser.add_argument("--samples", type=int, default=100)
    args = parser.parse_args()
    if args.part == "live":
        live(args.samples)
    else:
        asyncio.run(cpu())


if __name__ == "__main__":
    main()
