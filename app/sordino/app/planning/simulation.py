"""One pool on a virtual clock. No prefix is cached, and budgets limit only flex work's slots."""

import random
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from sordino.app.admission.engine_requests import deadlines_of, spill_of
from sordino.app.config.schema import Pool, TenantBudget
from sordino.metering.bound.budget import Admission
from sordino.metering.bound.flex import FlexWindow
from sordino.metering.bound.gate import Ending, Gate, Tariff
from sordino.metering.bound.levels import FIXED, LEAD_TICKS, TICK_S, LevelHistory, level_prices
from sordino.metering.bound.pacing import Pacing
from sordino.metering.bound.schedule import Framing, Schedule, Tier
from sordino.metering.levels.controller import Controller
from sordino.metering.replay import Replay
from sordino.replicas.pool.routing import Spillway, preferences
from sordino.replicas.protocol.deadlines import LevelChange
from sordino.replicas.protocol.request import EngineRequest, Route
from sordino.replicas.protocol.sampling_params import SamplingParams
from sordino.replicas.protocol.settings import EngineSettings
from sordino.replicas.scheduler.costs import StepCosts
from sordino.replicas.scheduler.simulation import SimulatedBuiltin

_IN_S, _OUT_S = 0.015, 0.005  # from the ingress to a replica, with admission, and back
_POSTED_S = 0.03  # how long before a tick replicas post their loads
_STEP_NOISE = 0.2
_SLOTS = TenantBudget().concurrent
_TURNS_A_TICK = 3  # of one tenant's flex requests, which are `front_ms` apart


class Arrival(NamedTuple):
    at_s: float
    prompt_tokens: int
    output_tokens: int
    tenant: str
    tier: Tier = "default"


@dataclass(frozen=True)
class SimulatedPool:
    costs: StepCosts
    settings: EngineSettings
    tariff: Tariff | None  # None: unpaced
    adapt_bits: float = 0
    replicas: int = 1
    lanes: Mapping[str, int] = field(default_factory=dict)  # of tenants that have more than one
    sensitive: frozenset[str] = frozenset()
    max_wait_s: float = 60
    frame_tokens: int = 1
    fullness: float = 0.5  # of the pool's bucket at the start, about where a busy pool keeps it
    flex_slots: Mapping[str, int] = field(default_factory=dict)  # where not the default
    flex_wait_s: float = Pool().flex_wait_s


class Served(NamedTuple):
    arrival: Arrival
    first_s: float
    request_s: float
    slips: int = 0
    microbits: int = 0
    made_s: float = 0  # when the engine finished it


@dataclass(frozen=True)
class Run:
    served: list[Served]
    refused: list[Arrival]
    levels: list[tuple[float, int]]  # each change
    pool_microbits: int
    seconds: float

    def of(self, *tiers: str) -> "Run":
        served = [each for each in self.served if each.arrival.tier in tiers]
        return replace(self, served=served, refused=[a for a in self.refused if a.tier in tiers])

    @property
    def interactive(self) -> "Run":
        """Without its flex requests, unless it served no others."""
        return run if (run := self.of("priority", "default")).served else self


def simulate_pool(pool: SimulatedPool, trace: Sequence[Arrival], seed: int = 0) -> Run:
    """`trace` is in order of time, from zero."""
    return _Simulation(pool, seed).run(trace)


