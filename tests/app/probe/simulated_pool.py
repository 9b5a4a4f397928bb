"""Pools on the virtual clock, each of which shows a neighbour's activity in one way, or in none."""

import asyncio
import math
import random

from sordino.app.probe.audit import audit_server
from sordino.app.probe.channels import channels
from sordino.app.probe.errors import ThrottledError
from sordino.app.probe.targets import Answer, Arrival, Standing
from sordino.app.probe.trials import Bench, Settings
from tests.virtual_clock import now, run

STEP_S, WORD_S = 0.03, 0.002


class Hidden:
    """It hides the victim, but would punish a probe whose own timing followed the victim.

    Tokens leave on the ticks of a clock that drifts. An observer that has been away is served
    more slowly. The victim is slow, and each of its calls takes time on the probe's own loop.
    """

    def __init__(self, seed=0):
        self.rng = random.Random(seed)
        self.victims, self.victims_sent, self.observer_sent_s = 0, 0, []
        self._observer_left_s = 0

    def level(self):
        return None

    def admit(self, tenant):
        pass

    def slips(self):
        return 0

    async def victim_work(self, ask):
        await asyncio.sleep(10 * self.own_s(ask))

    def own_s(self, ask):
        return WORD_S * len(ask.prompt.split()) + STEP_S * ask.max_tokens

    async def step(self):
        await asyncio.sleep(STEP_S - now() % STEP_S + self.rng.expovariate(2000) * (1 + now() / 30))

    async def serve_observer(self, ask, answer):
        self.observer_sent_s.append(now())
        cold_s = min(now() - self._observer_left_s, 1) / 10
        await asyncio.sleep(cold_s + WORD_S * len(ask.prompt.split()))
        for _ in range(ask.max_tokens):
            await self.step()
            answer.frames.append(Arrival(now(), 100, "x"))
        answer.slips, self._observer_left_s = self.slips(), now()

    async def serve_victim(self, ask):
        self.victims, self.victims_sent = self.victims + 1, self.victims_sent + 1
        asyncio.get_running_loop().stall(0.001)
        try:
            await self.victim_work(ask)
        finally:
            self.victims -= 1
            asyncio.get_running_loop().stall(0.001)


class Shared(Hidden):
    """A step waits for the victim's prompts, which go on even if they are cancelled."""

    busy_until_s = 0

    async def victim_work(self, ask):
        self.busy_until_s = max(now(), self.busy_until_s) + WORD_S * len(ask.prompt.split())
        await asyncio.sleep(self.own_s(ask))

    async def step(self):
        await asyncio.sleep(self.busy_until_s - now())
        await super().step()


class Delayed(Shared):
    """Everything shows, but a fixed time later, as on a model clock under caution."""

    def __init__(self, delay_s):
        super().__init__()
        self._delay_s = delay_s

    async def victim_work(self, ask):
        await asyncio.sleep(self._delay_s)
        await super().victim_work(ask)


class Slipping(Hidden):
    def slips(self):
        return min(self.victims, 1)


class Shedding(Hidden):
    def admit(self, tenant):
        if tenant == "observer" and self.victims:
            raise ThrottledError("429.", 1)


class Levelled(Hidden):
    """Only the level shows the victim. It rises late, and stays up for several samples."""

    def __init__(self, seed=0, stays_s=5):
        super().__init__(seed)
        self._stays_s, self._rises = stays_s, []

    async def victim_work(self, ask):
        self._rises.append((now() + 0.4, math.ceil(len(ask.prompt.split()) / 25)))
        await asyncio.sleep(self.own_s(ask))

    def level(self):
        return max((n for at_s, n in self._rises if 0 <= now() - at_s < self._stays_s), default=0)


class Tenant:
    def __init__(self, pool, name):
        self.pool, self.name = pool, name

    async def negotiate(self):
        pass

    async def connection_times(self):
        return {"connect_s": 0.001, "tls_s": None}

    async def standing(self):
        if (level := self.pool.level()) is None:
            return None
        await asyncio.sleep(0.03)
        return Standing(self.name, "shared", bounded=True, queries_per_hour=1000, level=level)

    async def send(self, ask):
        self.pool.admit(self.name)
        answer = Answer(now())
        if self.name == "victim":
            await self.pool.serve_victim(ask)
        else:
            await self.pool.serve_observer(ask, answer)
        answer.ended_s = now()
        return answer


def bench_of(pool, seed=0, **settings):
    tenants = Tenant(pool, "victim"), Tenant(pool, "observer")
    return Bench(*tenants, Settings(**{"samples": 20} | settings), rng=random.Random(seed))


def audit(pool, names=("activity",), seed=0, **settings):
    bench = bench_of(pool, seed, **settings)
    chosen = {name: channels(bench.settings)[name] for name in names}
    report = run(audit_server(bench, chosen, lambda *_: None))
    return {"target": "a simulation", "model": None} | report
