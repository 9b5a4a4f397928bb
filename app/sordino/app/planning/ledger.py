"""Stand-ins for the ledger's scripts: the tenants' prompt clocks, and a pool's bucket for levels.

A plan is there to find the budgets, so they limit nothing but the slots of flex work. No prefix
counts as cached.
"""

import math
from collections import Counter, defaultdict

from sordino.metering.bound.budget import Admission, Claim
from sordino.metering.bound.levels import LEAD_TICKS, TICK_S, LevelHistory, level_prices
from sordino.metering.bound.look import Purse
from sordino.metering.bound.schedule import LEVELS, Pace, PromptClock, Schedule
from sordino.metering.levels.controller import Controller
from sordino.replicas.protocol.deadlines import LevelChange


class SimulatedLedger:
    """What admit.lua and settle.lua do that bears on a request's times."""

    def __init__(self) -> None:
        self._prompt_clocks_s: defaultdict[tuple[str, str], float] = defaultdict(float)
        self._flex_running: Counter[str] = Counter()

    def admit(self, claim: Claim, now_s: float) -> Admission | None:
        """Admit a claim. Return None if it has no slot, or its prompt clock is too far ahead."""
        tenant, is_flex, delay_s = claim.tenant.name, claim.tier == "flex", 0.0
        if is_flex and self._flex_running[tenant] >= claim.tenant.slots:
            return None
        if prompt := claim.prompt:
            clock = PromptClock(prompt.lanes, prompt.burst_s)
            reading_s = self._prompt_clocks_s[tenant, claim.tier]
            delay_s = clock.delay_s(reading_s, now_s)
            if delay_s > prompt.max_wait_s:
                return None
            prices = Pace(0, prompt.token_us / 1000, 0, prompt_pair_us=prompt.pair_us)
            work_s = Schedule(prices).work_s(prompt.tokens)
            self._prompt_clocks_s[tenant, claim.tier] = clock.advanced(reading_s, now_s, work_s)
        if is_flex:
            self._flex_running[tenant] += 1
        return Admission(delay_s)

    def settle_flex(self, tenant: str) -> None:
        """Free the slot of a flex request that has ended."""
        self._flex_running[tenant] -= 1


class SimulatedLevels:
    """A pool's real controller, with the bucket that levels.lua keeps."""

    def __init__(self, adapt_bits: float, fullness: float, history: LevelHistory) -> None:
        """Start at level 0, with the bucket `fullness` full. `history` learns each level."""
        self.changes = [(0, 0)]  # the tick of each, and the new level
        self.purse = Purse(math.inf)  # that adds up what the pool has paid
        self._prices, self._history = level_prices(adapt_bits), history
        self._controller = Controller(self._prices)
        self._balance_microbits = int(self._prices.size * fullness)

    def tick(self, tick: int, need: int) -> LevelChange | None:
        """Set and pay for the level that is chosen at this tick. Return it, if it is a change."""
        prices, old = self._prices, self.changes[-1][1]
        new = self._controller.choose(old, need, self._balance_microbits, tick * TICK_S)
        steps_up = self.purse.take(prices.look, lambda: (new - old) % len(LEVELS))
        refilled_microbits = min(prices.size, self._balance_microbits + prices.refill)
        self._balance_microbits = refilled_microbits - prices.look.prices[steps_up]
        sealed = tick + LEAD_TICKS
        if steps_up:
            self.changes.append((sealed, new))
        self._history.learn(self.changes[-2:], sealed)
        return LevelChange(new, sealed * TICK_S) if steps_up else None
