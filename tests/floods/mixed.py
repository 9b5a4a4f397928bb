"""A paced pool with paced trials and unpaced paying tenants, on the real request path."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import asdict, dataclass, replace

import pytest

from sordino.app.inputs.tenant_executor import TenantExecutor
from sordino.metering.bound.schedule import Pace
from sordino.replicas.scheduler.paced_share import pace_within
from tests.app.front import Front, at_once, make_plan
from tests.floods.pool import START_S, Account, Outcome, Setting, steer
from tests.virtual_clock import now, run

_PLENTY = {"queries": 10**6, "tokens": 10**9, "bits": 10**6, "concurrent": 1000}


@dataclass(frozen=True)
class MixedPool:
    """As many trials as paying tenants, so that paced work has half of the engine."""

    setting: Setting
    tenants: int = 4  # of each kind
    keeps_share: bool = True  # if not, the replica is not told of it, which is for controls

    @property
    def trials(self):
        return [f"trial-{n}" for n in range(self.tenants)]

    @property
    def payers(self):
        return [f"paid-{n}" for n in range(self.tenants)]

    def plan(self):
        config = self.setting.pool_config
        if self.setting.pace != "none":
            pace = pace_within(Pace(**config["pace"]), 0.5, adapts=self.setting.pace == "levels")
            config["pace"] = asdict(pace)
        trial = {"guaranteed_cache_tokens": 0}
        paid = trial | {"pace": "none", "budget": _PLENTY}
        plan = make_plan(
            config, dict.fromkeys(self.trials, trial) | dict.fromkeys(self.payers, paid)
        )
        pool = replace(plan.pools["shared"], context_tokens=self.setting.context_tokens)
        plan.pools["shared"] = pool if self.keeps_share else replace(pool, paced_share=1)
        return plan

    def play(self, measured, *, beside=None, flooders=()):
        """Return `measured(front)`, while each of `flooders` runs `beside(account, number)`."""

        async def playing():
            async with self._serving() as (front, tasks):
                for number, name in enumerate(flooders):
                    account = Account(front, name, Outcome(), self.setting)
                    tasks.append(asyncio.create_task(beside(account, number)))
                return await measured(front)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(TenantExecutor, "run", at_once)  # the clock would not wait for a thread
            return run(playing())

    @asynccontextmanager
    async def _serving(self):
        front = Front(self.plan(), replica := self.setting.replica(self.setting.sheet))
        await replica.start()
        await asyncio.sleep(START_S - now())
        tasks = []
        if self.setting.pace == "levels":
            tasks.append(asyncio.create_task(steer(front.path.pools.levels["shared"], replica)))
        yield front, tasks
        for task in tasks:
            if task.done():
                task.result()
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await front.path.ledger.finish()
