"""The live price of protection on the chat trace at full size, by the method of ../price.py."""

import asyncio
import math
import random
import time
from collections import Counter

import aiohttp
import numpy as np

from sordino.app.config.schema import Config
from sordino.app.launch.local import local_service
from sordino.app.planning.options import lanes_for
from sordino.app.planning.trace import retimed
from sordino.app.probe.canaries import words
from sordino.metering.levels.board import LevelBoard
from sordino.metering.levels.prices import level_prices
from sordino.metering.store import connect
from tests.benchmarks.gpu.job import reported
from tests.benchmarks.gpu.service import POOLS, configure, keeping_logs, over_http
from tests.benchmarks.levels import simulated
from tests.benchmarks.price import ENOUGH, GPU_TARGETS, part_within
from tests.metering.levels import start_afresh

LOADS = (0.2, 0.35, 0.5, 0.65, 0.8)
ADAPT_BITS = POOLS["paced"]["adapt_bits"]
# A fuller bucket would buy a short run a pace that the pool could not keep up.
FULLNESS = 0.25
INGRESSES = 6  # one carries about 1,500 tokens a second
CALM_S = 15


def measure_price(job, pool):
    earlier = [each["tokens_per_s"] for each in reported(job.out) if each["name"] == "capacity"]
    capacity = job.capacity or (earlier[-1] if earlier else None)
    if pool == "paced" and not capacity:
        raise SystemExit("Run price-unpaced first, or give the capacity it found: --capacity N.")
    trace = simulated.half(job.traces, "chat", "second")
    lanes = lanes_for(simulated.at_load(trace, max(LOADS)), simulated.SHEET)
    if job.is_rehearsal:
        trace = [
            a._replace(prompt_tokens=1 + a[1] // 16, output_tokens=1 + a[2] // 16) for a in trace
        ]
    tenants = {name: {"prompt_lanes": count} for name, count in lanes.items()}
    config, folder = configure(job, {pool: POOLS[pool]}, tenants)
    config["listen"]["processes"] = job.size(INGRESSES, 2)
    with (
        keeping_logs(job, folder),
        local_service(Config.model_validate(config), folder, print) as service,
    ):
        job.report(pool, pace=str(service.policies[pool].pace))
        asyncio.run(Replayer(job, service, pool, trace).find_most_load(capacity))


class Replayer:
    def __init__(self, job, service, pool, trace):
        self._job, self._service, self._pool, self._trace = job, service, pool, trace
        self._source = random.Random()  # so that no prompt is in the cache

    async def find_most_load(self, capacity):
        """Bisect for the tighter targets. Each run reports the looser ones too."""
        capacity = capacity or await self._saturate()
        untried, most = LOADS, 0
        while untried:
            middle = len(untried) // 2
            if await self._replay(untried[middle], capacity) >= ENOUGH:
                most, untried = untried[middle], untried[middle + 1 :]
            else:
                untried = untried[:middle]
        self._job.report(f"{self._pool}, the most load within {GPU_TARGETS[0]}", load=most)

    async def _call(self, arrival):
        prompt = words(arrival.prompt_tokens, self._source)
        where = self._service.http_url, self._job.model, arrival.tenant
        return await over_http(*where, prompt, max_tokens=arrival.output_tokens, temperature=1)

    async def _saturate(self):
        """Keep a full batch in flight, and count while it is neither filling nor draining."""
        clients = self._job.size(256, 8)
        waiting, ended = self._trace[: 3 * clients], []

        async def client():
            while waiting:
                await self._call(arrival := waiting.pop())
                ended.append((time.monotonic(), arrival.prompt_tokens + arrival.output_tokens))

        await asyncio.gather(*(client() for _ in range(clients)))
        (from_s, _), *steady = ended[clients // 2 : 2 * clients]
        seconds = steady[-1][0] - from_s
        rate = sum(tokens for _, tokens in steady) / seconds
        self._job.report("capacity", tokens_per_s=rate, requests_per_s=len(steady) / seconds)
        return rate

    async def _replay(self, load, capacity):
        """Report one run, and return the part of its requests that met the tighter targets."""
        part = self._trace[: self._job.size(300, 20)]
        seconds = sum(each.prompt_tokens + each.output_tokens for each in part) / capacity / load
        part = retimed(part, seconds / (part[-1].at_s - part[0].at_s))
        errors = Counter()

        async def arrive(arrival):
            await asyncio.sleep(arrival.at_s)
            try:
                return await self._call(arrival)
            except aiohttp.ClientError as error:
                errors[str(getattr(error, "status", type(error).__name__))] += 1

        async with connect(self._service.redis_url) as redis:
            board, prices = LevelBoard(redis), level_prices(ADAPT_BITS)
            if self._pool == "paced":
                await start_afresh(redis, self._pool, ADAPT_BITS, FULLNESS)
            before, cpu_s = await board.read(self._pool, prices), time.process_time()
            answers = [each for each in await asyncio.gather(*map(arrive, part)) if each]
            after, cpu_s = await board.read(self._pool, prices), time.process_time() - cpu_s

        times = [(a.first_s, a.total_s, a.usage["completion_tokens"]) for a in answers]
        within = [part_within(target, times, len(part)) for target in GPU_TARGETS]
        first_s, total_s, tokens = zip(*times or [(math.nan,) * 3], strict=True)
        leakages, run_s = [each.usage["leakage"] for each in answers], after.now_s - before.now_s
        figures = {
            "within": within,
            "errors": dict(errors),
            "first_token_s": np.percentile(first_s, [50, 99]).tolist(),
            "request_s": np.percentile(total_s, [50, 99]).tolist(),
            "run_s": run_s,
            "client_cpu": cpu_s / run_s,
        }
        if self._pool == "paced":
            figures["slipped"] = sum(each["slips"] > 0 for each in leakages)
            figures["bits_per_million"] = (
                1e6 * sum(e["bits_charged"] for e in leakages) / sum(tokens)
            )
            # At most, since a full bucket takes no refill.
            figures["pool_bits"] = (
                before.balance - after.balance
            ) / 1e6 + ADAPT_BITS * run_s / 3600
        self._job.report(f"{self._pool}, load {load}", **figures)
        return within[0]