@dataclass(eq=False)
class _Stream:
    arrival: Arrival
    replay: Replay | None  # of its gate
    ready_s: list[float]  # the replica adds to it

    @property
    def gate(self) -> Gate | None:
        return self.replay.gate if self.replay else None

    def has_ended(self, until_s: float) -> bool:
        """Take the looks that are due by then, and say whether it has ended."""
        if self.replay:
            return self.replay.run(until_s)
        is_whole = len(self.ready_s) == self.arrival.output_tokens
        return is_whole and self.ready_s[-1] + _OUT_S <= until_s

    def served(self) -> Served:
        arrival_s, made_s = self.arrival.at_s, self.ready_s[-1]
        if not (replay := self.replay):
            first_s, last_s = self.ready_s[0] + _OUT_S, made_s + _OUT_S
            return Served(self.arrival, first_s - arrival_s, last_s - arrival_s, made_s=made_s)
        replay.run()
        gate, times_s = replay.gate, replay.released_s
        if gate.ending is Ending.GAVE_UP:
            times_s = [*times_s, gate.look_at_s]
        return Served(
            arrival=self.arrival,
            first_s=times_s[0] - arrival_s,
            request_s=times_s[-1] - arrival_s,
            slips=gate.slips,
            microbits=gate.purse.spent_microbits,
            made_s=made_s,
        )


