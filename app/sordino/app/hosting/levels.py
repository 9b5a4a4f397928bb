"""Each tick, replicas post their loads, and ingresses set and learn the pools' levels."""

import asyncio
import time
from contextlib import suppress

from sordino.app.tenancy.policy import PoolPolicy
from sordino.metering.bound.budget import LedgerUnavailableError
from sordino.metering.bound.clock import followed_offset
from sordino.metering.bound.levels import LEAD_TICKS, TICK_S, LevelHistory, level_prices
from sordino.metering.levels.board import LevelBoard, LevelState, Posted
from sordino.metering.levels.controller import Controller
from sordino.replicas.backends.base import Backend
from sordino.replicas.pool.routing import Spillway
from sordino.replicas.pool.scaling import Demand
from sordino.replicas.protocol.deadlines import LevelChange, Load
from sordino.replicas.reservations.replicas import FedReplicas

_STEER_AT_S, _POST_AT_S = 0.002, 0.07  # within a tick
_QUIET_POSTS = 10
_UNUSED_S = 0.5


class LevelFeed:
    """Follows one pool's level in one ingress. The first ingress in each tick also sets it."""

    def __init__(self, board: LevelBoard, name: str, history: LevelHistory) -> None:
        self._board, self._name, self._history = board, name, history
        self._controller: Controller | None = None

    async def tick(self, pool: PoolPolicy | None, spillway: Spillway, fed: FedReplicas) -> None:
        """Wait for the next tick, and do its work. `pool` is None once it has left the config.

        Replicas on a model clock post nothing: their loads and levels pass through `fed`.
        """
        now = asyncio.get_running_loop().time
        prices = level_prices(pool.config.adapt_bits) if pool and pool.config.adapts else None
        if not prices:
            self._controller, self._history.has_ended = None, True
        elif not (self._controller and self._controller.prices == prices):
            self._controller = Controller(prices)
        if not (prices or (pool and pool.spills)):
            await asyncio.sleep(_UNUSED_S)
            return
        await asyncio.sleep(TICK_S - (now() + self._history.offset_s - _STEER_AT_S) % TICK_S)
        asked_s, state = now(), await self._board.read(self._name)
        self._history.offset_s = followed_offset(
            self._history.offset_s, state.now_s, asked_s, now()
        )
        loads = {name: Load(*posted) for name, posted in state.loads.items()} | fed.loads
        spillway.update({name: load.busy_s for name, load in loads.items()})
        if controller := self._controller:
            need = max((load.need for load in loads.values()), default=0)
            new = controller.choose(state.level, need, state.balance, now())
            state = await self._board.seal(self._name, controller.prices, state.level, new)
            self._history.learn(state.changes, state.sealed)
            tick, level = state.changes[-1]
            fed.follow(LevelChange(level, tick * TICK_S), sealed_s=(tick - LEAD_TICKS) * TICK_S)


class LoadPoster:
    """Posts one replica's load, for as long as it has requests whose front wants that."""

    def __init__(self, backend: Backend, demand: Demand) -> None:
        self._backend, self._demand = backend, demand
        self.wanted = asyncio.Event()

    async def run(self, board: LevelBoard, pool: str, replica: str) -> None:
        while True:
            await self.wanted.wait()
            quiet_posts, latest = 0, None
            while quiet_posts < _QUIET_POSTS or self.wanted.is_set():
                self.wanted.clear()
                load, pause_s = self._backend.load(), TICK_S
                stats = self._backend.stats()
                quiet_posts = 0 if stats.running + stats.waiting else quiet_posts + 1
                self._demand.need = load.need
                with suppress(LedgerUnavailableError):
                    state = await board.post(pool, replica, Posted(load.need, load.busy_s))
                    pause_s -= (state.now_s - _POST_AT_S) % TICK_S
                    if state.changes[-1] != latest:
                        latest = state.changes[-1]
                        self._backend.follow(change := _latest_change(state))
                        self._demand.follow(change.level)
                await asyncio.sleep(pause_s)
            self._backend.follow(None)


def _latest_change(state: LevelState) -> LevelChange:
    tick, level = state.changes[-1]
    return LevelChange(level, time.monotonic() + tick * TICK_S - state.now_s)
