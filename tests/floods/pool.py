"""One pool on the virtual clock: the real request path and level controller, and honest chats.

Every tenant has the default budget, one lane and no guaranteed cache, as those made at run time do.
"""

import asyncio
import itertools
import statistics
from dataclasses import asdict, dataclass, field, replace

import pytest

from sordino.app.inputs.tenant_executor import TenantExecutor
from sordino.app.planning.calibration import Target, choose_pace
from sordino.app.planning.levels import SimulatedLevels
from sordino.app.planning.simulation import POSTED_S
from sordino.app.planning.trace import CostSheet
from sordino.metering.bound.descent import TICK_S
from sordino.metering.levels.controller import Need
from tests.app.front import Front, at_once, make_plan
from tests.floods.replicas import BuiltinReplica
from tests.virtual_clock import now, run

ADAPT_BITS = 2048
START_S = 1000  # by when any replica has done its checks


@dataclass(frozen=True)
class Setting:
    sheet: CostSheet
    context_tokens: int
    chats: list  # of `Arrival`, from zero
    pace: str = "levels"  # or "fixed", or "none"
    replica: type = BuiltinReplica
    guaranteed_cache_tokens: int | None = 0  # for each honest tenant
    chats_from_s: float = 1
    floods_from_s: float = 20
    fullness: float = 0.5  # of the pool's bucket at the start

    @property
    def pool_config(self):
        engine = self.sheet.engine
        config = {"engine": engine.model_dump(exclude_unset=True), "front_ms": None, "pace": "none"}
        if self.pace == "none":
            return config
        adapts = self.pace == "levels"
        target = Target(adapts=adapts, step_tokens=engine.max_step_tokens)
        if engine.max_step_tokens > Target.step_tokens:  # a GPU's
            target = replace(target, concurrency=32, context_tokens=1024)
        pace = asdict(choose_pace(self.sheet.costs, target))
        return config | {"pace": pace, "adapt_bits": ADAPT_BITS * adapts}


@dataclass
class Outcome:
    """What came of one side's requests."""

    seconds: list = field(default_factory=list)  # of each that was served
    first_seconds: list = field(default_factory=list)
    errors: list = field(default_factory=list)  # the reason of each that was not
    slipped: int = 0
    levels: list = field(default_factory=list)  # at each arrival

    @property
    def median_s(self):
        return statistics.median(self.seconds)


class Account:
    """A tenant's client. Each prompt shares no block with another, unless it is sent again."""

    def __init__(self, front, name, outcome, setting):
        self.setting, self.outcome = setting, outcome
        self._front, self._name, self._numbers = front, name, itertools.count()

    def prompt(self, tokens):
        return f"{next(self._numbers)} ".ljust(tokens, ".")[:tokens]

    async def chat(self, like):
        """Asks for the default `max_tokens`, and gets an answer as long as that `Arrival`'s."""
        start = f"={like.output_tokens} {next(self._numbers)} "
        await self.call(start.ljust(like.prompt_tokens, "."), None)

    async def call(self, prompt, max_tokens, **fields):
        """Returns whether it was served."""
        outcome, sent_s = self.outcome, now()
        outcome.levels.append(self._front.path.pools.levels["shared"].at(sent_s) or 0)
        seen = await self._front.call(max_tokens, self._name, prompt, **fields)
        if seen.error:
            outcome.errors.append(seen.error["reason"])
            return False
        outcome.seconds.append(seen.times[-1] - sent_s)
        outcome.first_seconds.append(seen.times[0] - sent_s)
        outcome.slipped += bool(seen.usage.slips)
        return True


def play(setting, flood=None, accounts=0):
    """Plays the chats beside `flood(account, its number)`. Returns each side's outcome."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TenantExecutor, "run", at_once)  # the clock would not wait for a thread
        return run(_play(setting, flood, accounts))


async def _play(setting, flood, accounts):
    honest_names = sorted({each.tenant for each in setting.chats})
    trial_names = [f"trial-{n}" for n in range(accounts)]
    tenants = {name: {"guaranteed_cache_tokens": 0} for name in trial_names}
    for name in honest_names:
        tenants[name] = {"guaranteed_cache_tokens": setting.guaranteed_cache_tokens}
    plan = make_plan(setting.pool_config, tenants)
    plan.pools["shared"] = replace(plan.pools["shared"], context_tokens=setting.context_tokens)
    front = Front(plan, replica := setting.replica(setting.sheet))
    await replica.start()
    await asyncio.sleep(START_S - now())
    honest, trials = Outcome(), Outcome()
    clients = {name: Account(front, name, honest, setting) for name in honest_names}

    async def later(number, name):
        await asyncio.sleep(setting.floods_from_s)
        await flood(Account(front, name, trials, setting), number)

    beside = [asyncio.create_task(later(*each)) for each in enumerate(trial_names)]
    if setting.pace == "levels":
        history = front.path.pools.levels["shared"]
        beside.append(asyncio.create_task(steer(history, replica, setting.fullness)))
    async with asyncio.TaskGroup() as chats:
        for each in setting.chats:
            await asyncio.sleep(START_S + setting.chats_from_s + each.at_s - now())
            chats.create_task(clients[each.tenant].chat(each))
    for task in beside:
        if task.done():
            task.result()
        task.cancel()
    await asyncio.gather(*beside, return_exceptions=True)
    await front.path.ledger.finish()
    return honest, trials


async def steer(history, replica, fullness=0.5):
    """Does the work of an ingress's feed of levels."""
    levels, need = SimulatedLevels(ADAPT_BITS, history, fullness), Need()
    for tick in itertools.count(round(now() / TICK_S)):
        change = levels.tick(tick, need)
        await asyncio.sleep((tick + 1) * TICK_S - POSTED_S - now())
        need = Need.of([replica.load()])
        if change:
            replica.follow(change)
        await asyncio.sleep(POSTED_S)
