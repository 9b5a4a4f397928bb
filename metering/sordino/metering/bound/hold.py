"""An ingress's view of one open hold, which it keeps alive and large enough."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from contextvars import Context
from dataclasses import dataclass, replace
from typing import Self

from sordino.metering.bound.budget import (
    Admission,
    Amounts,
    Claim,
    LedgerUnavailableError,
    Refusal,
    Settlement,
)
from sordino.metering.bound.call import Call
from sordino.metering.bound.look import EARLY_MICROBITS, Purse

FIRST_TOKENS = 1024  # held at first, of an answer whose length is left open
STEP_TOKENS = 256  # it must exceed a frame, and leave the ledger time to answer

_FIRST_PART_OF_BUDGET = 4
_RETRY_REFUSED_S = 0.25
_RETRY_UNANSWERED_S = 1.0
# Our clock and Redis's may not run at quite the same rate.
_TRUSTED_SHARE_OF_LEASE = 0.9


@dataclass(frozen=True)
class Reserve:
    """How many of an answer's tokens are held, as it grows. That follows from its own length."""

    first_tokens: int  # held by Admit
    max_tokens: int

    @classmethod
    def whole(cls, max_tokens: int) -> Self:
        """Hold all that the request asked for, so that it is refused rather than cut short."""
        return cls(max_tokens, max_tokens)

    @classmethod
    def growing(cls, max_tokens: int, budget_tokens: int) -> Self:
        """Hold the start of an answer whose length the request left open.

        `budget_tokens` is what a full bucket would leave for it. A small budget is not held whole,
        or no request could start until the bucket was full again.
        """
        affordable = max(1, budget_tokens // _FIRST_PART_OF_BUDGET)
        return cls(min(FIRST_TOKENS, affordable, max_tokens), max_tokens)

    def wanted_tokens(self, released_tokens: int) -> int:
        """Return how many to hold: whole steps more than at first, and at least a step ahead."""
        missing = max(0, released_tokens + STEP_TOKENS - self.first_tokens)
        steps = -(-missing // STEP_TOKENS)
        return min(self.first_tokens + steps * STEP_TOKENS, self.max_tokens)


async def take_hold(
    call: Call, claim: Claim, reserve: Reserve, arrival_s: float
) -> "Hold | Refusal":
    """Have the ledger admit a call in its turn. Return its hold, or why it has none."""
    await call.wait_for_turn()
    sent_s = asyncio.get_running_loop().time()
    answer = await call.admit(claim, prompt_tokens=claim.hold.tokens - reserve.first_tokens)
    if isinstance(answer, Refusal):
        return answer
    return Hold(call, claim, answer, reserve=reserve, arrival_s=arrival_s, sent_s=sent_s)


class Hold:
    """One request's bits, tokens and lease. None is ever more than the ledger has granted.

    A lease is counted from when it was asked for, so the ledger's own ends later.
    """

    def __init__(
        self,
        call: Call,
        claim: Claim,
        admission: Admission,
        *,
        reserve: Reserve,
        arrival_s: float,
        sent_s: float,
    ) -> None:
        self.admission, self.reserve = admission, reserve
        self._wanted_microbits = claim.hold.microbits
        if admission.unguaranteed_cached_tokens:  # the ledger has added an early look's cover
            self._wanted_microbits += EARLY_MICROBITS
        self.purse = Purse(self._wanted_microbits)
        self.refusal: Refusal | None = None  # if the ledger would not give the bits that are wanted
        self._call, self._claim, self._front_s = call, claim, call.clock.front_s
        self._answer_tokens = self._wanted_tokens = reserve.first_tokens
        self._prompt_tokens = claim.hold.tokens - reserve.first_tokens
        self._is_short_of_tokens = False  # the ledger last gave fewer than were asked for
        self._lease_s = claim.lease_s * _TRUSTED_SHARE_OF_LEASE
        self._leased_until_s, self._ask_at_s = sent_s + self._lease_s, arrival_s + claim.lease_s / 3
        self._asked_at_s = self._answer_due_s = -math.inf
        self._is_open = False
        self._timer: asyncio.TimerHandle | None = None  # None while it asks

    def open(self) -> None:
        """Start to renew its lease."""
        self._is_open = True
        self._ask_later()

    def close(self) -> None:
        """Ask for no more. An Extend goes on once begun, or the balance would show its speed."""
        self._is_open = False
        if self._timer:
            self._timer.cancel()

    async def settle(
        self, build: Callable[[], Awaitable[Settlement]], then: Callable[[int | None], None]
    ) -> None:
        """Settle as `Call.settle` does. Whatever `build` says, the purse's looks are charged."""

        async def with_every_look() -> Settlement:
            settlement, spent = await build(), self.purse.spent_microbits
            if settlement.used.microbits >= spent:
                return settlement
            return replace(settlement, used=replace(settlement.used, microbits=spent))

        await self._call.settle(with_every_look, then)

    def is_leased_at(self, now_s: float) -> bool:
        return now_s < self._leased_until_s

    def is_overdue_at(self, now_s: float) -> bool:
        """Say whether the ledger should have answered by now for all that is wanted."""
        return now_s > self._answer_due_s

    def must_grow(self, released_tokens: int) -> bool:
        """Say whether an answer that is this long needs its next step of tokens."""
        wanted = self._wanted_tokens
        return wanted < self.reserve.max_tokens and wanted < released_tokens + STEP_TOKENS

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
        """Set a timer for the next Extend. It runs beside the stream, which goes on meanwhile."""

        def ask() -> None:
            self._timer, self._asking = None, loop.create_task(self._ask(), context=Context())

        loop = asyncio.get_running_loop()
        if self._is_open:
            self._timer = loop.call_at(self._ask_at_s, ask)

    async def _ask(self) -> None:
        """Send one Extend, take in its answer, and set the time of the next."""
        now = asyncio.get_running_loop().time
        sent_s, at_s = now(), self._ask_at_s
        self._asked_at_s, self._ask_at_s = at_s, at_s + self._claim.lease_s / 3
        wanted = Amounts(1, self._prompt_tokens + self._wanted_tokens, self._wanted_microbits)
        try:
            extension = await self._call.extend(self._claim.request_id, wanted, at_s)
        except LedgerUnavailableError:
            self._ask_at_s = now() + _RETRY_UNANSWERED_S
        else:
            if extension is None:
                self._leased_until_s = -math.inf
                return
            self.purse.held_microbits, self.refusal = extension.held.microbits, extension.refusal
            self._answer_tokens = extension.held.tokens - self._prompt_tokens
            self._is_short_of_tokens = extension.held.tokens < wanted.tokens
            self._leased_until_s = sent_s + self._lease_s
            if extension.refusal or self._is_short_of_tokens:  # another stream may return its hold
                self._ask_at_s = max(at_s + self._front_s + _RETRY_REFUSED_S, sent_s)
                self._answer_due_s = at_s + 2 * self._front_s + _RETRY_REFUSED_S
        self._ask_later()
