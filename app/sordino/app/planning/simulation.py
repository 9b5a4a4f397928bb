"""One pool on a virtual clock. Budgets refuse nobody here, and no prefix is cached."""

import heapq
import random
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from sordino.app.admission.fairness import RecentParties
from sordino.app.admission.pacing import Pacing, prompt_clock
from sordino.metering.budget import Admission
from sordino.metering.gate import replay
from sordino.metering.levels.controller import Controller
from sordino.metering.levels.history import FIXED, LevelHistory
from sordino.metering.levels.ladder import LEAD_TICKS, LEVELS, TICK_S, level_prices
from sordino.metering.pace import Tariff
from sordino.replicas.pool.routing import Spillway, preferences
from sordino.replicas.protocol.deadlines import LevelChange
from sordino.replicas.protocol.framing import Framing
from sordino.replicas.protocol.request import EngineRequest, Route
from sordino.replicas.protocol.sampling_params import SamplingParams
from sordino.replicas.protocol.settings import EngineSettings
from sordino.replicas.scheduler.costs import StepCosts
from sordino.replicas.scheduler.simulation import SimulatedReplica

_IN_S, _OUT_S = 0.015, 0.005  # from the ingress to a replica, with admission, and back
_POSTED_S = 0.03  # how long before a tick replicas post their loads
_STEP_NOISE = 0.2


class Arrival(NamedTuple):
    at_s: float
    prompt_tokens: int
    output_tokens: int
    tenant: str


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


class Served(NamedTuple):
    arrival: Arrival
    first_s: float
    request_s: float
    slips: int = 0
    microbits: int = 0


@dataclass(frozen=True)
class Run:
    served: list[Served]
    refused: list[Arrival]
    levels: list[tuple[float, int]]  # each change
    pool_microbits: int
    seconds: float


def simulate_pool(pool: SimulatedPool, trace: Sequence[Arrival], seed: int = 0) -> Run:
    """`trace` is in order of time, from zero."""
    return _Simulation(pool, seed).run(trace)


