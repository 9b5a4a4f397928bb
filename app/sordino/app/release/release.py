"""How a replica's tokens become a client's frames: through the gate, or at full speed.

Nothing else in the front reads what a replica sends.
"""

import asyncio
from abc import ABC, abstractmethod
from collections import Counter
from contextlib import aclosing
from typing import NamedTuple

from sordino.app.protocol import errors
from sordino.app.protocol.errors import ApiError, Kind, log_failure
from sordino.app.protocol.frames import Frame, Usage
from sordino.app.release.driver import POLL_S, Ending, drive
from sordino.app.release.front_clock import FrontClock
from sordino.app.release.hold import Hold
from sordino.app.release.outbox import Outbox
from sordino.app.release.summary import ReleaseSummary, Slip
from sordino.metering.gate import Gate
from sordino.replicas.protocol.framing import Framing
from sordino.replicas.protocol.outputs import EngineOutput, Outputs
from sordino.replicas.protocol.refusal import RequestRefusedError
from sordino.replicas.protocol.request import Route, Tier
from sordino.replicas.protocol.tokens import Token

_PATIENCE_RENEWED_S = 0.1  # and not for each token of a frame, since a timer is dear


class CachedTokens(NamedTuple):
    """What a paced tenant is told. It is never the replica's count."""

    expected: int
    if_early: int


class Release(ABC):
    """A tenant sees the outbox and the usage. The rest is for the ledger and the operator."""

    def __init__(self, prompt_tokens: int, max_tokens: int, framing: Framing, tier: Tier) -> None:
        self.outbox = Outbox()
        self.ended_s: float | None = None  # when a gate was to take its last look
        self.outputs: list[EngineOutput] = []  # released, whatever the engine has computed
        self.ready_times_s: list[float] = []
        self.release_times_s: list[float] = []
        self.slacks_s: list[float] = []
        self.is_finished = False
        self.is_silent = False  # its one token is released without its id or text
        self._prompt_tokens = prompt_tokens
        self._max_tokens = max_tokens
        self._framing = framing
        self._tier = tier
        self._inbox: list[EngineOutput] = []  # all that came, released or not

    async def run(self, outputs: Outputs, hold: Hold) -> None:
        """Fills the outbox, ending with a last frame or an error."""
        try:
            await self._release(outputs, hold)
        except Exception as error:
            self.outbox.put(errors.as_api_error(error))

    @abstractmethod
    async def _release(self, outputs: Outputs, hold: Hold) -> None: ...

    @abstractmethod
    def usage(self) -> Usage: ...

    @abstractmethod
    def causes(self) -> dict[str, int]:
        """The micro-bits charged, by what they went to."""

    def slips(self) -> list[Slip]:
        return []

    def was_early(self) -> bool | None:
        return None

    def summary(self, arrival_s: float, route: Route) -> ReleaseSummary:
        return ReleaseSummary(
            self.usage(),
            self.outputs,
            self.is_finished,
            arrival_s,
            self.ready_times_s,
            self.release_times_s,
            self.slacks_s,
            self.slips(),
            self.causes(),
            route.replica or "",
            len(route.failed),
        )

    @property
    def _completion_tokens(self) -> int:
        has_none = self.is_silent or (self.outputs and self.outputs[0].token.vectors)
        return 0 if has_none else len(self.outputs)

    def end_at(self, max_tokens: int) -> None:
        self._max_tokens = min(self._max_tokens, max_tokens)

    def tokens_here(self, wanted: int) -> int:
        waiting = len(self._inbox) - len(self.outputs)
        if waiting >= wanted:
            return wanted
        return waiting if waiting and self._inbox[-1].token.finish_reason else 0

    def _emit(self, tokens: int) -> bool:
        start = len(self.outputs)
        self.outputs += self._inbox[start : start + tokens]
        if self.is_silent:
            (output,) = self.outputs
            token = Token(0, "", "length", prompt_scores=output.token.prompt_scores)
            self.outputs = [output._replace(token=token)]
        self.release_times_s += [asyncio.get_running_loop().time()] * tokens
        finish_reason = self.outputs[-1].token.finish_reason
        if len(self.outputs) == self._max_tokens:  # no more is held, whatever the replica says
            finish_reason = finish_reason or "length"
        self.is_finished = finish_reason is not None
        if self.is_finished or not self._framing.is_unary:
            sent = [each.token for each in self.outputs[0 if self._framing.is_unary else start :]]
            usage = self.usage() if self.is_finished else None
            self.outbox.put(Frame("".join([t.text for t in sent]), (*sent,), finish_reason, usage))
        return self.is_finished


