"""A look's prices, and the purse and its Lua twin that pay them."""

import json
from importlib.resources import files

import pytest
from redis import Redis, ResponseError

from sordino.metering.bound.ledger import look_for_lua
from sordino.metering.bound.look import Look, Purse, UncoveredError, microbits_for

BIT = 1_000_000
LOOK = Look({"cheap": BIT, "dear": 3 * BIT})


def test_a_look_cannot_be_made_with_prices_a_microbit_too_low():
    assert Look({"a": BIT, "b": 2 * BIT, "c": 2 * BIT}).dearest == 2 * BIT
    for prices in ({"a": BIT, "b": 2 * BIT, "c": 2 * BIT - 1}, {"a": 0, "b": 9 * BIT}):
        with pytest.raises(ValueError, match="Kraft"):
            Look(prices)


def test_a_looks_prices_cannot_change_once_it_is_made():
    look = Look(prices := {"a": BIT, "b": BIT})
    prices["a"] = 0
    assert look.prices["a"] == BIT
    with pytest.raises(TypeError):
        look.prices["a"] = 0
    with pytest.raises(AttributeError):
        look.prices = prices


def test_a_price_is_rounded_up():
    assert (microbits_for(1 / 4), microbits_for(1 / 3)) == (2 * BIT, 1_584_963)  # of 1,584,962.5


@pytest.mark.parametrize("outcome", LOOK.prices)
def test_a_purse_charges_the_price_of_what_it_finds(outcome):
    purse = Purse(3 * BIT)
    assert purse.take(LOOK, lambda: outcome) == outcome
    assert purse.spent_microbits == LOOK.prices[outcome]


def test_a_purse_does_not_look_unless_it_covers_the_dearest_outcome():
    purse = Purse(4 * BIT - 1)
    purse.take(LOOK, lambda: "cheap")
    with pytest.raises(UncoveredError):
        purse.take(LOOK, lambda: pytest.fail("it looked"))
    assert purse.spent_microbits == BIT


def test_an_outcome_with_no_price_is_never_returned():
    with pytest.raises(KeyError):
        Purse(9 * BIT).take(LOOK, lambda: "another")


@pytest.mark.parametrize("microbits", [-1, BIT + 1])
def test_an_extra_charge_is_no_refund_and_no_overdraft(microbits):
    purse = Purse(2 * BIT)
    purse.pay_extra(BIT)
    with pytest.raises(UncoveredError):
        purse.pay_extra(microbits)
    assert purse.spent_microbits == BIT


def take_in_lua(redis, left_microbits, outcome):
    script = (files("sordino.metering.bound") / "lua/looks.lua").read_text()
    script += """
        local purse = {left = tonumber(ARGV[2])}
        local function observe() redis.call('SET', 'looked', 1) return ARGV[3] end
        local outcome, price = take(purse, cjson.decode(ARGV[1]), observe)
        return {outcome, price, purse.left}"""
    return redis.eval(script, 0, json.dumps(look_for_lua(LOOK)), left_microbits, outcome)


def test_the_twin_in_lua_charges_alike_and_does_not_look_without_cover(redis_url):
    with Redis.from_url(redis_url, decode_responses=True) as redis:
        with pytest.raises(ResponseError, match="no cover"):
            take_in_lua(redis, 3 * BIT - 1, "cheap")
        assert not redis.exists("looked")
        for outcome, price in LOOK.prices.items():
            assert take_in_lua(redis, 3 * BIT, outcome) == [outcome, price, 3 * BIT - price]
        assert redis.exists("looked")