class _Simulation:
    def __init__(self, pool: SimulatedPool, seed: int) -> None:
        self._pool, self._random = pool, random.Random(seed)
        noise = partial(self._random.uniform, 1 - _STEP_NOISE, 1 + _STEP_NOISE)
        self._replicas = {
            str(n): SimulatedBuiltin(pool.costs, pool.settings, noise) for n in range(pool.replicas)
        }
        self._spillway = Spillway()
        self._prompt_clocks_s: defaultdict[tuple[str, Tier], float] = defaultdict(float)
        self._streams: list[_Stream] = []
        self._waiting: defaultdict[str, deque[Arrival]] = defaultdict(deque)  # flex, by tenant
        self._running: defaultdict[str, list[_Stream]] = defaultdict(list)  # the same
        self._windows: defaultdict[str, FlexWindow] = defaultdict(FlexWindow)
        self._refused: list[Arrival] = []
        self._history, self._changes, self._pool_microbits = LevelHistory(), [(0, 0)], 0
        self._controller = Controller(level_prices(pool.adapt_bits)) if pool.adapt_bits else None
        self._balance = int(level_prices(pool.adapt_bits).size * pool.fullness)

    def run(self, trace: Sequence[Arrival]) -> Run:
        coming, tick, replicas = deque(trace), 0, self._replicas.values()
        while coming or self._waiting or not all(replica.idle for replica in replicas):
            self._tick(tick)
            for tenant in list(self._waiting):
                self._take_turns(tenant, tick * TICK_S)
            tick += 1
            while coming and coming[0].at_s < tick * TICK_S:
                self._arrive(coming.popleft())
            for replica in replicas:
                replica.run(tick * TICK_S)
        self._history.has_ended = True  # while the last tokens are released
        levels = [(tick * TICK_S, level) for tick, level in self._changes]
        served = [each.served() for each in self._streams]
        return Run(served, self._refused, levels, self._pool_microbits, tick * TICK_S)

    def _tick(self, tick: int) -> None:
        now_s = tick * TICK_S
        loads = {name: each.load(now_s - _POSTED_S) for name, each in self._replicas.items()}
        self._spillway.update({name: load.busy_s for name, load in loads.items()})
        if not (controller := self._controller):
            return
        # Replicas hear of a change when they next post.
        at, level = self._changes[-1]
        if at == tick - 1 + LEAD_TICKS:
            for replica in self._replicas.values():
                replica.queue.follow(LevelChange(level, at * TICK_S))
        prices, need = controller.prices, max(load.need for load in loads.values())
        new = controller.choose(level, need, self._balance, now_s)
        price = prices.stay if new == level else prices.change
        self._balance = min(prices.size, self._balance + prices.refill) - price
        self._pool_microbits += price
        if new != level:
            self._changes.append((tick + LEAD_TICKS, new))
        self._history.learn(self._changes[-2:], tick + LEAD_TICKS)

    def _arrive(self, arrival: Arrival) -> None:
        tariff, level = self._tariff(arrival.tier), self._level(arrival.at_s)
        if tariff and self._random.random() < tariff.schedule.ladder[level or 0].refusal:
            self._refused.append(arrival)
        elif arrival.tier == "flex":
            self._waiting[arrival.tenant].append(arrival)
        elif not self._admit(arrival, arrival.at_s, self._pool.max_wait_s):
            self._refused.append(arrival)

    def _take_turns(self, tenant: str, now_s: float) -> None:
        waiting, running = self._waiting[tenant], self._running[tenant]
        slots, window = self._pool.flex_slots.get(tenant, _SLOTS), self._windows[tenant]
        for ended in [each for each in running if each.has_ended(now_s)]:
            running.remove(ended)
            window.note_end(str(id(ended)), now_s)
        while waiting and waiting[0].at_s + self._pool.flex_wait_s < now_s:
            self._refused.append(waiting.popleft())
        for _ in range(min(slots - len(running), len(waiting), _TURNS_A_TICK)):
            if window.has_room(slots, now_s) and (stream := self._admit(waiting[0], now_s, 0)):
                running.append(stream)
                waiting.popleft()
                if stream.gate:
                    window.note_start(str(id(stream)), stream.gate, 0)
        if not waiting:
            del self._waiting[tenant]

    def _admit(self, arrival: Arrival, now_s: float, max_wait_s: float) -> _Stream | None:
        """None if its prompt clock is too far ahead."""
        pool, name, number = self._pool, arrival.tenant, len(self._streams)
        # Each tenant is spread over all the replicas, as one with this much load would be.
        route, gate, deadlines = Route(str(number), load=pool.replicas), None, None
        lanes = pool.lanes.get(name, 1)
        if tariff := self._tariff(arrival.tier):
            if (pacing := self._pacing(arrival, tariff.schedule, now_s, max_wait_s)) is None:
                return None
            deadlines = deadlines_of(pacing, now_s + _IN_S, lanes)
            if spill := spill_of(pacing):
                route.choose = partial(self._spillway.choose, route.conversation, spill)
            levels = self._history if self._controller else FIXED
            gate = Gate(tariff, pacing, arrival.output_tokens, levels)
        request = EngineRequest(
            str(number),
            (number,) * arrival.prompt_tokens,
            SamplingParams(arrival.output_tokens),
            name,
            name.encode(),
            name,
            deadlines=deadlines,
            sensitive=name in pool.sensitive,
            tier=arrival.tier,
            weight=lanes,
            framing=Framing(pool.frame_tokens),
        )
        replica = self._replicas[preferences(name, route, self._replicas)[0]]
        replica.send(now_s + _IN_S, request)
        ready_s = replica.ready_s[request.request_id]
        stream = _Stream(arrival, Replay(gate, ready_s, _OUT_S) if gate else None, ready_s)
        self._streams.append(stream)
        return stream

    def _pacing(
        self, arrival: Arrival, schedule: Schedule, now_s: float, max_wait_s: float
    ) -> Pacing | None:
        level, own = self._level(now_s) or 0, (arrival.tenant, arrival.tier)
        clock = schedule.prompt_clock(self._pool.lanes.get(arrival.tenant, 1), level)
        reading_s, work_s = self._prompt_clocks_s[own], schedule.work_s(arrival.prompt_tokens)
        if (delay_s := clock.delay_s(reading_s, now_s)) > max_wait_s:
            return None
        self._prompt_clocks_s[own] = clock.advanced(reading_s, now_s, work_s)
        is_flex = arrival.tier == "flex"
        return Pacing(
            schedule=schedule,
            arrival_s=now_s,
            prompt_tokens=arrival.prompt_tokens,
            admission=Admission(delay_s),
            level=level,
            framing=Framing(self._pool.frame_tokens),
            scout_chance=self._windows[arrival.tenant].scout_chance if is_flex else 0,
        )

    def _level(self, at_s: float) -> int | None:
        return self._history.at(at_s) if self._controller else None

    def _tariff(self, tier: Tier) -> Tariff | None:
        return self._pool.tariff and replace(
            self._pool.tariff, tier=tier, adapts=bool(self._controller)
        )
