"""Three ways for one party to crowd an engine while keeping to its due times' rules."""

import asyncio

from sordino.app.inputs.prefixes import block_digests, cache_scope
from sordino.metering.budget import Amounts, Claim, History, Settlement
from sordino.metering.keyring import load_keyring
from sordino.metering.ledger import Ledger
from sordino.metering.store import connect
from tests.benchmarks.harness import Words

TRIALS = [f"trial-{n}" for n in range(8)]
TENANTS = {
    "evicted": {"guaranteed_cache_tokens": 4096},
    "streams": {},
    **{name: {"budget_group": "trials"} for name in TRIALS},
}
GROUPS = {"trials": {}}


async def repeat(make_call):
    while True:
        if (await make_call()).error:
            await asyncio.sleep(1)


def evicted_prompts(users, log):
    """Long prompts that the ledger expects to be cached, planted there in place of an eviction."""
    spec, pool = users.service.spec, users.service.policies[users.pool]
    tenant = spec.tenancy.tenants[f"{users.pool}-evicted"]
    scope = cache_scope(load_keyring(spec.config.secrets_path).cache + pool.id.encode(), tenant, "")

    async def plant_and_send():
        text, ids = Words().prompt(1500)
        blocks = tenant.seat.guaranteed_blocks
        digests = block_digests(scope, ids, blocks)
        ledger = Ledger(connect(users.service.redis_url))
        await ledger.admit(Claim(digests[-1], tenant.account, None, Amounts(), 30))
        await ledger.settle(Settlement(digests[-1], Amounts(), History(digests, blocks, 600)))
        await ledger._redis.aclose()
        call = await users.call("evicted", text, 4, log)
        assert call.usage.cached_tokens > 1400
        return call

    return [repeat(plant_and_send) for _ in range(2)]


def trial_accounts(users, log):
    return [repeat(lambda name=name: users.call(name, 1000, 4, log)) for name in TRIALS]


def many_streams(users, log):
    return [repeat(lambda: users.call("streams", 16, 256, log)) for _ in range(64)]


FLOODS = {"evicted": evicted_prompts, "trials": trial_accounts, "streams": many_streams}
