"""Probes vLLM directly, with a salt for each key, and then as a paced pool's engine."""

import argparse
import asyncio
import hashlib
import tempfile
from pathlib import Path

from aiohttp import web

from sordino.metering.ledger import Ledger
from sordino.metering.store import connect
from sordino.replicas.backends.vllm.launch import MODEL_NAME
from tests.benchmarks.harness import MODEL, running
from tests.benchmarks.probe import probe
from tests.replicas.models import download
from tests.server import key_of
from tests.vllm import cpu_engine, running_vllm

CHANNELS = ["cache", "load"]
BLOCK = "--block-size", "32"  # the probe's 48 words would not fill one of 128


async def directly(args):
    async def salted(call):
        salt = hashlib.sha256(call.headers["authorization"].encode()).hexdigest()
        body = await call.json() | {"cache_salt": salt, "model": MODEL_NAME}
        async with session.post(f"http://vllm{call.path}", json=body) as reply:
            kind = {"content-type": reply.headers["content-type"]}
            await (out := web.StreamResponse(status=reply.status, headers=kind)).prepare(call)
            async for data in reply.content.iter_any():
                await out.write(data)
        return out

    with tempfile.TemporaryDirectory() as folder:
        async with running_vllm([args.vllm], download(MODEL), Path(folder), *BLOCK) as session:
            (app := web.Application()).router.add_post("/{path:.*}", salted)
            await (runner := web.AppRunner(app, handler_cancellation=True)).setup()
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            url, keys = f"http://127.0.0.1:{runner.addresses[0][1]}/v1", ("sk-a", "sk-b")
            await asyncio.to_thread(
                probe, args.folder / "direct", url, *keys, CHANNELS, args.samples
            )
            await runner.cleanup()


def through_sordino(args):
    pool = {"pace": "auto", "engine": cpu_engine([args.vllm], *BLOCK)}
    with running({"victim": {"prompt_lanes": 2}, "observer": {}}, {"p": pool}) as service:
        url, keys = f"{service.http_url}/v1", (key_of("p-victim"), key_of("p-observer"))
        probe(args.folder / "through", url, *keys, CHANNELS, args.samples)
        causes = asyncio.run(Ledger(connect(service.redis_url)).causes("p-observer"))
        print("the observer's micro-bits:", dict(causes))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vllm", help="its program")
    parser.add_argument("folder", type=Path, help="for the reports")
    parser.add_argument("--samples", type=int, default=100)
    args = parser.parse_args()
    args.folder.mkdir(exist_ok=True)
    asyncio.run(directly(args))
    through_sordino(args)


if __name__ == "__main__":
    main()
