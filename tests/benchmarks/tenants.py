"""What the number of tenants costs: 5,000 against 500,000, each in a Valkey of its own.

It drives the real request path, gauges and admin service in this process, without Ray. The engine
is scripted. CPU time is this process's and Valkey's together.
"""

import asyncio
import contextlib
import gc
import itertools
import random
import statistics
import sys
import tempfile
import time
import tracemalloc
from collections import Counter, defaultdict
from pathlib import Path

import grpc

from sordino.app.cli.service.status import read_status
from sordino.app.cli.session import AdminSession
from sordino.app.config.schema import Config
from sordino.app.launch.embedded_redis import embedded_redis
from sordino.app.telemetry.gauges import Gauges
from sordino.app.tenancy.registry import Registry
from sordino.metering.directory.directory import Directory
from sordino.metering.directory.entries import KeyEntry, TenantEntry
from sordino.metering.directory.keys import ISSUED_PREFIX, hash_key, key_id
from sordino.metering.store import OrderedScripts, Scripts, connect
from sordino.v1 import admin_pb2 as pb
from sordino.v1.admin_pb2_grpc import AdminServiceStub
from tests.app.front import Front, make_config, make_plan
from tests.app.tenancy.stored import write_the_old_way

SIZES, ROUNDS, AT_ONCE = (5000, 500_000), 7, 32
POOL = {"pace": "none", "max_exposure_bits": 10**9}
SECTIONS = {
    "admin": {"key_sha256": hash_key("root")},
    "service_keys": {"backend": {"key_sha256": hash_key("backend"), "templates": ["trial"]}},
    "templates": {"trial": {"budget": {"bits": 1000}, "max_tenants": 10**7}},
}
ROOT = [("authorization", "Bearer root")]


class Counted(OrderedScripts):
    def __init__(self, redis):
        super().__init__(redis)
        self.runs = Counter()

    async def run(self, script, args):
        self.runs[script] += 1
        return await super().run(script, args)


def entries_of(n):
    """A tenant and its key. One in ten has a limit of its own, and one in fifty gave up bits."""
    sha256 = hash_key(f"{ISSUED_PREFIX}{n}")
    own = f'{{"bits": {100.0 + n % 7}, "queries": {n + 1000}}}' if n % 10 == 0 else "{}"
    retiring = (("shared", 50.0, time.time() + n % 3600),) * (n % 50 == 0)
    return {
        f"tenant:user-{n}": TenantEntry("trial", own, generation=sha256[-16:], retiring=retiring),
        f"key:{key_id(sha256)}": KeyEntry(sha256, f"user-{n}", generation=sha256[-16:]),
    }


class Service:
    def __init__(self, size, redis):
        self.size, self.redis, self.scripts = size, redis, Counted(redis)
        self.config = Config.model_validate(make_config(POOL, **SECTIONS))
        self.front = front = Front(make_plan(POOL, **SECTIONS), redis=redis, scripts=self.scripts)
        front.recorder.metrics.expect(list(front.plan.tenants.values()))
        self.gauges = Gauges(front.recorder.metrics, front.recorder.neediest, front.registry, redis)
        self.unseen = iter(random.Random(0).sample(range(size), 2000))
        self.new_names, self.admin = map("new-{}".format, itertools.count()), None

    async def fill_and_migrate(self):
        for start in range(0, self.size, 500):
            each = (entries_of(n).items() for n in range(start, start + 500))
            await write_the_old_way(self.redis, dict(itertools.chain.from_iterable(each)))
        before_mb, times_s = await self.redis_mb(), [time.perf_counter()]
        async for _ in Directory(Scripts(self.redis)).build_indexes():
            times_s.append(time.perf_counter())
        batch_s = statistics.median(b - a for a, b in itertools.pairwise(times_s))
        print(
            f"{self.size} tenants and keys: migrate took {times_s[-1] - times_s[0]:.1f} s, "
            f"{batch_s * 1000:.1f} ms a batch. Valkey grew from {before_mb:.0f} to "
            f"{await self.redis_mb():.0f} MB",
            flush=True,
        )
        while (await self.redis.info("persistence"))["aof_rewrite_in_progress"]:  # noqa: ASYNC110
            await asyncio.sleep(0.5)

    async def redis_mb(self):
        return (await self.redis.info("memory"))["used_memory"] / 1e6

    async def cpu_s(self):
        used = await self.redis.info("cpu")
        return time.process_time() + used["used_cpu_sys"] + used["used_cpu_user"]

    async def sign_up(self):
        headers = {"authorization": "Bearer backend", "sordino-tenant": next(self.new_names)}
        await self.front.path.intake.tenant(headers)

    async def sign_ups_at_once(self):
        await asyncio.gather(*(self.sign_up() for _ in range(AT_ONCE)))

    async def request(self, n=1):
        seen = await self.front.call(1, f"{ISSUED_PREFIX}{n}")
        assert seen.error is None, seen.error

    async def first_request(self):
        await self.request(next(self.unseen))

    async def scrape(self):
        await self.gauges.update(self.config.pools)
        self.front.recorder.metrics.scrape()

    async def status(self):
        await (directory := Directory(Scripts(self.redis))).refresh()
        registry = Registry(self.front.plan.tenancy, directory)
        await read_status(AdminSession(self.config, self.redis, registry, self.config.pools), [])

    async def start(self):
        registry = Registry(self.front.plan.tenancy, Directory(OrderedScripts(self.redis)))
        await registry.refresh()
        return registry

    async def tenants_page(self):
        page = await self.admin.ListTenants(pb.ListTenantsRequest(after="user-2"), metadata=ROOT)
        assert len(page.tenants) == 1000

    async def keys_page(self):
        page = await self.admin.ListKeys(pb.ListKeysRequest(after="8"), metadata=ROOT)
        assert len(page.keys) == 1000


