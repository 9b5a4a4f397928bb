"""How a replica's tokens become a client's frames: through the gate, or at full speed.

Nothing else in the front reads what a replica sends.
"""

import asyncio
import secrets
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass

from sordino.app.errors import (
    ApiError,
    Kind,
    as_api_error,
    exhausted,
    ledger_unavailable,
    log_failure,
)
from sordino.app.frames import Frame, Usage
from sordino.app.outbox import Outbox
from sordino.metering.driver import Ending, drive
from sordino.metering.gate import Gate
from sordino.metering.hold import Hold
from sordino.replicas.job import Step, Token
from sordino.replicas.routing import Route

Tokens = AsyncGenerator[Token, None]

_secure_random = secrets.SystemRandom()


@dataclass(frozen=True)
class Slip:
    token: int  # its place in the answer
    cause: str
    microbits: int
    step: Step | None  # None: the token was never released


class Release(ABC):
    """A tenant sees the outbox and the usage. The rest is for the ledger and the operator."""

    def __init__(self, prompt_tokens: int, max_tokens: int) -> None:
        self.outbox = Outbox()
        self.tokens: list[Token] = []  # released, whatever the engine has computed
        self.ready_times_s: list[float] = []
        self.release_times_s: list[float] = []
        self.slacks_s: list[float] = []  # how long before its due time each token was ready
        self.is_finished = False
        self._prompt_tokens = prompt_tokens
        self._max_tokens = max_tokens

    async def run(self, tokens: Tokens, hold: Hold) -> None:
        """Fills the outbox, ending with a last frame or an error."""
        try:
            await self._release(tokens, hold)
        except Exception as error:
            self.outbox.put(as_api_error(error))

    @abstractmethod
    async def _release(self, tokens: Tokens, hold: Hold) -> None: ...

    @abstractmethod
    def usage(self) -> Usage: ...

    @abstractmethod
    def causes(self) -> dict[str, int]:
        """The micro-bits charged, by what they went to."""

    def slips(self) -> list[Slip]:
        return []

    def _emit(self, token: Token, not_before_s: float = 0.0) -> bool:
        self.tokens.append(token)
        self.release_times_s.append(max(not_before_s, asyncio.get_running_loop().time()))
        finish_reason = token.finish_reason
        if len(self.tokens) == self._max_tokens:  # no more is held, whatever the replica says
            finish_reason = finish_reason or "length"
        self.is_finished = finish_reason is not None
        usage = self.usage() if self.is_finished else None
        frame = Frame(token.text, token.logprob, token.alternatives, finish_reason, usage)
        self.outbox.put(frame, not_before_s)
        return self.is_finished


class Gated(Release):
    def __init__(
        self,
        prompt_tokens: int,
        max_tokens: int,
        expected_cached_tokens: int,
        gate: Gate,
        dither_s: float,
        route: Route,
        bounded: bool,
    ) -> None:
        super().__init__(prompt_tokens, max_tokens)
        self._expected_cached_tokens = expected_cached_tokens
        self._gate = gate
        self._dither_s = dither_s
        self._route = route
        self._bounded = bounded
        self._slips: list[Slip] = []
        # As they stood when the next token's looks were still to come.
        self._due_s, self._spent_microbits = gate.due_s, 0

    async def _release(self, tokens: Tokens, hold: Hold) -> None:
        inbox: deque[Token] = deque()
        receiving = asyncio.create_task(_receive(tokens, inbox, self.ready_times_s))
        try:
            ending = await drive(self._gate, hold, inbox, self._let_through)
        finally:
            receiving.cancel()  # and not awaited: that would wait on a replica
        if ending is not Ending.FINISHED:
            self.outbox.put(_explain(ending, hold), self._dither(self._gate.look_at_s))

    def usage(self) -> Usage:
        return Usage(
            self._prompt_tokens,
            len(self.tokens),
            self._expected_cached_tokens,
            self._gate.spent_microbits,
            self._gate.slips,
            self._bounded,
        )

    def slips(self) -> list[Slip]:
        is_waiting = self._gate.slips > len(self._slips)
        return [*self._slips, self._slip(None)] if is_waiting else self._slips

    def causes(self) -> dict[str, int]:
        causes = Counter({"punctual": self._gate.spent_microbits})
        for slip in self.slips():
            causes.update({slip.cause: slip.microbits, "punctual": -slip.microbits})
        return dict(causes)

    def _let_through(self, token: Token, at_s: float) -> bool:
        if self._gate.slips > len(self._slips):
            self._slips.append(self._slip(token))
        self.slacks_s.append(self._due_s - self.ready_times_s[len(self.tokens)])
        self._due_s, self._spent_microbits = self._gate.due_s, self._gate.spent_microbits
        return self._emit(token, self._dither(at_s))

    def _slip(self, token: Token | None) -> Slip:
        cause = "overload"
        if self._route.disrupted:
            cause = "replica_failure"
        elif (
            token
            and not self.tokens
            and token.step
            and token.cached_tokens < self._expected_cached_tokens
        ):
            cause = "cold_cache"
        microbits = self._gate.spent_microbits - self._spent_microbits
        return Slip(len(self.tokens), cause, microbits, token.step if token else None)

    def _dither(self, at_s: float) -> float:
        return at_s + _secure_random.uniform(0, self._dither_s)


class Ungated(Release):
    def __init__(
        self, prompt_tokens: int, max_tokens: int, query_microbits: int, give_up_s: float
    ) -> None:
        super().__init__(prompt_tokens, max_tokens)
        self._query_microbits = query_microbits
        self._give_up_s = give_up_s

    async def _release(self, tokens: Tokens, hold: Hold) -> None:
        loop = asyncio.get_running_loop()
        try:
            async with aclosing(tokens), asyncio.timeout(self._give_up_s) as patience:
                async for token in tokens:
                    patience.reschedule(loop.time() + self._give_up_s)
                    if not hold.is_leased_at(loop.time()):
                        self.outbox.put(ledger_unavailable())
                        return
                    self.ready_times_s.append(loop.time())
                    if self._emit(token):
                        return
        except Exception as error:
            log_failure("A replica failed", error)
        finally:
            # Also if Ray cancelled the call under us. After a last frame, nobody reads this.
            message = "The engine failed before the answer was complete."
            self.outbox.put(ApiError(Kind.UNAVAILABLE, "engine_unavailable", message))

    def usage(self) -> Usage:
        return Usage(
            self._prompt_tokens,
            len(self.tokens),
            self.tokens[0].cached_tokens if self.tokens else 0,
            self._query_microbits,
            slips=0,
            bounded=False,
        )

    def causes(self) -> dict[str, int]:
        return {"flat": self._query_microbits}


async def _receive(tokens: Tokens, inbox: deque[Token], ready_times_s: list[float]) -> None:
    """To the gate, a replica that fails is one whose next token is not here."""
    try:
        async with aclosing(tokens):
            async for token in tokens:
                ready_times_s.append(asyncio.get_running_loop().time())
                inbox.append(token)
    except Exception as error:
        log_failure("A replica failed", error)


def _explain(ending: Ending, hold: Hold) -> ApiError:
    if ending is Ending.GAVE_UP:
        message = "The next token was not ready by the last time that it could be released."
        return ApiError(Kind.UNAVAILABLE, "gave_up", message, may_retry=False)
    if ending is Ending.OUT_OF_BITS and hold.refusal:
        return exhausted(hold.refusal)
    return ledger_unavailable()
