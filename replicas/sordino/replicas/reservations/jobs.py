"""Work that is done beside the steps, on each party's own thread: masks, and loading adapters.

A job counts as done from a time on the model clock, and never from when it really ended. At that
time the kernel's `Jobs` looks at it. Each slice has these to itself, and so has unreserved work.
"""

from collections.abc import Callable, Container, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from sordino.metering.bound.reserved.stalls import Jobs
from sordino.replicas.protocol.adapters import AdapterRef
from sordino.replicas.scheduler.adapter_slots import IDLE_S, AdapterSlots, Claim
from sordino.replicas.scheduler.sequence import ScheduledChunk, SequenceState

# To compile a grammar, and for each token that a resumed request has made already.
_COMPILE_S, _COMPILE_CHARACTER_S, _REPLAY_TOKEN_S = 0.025, 5e-6, 5e-4

StartLoad = Callable[[AdapterRef, str], Future[Any]]  # it is given the party, for its thread


class _Threads:
    """Until when each party's thread is busy, by the model."""

    def __init__(self) -> None:
        self._busy_until_s: dict[str, float] = {}

    def finish_s(self, party: str, work_s: float, now_s: float) -> float:
        """Queue some work, and return when it ends."""
        busy = {name: until_s for name, until_s in self._busy_until_s.items() if until_s > now_s}
        busy[party] = busy.get(party, now_s) + work_s
        self._busy_until_s = busy
        return busy[party]


class Masks:
    """When each request with a grammar may next run."""

    def __init__(self, jobs: Jobs) -> None:
        self._jobs, self._threads = jobs, _Threads()
        self._due_s: dict[SequenceState, float] = {}

    def add(self, seq: SequenceState, now_s: float) -> None:
        request = seq.request
        if grammar := request.sampling.grammar:
            work_s = _COMPILE_S + _COMPILE_CHARACTER_S * len(grammar)
            work_s += _REPLAY_TOKEN_S * len(request.produced)
            self._put_off(seq, self._threads.finish_s(seq.party.name, work_s, now_s))

    def remove(self, seq: SequenceState) -> None:
        self._due_s.pop(seq, None)

    def unready(self, now_s: float) -> Container[SequenceState]:
        return {seq for seq, due_s in self._due_s.items() if due_s > now_s}

    def look(
        self,
        chunks: Iterable[ScheduledChunk],
        ends_s: float,
        has_mask: Callable[[SequenceState], bool],
    ) -> list[SequenceState]:
        """Look at the masks that a step needs, party by party. Return the requests that sit out."""
        by_party: dict[str, list[SequenceState]] = {}
        for chunk in chunks:
            if chunk.samples and chunk.seq in self._due_s:
                by_party.setdefault(chunk.seq.party.name, []).append(chunk.seq)
        late = []
        for party, seqs in by_party.items():
            if not self._jobs.are_done(party, ends_s, lambda: all(map(has_mask, seqs))):  # noqa: B023
                late += seqs
            for seq in seqs:
                self._put_off(seq, ends_s)
        return late

    def _put_off(self, seq: SequenceState, from_s: float) -> None:
        self._due_s[seq] = from_s + self._jobs.term_s(seq.party.name, from_s)


@dataclass(eq=False)
class _Load:
    future: Future[Any]
    party: str
    due_s: float
    is_done: bool = False  # as a look has found


class Adapters:
    """Some slots for adapters, and the requests that wait for one or for its load."""

    def __init__(self, jobs: Jobs, slots: int, start_load: StartLoad) -> None:
        self._jobs, self._slots, self._start_load = jobs, AdapterSlots(slots), start_load
        self._wanted: dict[Claim, AdapterRef] = {}
        self._seated: dict[Claim, None] = {}  # that have a slot, and wait for its load
        self._loads: dict[str, _Load] = {}
        self._threads = _Threads()

    def claim(self, adapter: AdapterRef, party: str, *, is_flex: bool, now_s: float) -> Claim:
        claim = Claim(adapter.id, party, is_flex, now_s)
        self._slots.waiting[claim], self._wanted[claim] = None, adapter
        return claim

    def leave(self, claim: Claim, now_s: float) -> None:
        del self._wanted[claim]
        self._seated.pop(claim, None)
        self._slots.leave(claim, now_s)

    def ready(self, now_s: float) -> Iterator[tuple[Claim, Future[Any]]]:
        """Yield each claim that may start now, with its load, which has ended well or badly."""
        if not (self._wanted or self._loads):
            return
        self._slots.drop_idle(now_s - IDLE_S)
        self._seated |= dict.fromkeys(self._slots.deal(now_s))
        for unheld in self._loads.keys() - self._slots.held:
            self._loads.pop(unheld).future.cancel()
        ready = [(claim, load) for claim in self._seated if (load := self._loaded(claim, now_s))]
        for claim, load in ready:
            del self._seated[claim]
            if load.future.exception():  # so that the next request tries again
                self._loads.pop(claim.adapter, None)
            yield claim, load.future

    def _loaded(self, claim: Claim, now_s: float) -> _Load | None:
        """Start a claim's load if need be, and look at it when it is due. Return it once done."""
        if claim.adapter not in self._loads:
            self._loads[claim.adapter] = self._start(self._wanted[claim], claim.party, now_s)
        load = self._loads[claim.adapter]
        if not load.is_done and load.due_s <= now_s:
            load.is_done = self._jobs.are_done(load.party, now_s, load.future.done)
            load.due_s = now_s + self._wanted[claim].load_s + self._jobs.term_s(load.party, now_s)
        return load if load.is_done else None

    def _start(self, adapter: AdapterRef, party: str, now_s: float) -> _Load:
        due_s = self._threads.finish_s(party, _COMPILE_S + adapter.load_s, now_s)
        due_s += self._jobs.term_s(party, now_s)
        return _Load(self._start_load(adapter, party), party, due_s)
