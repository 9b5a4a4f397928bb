"""A pool with reservations on the virtual clock.

The request path, the feeds, the links' encoding, the schedulers and the model clock are real. With
a `Store`, so are the budgets, the stall bucket, the levels and the log.
"""

import asyncio
from collections import Counter
from dataclasses import replace
from functools import partial

from sordino.app.config.schema import Config
from sordino.app.hosting.levels import LevelFeed
from sordino.app.hosting.startup_checks import engine_settings
from sordino.app.inputs.structured_output import StructuredOutput
from sordino.app.serving.tasks import repeating
from sordino.metering.bound.look import MICROBITS_PER_BIT
from sordino.metering.bound.reserved.allowances import Allowances
from sordino.metering.ledger import Ledger
from sordino.metering.levels.board import LevelBoard
from sordino.metering.log.signed_log import Log
from sordino.metering.presence import flag_board
from sordino.metering.stall_ledger import StallLedger
from sordino.replicas.pool.client import PoolClient
from sordino.replicas.protocol.adapters import AdapterLimits
from sordino.replicas.reservations.replicas import FedReplicas
from sordino.replicas.reservations.terms import ClockTerms
from sordino.replicas.scheduler.costs import StepCosts
from tests.app.front import ByteEncoder, Front, make_config, make_plan
from tests.reservations.replica import Link, Replica, loop_time
from tests.reservations.store import EPOCH_S, SCRIPTS_CLOCK

COSTS = StepCosts(step_s=0.02, token_s=5e-4, sample_s=2e-4, key_s=1e-6, pair_s=1e-7)
READY_S = 1  # by when every purse has been filled, and every feed is open
UNPACED = {"pace": "none"}
PACED = {"pace": {"first_ms": 1000, "prompt_token_ms": 2, "token_ms": 100}}


def matching(pattern):
    """Return the fields of a request that has a grammar."""
    return {"structured_outputs": {"regex": pattern}}


class _Encoder(ByteEncoder):
    async def structure(self, request, *_):
        return StructuredOutput(grammar=f"start: /{request.text_constraint.regex}/")


class EndlessLedger:
    """Stands for a `StallLedger` whose bucket sells whatever is asked."""

    offset_s = 0.0

    def __init__(self, sold=None):
        self.allowances, self._sold = Allowances(self._buy), Counter() if sold is None else sold

    async def set_clock(self):
        pass

    async def keep_up(self):
        await self.allowances.keep_filled(loop_time)

    async def _buy(self, purchase):
        self._sold[purchase.party, purchase.kind] += purchase.microbits
        return purchase.microbits


class Ingress:
    """Does what hosting/feeds.py and an ingress's chores do."""

    def __init__(self, pool, number):
        self.fed = FedReplicas(pool)
        self.client, self.ledger = PoolClient(self.fed), pool.new_ledger()
        self.ledger.size_microbits = int(pool.policy.config.all_stall_bits * MICROBITS_PER_BIT)
        self._policy, self._tasks, self._redis, meter = pool.policy, [], None, {}
        if pool.store:  # each is at another distance, so that no two ask at one instant
            self._redis = pool.store.client(delay_s=0.0003 * (1 + number))
            meter = {"ledger_class": lambda _: Ledger(self._redis, SCRIPTS_CLOCK)}
        self.front = Front(pool.plan, self.client, encoder=_Encoder(), **meter)
        self.fed.clock = self.front.path.pools.clocks["shared"]
        self.levels = self.front.path.pools.levels["shared"]

    async def start(self):
        await self.ledger.set_clock()
        self._tasks.append(asyncio.create_task(self.ledger.keep_up()))
        self.fed.open_feeds(self.ledger, self.ledger.allowances)
        if redis := self._redis:
            self.front.path.ledger.offset_s += EPOCH_S
            feed = LevelFeed(LevelBoard(redis, SCRIPTS_CLOCK), "shared", self.levels)
            tick = partial(feed.tick, self._policy, self.client.spillway, self.fed)
            log = Log(redis, SCRIPTS_CLOCK)
            flush = partial(self.front.recorder.journal.flush, log, flag_board(redis))
            self._tasks += [repeating(0, tick), repeating(0.5, flush)]


class Pool:
    """Some ingresses and replicas. Make it on the loop, and await `ready`.

    `replicas` has the arguments of each `Replica`, and `links` those of every `Link`.
    """

    def __init__(
        self,
        pool,
        tenants,
        *,
        replicas=({},),
        links=None,
        ingresses=1,
        store=None,
        costs=COSTS,
        context_tokens=4096,
        model_dir="model",
        **sections,
    ):
        pool = {"front_ms": 30, "replicas": {"min": len(replicas)}} | pool
        config = Config.model_validate(make_config(pool, tenants, **sections))
        self.settings = _settings_of(config, model_dir)
        self.terms = ClockTerms.of(
            config.reservations("shared"),
            costs,
            self.settings,
            context_tokens=context_tokens,
            is_invariant=True,
            on_gpu=True,
        )
        self.plan = _with_distinct_adapters(make_plan(pool, tenants, **sections))
        self.policy = self.plan.pools["shared"] = replace(
            self.plan.pools["shared"], clock=self.terms, context_tokens=context_tokens
        )
        self.store, self.sold, self.replicas = store, Counter(), {}
        self._replicas, self._links = replicas, links or {}
        self.listed = self.clocked = [str(n) for n in range(len(replicas))]
        self.ingresses = [Ingress(self, n) for n in range(ingresses)]
        self.front, self.fed = self.ingresses[0].front, self.ingresses[0].fed

    def new_ledger(self):
        if self.store:
            return StallLedger(self.store.client(delay_s=0.0002), "shared", SCRIPTS_CLOCK)
        return EndlessLedger(self.sold)

    def link(self, name):
        return Link(self.replicas[name], **self._links)

    async def ready(self):
        for name, own in zip(self.listed, self._replicas, strict=True):
            await (ledger := self.new_ledger()).set_clock()
            self.replicas[name] = Replica(self.terms, self.settings, ledger, **own)
        for each in self.ingresses:
            await each.start()
        await self.until(0)
        return self

    async def until(self, at_s):
        await asyncio.sleep(READY_S + at_s - loop_time())

    async def call_at(self, at_s, max_tokens, *, ingress=0, leaves_after_s=1000, **fields):
        await self.until(at_s)
        front = self.ingresses[ingress % len(self.ingresses)].front
        return await front.call_and_leave(leaves_after_s, max_tokens, **{"seed": 1} | fields)


def _settings_of(config, model_dir):
    pool = config.pools["shared"]
    prefixes = tuple(tuple(text.encode()) for text in pool.public_prefixes)
    settings = replace(engine_settings(pool, model_dir), public_prefixes=prefixes)
    if adapters := config.adapter_terms.get("shared"):
        return replace(settings, adapters=AdapterLimits(adapters.slots, adapters.max_rank, ()))
    return settings


def _with_distinct_adapters(plan):
    """Give each adapter a digest, as reading its files would."""
    for name, tenant in plan.tenants.items():
        adapters = tuple(replace(each, digest=each.name) for each in tenant.adapters)
        plan.tenants[name] = replace(tenant, adapters=adapters)
    return plan
