"""How many replicas a pool needs: its tenants' demand, and more if slack is shrinking."""

import math
from collections import Counter, deque
from dataclasses import dataclass
from typing import Any

from sordino.replicas.protocol.request import EngineRequest

REPORTED_TENANTS = 200  # the busiest, which a replica names to the operator

_TIGHT_PART = 0.5  # a token with less than this part of `first_ms` to spare was a near thing
_TIGHT_LEVEL = 5  # levels keep slack small, so there the sign is a need for gaps twice as wide
_WINDOW_S = 5
_GROW_AT, _HOLD_AT = 0.05, 0.02  # tight requests, as a part of all


@dataclass(eq=False, slots=True)
class Stream:
    """One request, while it counts towards its replica's demand."""

    request: EngineRequest
    received_s: float
    tokens: int = 0
    is_tight: bool = False
    ends_s: float = math.inf
    peak_level: int = 0  # of the pool, since it came


class Demand:
    """The demand on one replica. It reads no clock, since times are arguments.

    A paced request counts from its arrival, however far ahead its tenant's prompt clock is, until
    its last token is due, however early the engine finished it. Flex work counts only once it is
    late: it is there to fill the replicas that the pool has.
    """

    def __init__(self) -> None:
        self.need = 0  # the level that the replica asks for
        self._streams: set[Stream] = set()
        self._arrivals: deque[float] = deque()
        self._tight: deque[float] = deque()

    def open(self, request: EngineRequest, now_s: float) -> Stream:
        self._streams.add(stream := Stream(request, now_s))
        return stream

    def follow(self, level: int) -> None:
        for stream in self._streams:
            stream.peak_level = max(stream.peak_level, level)

    def note_token(self, stream: Stream, is_last: bool, now_s: float) -> None:
        """Count a token, and note whether it was made with too little slack."""
        if deadlines := stream.request.deadlines:
            schedule, level = deadlines.schedule, deadlines.level
            if is_flex := stream.request.tier == "flex":
                level = deadlines.level_in(max(level, stream.peak_level))
            due_s = stream.received_s + deadlines.first_due_s
            due_s += stream.tokens * schedule.gap_s(level=level)
            if level != deadlines.level:
                due_s += deadlines.put_off_s(deadlines.level, level)
            if not (stream.tokens or is_flex):
                self._arrivals.append(now_s)
            if schedule.adapts and not is_flex:
                is_tight = self.need >= _TIGHT_LEVEL
            else:
                is_tight = due_s - now_s < _TIGHT_PART * deadlines.notice_s()
            # A resumed request is late because a replica failed, which more would not mend.
            if is_tight and not (stream.is_tight or stream.request.produced):
                stream.is_tight = True
                self._tight.append(now_s)
            if is_last:
                stream.ends_s = due_s
        stream.tokens += 1

    def close(self, stream: Stream) -> None:
        """Note that the engine is done with a stream. A paced one that finished still counts."""
        if stream.ends_s == math.inf:
            self._streams.discard(stream)

    def by_tenant(self, now_s: float) -> Counter[str]:
        self._streams = {stream for stream in self._streams if stream.ends_s > now_s}
        return Counter(stream.request.tenant for stream in self._streams)

    def figures(self, now_s: float) -> dict[str, float]:
        """Return the figures that `wanted_replicas` adds up."""
        for times_s in (self._arrivals, self._tight):
            while times_s and times_s[0] < now_s - _WINDOW_S:
                times_s.popleft()
        running = self.by_tenant(now_s).total()
        flex = sum(stream.request.tier == "flex" for stream in self._streams)
        streams = max(running - flex, min(running, 1))  # the last replica stays for it
        return {"streams": streams, "jobs": len(self._arrivals), "tight": len(self._tight)}


def is_short_of_slack(jobs: float, tight: float) -> bool:
    """Say whether too many of the recent requests had tokens that were nearly late.

    `jobs` is what `sordino status --json` calls the requests that began lately.
    """
    return tight > max(2, _GROW_AT * jobs)  # one or two may be anyone's bad luck


def wanted_replicas(streams: float, jobs: float, tight: float, running: int, target: int) -> int:
    """Return how many replicas a pool should have, at `target` streams for each."""
    wanted = math.ceil(streams / target)
    if is_short_of_slack(jobs, tight):
        return max(wanted, running + 1)
    return max(wanted, running) if tight > _HOLD_AT * jobs else wanted


class DemandPolicy:
    """The policy for Ray Serve's autoscaler, which adds the bounds and the delays."""

    def __init__(self, target_streams: int) -> None:
        self._target_streams = target_streams

    def __call__(self, context: Any) -> tuple[int, dict[str, Any]]:
        def total(name: str) -> float:
            by_replica = (context.aggregated_metrics or {}).get(name, {})
            return float(sum(by_replica.get(replica, 0) for replica in context.running_replicas))

        # Serve's own count is of the calls that wait for a first replica.
        streams = total("streams") + context.total_queued_requests
        running, target = context.current_num_replicas, self._target_streams
        return wanted_replicas(streams, total("jobs"), total("tight"), running, target), {}
