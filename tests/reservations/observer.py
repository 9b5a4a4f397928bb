"""Plays some calls on a pool, and collects all that those outside a reserved party can get."""

import asyncio
import hashlib
import random
from collections import Counter
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

from sordino.app.serving.context import RequestContext
from sordino.metering.log.export import export
from sordino.metering.log.keyring import Keyring
from sordino.metering.log.retention import Retention
from sordino.metering.log.signed_log import Log
from sordino.metering.stall_ledger import bucket_key
from tests.app.front import LOG_KEY, at_once
from tests.reservations.replica import loop_time
from tests.reservations.store import EPOCH_S, SCRIPTS_CLOCK, Store
from tests.reservations.world import Pool, matching
from tests.virtual_clock import run

TIERS = ["priority", "default", "flex"]
ROOMY = {"budget": {"bits": 10**5, "concurrent": 32}, "tiers": TIERS}
OBSERVERS = {
    "a": ROOMY | {"adapters": {"own": {"path": "quick"}}},
    "b": ROOMY | {"budget": {"bits": 10**5, "queries": 5}},  # so that it is refused in the end
    "clinic": ROOMY | {"reserved_share": 0.1, "adapters": {"own": {"path": "quick"}}},
}
ADAPTERS = {"quick": "quick", "slow": "400ms", "slower": "900ms"}  # more than its one slot
MEMBER = ROOMY | {"adapters": {name: {"path": path} for name, path in ADAPTERS.items()}}
ENGINE = {"kv_cache_tokens": 4096, "max_rows": 20, "max_step_tokens": 128}
STORY = "The ferry leaves at nine and returns at five. " * 20


@dataclass(frozen=True)
class Scene:
    pool: dict
    party: dict  # the tenants whose calls are the secret
    calls: list  # everyone else's, as the arguments of `Pool.call_at`
    ends_s: float
    more: dict = field(default_factory=dict)  # for `Pool`


@dataclass(frozen=True)
class Played:
    seen: dict  # by kind
    own: list  # the party's transcripts
    world: Pool


def call(at_s, tenant, prompt_tokens, max_tokens, **fields):
    prompt = (fields.pop("opening", "") + STORY)[:prompt_tokens]
    return {"at_s": at_s, "tenant": tenant, "prompt": prompt, "max_tokens": max_tokens} | fields


