"""An answer that leaves as fast as the replica makes it, with no bound."""

import asyncio
from contextlib import aclosing

from sordino.app.protocol import errors
from sordino.app.protocol.errors import ApiError, Kind, log_failure
from sordino.app.protocol.frames import Usage
from sordino.app.release.release import AnswerTerms, Release
from sordino.app.tenancy.policy import PoolPolicy
from sordino.metering.bound.hold import Hold
from sordino.metering.bound.stream import POLL_S
from sordino.replicas.protocol.outputs import Outputs
from sordino.replicas.protocol.refusal import RequestRefusedError

_PATIENCE_RENEWED_S = 0.1  # and not for each token of a frame, since a timer is dear


class Ungated(Release):
    def __init__(self, terms: AnswerTerms, hold: Hold, pool: PoolPolicy) -> None:
        super().__init__(terms, hold)
        self._pool = pool

    async def _release(self, outputs: Outputs) -> None:
        try:
            async with aclosing(outputs):
                await self._pass_on(outputs)
        except RequestRefusedError as refusal:
            problem = "this pool's server refused it, and the operator's log has the details"
            self.outbox.put(errors.invalid(refusal.field or "body", problem, "engine_refused"))
        except Exception as error:
            log_failure("A replica failed", error)
        finally:
            # Also if Ray cancelled the call under us. After a last frame, nobody reads this.
            message = "The engine failed before the answer was complete."
            self.outbox.put(ApiError(Kind.UNAVAILABLE, "engine_unavailable", message))

    def usage(self) -> Usage:
        return Usage(
            prompt_tokens=self._terms.prompt_tokens,
            completion_tokens=self._completion_tokens,
            cached_tokens=self.outputs[-1].cached_tokens if self.outputs else 0,
            microbits=self._pool.query_microbits,
            slips=0,
            bounded=False,
            tier=self._terms.tier,
        )

    def causes(self) -> dict[str, int]:
        return {"flat": self._pool.query_microbits}

    async def _pass_on(self, outputs: Outputs) -> None:
        """Send each frame once it is whole, until the answer or the lease ends."""
        inbox, hold, now, framing = self._inbox, self._hold, self._now, self._terms.framing
        heard_s, give_up_s = now(), self._pool.config.give_up_s
        frame_end, first_tokens = framing.size(0), hold.reserve.first_tokens
        async with asyncio.timeout(give_up_s) as patience:
            async for output in outputs:
                inbox.put(output, now())
                if first_tokens < inbox.max_tokens:
                    await self._hold_tokens(frame_end, patience)
                tokens = inbox.tokens_here(min(frame_end, inbox.max_tokens) - inbox.released_tokens)
                now_s = now()
                if tokens or now_s > heard_s + _PATIENCE_RENEWED_S:
                    heard_s = now_s
                    patience.reschedule(heard_s + give_up_s)
                if not hold.is_leased_at(now_s):
                    self.outbox.put(errors.ledger_unavailable())
                    return
                if tokens:
                    self._send(inbox.release(tokens))
                    if inbox.is_finished:
                        return
                    frame_end += framing.size(frame_end)

    async def _hold_tokens(self, frame_end: int, patience: asyncio.Timeout) -> None:
        """Have the hold grow, and wait if the engine has outrun it, for as long as it is leased."""
        inbox, hold, now = self._inbox, self._hold, self._now
        if hold.must_grow(inbox.released_tokens):
            hold.want(hold.reserve.wanted_tokens(inbox.released_tokens), 0, now())
        while (limit := hold.limit_for(frame_end)) is None and hold.is_leased_at(now()):
            # The patience is for a silent replica, so this wait does not use it up.
            patience.reschedule(now() + POLL_S + self._pool.config.give_up_s)
            await asyncio.sleep(POLL_S)
        if limit is not None:
            inbox.max_tokens = min(inbox.max_tokens, limit)