class _Simulation:
    def __init__(self, pool: SimulatedPool, seed: int) -> None:
        self._pool, self._random = pool, random.Random(seed)
        noise = partial(self._random.uniform, 1 - _STEP_NOISE, 1 + _STEP_NOISE)
        self._replicas = {
            str(n): SimulatedReplica(pool.costs, pool.settings, noise) for n in range(pool.replicas)
        }
        self._spillway, self._parties = Spillway(), RecentParties()
        self._prompt_clocks_s: defaultdict[str, float] = defaultdict(float)
        self._sent: list[tuple[Arrival, Pacing | None, list[float]]] = []
        self._ends: list[tuple[float, Arrival]] = []  # as they were due on arrival
        self._refused: list[Arrival] = []
        self._history, self._changes, self._pool_microbits = LevelHistory(), [(0, 0)], 0
        self._controller = Controller(level_prices(pool.adapt_bits)) if pool.adapt_bits else None
        self._balance = int(level_prices(pool.adapt_bits).size * pool.fullness)

    def run(self, trace: Sequence[Arrival]) -> Run:
        coming, tick, replicas = deque(trace), 0, self._replicas.values()
        while coming or not all(replica.idle for replica in replicas):
            self._tick(tick)
            tick += 1
            while coming and coming[0].at_s < tick * TICK_S:
                self._admit(coming.popleft())
            for replica in replicas:
                replica.run(tick * TICK_S)
        self._history = self._history.going_on()  # while the last tokens are released
        levels = [(tick * TICK_S, level) for tick, level in self._changes]
        served = [self._release(*each) for each in self._sent]
        return Run(served, self._refused, levels, self._pool_microbits, tick * TICK_S)

    def _tick(self, tick: int) -> None:
        now_s = tick * TICK_S
        loads = {name: each.load(now_s - _POSTED_S) for name, each in self._replicas.items()}
        self._spillway.update({name: load.busy_s for name, load in loads.items()})
        while self._ends and self._ends[0][0] <= now_s:
            _, (_, _, tokens, tenant) = heapq.heappop(self._ends)
            self._parties.note_answer(tenant, self._pool.lanes.get(tenant, 1), tokens, now_s)
        if not (controller := self._controller):
            return
        # Replicas hear of a change when they next post.
        at, level = self._changes[-1]
        if at == tick - 1 + LEAD_TICKS:
            for replica in self._replicas.values():
                replica.scheduler.follow(LevelChange(level, at * TICK_S))
        prices, need = controller.prices, max(load.need for load in loads.values())
        new = controller.choose(level, need, self._balance, now_s)
        price = prices.stay if new == level else prices.change
        self._balance = min(prices.size, self._balance + prices.refill) - price
        self._pool_microbits += price
        if new != level:
            self._changes.append((tick + LEAD_TICKS, new))
        self._history.learn(self._changes[-2:], tick + LEAD_TICKS)

    def _admit(self, arrival: Arrival) -> None:
        pool, name, number = self._pool, arrival.tenant, len(self._sent)
        # Each tenant is spread over all the replicas, as one with this much load would be.
        route, pacing, deadlines = Route(str(number), load=pool.replicas), None, None
        if pool.tariff:
            if (pacing := self._pacing(arrival, pool.tariff)) is None:
                self._refused.append(arrival)
                return
            lanes = pool.lanes.get(name, 1)
            stretch = self._parties.stretch(name, lanes, arrival.prompt_tokens, arrival.at_s)
            gap_s = pacing.pace.gap_s(arrival.prompt_tokens, pacing.level or 0)
            heapq.heappush(
                self._ends, (pacing.first_due_s + arrival.output_tokens * gap_s, arrival)
            )
            deadlines = pacing.deadlines(arrival.at_s + _IN_S, lanes, stretch)
            route.choose = partial(self._spillway.choose, route.conversation, pacing.spill())
        request = EngineRequest(
            str(number),
            (number,) * arrival.prompt_tokens,
            SamplingParams(arrival.output_tokens),
            name,
            name.encode(),
            name,
            deadlines=deadlines,
            sensitive=name in pool.sensitive,
            framing=Framing(pool.frame_tokens),
        )
        replica = self._replicas[preferences(name, route, self._replicas)[0]]
        replica.send(arrival.at_s + _IN_S, request)
        self._sent.append((arrival, pacing, replica.ready_s[request.request_id]))

    def _pacing(self, arrival: Arrival, tariff: Tariff) -> Pacing | None:
        """None if it is refused."""
        pool, pace, now_s = self._pool, tariff.pace, arrival.at_s
        level = self._history.at(now_s) if self._controller else None
        clock_s = max(now_s, self._prompt_clocks_s[arrival.tenant])
        clock = prompt_clock(pace, pool.lanes.get(arrival.tenant, 1), level)
        delay_s = max(0, clock_s - now_s - clock.burst_s)
        if self._random.random() < LEVELS[level or 0].refusal or delay_s > pool.max_wait_s:
            return None
        work_s = pace.work_s(arrival.prompt_tokens) / clock.speed
        self._prompt_clocks_s[arrival.tenant] = clock_s + work_s
        framing = Framing(pool.frame_tokens)
        return Pacing(pace, now_s, arrival.prompt_tokens, Admission(delay_s), 0, level, framing)

    def _release(self, arrival: Arrival, pacing: Pacing | None, ready_s: list[float]) -> Served:
        times_s = [each + _OUT_S for each in ready_s]
        if not (pacing and self._pool.tariff):
            return Served(arrival, times_s[0] - arrival.at_s, times_s[-1] - arrival.at_s)
        levels = self._history if self._controller else FIXED
        gate = pacing.gate(self._pool.tariff, len(times_s), levels)
        times_s = replay(gate, times_s) or [gate.look_at_s]
        waits_s = times_s[0] - arrival.at_s, times_s[-1] - arrival.at_s
        return Served(arrival, *waits_s, gate.slips, gate.spent_microbits)
