"""A pool with reservations on the virtual clock: the real request path, feeds, links' encoding,
schedulers and model clock. Only the links' delays and the time that a step takes are scripted.
"""

import asyncio
from collections import Counter
from concurrent.futures import Future
from dataclasses import replace
from types import SimpleNamespace

from sordino.app.config.schema import Config
from sordino.app.hosting.startup_checks import engine_settings
from sordino.app.hosting.wire import decode, encode
from sordino.metering.bound.reserved.allowances import Allowances
from sordino.replicas.pool.client import PoolClient
from sordino.replicas.reservations.host import FeedHost
from sordino.replicas.reservations.modelled import ModelledExecutor
from sordino.replicas.reservations.replicas import FedReplicas
from sordino.replicas.reservations.slices import SlicedScheduler
from sordino.replicas.reservations.stepper import Stepper
from sordino.replicas.reservations.terms import ClockTerms
from sordino.replicas.scheduler.costs import StepCosts
from tests.app.front import Front, make_config, make_plan

COSTS = StepCosts(step_s=0.02, token_s=5e-4, sample_s=2e-4, key_s=1e-6, pair_s=1e-7)
LEDGER = SimpleNamespace(offset_s=0.0)
READY_S = 2  # by when every purse has been filled, and every feed is open


def loop_time():
    return asyncio.get_running_loop().time()


class Bucket:
    """Sells whatever is asked, and keeps count."""

    def __init__(self):
        self.sold = Counter()

    async def buy(self, purchase):
        self.sold[purchase.party, purchase.kind] += purchase.microbits
        return purchase.microbits


def loaded_at_once(adapter, party):
    future = Future()
    future.set_result(None)
    return future


class Replica:
    """`step_s` is given a step's number and its modelled time, and returns its real time."""

    def __init__(self, terms, settings, buy, step_s=lambda n, s: s, start_load=loaded_at_once):
        self.host, self.allowances = FeedHost(LEDGER), Allowances(buy)
        self.scheduler = SlicedScheduler(terms, settings, b"secret")
        self.executor = ModelledExecutor(self.scheduler, terms.costs)
        self.stepper = Stepper(
            self.executor,
            self.scheduler,
            terms,
            self.allowances,
            start_s=loop_time(),
            accepts=lambda _: True,
            adapter_slots=settings.adapters.slots if settings.adapters else 0,
            start_load=start_load,
        )
        self.steps, self._step_s = 0, step_s
        self._tasks = [
            asyncio.create_task(each) for each in (self.allowances.keep_filled(), self._run())
        ]

    def die(self):
        for task in self._tasks:
            task.cancel()
        self.host.end()

    async def _run(self):
        while True:
            await asyncio.sleep(self.stepper.start_s - loop_time())
            while not self.host.commands.empty():
                self.host.commands.get()(self.stepper)
            self.stepper.run_step()
            self.steps += 1
            await asyncio.sleep(self._step_s(self.steps, self.executor.take_worked_s()))
            self.host.publish(self.stepper.end_step(loop_time()))


class Link:
    """Each delay is a function of the message. Messages keep their order."""

    def __init__(self, host, in_s=lambda _: 0.001, out_s=lambda _: 0.001):
        self._host, self._in_s, self._out_s = host, in_s, out_s
        self._inputs = asyncio.Queue()
        self._carrying = asyncio.create_task(self._carry_inputs())

    def post(self, message):
        self._inputs.put_nowait((loop_time() + self._in_s(message), decode(encode(message))))

    async def call(self, opening):
        async def send():
            async for report in self._host.serve(opening.feed):
                reports.put_nowait((loop_time() + self._out_s(report), decode(encode(report))))
            reports.put_nowait((loop_time(), None))

        reports = asyncio.Queue()
        sending = asyncio.create_task(send())
        try:
            while report := await self._next(reports):
                yield report
        finally:
            sending.cancel()

    async def _carry_inputs(self):
        while True:
            self._host.receive(await self._next(self._inputs))

    async def _next(self, queue):
        at_s, message = await queue.get()
        await asyncio.sleep(at_s - loop_time())
        return message


class Pool:
    """One ingress and its replicas. Make it on the loop, and await `ready`."""

    def __init__(
        self, pool, tenants, replicas=({},), links=None, buy=None, costs=COSTS, **sections
    ):
        pool = {"front_ms": 30} | pool
        config = Config.model_validate(make_config(pool, tenants, **sections))
        settings = engine_settings(config.pools["shared"], "model")
        self.terms = ClockTerms.of(
            config.reservations("shared"),
            costs,
            settings,
            context_tokens=4096,
            is_invariant=True,
            on_gpu=True,
        )
        plan = make_plan(pool, tenants, **sections)
        plan.pools["shared"] = replace(plan.pools["shared"], clock=self.terms)
        self.bucket = Bucket()
        buy = buy or self.bucket.buy
        self.replicas = {
            str(n): Replica(self.terms, settings, buy, **each) for n, each in enumerate(replicas)
        }
        self.listed = self.clocked = list(self.replicas)
        self._links, self._allowances = links or {}, Allowances(buy)
        self.fed = FedReplicas(self)
        self.front = Front(plan, PoolClient(self.fed))
        self.fed.clock = self.front.path.pools.clocks["shared"]

    def link(self, name):
        return Link(self.replicas[name].host, **self._links)

    async def ready(self):
        self._filling = asyncio.create_task(self._allowances.keep_filled())
        self.fed.open_feeds(LEDGER, self._allowances)
        await asyncio.sleep(READY_S - loop_time())
        return self

    async def call_at(self, at_s, max_tokens, **fields):
        await asyncio.sleep(READY_S + at_s - loop_time())
        return await self.front.call(max_tokens, **fields)