def varied_calls():
    """Everyone else's: cache hits, grammars, adapters, tiers, cancellations and refusals."""
    kinds = [
        {},
        matching("[a-f]{40}"),
        {"service_tier": "priority"},
        {"leaves_after_s": 0.61},
        {"logprobs": 2, "frequency_penalty": 1},
        {"service_tier": "flex", "leaves_after_s": 1.93},
    ]
    calls = [
        call(0.05 + 0.1037 * n, "ab"[n % 2], 60 + 9 * n, 8 + n, ingress=n // 2, **kinds[n // 2 % 6])
        for n in range(14)
    ]
    return [
        *calls,
        call(0.4113, "a", 50, 9, model="own"),
        call(0.1711, "clinic", 30, 4, **matching("[a-f]{40}")),
        call(0.6131, "clinic", 20, 3, model="own", ingress=1),
        call(1.1317, "clinic", 40, 30, leaves_after_s=1.5),
        call(1.9113, "a", 10, 10**6),
    ]


def secret_calls(kind, tenants, seed=0):
    """What the party sends. Each kind has a random part, and the last has all of them."""
    rng = random.Random(seed)

    def some(count, prompt_tokens, max_tokens, choices):
        return [
            call(
                1.5 * rng.random(),
                rng.choice(list(tenants)),
                rng.randint(*prompt_tokens),
                rng.randint(*max_tokens),
                ingress=n,
                opening=rng.choice(["", str(n)]),
                leaves_after_s=rng.choice([2, 2, rng.random()]),
                **rng.choice(choices),
            )
            for n in range(count)
        ]

    slow_masks = [matching("[a-f]{40}"), matching("[a-f]{40}|150ms")]
    kinds = {
        "many": some(24, (1, 30), (1, 20), [{"service_tier": each} for each in TIERS]),
        "long": some(5, (400, 780), (5, 20), [{}, {"logprobs": 5}]),  # each all but fills its slice
        "jobs": some(10, (5, 20), (2, 9), slow_masks + [{"model": each} for each in ADAPTERS]),
    }
    return kinds.get(kind) or [each for calls in kinds.values() for each in calls[::2]]


class _VirtualDate(datetime):
    @classmethod
    def now(cls, _zone):
        return datetime.fromtimestamp(EPOCH_S + loop_time(), UTC)


def _make_repeatable(monkeypatch):
    """Take the chance out of ids, and the machine out of dates and threads."""

    def context(caller, headers, *more):
        ctx = RequestContext(caller, headers, *more)
        calls[key := headers["authorization"]] += 1
        digest = hashlib.sha256(f"{key} {calls[key]}".encode()).hexdigest()
        ctx.request_id = ctx.facts["request_id"] = digest[:32]
        return ctx

    calls = Counter()
    monkeypatch.setattr("sordino.app.serving.intake.RequestContext", context)
    monkeypatch.setattr("sordino.app.serving.context.datetime", _VirtualDate)
    monkeypatch.setattr("sordino.metering.log.export.datetime", _VirtualDate)
    monkeypatch.setattr("sordino.app.inputs.tenant_executor.TenantExecutor.run", at_once)


def play(scene, secret, redis_url, monkeypatch):
    """Run a scene, in which the party makes the `secret` calls."""

    async def playing():
        pool = {"engine": ENGINE, "adapters": {"slots": 5}} | scene.pool
        tenants = OBSERVERS | scene.party
        if pool["pace"] != "none":  # an unpaced pool has no room for one that is not reserved
            tenants["b"] = tenants["b"] | {"sensitive": True}
        world = await Pool(pool, tenants, store=store, **scene.more).ready()
        calls = [
            asyncio.create_task(world.call_at(**{"leaves_after_s": scene.ends_s - 1} | each))
            for each in scene.calls + secret
        ]
        seen = await _watch(world, scene.ends_s)
        transcripts = await asyncio.gather(*calls)
        seen["calls"] = transcripts[: len(scene.calls)]
        return Played(seen | await _records(world), transcripts[len(scene.calls) :], world)

    _make_repeatable(monkeypatch)
    store = Store(redis_url)
    with store.redis:
        return run(playing())


async def _watch(world, ends_s):
    """Poll whatever can be polled while the calls run."""

    async def reports(tenant):
        found = []
        for second in range(int(ends_s)):
            await world.until(second + 0.5171)
            found += [await world.front.report(kind, tenant) for kind in ("budget", "isolation")]
        return found

    seen = {"autoscaler": [], "traffic": [], "loads": []}
    polls = asyncio.gather(reports("a"), reports("clinic"))
    for poll in range(int(ends_s / 0.0531)):
        await world.until(0.0531 * poll + 0.0007)
        for replica in world.replicas.values():
            status = replica.host.status
            seen["autoscaler"].append(
                (replace(status, slices={}), status.slices.get("tenant:clinic"))
            )
        for ingress in world.ingresses:
            seen["traffic"].append(ingress.front.path.traffic())
            seen["loads"].append((ingress.fed.loads, dict(ingress.client.spillway.busy_s)))
    await world.until(ends_s)
    seen["levels"] = [world.ingresses[0].levels.at(tick / 10) for tick in range(int(10 * ends_s))]
    seen["stall bucket"] = world.store.redis.hgetall(bucket_key("shared"))
    return seen | {"reports": await polls}


async def _records(world):
    await asyncio.sleep(0.6)  # for the journals
    log, keys = Log(world.store.client(), SCRIPTS_CLOCK), Keyring(b"", (LOG_KEY,))
    await log.seal(LOG_KEY, Retention(10**9, 10**9))
    return {
        "exports": {name: [line async for line in export(log, keys, name)] for name in OBSERVERS},
        "usage": [await world.front.usage(name, period="hour") for name in OBSERVERS],
    }


def differences(one, other):
    """Name the kinds in which two runs differ. Values are compared, since reprs hide text."""
    return [kind for kind in one.seen if one.seen[kind] != other.seen[kind]]
