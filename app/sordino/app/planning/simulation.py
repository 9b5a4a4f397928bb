"""Plays a trace against one pool: the clock, and the way between the front and the replicas.

front.py runs the request path's admission, ledger.py stands in for Redis, and each replica runs its
real queue.
"""

import heapq
import random
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from sordino.app.admission.modes import FLEX_RETRY_S
from sordino.app.planning.front import TRANSIT_IN_S, SimulatedFront, Started
from sordino.app.planning.levels import SimulatedLevels
from sordino.app.planning.prompts import has_cached_tokens
from sordino.app.planning.runs import Arrival, Run, Served, SimulatedPool
from sordino.metering.bound.budget import Admission
from sordino.metering.bound.descent import TICK_S
from sordino.metering.bound.flex import FlexWindow
from sordino.metering.bound.gate import Ending
from sordino.metering.levels.controller import Need
from sordino.metering.replay import Replay
from sordino.replicas.pool.routing import Spillway, preferences
from sordino.replicas.reservations.simulation import SimulatedClocked
from sordino.replicas.scheduler.simulation import (
    Noise,
    SimulatedBuiltin,
    SimulatedReplica,
    SimulatedServer,
)

TRANSIT_OUT_S = 0.005  # from a replica to the ingress
POSTED_S = 0.01  # how long before a tick replicas post their loads
STEP_NOISE = 0.2  # a step takes up to this part more or less than its costs say

# Hears, at each tick, which pool is being played and what part of its trace has arrived.
Progress = Callable[[SimulatedPool, float], None]


def simulate_pool(
    pool: SimulatedPool, trace: Sequence[Arrival], seed: int = 0, progress: Progress | None = None
) -> Run:
    """Play a trace, which must be in order of time from zero, until every request has ended."""
    simulation = _Simulation(pool, seed, caches=has_cached_tokens(trace))
    return simulation.run(trace, partial(progress, pool) if progress else None)


def _new_replica(pool: SimulatedPool, noise: Noise, front_s: float) -> SimulatedReplica:
    if pool.clock:
        dither_s = pool.dither_ms / 1000
        return SimulatedClocked(
            pool.clock, pool.settings, noise, front_s=front_s, dither_s=dither_s
        )
    kind = SimulatedServer if pool.has_server else SimulatedBuiltin
    return kind(pool.costs, pool.settings, noise)


@dataclass(eq=False)
class _Stream:
    """An admitted request."""

    request_id: str
    arrival: Arrival
    admission: Admission
    ready_s: list[float]  # the replica adds to it
    replay: Replay | None  # of its gate
    transit_s: float  # from when a token is ready until the ingress has it

    def ended_s(self, until_s: float) -> float | None:
        """Take the looks that are due by then. Return when it ended, if it has."""
        if self.replay:
            return self.replay.last_look_s if self.replay.run(until_s) else None
        if len(self.ready_s) < self.arrival.output_tokens:
            return None
        last_s = self.ready_s[-1] + self.transit_s
        return last_s if last_s <= until_s else None

    def served(self) -> Served:
        """Take its remaining looks, once its replica has made all its tokens."""
        arrival_s, made_s = self.arrival.at_s, self.ready_s[-1]
        if not (replay := self.replay):
            first_s, last_s = self.ready_s[0] + self.transit_s, made_s + self.transit_s
            return Served(self.arrival, first_s - arrival_s, last_s - arrival_s, made_s=made_s)
        replay.run()
        gate, times_s = replay.gate, replay.released_s
        if gate.ending is Ending.GAVE_UP:
            times_s = [*times_s, gate.look_at_s]
        cached_tokens = self.admission.unguaranteed_cached_tokens if gate.was_early else 0
        return Served(
            arrival=self.arrival,
            first_s=times_s[0] - arrival_s,
            request_s=times_s[-1] - arrival_s,
            slips=gate.slips,
            microbits=gate.purse.spent_microbits,
            made_s=made_s,
            cached_tokens=max(cached_tokens, self.admission.expected_cached_tokens),
            early_microbits=gate.early_microbits,
            gave_up=gate.ending is Ending.GAVE_UP,
        )


