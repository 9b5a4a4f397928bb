"""How a replica's tokens become a client's frames: through the gate, or at full speed.

Nothing else in the front reads what a replica sends.
"""

import asyncio
import secrets
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing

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
from sordino.replicas.job import Token

Tokens = AsyncGenerator[Token, None]

_secure_random = secrets.SystemRandom()


class Release(ABC):
    def __init__(self, prompt_tokens: int, max_tokens: int) -> None:
        self.outbox = Outbox()
        self.token_ids: list[int] = []  # released, whatever the engine has computed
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

    def _emit(self, token: Token, not_before_s: float = 0.0) -> bool:
        self.token_ids.append(token.id)
        finish_reason = token.finish_reason
        if len(self.token_ids) == self._max_tokens:  # no more is held, whatever the replica says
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
    ) -> None:
        super().__init__(prompt_tokens, max_tokens)
        self._expected_cached_tokens = expected_cached_tokens
        self._gate = gate
        self._dither_s = dither_s

    async def _release(self, tokens: Tokens, hold: Hold) -> None:
        inbox: deque[Token] = deque()
        receiving = asyncio.create_task(_receive(tokens, inbox))
        try:
            ending = await drive(
                self._gate, hold, inbox, lambda token, at_s: self._emit(token, self._dither(at_s))
            )
        finally:
            receiving.cancel()  # and not awaited: that would wait on a replica
        if ending is not Ending.FINISHED:
            self.outbox.put(_explain(ending, hold), self._dither(self._gate.look_at_s))

    def usage(self) -> Usage:
        return Usage(
            self._prompt_tokens,
            len(self.token_ids),
            self._expected_cached_tokens,
            self._gate.spent_microbits,
            self._gate.slips,
            bounded=True,
        )

    def _dither(self, at_s: float) -> float:
        return at_s + _secure_random.uniform(0, self._dither_s)


class Ungated(Release):
    def __init__(
        self, prompt_tokens: int, max_tokens: int, query_microbits: int, give_up_s: float
    ) -> None:
        super().__init__(prompt_tokens, max_tokens)
        self.ready_times_s: list[float] = []  # what a shadow pool's gate is replayed on
        self._query_microbits = query_microbits
        self._give_up_s = give_up_s
        self._cached_tokens = 0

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
                    self._cached_tokens = token.cached_tokens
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
            len(self.token_ids),
            self._cached_tokens,
            self._query_microbits,
            slips=0,
            bounded=False,
        )


async def _receive(tokens: Tokens, inbox: deque[Token]) -> None:
    """To the gate, a replica that fails is one whose next token is not here."""
    try:
        async with aclosing(tokens):
            async for token in tokens:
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
