"""A budget group's answers tell of its other members, so each is a priced look."""

import math
from dataclasses import replace

import pytest

from sordino.metering.bound.budget import NO_LIMIT, Account, Admission, Amounts, Settlement
from sordino.metering.bound.look import GROUP_LOOK
from sordino.metering.ledger import Ledger
from sordino.metering.store import connect
from tests.metering.test_ledger import claim, wait
from tests.metering.test_ledger_against_model import TEST_CLOCK

FOR_EVER_S = 10**9
SENDER, RECEIVER = (Account(n, Amounts(99, 10**6, 200 * 10**6), FOR_EVER_S) for n in "ab")


@pytest.fixture
async def redis(redis_url):
    async with connect(redis_url) as redis:
        yield redis


async def fresh_ledger(redis):
    await redis.flushall()
    await wait(redis, 0)
    return Ledger(redis, TEST_CLOCK)


async def bits_spent(ledger):
    return (RECEIVER.limits.microbits - (await ledger.remaining(RECEIVER)).microbits) / 1e6


async def received(redis, number, size, priced, by="tokens", is_extended=False):
    """The sender holds `number` of the group's `size`, and the receiver searches for the rest."""
    ledger = await fresh_ledger(redis)
    group = Account("g", replace(Amounts(*[NO_LIMIT] * 3), **{by: size}), FOR_EVER_S)
    await ledger.admit(claim(SENDER, group, Amounts(**{by: number}), lease_s=FOR_EVER_S))
    fits, too_much = 0, size + 1
    while too_much - fits > 1:
        amount = (fits + too_much) // 2
        wanted = Amounts(1, **{by: amount})
        hold = Amounts() if is_extended else wanted
        ask = replace(claim(RECEIVER, group, hold), prices_group=priced)
        has_room = isinstance(await ledger.admit(ask), Admission)
        if is_extended:
            held = (await ledger.extend(ask.request_id, wanted)).held
            has_room = held == wanted
            assert has_room or held == Amounts(1)  # a part would show the group's balance
        await ledger.settle(Settlement(ask.request_id, Amounts()))
        fits, too_much = (amount, too_much) if has_room else (fits, amount)
        await wait(redis, 60)
    return size - fits, await bits_spent(ledger)


def test_the_prices_of_a_groups_five_answers_satisfy_krafts_inequality():
    room, refusal = GROUP_LOOK.prices["room"] / 1e6, GROUP_LOOK.prices["slots"] / 1e6
    assert 0.999999 < 2**-room + 4 * 2**-refusal <= 1


@pytest.mark.parametrize(
    ("by", "is_extended"), [("tokens", False), ("tokens", True), ("microbits", True)]
)
@pytest.mark.parametrize("priced", [True, False])
async def test_a_member_pays_for_whatever_it_learns_from_its_groups_answers(
    redis, by, is_extended, priced
):
    runs = [await received(redis, number, 31, priced, by, is_extended) for number in range(32)]
    assert [number for number, _ in runs] == list(range(32))
    kraft_sum = sum(2**-bits for _, bits in runs)
    assert kraft_sum <= 1 if priced else kraft_sum == 32


async def test_passing_1337_costs_more_bits_than_it_holds(redis):
    number, bits = await received(redis, 1337, 4095, priced=True)
    assert (number, bits > math.log2(4096)) == (1337, True)


async def test_a_refusal_is_paid_once_and_stands_for_a_minute_whatever_the_others_do(redis):
    ledger, group = await fresh_ledger(redis), Account("g", Amounts(*[NO_LIMIT] * 3), 3600, slots=1)

    async def ask(hold=Amounts()):  # noqa: B008
        return await ledger.admit(replace(claim(RECEIVER, group, hold), prices_group=True))

    await ledger.admit(other := claim(SENDER, group))
    refusal = await ask()
    assert (refusal.resource, refusal.by_group, refusal.retry_after_s) == ("slots", True, 60)
    await ledger.settle(Settlement(other.request_id, Amounts()))
    await wait(redis, 59)
    assert [await ask() for _ in range(9)] == [refusal] * 9
    assert await bits_spent(ledger) == pytest.approx(12, abs=1e-4)
    assert await ledger.causes(RECEIVER.name) == {"group": GROUP_LOOK.prices["slots"]}
    await wait(redis, 1)
    assert isinstance(await ask(), Admission)


async def test_a_member_that_could_not_pay_for_a_refusal_never_hears_from_its_group(redis):
    ledger, poor = await fresh_ledger(redis), replace(RECEIVER, limits=Amounts(9, 9, 11 * 10**6))
    for slots in (0, 1):
        group = Account("g", Amounts(*[NO_LIMIT] * 3), 3600, slots)
        refusal = await ledger.admit(replace(claim(poor, group, Amounts(1)), prices_group=True))
        assert (refusal.resource, refusal.by_group) == ("bits", False)