WORK = {  # and how often in a round
    "sign-up under a ceiling": (Service.sign_up, 40),
    f"{AT_ONCE} sign-ups at once": (Service.sign_ups_at_once, 2),
    "request": (Service.request, 100),
    "a key's first request": (Service.first_request, 100),
    "scrape": (Service.scrape, 20),
    "status": (Service.status, 20),
    "ListTenants, 1,000": (Service.tenants_page, 3),
    "ListKeys, 1,000": (Service.keys_page, 3),
    "the directory's start": (Service.start, 20),
}


async def timed(service, work, times):
    """Wall and CPU milliseconds for each."""
    await service.front.registry.refresh()
    cpu_s, wall_s = await service.cpu_s(), time.perf_counter()
    for _ in range(times):
        await work(service)
    wall_s = time.perf_counter() - wall_s
    return wall_s * 1000 / times, (await service.cpu_s() - cpu_s) * 1000 / times


async def compare(small, large):
    rounds = defaultdict(list)
    for n, (name, work) in itertools.product(range(ROUNDS + 1), WORK.items()):
        order = (small, large) if n % 2 else (large, small)
        took = {service: await timed(service, *work) for service in order}
        if n:  # the first warms up
            rounds[name].append((took[small], took[large]))
    print(f"Median ms at {small.size} and {large.size}, and the rounds' ratios (median, range)")
    for name, pairs in rounds.items():
        line = f"{name:26}"
        for at, kind in enumerate(("wall", "CPU")):
            few, many = (statistics.median(each[side][at] for each in pairs) for side in (0, 1))
            ratios = [b[at] / a[at] for a, b in pairs]
            line += f" | {kind} {few:7.2f} {many:7.2f}  {statistics.median(ratios):.2f}"
            line += f" ({min(ratios):.2f} to {max(ratios):.2f})"
        print(line)


async def count(service):
    service.scripts.runs.clear()
    await service.sign_ups_at_once()
    tracemalloc.start()
    registry = await service.start()
    gc.collect()
    started_kb = tracemalloc.get_traced_memory()[0] / 1000
    for _ in range(1000):
        await service.front.path.intake.tenant(
            {"authorization": f"Bearer {ISSUED_PREFIX}{next(service.unseen)}"}
        )
    gc.collect()
    each_kb = (tracemalloc.get_traced_memory()[0] / 1000 - started_kb) / 1000
    tracemalloc.stop()
    print(
        f"{service.size}: {service.scripts.runs['change'] / AT_ONCE:.2f} tries a sign-up at "
        f"{AT_ONCE} at once. The directory starts with {len(registry.directory.followed)} entries "
        f"and {started_kb:.0f} kB, and an active key takes {each_kb:.1f} kB"
    )


async def main(urls, sizes):
    async with contextlib.AsyncExitStack() as stack:
        services = []
        for size, url in zip(sizes, urls, strict=True):
            services.append(service := Service(size, await stack.enter_async_context(connect(url))))
            await service.fill_and_migrate()
            at = await stack.enter_async_context(service.front.listening())
            channel = await stack.enter_async_context(grpc.aio.insecure_channel(at.grpc_address))
            service.admin = AdminServiceStub(channel)
        gc.collect()
        gc.freeze()  # as the ingress does
        await compare(*services)
        for service in services:
            await count(service)


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        embedded_redis(Path(folder, "small")) as small_url,
        embedded_redis(Path(folder, "large")) as large_url,
    ):
        asyncio.run(main([small_url, large_url], list(map(int, sys.argv[1:])) or SIZES))
