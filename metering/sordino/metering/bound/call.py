"""One call on the front's clock: its arrival, its permit, its turns at the ledger, and its end.

Headers, refusals, reports and a call's end have no gate, and a caller with no hold cannot pay for a
look. So they are masked, and not priced: each leaves `front_s` after what it follows, plus a random
delay. One that is not ready by then leaves at the next multiple, and is counted. This is what
assumption 1 rests on.
"""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Hashable
from enum import Enum, auto
from typing import Any, NamedTuple, ParamSpec, TypeVar

from sordino.metering.bound.budget import (
    Admission,
    Amounts,
    Claim,
    Extension,
    LedgerUnavailableError,
    Refusal,
    Settlement,
)
from sordino.metering.bound.clock import FrontClock, sleep_until
from sordino.metering.bound.flex import Place
from sordino.metering.bound.permits import BYTE_S, SMALL_BYTES, CallError, Permit, RateLimiter
from sordino.metering.bound.tasks import spawn, uninterrupted
from sordino.metering.bound.turns import SETTLE_WAIT_S, LedgerCalls, Tenant, Turn

_T = TypeVar("_T")
_P = ParamSpec("_P")

_LATE_WRITE_S = 0.005
# The time allowed for settling a long history, and for writing a reply that is not small.
_HISTORY_TOKEN_S, _REPLY_BYTE_S = 1e-6, 1e-6


class State(Enum):
    NOTICED = auto()  # its headers have come
    TRUSTED = auto()  # it is the operator's, so it keeps no clock
    READING = auto()  # it has asked for its permit. Until its body has come, its clock stands still
    ARRIVED = auto()  # its time of arrival is fixed, and it has a turn at the ledger
    QUEUED = auto()  # it is a flex request, and waits with no hold
    ADMITTED = auto()  # it has a hold, and its headers are not yet due
    STREAMING = auto()  # its headers have left, and its gate sets the times
    ENDED = auto()  # its last look has been taken, and its hold is being settled


# A call may also be refused or cancelled in any state. One with a hold then ends first.
NEXT_STATES = {
    State.NOTICED: {State.TRUSTED, State.READING},
    State.TRUSTED: set(),
    State.READING: {State.ARRIVED},
    State.ARRIVED: {State.QUEUED, State.ADMITTED},
    State.QUEUED: {State.ADMITTED},
    State.ADMITTED: {State.STREAMING, State.ENDED},
    State.STREAMING: {State.ENDED},
    State.ENDED: set(),
}


class Retry(NamedTuple):
    """The answer of a flex request's try, if it must wait on."""

    after_s: float