@dataclass
class _FlexLine:
    """One tenant's flex requests."""

    waiting: deque[Arrival] = field(default_factory=deque)
    running: list[_Stream] = field(default_factory=list)
    window: FlexWindow = field(default_factory=FlexWindow)
    free_s: float = 0  # from when the first that waits may try


class _Simulation:
    def __init__(self, pool: SimulatedPool, seed: int, *, caches: bool) -> None:
        self._front = front = SimulatedFront(pool, secret=str(seed).encode(), caches=caches)
        self._config, self._front_s = front.policy.config, front.policy.config.front_s
        noise = partial(random.Random(seed).uniform, 1 - STEP_NOISE, 1 + STEP_NOISE)
        self._replicas = {
            str(n): _new_replica(pool, noise, self._front_s) for n in range(pool.replicas)
        }
        self._transit_s, self._posted_s = TRANSIT_OUT_S, POSTED_S
        if pool.clock:  # its tokens and loads are already timed as the ingress reads them
            self._transit_s = self._posted_s = 0
        self._spillway = Spillway()
        self._levels: SimulatedLevels | None = None
        if self._config.adapts:
            self._levels = SimulatedLevels(
                pool.adapt_bits, front.history, pool.fullness, pool.thrift
            )
        self._in_slots: defaultdict[tuple[str, str], list[_Stream]] = defaultdict(list)
        self._lines: defaultdict[str, _FlexLine] = defaultdict(_FlexLine)
        self._tries: list[tuple[float, str]] = []  # a heap of each line's next try, by its tenant
        # Each tenant's gated requests that are not yet in its prefix history.
        self._unsettled: defaultdict[str, dict[_Stream, Started]] = defaultdict(dict)
        self._streams: list[_Stream] = []
        self._ended = 0  # of the first streams
        self._refused: list[Arrival] = []

    def run(self, trace: Sequence[Arrival], progress: Callable[[float], None] | None) -> Run:
        coming, tick, replicas = deque(trace), 0, self._replicas.values()
        while coming or self._tries or not all(replica.idle for replica in replicas):
            if progress:
                progress(1 - len(coming) / len(trace))
            if self._levels or self._front.policy.spills:
                self._post_loads(tick)
            tick += 1
            while coming and coming[0].at_s < tick * TICK_S:
                self._try_flex_until(coming[0].at_s)
                self._arrive(coming.popleft())
            self._try_flex_until(tick * TICK_S)
            self._run_replicas(tick * TICK_S)
        while self._levels and self._is_releasing(tick * TICK_S):
            self._post_loads(tick)
            tick += 1
        changes = self._levels.steps if self._levels else [(0, 0)]
        return Run(
            served=[each.served() for each in self._streams],
            refused=self._refused,
            levels=[(at * TICK_S, level) for at, level in changes],
            pool_microbits=self._levels.purse.spent_microbits if self._levels else 0,
            seconds=tick * TICK_S,
            stalls=sum(replica.stalls for replica in replicas),
            thrift=self._levels.thrift if self._levels else 0,
        )

    def _is_releasing(self, at_s: float) -> bool:
        """Say whether a gate still holds tokens, which levels may yet bring forward."""
        while self._ended < len(self._streams):
            if self._streams[self._ended].ended_s(at_s) is None:
                return True
            self._ended += 1
        return False

    def _run_replicas(self, until_s: float) -> None:
        for replica in self._replicas.values():
            replica.run(until_s)

    def _post_loads(self, tick: int) -> None:
        """Have the replicas post their loads, then choose a level and tell them of it."""
        tick_s = tick * TICK_S
        loads = {name: each.load(tick_s - self._posted_s) for name, each in self._replicas.items()}
        self._spillway.update({name: load.busy_s for name, load in loads.items()})
        if self._levels:
            change = self._levels.tick(tick, Need.of(loads.values()))
            for replica in self._replicas.values():
                replica.note_tick(tick_s, change)

    def _arrive(self, arrival: Arrival) -> None:
        self._settle_prefixes(arrival.tenant, arrival.at_s)
        if self._front.is_too_long(arrival) or self._front.sheds(arrival):
            self._refused.append(arrival)
        elif arrival.tier == "flex":
            waiting = self._lines[arrival.tenant].waiting
            waiting.append(arrival)
            if len(waiting) == 1:
                self._set_next_try(arrival.tenant)
        elif self._has_slot(arrival) and (started := self._front.admit(arrival)):
            stream = self._send(arrival, started, arrival.at_s)
            self._in_slots[arrival.tenant, arrival.tier].append(stream)
        else:
            self._refused.append(arrival)

    def _settle_prefixes(self, tenant: str, at_s: float) -> None:
        """Bring a tenant's prefix history up to that time, in the order that its requests ended."""
        if not (unsettled := self._unsettled[tenant]):
            return
        self._run_replicas(at_s)
        ended = {each: s for each in unsettled if (s := each.ended_s(at_s)) is not None}
        for stream in sorted(ended, key=ended.__getitem__):
            self._front.settle_prefix(unsettled.pop(stream), ended[stream])

    def _has_slot(self, arrival: Arrival) -> bool:
        """Hold a tenant to its slots if its pace follows from them. A plan finds the others'."""
        if (slots := self._front.paced_slots(arrival.tenant)) is None:
            return True
        self._run_replicas(arrival.at_s)
        streams = self._in_slots[arrival.tenant, arrival.tier]
        streams[:] = [each for each in streams if each.ended_s(arrival.at_s) is None]
        return len(streams) < slots

    def _send(self, arrival: Arrival, started: Started, at_s: float) -> _Stream:
        request, gate = started.request, started.gate
        self._spillway.guide(request.route)
        replica = self._replicas[preferences(request.owner, request.route, self._replicas)[0]]
        replica.send(at_s + TRANSIT_IN_S, request)
        ready_s = replica.ready_s[request.request_id]
        replay = Replay(gate, ready_s, self._transit_s) if gate else None
        stream = _Stream(
            request.request_id, arrival, started.admission, ready_s, replay, self._transit_s
        )
        self._streams.append(stream)
        if gate and self._front.policy.capabilities.caches:
            self._unsettled[arrival.tenant][stream] = started
        return stream

    # Flex requests try on the front's clock, on which each answer comes `front_s` after its cause.

    def _set_next_try(self, tenant: str) -> None:
        line = self._lines[tenant]
        if line.waiting:
            at_s = max(line.free_s, line.waiting[0].at_s + self._front_s)
            heapq.heappush(self._tries, (at_s, tenant))

    def _try_flex_until(self, until_s: float) -> None:
        while self._tries and self._tries[0][0] < until_s:
            at_s, tenant = heapq.heappop(self._tries)
            self._run_replicas(at_s)
            self._settle_ended(self._lines[tenant], at_s)
            self._settle_prefixes(tenant, at_s)
            self._try_first(self._lines[tenant], at_s)
            self._set_next_try(tenant)

    def _settle_ended(self, line: _FlexLine, at_s: float) -> None:
        for stream in list(line.running):
            if (ended_s := stream.ended_s(at_s)) is not None:
                line.running.remove(stream)
                self._front.ledger.settle_flex(stream.arrival.tenant)
                if stream.replay:
                    line.window.note_end(stream.request_id, ended_s + self._front_s)

    def _try_first(self, line: _FlexLine, at_s: float) -> None:
        arrival = line.waiting[0]
        if at_s > arrival.at_s + self._front_s + self._config.flex_wait_s:
            self._refused.append(line.waiting.popleft())
            return
        line.free_s = at_s + self._front_s
        if not (started := self._front.try_flex(arrival, line.window, at_s)):
            line.free_s += FLEX_RETRY_S
            return
        stream = self._send(line.waiting.popleft(), started, at_s)
        line.running.append(stream)
        if started.gate:
            line.window.note_start(stream.request_id, started.gate, lag_s=2 * self._front_s)