class Gated(Release):
    def __init__(
        self,
        prompt_tokens: int,
        max_tokens: int,
        framing: Framing,
        tier: Tier,
        cached_tokens: CachedTokens,
        gate: Gate,
        clock: FrontClock,
        route: Route,
        bounded: bool,
    ) -> None:
        super().__init__(prompt_tokens, max_tokens, framing, tier)
        self._cached_tokens = cached_tokens
        self._gate = gate
        self._clock = clock
        self._route = route
        self._bounded = bounded
        self.looked_s = 0.0
        self._slips: list[Slip] = []
        self._spent_microbits = 0  # when the next frame's looks were still to come

    async def _release(self, outputs: Outputs, hold: Hold) -> None:
        receiving = asyncio.create_task(_receive(outputs, self._inbox, self.ready_times_s))
        try:
            ending = await drive(self._gate, hold, self, self._clock, self._framing.is_unary)
        finally:
            receiving.cancel()  # and not awaited: that would wait on a replica
        self.ended_s = self.looked_s
        if ending is not Ending.FINISHED:
            self.outbox.put(_explain(ending, hold))

    def usage(self) -> Usage:
        return Usage(
            self._prompt_tokens,
            self._completion_tokens,
            self._cached_tokens.if_early if self._gate.was_early else self._cached_tokens.expected,
            self._gate.spent_microbits,
            self._gate.slips,
            self._bounded,
            self._tier,
        )

    def slips(self) -> list[Slip]:
        is_waiting = self._gate.slips > len(self._slips)
        return [*self._slips, self._slip(0)] if is_waiting else self._slips

    def causes(self) -> dict[str, int]:
        causes = Counter({"punctual": self._gate.spent_microbits - self._gate.early_microbits})
        if self._gate.early_microbits:
            causes["early_look"] = self._gate.early_microbits
        for slip in self.slips():
            causes.update({slip.cause: slip.microbits, "punctual": -slip.microbits})
        return dict(causes)

    def was_early(self) -> bool | None:
        return self._gate.was_early

    def let_through(self, tokens: int) -> bool:
        if self._gate.slips > len(self._slips):
            self._slips.append(self._slip(tokens))
        ready_s = self.ready_times_s[len(self.outputs) + tokens - 1]
        self.slacks_s.append(self._gate.last_due_s - ready_s)
        self._spent_microbits = self._gate.spent_microbits
        return self._emit(tokens)

    def _slip(self, tokens: int) -> Slip:
        """With no tokens, of a frame that was never released."""
        output = self._inbox[last := len(self.outputs) + tokens - 1] if tokens else None
        step = output.step if output else None
        is_cold = step and output and output.cached_tokens < self._cached_tokens.expected
        cause = "cold_cache" if is_cold and not self.outputs else "overload"
        if output and self.ready_times_s[last] < self._gate.last_due_s:
            cause = "late_level"  # the frame was here, but Redis had not given the level
        if self._route.disrupted:
            cause = "replica_failure"
        microbits = self._gate.spent_microbits - (
            self._spent_microbits or self._gate.early_microbits
        )
        return Slip(len(self.outputs), cause, microbits, step)


class Ungated(Release):
    def __init__(
        self,
        prompt_tokens: int,
        max_tokens: int,
        framing: Framing,
        tier: Tier,
        query_microbits: int,
        give_up_s: float,
    ) -> None:
        super().__init__(prompt_tokens, max_tokens, framing, tier)
        self._query_microbits = query_microbits
        self._give_up_s = give_up_s

    async def _release(self, outputs: Outputs, hold: Hold) -> None:
        loop = asyncio.get_running_loop()
        heard_s = loop.time()
        try:
            async with aclosing(outputs), asyncio.timeout(self._give_up_s) as patience:
                async for output in outputs:
                    self.ready_times_s.append(now_s := loop.time())
                    self._inbox.append(output)
                    released = len(self.outputs)
                    frame_end = released + self._framing.size(released)
                    if hold.reserve.first_tokens < self._max_tokens:
                        await self._hold_tokens(hold, frame_end)
                    tokens = self.tokens_here(min(frame_end, self._max_tokens) - released)
                    if tokens or now_s > heard_s + _PATIENCE_RENEWED_S:
                        patience.reschedule((heard_s := now_s) + self._give_up_s)
                    if not hold.is_leased_at(loop.time()):
                        self.outbox.put(errors.ledger_unavailable())
                        return
                    if tokens and self._emit(tokens):
                        return
        except RequestRefusedError as refusal:
            problem = "this pool's server refused it, and the operator's log has the details"
            self.outbox.put(errors.invalid(refusal.field or "body", problem, "engine_refused"))
        except Exception as error:
            log_failure("A replica failed", error)
        finally:
            # Also if Ray cancelled the call under us. After a last frame, nobody reads this.
            message = "The engine failed before the answer was complete."
            self.outbox.put(ApiError(Kind.UNAVAILABLE, "engine_unavailable", message))

    async def _hold_tokens(self, hold: Hold, frame_end: int) -> None:
        """Have the hold grow, and wait if the engine has outrun it, for as long as it is leased."""
        now = asyncio.get_running_loop().time
        hold.want(hold.reserve.wanted_tokens(len(self.outputs)), hold.microbits, now())
        while (limit := hold.limit_for(frame_end)) is None and hold.is_leased_at(now()):  # noqa: ASYNC110
            await asyncio.sleep(POLL_S)
        self.end_at(limit or self._max_tokens)

    def usage(self) -> Usage:
        return Usage(
            self._prompt_tokens,
            self._completion_tokens,
            self.outputs[-1].cached_tokens if self.outputs else 0,
            self._query_microbits,
            slips=0,
            bounded=False,
            tier=self._tier,
        )

    def causes(self) -> dict[str, int]:
        return {"flat": self._query_microbits}


async def _receive(outputs: Outputs, inbox: list[EngineOutput], ready_s: list[float]) -> None:
    """To the gate, a replica that fails is one whose next token is not here."""
    now = asyncio.get_running_loop().time
    try:
        async with aclosing(outputs):
            async for output in outputs:
                ready_s.append(now())
                inbox.append(output)
    except RequestRefusedError:
        pass  # the replica has logged why. The client learns of it only by its looks
    except Exception as error:
        log_failure("A replica failed", error)


def _explain(ending: Ending, hold: Hold) -> ApiError:
    if ending is Ending.GAVE_UP:
        message = "The next token was not ready by the last time that it could be released."
        return ApiError(Kind.UNAVAILABLE, "gave_up", message, may_retry=False)
    if ending is Ending.OUT_OF_BITS and hold.refusal:
        return errors.exhausted(hold.refusal)
    return errors.ledger_unavailable()