class Call:
    """One call, or one further choice of a call. It moves only as `NEXT_STATES` allows."""

    _permit: Permit  # from READING on
    _turn: Turn  # from ARRIVED on
    _settle_turn: Turn  # from ENDED on

    def __init__(self, clock: FrontClock, ledger: LedgerCalls, limiter: RateLimiter) -> None:
        self.state = State.NOTICED
        self.clock = clock  # until its pool is known, the slowest that it could be
        self._ledger, self._limiter, self._now = ledger, limiter, asyncio.get_running_loop().time
        self.from_s = self._now()  # the time for its next answer counts from here
        self.came_s = self.from_s  # when its body had come, or it last tried to be admitted
        self._left_s = self.from_s  # when its latest answer was due
        self._paused_s: float | None = None
        self._drawn_dither_s: float | None = None
        self._is_due = False  # the time for its next answer has come
        self._leader: Call | None = None  # if it is a further choice of another call
        self._streaming: set[Call] = set()  # among itself and the other choices

    # What a transport may do

    def guard(self, send: Callable[_P, Awaitable[_T]]) -> Callable[_P, Awaitable[_T]]:
        """Wrap one of a transport's ways to write, so that nothing leaves before its time.

        A route is given only what this returns, so it cannot forget to wait. While any of the
        call's choices streams, a write passes at once, since a gate has timed it.
        """

        async def send_in_time(*args: _P.args, **kwargs: _P.kwargs) -> _T:
            if not self._streaming:
                await self._wait()
            return await send(*args, **kwargs)

        return send_in_time

    def trust(self) -> None:
        """Take the operator's own call off the clock, since it has nothing to hide."""
        self._move_to(State.TRUSTED)
        self._is_due = True

    async def refuse(self, error: CallError, credentials: Hashable) -> None:
        """Wait until a refusal is due. If the call had no permit, count it against its key."""
        await self._wait()
        await self._limiter.hold_back(error, credentials)

    def allow_for_reply(self, size_bytes: int) -> None:
        """Give the reply of a call that has ended some time of its own, if it is large."""
        if size_bytes > SMALL_BYTES:
            self._restart(self._left_s, size_bytes * _REPLY_BYTE_S)

    # From its headers to its arrival

    @staticmethod
    async def wait_out_read(began_s: float, read_s: float, front_s: float) -> bool:
        """Make a read of the caller's key last half of `front_s`, or whole ones more.

        Else its length would decide whether a call with another of the tenant's keys came first.
        Return whether that took any waiting.
        """
        if not front_s or read_s < began_s:
            return False
        end_s = began_s + (math.ceil((read_s - began_s) / front_s - 0.5) + 0.5) * front_s
        if is_early := end_s > asyncio.get_running_loop().time():
            await sleep_until(end_s)
        return is_early

    @contextlib.asynccontextmanager
    async def permitted(self, caller: Hashable) -> AsyncIterator[None]:
        """Hold a permit until the answer is due, so that no debt shows when it was ready."""
        self._move_to(State.READING)
        self._paused_s = self._now()
        if self._leader:
            self._permit = self._leader._permit.companion()
        else:
            self._permit = await self._limiter.acquire(caller)
        with self._permit:
            try:
                try:
                    yield
                finally:
                    self.give_up_turn()
            except Exception:
                await self._wait()
                raise
            await self._wait()

    @property
    def size_bytes(self) -> int:
        """The size of its body, or of as much as has come."""
        return self._permit.size_bytes

    @size_bytes.setter
    def size_bytes(self, size_bytes: int) -> None:
        self._permit.size_bytes = size_bytes

    def arrive(self, tenant: Tenant, *, is_gated: bool, context_tokens: int) -> None:
        """Fix its time of arrival, now that its body has come, and take its turn at the ledger.

        Behind a gate, that is when its body counts as read. Elsewhere times are not hidden, so no
        call need wait for another.
        """
        self._move_to(State.ARRIVED)
        self.came_s = self.arrival_s()
        if is_gated:
            self.from_s = self._permit.read_by(self.came_s, context_tokens)
        self._turn = self._ledger.turn(tenant, self.from_s if is_gated else None)

    def arrival_s(self) -> float:
        """Start its clock again, and return when it came, plus its wait in whole steps."""
        if self._paused_s is not None:
            self.from_s += self.clock.whole_steps(self._now() - self._paused_s)
            self._paused_s = None
        return self.from_s

    def choose_pool(
        self, tenant: Tenant, clock: FrontClock, *, is_gated: bool, later_s: float = 0
    ) -> None:
        """Keep the clock of the pool that it asks for. A gate adds `later_s` to its arrival."""
        self.clock = clock
        if is_gated and later_s:
            self._turn.leave()
            self.from_s += later_s
            self._turn = self._ledger.turn(tenant, self.from_s)
        elif self._turn.is_ordered and not is_gated:
            self._turn.leave()
            self._turn, self.from_s = self._ledger.turn(tenant, None), self.came_s

    async def further_choices(self, count: int) -> list["Call"]:
        """Make a call for each further choice of its request. They all arrive at one time."""
        arrival = Call(self.clock, self._ledger, self._limiter)
        arrival.from_s = self.from_s
        if self.size_bytes > SMALL_BYTES:
            await arrival._wait()  # or their turns would follow how long it took to parse
            arrival._restart(arrival._left_s)
        calls = [Call(self.clock, self._ledger, self._limiter) for _ in range(count)]
        for call in calls:
            call.from_s, call._leader, call._streaming = arrival.from_s, self, self._streaming
        return calls

    # A report

    def report_time_s(self) -> float:
        """Return the time that a report describes.

        It has the answer's own dither, or a refilling bucket would give the bare arrival.
        """
        return self.arrival_s() + self._dither_s - self.clock.answer_dither_s

    async def read_ledger(
        self, tenant: Tenant, fetch: Callable[[float | None], Awaitable[_T]], *, is_gated: bool
    ) -> _T:
        """Read a report in the tenant's order. `fetch` is given the time as of which to ask."""
        at_s = self.report_time_s()
        with self._ledger.turn(tenant, at_s if is_gated else None) as turn:
            return await turn.read(fetch)

    def allow_for_report(self, size_bytes: int) -> None:
        """Count a report's size against the caller, and allow the time to write it."""
        self.size_bytes = size_bytes
        self.from_s += size_bytes * BYTE_S

    # From its arrival to its hold

    async def defer_cancel_until_headers(self, work: Coroutine[Any, Any, _T]) -> _T:
        """Do work that comes before the headers. A cancellation waits for it, as a refusal does.

        Else a caller that left at a chosen instant would learn, from its balance, how far the front
        had got. A refusal waits since it cancels the request's other choices.
        """

        async def refusing_on_time() -> _T:
            try:
                return await work
            except CallError:
                self.give_up_turn()
                await self._wait()
                raise

        return await (uninterrupted(refusing_on_time()) if self.clock.front_s else work)

    async def use_turn(self, work: Callable[[], Awaitable[_T]]) -> _T:
        """Do the work that ends in its Admit. Its tenant's later calls wait until then."""

        async def in_turn() -> _T:
            with self._turn:
                return await work()

        return await self.defer_cancel_until_headers(in_turn())

    async def wait_for_turn(self) -> None:
        await self._turn.wait()

    def give_up_turn(self) -> None:
        if self.state not in (State.NOTICED, State.TRUSTED, State.READING):
            self._turn.leave()

    async def admit(self, claim: Claim, prompt_tokens: int) -> Admission | Refusal:
        """Send its Admit. If that is cut short the hold may exist, so it is settled."""
        if not self.clock.front_s:  # else when its headers are due, which is public
            self._permit.free_place()
        try:
            answer = await self._turn.admit(claim)
        except (LedgerUnavailableError, asyncio.CancelledError) as error:
            has_left = isinstance(error, asyncio.CancelledError)
            used = Amounts(queries=1, tokens=prompt_tokens) if has_left else Amounts()
            settling = self._turn.again(self._now()).settle(Settlement(claim.request_id, used))
            spawn(self._ledger.settling, settling)
            raise
        if isinstance(answer, Admission):
            self._move_to(State.ADMITTED)
        return answer

    # A flex request

    async def join_queue(self, join: Callable[[], Awaitable[_T]]) -> tuple[_T, float]:
        """Use its turn to join a queue. Return what `join` does, and when it may first try."""

        async def joining() -> _T:
            with self._turn:
                joined = await join()
            await self._wait()
            return joined

        joined = await self.defer_cancel_until_headers(joining())
        self._move_to(State.QUEUED)
        self._permit.refund()
        return joined, max(self._left_s, self.from_s)

    async def try_until(
        self, until_s: float, place: Place, attempt: Callable[[float], Awaitable[_T | Retry]]
    ) -> _T | None:
        """Try to be admitted, at times that follow only from its tenant's earlier answers.

        `attempt` is given the time of each try. Return None if none succeeded by `until_s`.
        """
        outcome: _T | Retry = Retry(0)
        try:
            while isinstance(outcome, Retry):
                at_s = max(self._left_s, self.from_s) + outcome.after_s
                try:
                    async with asyncio.timeout_at(until_s):
                        at_s = max(at_s, await place.first_from_s())
                        self._turn = self._turn.again(at_s)
                        await sleep_until(at_s)
                except TimeoutError:
                    self._turn.leave()
                    self._restart(until_s)
                    return None
                with self._turn:
                    self._restart(at_s)
                    self.came_s = place.tried_s = at_s
                    outcome = await self.defer_cancel_until_headers(self._try(attempt, at_s))
        except BaseException:
            self._turn.leave()  # at once: another choice may be behind it
            self._permit.charge()
            raise
        return outcome

    async def _try(
        self, attempt: Callable[[float], Awaitable[_T | Retry]], at_s: float
    ) -> _T | Retry:
        outcome = await attempt(at_s)
        if isinstance(outcome, Retry):
            self._turn.leave()
            await self._wait()
        elif self.clock.front_s and self._now() > at_s + self.clock.front_s:
            self.clock.count_late("answer")  # the next turn shows it, if the headers do not
        return outcome

    # From its hold to its end

    async def stream(self, deliver: Callable[[], Awaitable[None]]) -> None:
        """Deliver the answer, once its headers are due. A cancellation waits for that time too."""
        try:
            await self._wait()
            self._permit.refund()
            self._move_to(State.STREAMING)
            self._streaming.add(self)
            await deliver()
        except asyncio.CancelledError:
            await self._wait()
            raise
        finally:
            self._streaming.discard(self)

    async def wait_for_look(self, due_s: float, last_look_s: float, *, writes: bool) -> float:
        """Sleep until a look is to be taken, and return that time.

        A look is taken when its frame would be written, so that the two need one wake-up. One that
        writes nothing is not dithered, and waits for the next multiple of `front_s`.
        """
        clock = self.clock
        if clock.front_s and not writes:
            await clock.sleep_until(at_s := clock.on_grid(due_s))
        else:
            await self._wake_to_write(at_s := max(due_s + clock.dither(), last_look_s))
        return at_s

    async def extend(self, request_id: str, wanted: Amounts, at_s: float) -> Extension | None:
        """Send an Extend as of `at_s`. Its answer counts only from `front_s` later."""
        with self._turn.again(at_s) as turn:
            extension = await turn.extend(request_id, wanted)
        await sleep_until(at_s + self.clock.front_s)
        return extension

    def end(self, last_look_s: float | None, tokens: int) -> float:
        """Note that no more is released, after this many tokens in all. Return when it ended."""
        self._move_to(State.ENDED)
        self._permit.refund()
        more_s = tokens * _HISTORY_TOKEN_S if tokens > SMALL_BYTES else 0
        ended_s = self._restart(last_look_s or self._now(), more_s)
        self._settle_turn = self._turn.again(ended_s)
        return ended_s

    async def settle(
        self, build: Callable[[], Awaitable[Settlement]], then: Callable[[int | None], None]
    ) -> None:
        """Settle its hold, and wait until its end is due. `then` is given the unspent bits.

        Waiting for the ledger lets the caller's next request find its slot free at any ingress.
        """

        async def close() -> None:
            with self._settle_turn as turn:
                then(await turn.settle(await build()))

        await asyncio.wait([spawn(self._ledger.settling, close())], timeout=SETTLE_WAIT_S)
        await self._wait()

    @property
    def was_admitted(self) -> bool:
        return self.state in (State.ADMITTED, State.STREAMING, State.ENDED)

    def refused_at_s(self) -> float:
        """Return when a call that was never admitted counts as ended, on the ledger's clock."""
        # One that the rate limiter kept waiting has not been on the clock yet.
        waited_s = self.clock.whole_steps(self._now() - self._left_s)
        return self._ledger.time_at(self._left_s + waited_s)

    # The clock

    def _move_to(self, state: State) -> None:
        if state not in NEXT_STATES[self.state]:
            raise RuntimeError(f"a call cannot go from {self.state.name} to {state.name}")
        self.state = state

    @property
    def _dither_s(self) -> float:
        if self._drawn_dither_s is None:
            self._drawn_dither_s = self.clock.answer_dither()
        return self._drawn_dither_s

    def _restart(self, scheduled_s: float, more_s: float = 0) -> float:
        """Time the next answer from what was to happen then. Return when that counts as done."""
        done_s = scheduled_s + self.clock.whole_steps(self._now() - scheduled_s)
        self.from_s, self._drawn_dither_s, self._is_due = done_s + more_s, None, False
        return done_s

    async def _wait(self) -> None:
        """Wait until the next answer is due. After that, it returns at once until a restart."""
        if self._is_due or not (front_s := self.clock.front_s):
            return
        start_s = self.arrival_s() + self._dither_s
        if (multiple := max(1, math.ceil((self._now() - start_s) / front_s))) > 1:
            self.clock.count_late("answer")
        self._left_s = start_s + multiple * front_s
        await self._wake_to_write(self._left_s)
        self._is_due = True

    async def _wake_to_write(self, when_s: float) -> None:
        await self.clock.sleep_until(when_s)
        if self._now() > when_s + _LATE_WRITE_S:
            self.clock.count_late("write")
