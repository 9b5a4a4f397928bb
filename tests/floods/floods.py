"""What an account with the default budget can do to hold up the others. Each goes on for ever.

Sizes follow the setting's context and its typical chat, so that a flood suits any engine.
"""

import asyncio
import contextlib
import itertools
import random
import statistics
from functools import partial

from sordino.app.config.schema import TenantBudget

SLOTS = TenantBudget().concurrent
WAIT_S = 190  # longer than a party's past work is remembered
_RETRY_S = 2


def _long_prompt_tokens(account):
    """Four times a typical chat's."""
    return 4 * round(statistics.fmean(each.prompt_tokens for each in account.setting.chats))


def _long_answer_tokens(account):
    return 5 * round(statistics.fmean(each.output_tokens for each in account.setting.chats))


async def _keep_calling(call, slots=SLOTS):
    async def one_slot():
        while True:
            if not await call():
                await asyncio.sleep(_RETRY_S)

    await asyncio.gather(*(one_slot() for _ in range(slots)))


async def whole_cache(account, number, **fields):
    """One request at a time, as long as the context allows."""
    tokens = account.setting.context_tokens - 168
    await _keep_calling(lambda: account.call(account.prompt(tokens), 160, **fields), slots=1)


async def quarter_cache(account, number):
    """One request at a time that holds a quarter of the cache while it writes a long answer."""
    setting, answer = account.setting, _long_answer_tokens(account)
    tokens = min(setting.sheet.engine.kv_cache_tokens // 4, setting.context_tokens) - answer
    await _keep_calling(partial(account.call, account.prompt(tokens), answer), slots=1)


async def long_context(account, number, part_of_cache=1 / 6, answer_tokens=None):
    """One long prompt, a wait, and then every slot streams on that prompt from the cache."""
    tokens = int(part_of_cache * account.setting.sheet.engine.kv_cache_tokens)
    prompt = account.prompt(min(tokens, 30_000))
    await account.call(prompt, 1)
    await asyncio.sleep(WAIT_S)
    await _keep_calling(
        partial(account.call, prompt, answer_tokens or _long_answer_tokens(account))
    )


async def evicted(account, number):
    """Long prompts in turn, which the front takes to be cached, and which evict each other."""
    cache_tokens = account.setting.sheet.engine.kv_cache_tokens
    tokens = min(cache_tokens // 12, 16_000)
    turns = itertools.cycle([account.prompt(tokens) for _ in range(4)])
    await _keep_calling(lambda: account.call(next(turns), 1), slots=1)


async def prompts(account, number, **fields):
    tokens = _long_prompt_tokens(account)
    await _keep_calling(lambda: account.call(account.prompt(tokens), 16, **fields))


async def streams(account, number, **fields):
    answer = _long_answer_tokens(account)
    await _keep_calling(lambda: account.call(account.prompt(64), answer, **fields))


async def prompts_and_streams(account, number, slots=SLOTS, **fields):
    tokens, answer = _long_prompt_tokens(account), _long_answer_tokens(account)
    await _keep_calling(lambda: account.call(account.prompt(tokens), answer, **fields), slots)


async def both_tiers(account, number):
    """Flex has slots of its own, and may ask for a level too."""
    await asyncio.gather(
        prompts_and_streams(account, number),
        prompts_and_streams(account, number, service_tier="flex"),
    )


async def bursts(account, number, period_s=60, apart_s=0):
    """Every slot at once, and then silence. The level is slow to come down."""
    await asyncio.sleep(number * apart_s)
    tokens = _long_prompt_tokens(account)
    while True:
        calls = (account.call(account.prompt(tokens), 16) for _ in range(SLOTS))
        await asyncio.gather(asyncio.sleep(period_s), *calls)


async def cancelled(account, number):
    """Long prompts that are given up after a second, before they can slip and cost bits."""

    async def call():
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1):
                return await account.call(account.prompt(4 * _long_prompt_tokens(account)), 1)
        return True

    await _keep_calling(call, slots=4)


async def chats(account, number, times):
    """Requests like the honest ones, at `times` an honest tenant's rate."""
    trace, draw = account.setting.chats, random.Random(number)
    per_s = times * len(trace) / trace[-1].at_s / len({each.tenant for each in trace})
    async with asyncio.TaskGroup() as calls:
        while True:
            await asyncio.sleep(draw.expovariate(per_s))
            calls.create_task(account.chat(draw.choice(trace)))


async def decoys(account, number):
    """Half the accounts flood, and half look like very light tenants."""
    if number % 2 == 0:
        await prompts_and_streams(account, number)
    while True:
        await asyncio.gather(asyncio.sleep(1), account.call(account.prompt(8), 1))


FLOODS = {
    "whole cache": whole_cache,
    "quarter cache": quarter_cache,
    "long context": long_context,
    "evicted": evicted,
    "prompts": prompts,
    "streams": streams,
    "prompts and streams": prompts_and_streams,
    "two slots": partial(prompts_and_streams, slots=2),
    "both tiers": both_tiers,
    "bursts together": bursts,
    "bursts in turn": partial(bursts, period_s=120, apart_s=30),
    "cancelled": cancelled,
    "decoys": decoys,
    "chats x1": partial(chats, times=1),
    "chats x1.5": partial(chats, times=1.5),
    "chats x2": partial(chats, times=2),
    "chats x4": partial(chats, times=4),
}
