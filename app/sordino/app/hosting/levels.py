"""Each tick, replicas post their loads, and ingresses change and learn the pools' levels."""

import asyncio
import math
import secrets
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from sordino.app.tenancy.policy import PoolPolicy
from sordino.metering.bound.budget import LedgerUnavailableError
from sordino.metering.bound.clock import followed_offset
from sordino.metering.bound.descent import TICK_S, Change, Step
from sordino.metering.bound.levels import LEAD_TICKS, LevelHistory, LevelPrices
from sordino.metering.levels.board import LEASE_TICKS, LevelBoard, LevelState, Posted
from sordino.metering.levels.controller import Controller, Need
from sordino.metering.levels.prices import level_prices
from sordino.replicas.backends.base import Backend
from sordino.replicas.pool.routing import Spillway
from sordino.replicas.pool.scaling import Demand
from sordino.replicas.protocol.deadlines import LevelChange, Load
from sordino.replicas.reservations.replicas import FedReplicas

_STEER_AT_S, _POST_AT_S = 0.002, TICK_S - 0.01  # within a tick
_QUIET_POSTS = round(1 / TICK_S)
_LEASE_EVERY_TICKS, _LEASE_AGAIN_TICKS = LEASE_TICKS // 3, round(1 / TICK_S)
_UNUSED_S = 0.5


class LevelFeed:
    """Follows one pool's level in one ingress. The first ingress in each tick may change it."""

    def __init__(self, board: LevelBoard, name: str, history: LevelHistory) -> None:
        self._board, self._name, self._history = board, name, history
        self._controller: Controller | None = None
        self._latest: Change | None = None
        self._cover_id, self._leased_at = secrets.token_hex(8), -math.inf
        self._waking_offset_s = 0.0  # has no tolerance, or each read could fall a tick early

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
            self._tell_replicas(fed)  # whose last streams still follow the rule
            await asyncio.sleep(_UNUSED_S)
            return
        await _until_in_tick(_STEER_AT_S, now() + self._waking_offset_s)
        await _with_each_tick(self._steer(prices, spillway, fed), lambda: self._tell_replicas(fed))

    def _tell_replicas(self, fed: FedReplicas) -> None:
        if latest := self._latest:
            now_s = asyncio.get_running_loop().time()
            tick, level = latest.step_at(self._history.tick(now_s) + LEAD_TICKS)
            change = LevelChange(level, tick * TICK_S, set_s=latest.tick * TICK_S)
            fed.follow(change, sealed_s=(tick - LEAD_TICKS) * TICK_S)

    async def _steer(
        self, prices: LevelPrices | None, spillway: Spillway, fed: FedReplicas
    ) -> None:
        now, history = asyncio.get_running_loop().time, self._history
        asked_s, state = now(), await self._board.read(self._name, prices)
        history.offset_s = followed_offset(history.offset_s, state.now_s, asked_s, now())
        self._waking_offset_s = followed_offset(
            self._waking_offset_s, state.now_s, asked_s, now(), off_s=0
        )
        loads = {name: Load(*posted) for name, posted in state.loads.items()} | fed.loads
        spillway.update({name: load.busy_s for name, load in loads.items()})
        if not (controller := self._controller):
            return
        self._learn(state)
        latest, need = state.changes[-1], Need.of(loads.values())
        if change := controller.choose(latest, state.open_tick, need, state.balance):
            self._learn(await self._board.change(self._name, controller.prices, latest, change))
        every = _LEASE_EVERY_TICKS if history.covered_until >= 0 else _LEASE_AGAIN_TICKS
        if abs(state.open_tick - self._leased_at) >= every:
            state = await self._board.lease_cover(self._name, controller.prices, self._cover_id)
            cover_id, self._leased_at = self._cover_id, state.open_tick
            self._learn(state)
            # Unless it was spent just now. One that is not renewed lasts out its lease.
            if cover_id == self._cover_id:
                history.covered_until = max(history.covered_until, state.covered_until)

    def _learn(self, state: LevelState) -> None:
        was_covered = self._history.covered_until >= 0
        self._history.learn(state.changes, state.open_tick - 1)
        self._latest = state.changes[-1]
        if was_covered and self._history.covered_until < 0:  # a spent cover is never renewed
            self._cover_id = secrets.token_hex(8)


class LoadPoster:
    """Posts one replica's load, for as long as it has requests whose front wants that."""

    def __init__(self, backend: Backend, demand: Demand) -> None:
        self._backend, self._demand = backend, demand
        self.wanted = asyncio.Event()
        self._latest: Change | None = None
        self._followed: Step | None = None
        self._offset_s = 0.0  # of the ledger's clock from this process's

    async def run(self, board: LevelBoard, pool: str, replica: str) -> None:
        now = asyncio.get_running_loop().time
        while True:
            await self.wanted.wait()
            quiet_posts = 0
            while quiet_posts < _QUIET_POSTS or self.wanted.is_set():
                self.wanted.clear()
                stats = self._backend.stats()
                quiet_posts = 0 if stats.running + stats.waiting else quiet_posts + 1
                await _with_each_tick(self._post(board, pool, replica), self._follow)
                await _until_in_tick(_POST_AT_S, now() + self._offset_s)
            self._latest = self._followed = None
            self._backend.follow(None)

    async def _post(self, board: LevelBoard, pool: str, replica: str) -> None:
        now, load = asyncio.get_running_loop().time, self._backend.load()
        self._demand.need = load.need
        with suppress(LedgerUnavailableError):
            asked_s, state = now(), await board.post(pool, replica, Posted(*load))
            self._offset_s = followed_offset(self._offset_s, state.now_s, asked_s, now(), off_s=0)
            self._latest = state.changes[-1]

    def _follow(self) -> None:
        if not self._latest:
            return
        now_s = asyncio.get_running_loop().time() + self._offset_s
        step = self._latest.step_at(math.floor(now_s / TICK_S) + LEAD_TICKS)
        if step != self._followed:
            self._followed = step
            self._backend.follow(LevelChange(step.level, step.tick * TICK_S - self._offset_s))
            self._demand.follow(step.level)


async def _until_in_tick(at_s: float, now_s: float) -> None:
    """Sleep until it is next `at_s` into a tick. `now_s` is on the ledger's clock."""
    await asyncio.sleep(TICK_S - (now_s - at_s) % TICK_S)


async def _with_each_tick(work: Coroutine[Any, Any, None], each_tick: Callable[[], None]) -> None:
    """Do work that waits for the ledger. Call `each_tick` after it, and at each tick meanwhile.

    A level comes down whether or not the ledger answers, and replicas must hear of that.
    """
    task = asyncio.create_task(work)
    try:
        while not task.done():
            await asyncio.wait([task], timeout=TICK_S)
            each_tick()
        task.result()
    finally:
        task.cancel()
