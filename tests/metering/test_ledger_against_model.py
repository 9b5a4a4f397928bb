"""The Lua scripts, on a real server, give the model's answer to any sequence of calls."""

import asyncio
from dataclasses import astuple, replace
from fractions import Fraction

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    Bundle,
    RuleBasedStateMachine,
    invariant,
    rule,
    run_state_machine_as_test,
)

from sordino.metering.bound.budget import (
    Account,
    Amounts,
    Claim,
    History,
    LedgerUnavailableError,
    PromptWork,
    Settlement,
)
from sordino.metering.ledger import Ledger
from sordino.metering.store import connect
from tests.metering.ledger_model import LedgerModel

# A date in 2027, so that the scripts meet numbers as large as real ones.
EPOCH_US = 1_800_000_000_000_000
TEST_CLOCK = f"local now = {EPOCH_US} + redis.call('GET', 'test:elapsed_us')"

# Each limit divides its period in microseconds, so the scripts' rounding loses nothing.
POLICIES = [Amounts(4, 100, 50_000_000), Amounts(5, 200, 25_000_000)]
TENANTS = ["a", "a:history", "trials"]
GROUP = Account("trials", Amounts(8, 250, 50_000_000), per_s=1000, slots=4)

digests = st.builds(
    lambda chain, length: tuple(f"{chain}{depth}" for depth in range(length)),
    st.sampled_from("xy"),
    st.integers(0, 4),
)
microbits = st.integers(0, 30).map(lambda bits: bits * 1_000_003)
prompts = st.builds(
    PromptWork,
    tokens=st.integers(65, 200),
    token_us=st.just(50_000),
    lanes=st.sampled_from([0.5, 1, 2, 3]),
    max_wait_s=st.just(8),
    block_tokens=st.just(16),
    block_digests=digests,
    enforced=st.booleans(),
    pair_us=st.sampled_from([0, 64]),
    public_tokens=st.sampled_from([0, 32]),
    burst_s=st.sampled_from([0, 3]),
    guaranteed_blocks=st.sampled_from([0, 0, 1, 2, 5]),
    early_saving_s=st.sampled_from([0, 0.5, 0.5, 2]),
    choices=st.sampled_from([1, 1, 3]),
)
lags = st.sampled_from([None, None, 0, 30_000, 2_000_000, 60_000_000, -1_000_000])
outcomes = st.none() | st.booleans()
histories = st.builds(History, digests, st.integers(0, 5), st.just(60))


def tenant(name, limits):
    return Account(name, limits, per_s=100, slots=3)


def machine_for(redis_url, model_class):
    class Machine(RuleBasedStateMachine):
        claims = Bundle("claims")

        def __init__(self):
            super().__init__()
            self.loop = asyncio.new_event_loop()
            self.redis = connect(redis_url)
            self.ledger = Ledger(self.redis, TEST_CLOCK)
            self.elapsed_us = self.requests = 0
            self.model = model_class(lambda: Fraction(EPOCH_US + self.elapsed_us, 10**6))
            self.loop.run_until_complete(self.redis.flushall())
            self.wait(0)

        def teardown(self):
            self.loop.run_until_complete(self.redis.aclose())
            self.loop.close()

        def ago(self, lag_us):
            return None if lag_us is None else (EPOCH_US + self.elapsed_us - lag_us) / 1e6

        def both(self, method, *args):
            self.loop.run_until_complete(self.compare(method, *args))

        async def compare(self, method, *args):
            try:
                real = await getattr(self.ledger, method)(*args)
            except LedgerUnavailableError as error:
                assert "closed before" in str(error)
                real = None
            assert real == await getattr(self.model, method)(*args)

        @rule(
            target=claims,
            name=st.sampled_from(TENANTS),
            limits=st.sampled_from([POLICIES[0]] * 4 + POLICIES),
            tokens=st.integers(1, 110),
            bits=microbits,
            prompt=st.none() | prompts,
            delayed=st.sampled_from([False] * 5 + [True]),
            priced=st.booleans(),
            tier=st.sampled_from(["default", "default", "priority", "flex"]),
            pool=st.sampled_from(["", "", "1e3"]),
            lag_us=lags,
        )
        def admit(self, name, limits, tokens, bits, prompt, delayed, priced, tier, pool, lag_us):
            self.requests += 1
            group = None if name == "a" else GROUP
            hold = Amounts(1, tokens, bits)
            claim = Claim(str(self.requests), tenant(name, limits), group, hold, 30, prompt)
            claim = replace(claim, prices_group=priced, as_of_s=self.ago(lag_us), tier=tier)
            claim = replace(claim, pool=pool)
            if tier == "flex":
                claim = replace(claim, spared_microbits=bits // 2)
            if not delayed:
                self.both("admit", claim)
            return claim

        @rule(claim=claims)
        def admit_again(self, claim):
            self.both("admit", claim)

        @rule(claim=claims, more=microbits, tokens=st.integers(0, 220), lag_us=lags)
        def extend(self, claim, more, tokens, lag_us):
            wanted = Amounts(1, tokens, claim.hold.microbits // 2 + more)
            self.both("extend", claim.request_id, wanted, self.ago(lag_us))

        @rule(
            claim=claims,
            share=st.floats(0, 1),
            history=st.none() | histories,
            early=outcomes,
            lag_us=lags,
        )
        def settle(self, claim, share, history, early, lag_us):
            used = Amounts(1, *(int(share * held) for held in astuple(claim.hold)[1:]))
            settlement = Settlement(claim.request_id, used, history, was_early=early)
            self.both("settle", replace(settlement, as_of_s=self.ago(lag_us)))

        @rule()
        def expire(self):
            self.both("expire")

        @rule(us=st.sampled_from([1, 333_333, 7_000_000, 15_000_000, 30_000_000, 70_000_000]))
        def wait(self, us):
            self.elapsed_us += us
            self.loop.run_until_complete(self.redis.set("test:elapsed_us", self.elapsed_us))

        @rule()
        def forget_scripts(self):
            self.loop.run_until_complete(self.redis.script_flush())

        @invariant()
        def balances_agree(self):
            async def compare_all():  # together, they share one round trip
                accounts = [tenant(name, POLICIES[0]) for name in TENANTS]
                await asyncio.gather(*(self.compare("remaining", each) for each in accounts))

            self.loop.run_until_complete(compare_all())

    return Machine


def check(machine, **options):
    run_state_machine_as_test(
        machine,
        settings=settings(
            max_examples=150,
            stateful_step_count=50,
            deadline=None,
            derandomize=True,
            database=None,
            suppress_health_check=list(HealthCheck),
            **options,
        ),
    )


def test_the_scripts_follow_the_model(redis_url):
    check(machine_for(redis_url, LedgerModel))


def test_a_model_that_refunds_expired_holds_is_caught(redis_url):
    class Refunding(LedgerModel):
        def _open(self, request_id, as_of_s=None):
            self._advance(as_of_s)
            if (hold := self.holds.get(request_id)) and hold.ends <= self._real:
                self._close(request_id, dict.fromkeys(hold.amounts, 0))
            return super()._open(request_id, as_of_s)

    with pytest.raises(AssertionError):
        check(
            machine_for(redis_url, Refunding), phases=[Phase.generate], report_multiple_bugs=False
        )
