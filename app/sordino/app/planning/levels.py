"""A stand-in for the ledger's script that keeps a pool's levels."""

import math

from sordino.metering.bound.descent import TICK_S, Change, Step
from sordino.metering.bound.levels import LEAD_TICKS, LevelHistory, outcome_of
from sordino.metering.bound.look import Purse
from sordino.metering.levels.controller import FIRST_THRIFT, Controller, Need
from sordino.metering.levels.prices import level_prices
from sordino.replicas.protocol.deadlines import LevelChange


class SimulatedLevels:
    """A pool's real controller, with the bucket that levels.lua keeps."""

    def __init__(
        self, adapt_bits: float, history: LevelHistory, fullness: float, thrift: int = FIRST_THRIFT
    ) -> None:
        """Start at level 0, with the bucket `fullness` full. `history` learns each level."""
        self.steps = [Step(0, 0)]  # every level that the pool has had
        self.purse = Purse(math.inf)  # that adds up what the pool has paid
        self._prices, self._history = level_prices(adapt_bits), history
        self._controller = Controller(self._prices)
        self._balance_microbits = int(self._prices.size * fullness)
        self._changes = [Change(0, 0, thrift)]

    @property
    def thrift(self) -> int:
        return self._changes[-1].thrift

    def tick(self, tick: int, need: Need) -> LevelChange | None:
        """Choose and pay for the tick at the lead. Return its level, if that begins there."""
        prices, latest, open_tick = self._prices, self._changes[-1], tick + LEAD_TICKS
        self._balance_microbits = min(prices.size, self._balance_microbits + prices.saving)
        self.purse.pay_extra(prices.look.prices[""])
        if change := self._controller.choose(latest, open_tick, need, self._balance_microbits):
            outcome = self.purse.take(prices.look, lambda: outcome_of(latest, change))
            self._balance_microbits -= prices.look.prices[outcome]
            self._changes = [latest, change]
        self._history.learn(self._changes, open_tick)
        if (step := self._changes[-1].step_at(open_tick)) == self.steps[-1]:
            return None
        self.steps.append(step)
        return LevelChange(step.level, step.tick * TICK_S)
