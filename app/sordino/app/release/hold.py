"""An ingress's view of one open hold, which it keeps alive and large enough."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from contextvars import Context

from sordino.app.release.reserve import Reserve
from sordino.app.release.timer import sleep_until
from sordino.metering.budget import (
    Admission,
    Amounts,
    Claim,
    Extension,
    LedgerUnavailableError,
    Refusal,
)
from sordino.metering.pace import EARLY_MICROBITS

Extend = Callable[[Amounts, float], Awaitable[Extension | None]]  # to a total, as of a time

_RETRY_REFUSED_S = 0.25
_RETRY_UNANSWERED_S = 1.0
# Our clock and Redis's may not run at quite the same rate.
_TRUSTED_SHARE_OF_LEASE = 0.9


class Hold:
    """Never believes in more bits or tokens, or a longer lease, than the ledger has granted.

    It is made as Admit is sent, so the ledger's lease begins later. An extension counts from
    `front_s` after it was asked for, so that how soon the ledger answered moves no look.
    """

    def __init__(
        self, extend: Extend, claim: Claim, reserve: Reserve, arrival_s: float, front_s: float
    ) -> None:
        self.microbits = self._wanted_microbits = claim.hold.microbits
        self.refusal: Refusal | None = None  # if the ledger would not give the bits that are wanted
        self.reserve = reserve
        self._answer_tokens = self._wanted_tokens = reserve.first_tokens
        self._prompt_tokens = claim.hold.tokens - reserve.first_tokens
        self._is_short_of_tokens = False  # the ledger last gave fewer than were asked for
        self._extend, self._lease_s, self._front_s = extend, claim.lease_s, front_s
        self._renewed_at_s = asyncio.get_running_loop().time()
        self._ask_at_s = arrival_s + claim.lease_s / 3
        self._asked_at_s = self._answer_due_s = -math.inf
        self._is_open = False
        self._timer: asyncio.TimerHandle | None = None  # None while it asks

    def admitted(self, admission: Admission) -> None:
        self.microbits += EARLY_MICROBITS * bool(admission.hoped_cached_tokens)
        self._wanted_microbits = self.microbits

    def open(self) -> None:
        self._is_open = True
        self._ask_later()

    def close(self) -> None:
        """An Extend that has begun goes on. Else the balance would show how far it had got."""
        self._is_open = False
        if self._timer:
            self._timer.cancel()

    def is_leased_at(self, now_s: float) -> bool:
        return now_s < self._renewed_at_s + self._lease_s * _TRUSTED_SHARE_OF_LEASE

    def is_overdue_at(self, now_s: float) -> bool:
        """Say whether the ledger should have answered by now for all that is wanted."""
        return now_s > self._answer_due_s

    def limit_for(self, frame_end: int) -> int | None:
        """Return the answer's limit in tokens, for a frame that would make it this long.

        The frame that uses the last token held must say whether it ends the answer. So there is no
        limit yet, and that frame waits, until the ledger has said whether it gives more.
        """
        if frame_end < self._answer_tokens or self._answer_tokens == self.reserve.max_tokens:
            return self.reserve.max_tokens
        return self._answer_tokens if self._is_short_of_tokens else None

    def want(self, answer_tokens: int, microbits: int, at_s: float) -> None:
        """Have the hold raised to these totals, at `at_s` or as soon after as is allowed."""
        if answer_tokens <= self._wanted_tokens and microbits <= self._wanted_microbits:
            return
        self._wanted_tokens = max(answer_tokens, self._wanted_tokens)
        if microbits > self._wanted_microbits:
            self._wanted_microbits, self.refusal = microbits, None
        self._ask_at_s = min(self._ask_at_s, max(at_s, self._asked_at_s + self._front_s))
        self._answer_due_s = self._ask_at_s + self._front_s
        if self._timer:
            self._timer.cancel()
            self._ask_later()

    def _ask_later(self) -> None:
        """Beside the stream, so that the gate never calls the ledger."""

        def ask() -> None:
            self._timer, self._asking = None, loop.create_task(self._ask(), context=Context())

        loop = asyncio.get_running_loop()
        if self._is_open:
            self._timer = loop.call_at(self._ask_at_s, ask)

    async def _ask(self) -> None:
        now = asyncio.get_running_loop().time
        sent_s, at_s = now(), self._ask_at_s
        self._asked_at_s, self._ask_at_s = at_s, at_s + self._lease_s / 3
        wanted = Amounts(1, self._prompt_tokens + self._wanted_tokens, self._wanted_microbits)
        try:
            extension = await self._extend(wanted, at_s)
        except LedgerUnavailableError:
            self._ask_at_s = now() + _RETRY_UNANSWERED_S
        else:
            await sleep_until(at_s + self._front_s)
            if extension is None:
                self._renewed_at_s = -math.inf
                return
            self.microbits, self.refusal = extension.held.microbits, extension.refusal
            self._answer_tokens = extension.held.tokens - self._prompt_tokens
            self._is_short_of_tokens = extension.held.tokens < wanted.tokens
            self._renewed_at_s = sent_s
            if extension.refusal or self._is_short_of_tokens:  # another stream may return its hold
                self._ask_at_s = max(at_s + self._front_s + _RETRY_REFUSED_S, sent_s)
        self._ask_later()
