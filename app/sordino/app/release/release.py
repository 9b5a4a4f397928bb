"""Turns the tokens that are released into a client's frames, and into the request's charge.

Its kinds in this folder alone read what a replica sends.
"""

import asyncio
from abc import ABC, abstractmethod
from operator import attrgetter
from typing import NamedTuple

from sordino.app.protocol.errors import as_api_error
from sordino.app.protocol.frames import Frame, Usage
from sordino.app.release.outbox import Outbox
from sordino.app.release.summary import ReleaseSummary, Slip
from sordino.metering.bound.budget import Amounts, Settlement
from sordino.metering.bound.hold import Hold
from sordino.metering.bound.schedule import Framing, Tier
from sordino.metering.bound.stream import Inbox
from sordino.replicas.protocol.outputs import EngineOutput, Outputs
from sordino.replicas.protocol.request import Route
from sordino.replicas.protocol.tokens import Token

_token_of, _text_of = attrgetter("token"), attrgetter("text")


class AnswerTerms(NamedTuple):
    request_id: str
    prompt_tokens: int
    max_tokens: int
    framing: Framing
    tier: Tier
    is_silent: bool  # its one token is released without its id or text


class Release(ABC):
    """One answer on its way out.

    A tenant sees the outbox and the usage. The rest is for the ledger and the operator.
    """

    def __init__(self, terms: AnswerTerms, hold: Hold) -> None:
        self.outbox = Outbox()
        self.outputs: list[EngineOutput] = []  # released, whatever the engine has computed
        self.last_look_s: float | None = None  # when a gate was to take its last look
        self._terms, self._hold = terms, hold
        self._inbox = Inbox(terms.max_tokens, _is_last)
        self._released_s: list[float] = []
        self._slacks_s: list[float] = []
        self._now = asyncio.get_running_loop().time

    async def run(self, outputs: Outputs) -> None:
        """Fill the outbox, ending with a last frame or an error."""
        try:
            await self._release(outputs)
        except Exception as error:
            self.outbox.put(as_api_error(error))

    @abstractmethod
    async def _release(self, outputs: Outputs) -> None: ...

    @abstractmethod
    def usage(self) -> Usage: ...

    @abstractmethod
    def causes(self) -> dict[str, int]:
        """Return the micro-bits charged, by what they went to."""

    def slips(self) -> list[Slip]:
        return []

    def settlement(self) -> Settlement:
        """Build the charge to the budgets. The bill and the prefix history are added later."""
        usage = self.usage()
        used = Amounts(1, usage.total_tokens, usage.microbits)
        return Settlement(self._terms.request_id, used, causes=self.causes())

    def note_end(self, ended_s: float) -> None:  # noqa: B027
        """Take note of the public time at which the request ended."""

    def summary(self, arrival_s: float, route: Route) -> ReleaseSummary:
        return ReleaseSummary(
            usage=self.usage(),
            outputs=self.outputs,
            is_finished=self._inbox.is_finished,
            arrival_s=arrival_s,
            ready_s=self._inbox.ready_s,
            released_s=self._released_s,
            slacks_s=self._slacks_s,
            slips=self.slips(),
            causes=self.causes(),
            replica=route.replica or "",
            failovers=len(route.failed),
        )

    @property
    def _completion_tokens(self) -> int:
        has_none = self._terms.is_silent or (self.outputs and self.outputs[0].token.vectors)
        return 0 if has_none else len(self.outputs)

    def _send(self, released: list[EngineOutput]) -> None:
        """Put a released frame into the outbox. A unary call's go in as one, at the end."""
        if self._terms.is_silent:
            token = Token(0, "", "length", prompt_scores=released[0].token.prompt_scores)
            released = [released[0]._replace(token=token)]
        self.outputs += released
        self._released_s += [self._now()] * len(released)
        if self._terms.framing.is_unary:
            if not self._inbox.is_finished:
                return
            released = self.outputs
        tokens = tuple(map(_token_of, released))
        text = "".join(map(_text_of, tokens))
        if self._inbox.is_finished:
            self.outbox.put(Frame(text, tokens, tokens[-1].finish_reason or "length", self.usage()))
        else:
            self.outbox.put(Frame(text, tokens))


def _is_last(output: EngineOutput) -> bool:
    return output.token.finish_reason is not None
