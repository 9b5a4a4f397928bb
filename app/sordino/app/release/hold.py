"""An ingress's view of one open hold, which it keeps alive and large enough."""

import asyncio
import contextlib

from sordino.metering.budget import Admission, Claim, LedgerUnavailableError, Meter, Refusal
from sordino.metering.pace import EARLY_MICROBITS

_RETRY_REFUSED_S = 0.25
_RETRY_UNANSWERED_S = 1.0
# Our clock and Redis's may not run at quite the same rate.
_TRUSTED_SHARE_OF_LEASE = 0.9


class Hold:
    """Never believes in more bits, or a longer lease, than the ledger has granted.

    `asked_at_s` is the loop's time before Admit was sent; the ledger's lease began after it.
    """

    def __init__(self, meter: Meter, claim: Claim, admission: Admission, asked_at_s: float) -> None:
        self.microbits = claim.hold.microbits + EARLY_MICROBITS * bool(
            admission.hoped_cached_tokens
        )
        self.refusal: Refusal | None = None  # if the ledger would not give what is wanted
        self._meter = meter
        self._claim = claim
        self._renewed_at_s = asked_at_s
        self._wanted_microbits = self.microbits
        self._wants_more = asyncio.Event()

    def is_leased_at(self, now_s: float) -> bool:
        return now_s < self._renewed_at_s + self._claim.lease_s * _TRUSTED_SHARE_OF_LEASE

    def want(self, microbits: int) -> None:
        if microbits > self._wanted_microbits:
            self._wanted_microbits = microbits
            self.refusal = None
            self._wants_more.set()

    async def keep(self) -> None:
        """Runs beside the stream until cancelled, so that the gate never calls the ledger."""
        loop = asyncio.get_running_loop()
        while True:
            if self._wanted_microbits <= self.microbits:
                self._wants_more.clear()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout_at(self._renewed_at_s + self._claim.lease_s / 3):
                        await self._wants_more.wait()
            asked_at_s = loop.time()
            try:
                extension = await self._meter.extend(self._claim.request_id, self._wanted_microbits)
            except LedgerUnavailableError:
                await asyncio.sleep(_RETRY_UNANSWERED_S)
                continue
            if extension is None:
                self._renewed_at_s = float("-inf")
                return
            self.microbits, self.refusal = extension.microbits, extension.refusal
            self._renewed_at_s = asked_at_s
            if extension.refusal:
                await asyncio.sleep(_RETRY_REFUSED_S)  # another stream may return its hold
