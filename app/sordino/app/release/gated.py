"""An answer that leaves through the kernel's gate, with what the operator is told of its slips."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from sordino.app.protocol import errors
from sordino.app.protocol.errors import ApiError, Kind, log_failure
from sordino.app.protocol.frames import Usage
from sordino.app.release.release import AnswerTerms, Release
from sordino.app.release.summary import Slip
from sordino.metering.bound.budget import Settlement
from sordino.metering.bound.call import Call
from sordino.metering.bound.flex import FlexWindow
from sordino.metering.bound.gate import Ending, Gate
from sordino.metering.bound.hold import Hold
from sordino.metering.bound.stream import GatedStream
from sordino.replicas.protocol.outputs import EngineOutput, Outputs
from sordino.replicas.protocol.refusal import RequestRefusedError
from sordino.replicas.protocol.request import Route


class CachedTokens(NamedTuple):
    """The counts of cached tokens that a paced tenant may be told. Neither is the replica's."""

    expected: int
    if_early: int


class Gated(Release):
    """An answer in a gated pool."""

    def __init__(
        self,
        terms: AnswerTerms,
        hold: Hold,
        *,
        call: Call,
        gate: Gate,
        route: Route,
        cached_tokens: CachedTokens,
        is_bounded: bool,
        window: FlexWindow | None,
    ) -> None:
        """Count the request in `window` while it runs, if it is flex."""
        super().__init__(terms, hold)
        self._call, self._gate, self._route, self._window = call, gate, route, window
        self._cached_tokens, self._is_bounded = cached_tokens, is_bounded
        self._slips: list[Slip] = []
        self._earlier_microbits = 0  # spent before the next frame's looks
        if window:
            lag_s = call.clock.dither_s + 2 * call.clock.front_s
            window.note_start(terms.request_id, gate, lag_s)

    async def _release(self, outputs: Outputs) -> None:
        stream = GatedStream(
            call=self._call,
            gate=self._gate,
            hold=self._hold,
            inbox=self._inbox,
            is_unary=self._terms.framing.is_unary,
            deliver=self._deliver,
        )
        ending = await stream.run(outputs, _log_replica_failure)
        self.last_look_s = stream.last_look_s
        if ending is not Ending.FINISHED:
            self.outbox.put(self._error_for(ending))

    def usage(self) -> Usage:
        cached = self._cached_tokens
        return Usage(
            prompt_tokens=self._terms.prompt_tokens,
            completion_tokens=self._completion_tokens,
            cached_tokens=cached.if_early if self._gate.was_early else cached.expected,
            microbits=self._gate.purse.spent_microbits,
            slips=self._gate.slips,
            bounded=self._is_bounded,
            tier=self._terms.tier,
        )

    def slips(self) -> list[Slip]:
        is_waiting = self._gate.slips > len(self._slips)
        return [*self._slips, self._slip([])] if is_waiting else self._slips

    def causes(self) -> dict[str, int]:
        early_microbits = self._gate.early_microbits
        causes = Counter({"punctual": self._gate.purse.spent_microbits - early_microbits})
        if early_microbits:
            causes["early_look"] = early_microbits
        for slip in self.slips():
            causes.update({slip.cause: slip.microbits, "punctual": -slip.microbits})
        return dict(causes)

    def settlement(self) -> Settlement:
        if self._window or self._gate.was_early is None:  # a scout's look is not about the cache
            return super().settlement()
        return replace(super().settlement(), was_early=self._gate.was_early)

    def note_end(self, ended_s: float) -> None:
        if self._window:
            self._window.note_end(self._terms.request_id, ended_s + self._call.clock.front_s)

    def _deliver(self, released: list[EngineOutput]) -> None:
        """Send a frame, and note for the operator how long before its due time it had come."""
        gate, inbox = self._gate, self._inbox
        self._slacks_s.append(gate.last_due_s - inbox.ready_s[inbox.released_tokens - 1])
        if gate.slips > len(self._slips):
            self._slips.append(self._slip(released))
        self._earlier_microbits = gate.purse.spent_microbits
        self._send(released)

    def _slip(self, frame: list[EngineOutput]) -> Slip:
        """Describe the latest slip, for the operator. `frame` is empty if it was never released."""
        cause, step = "overload", frame[-1].step if frame else None
        if step and not self.outputs and frame[-1].cached_tokens < self._cached_tokens.expected:
            cause = "cold_cache"
        if frame and self._slacks_s[-1] > 0:
            cause = "late_level"  # the frame was here, but Redis had not given the level
        if self._route.disrupted:
            cause = "replica_failure"
        earlier_microbits = self._earlier_microbits or self._gate.early_microbits
        microbits = self._gate.purse.spent_microbits - earlier_microbits
        return Slip(len(self.outputs), cause, microbits, step)

    def _error_for(self, ending: Ending) -> ApiError:
        if ending is Ending.GAVE_UP:
            message = "The next token was not ready by the last time that it could be released."
            return ApiError(Kind.UNAVAILABLE, "gave_up", message, may_retry=False)
        if ending is Ending.OUT_OF_BITS and self._hold.refusal:
            return errors.exhausted(self._hold.refusal)
        return errors.ledger_unavailable()


def _log_replica_failure(error: Exception) -> None:
    if not isinstance(error, RequestRefusedError):  # for which the replica has logged the reason
        log_failure("A replica failed", error)
