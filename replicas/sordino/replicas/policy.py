"""Who runs in a step, and how long the step may be. Prefix matches never advance a request."""

import heapq
import math

from sordino.replicas.draft import Draft
from sordino.replicas.job import Deadlines
from sordino.replicas.requests import Request

_TRANSIT_S = 0.03  # a token must be ready this long before the gate looks
_NOISE = 1.45  # a step may take this many times its estimate
_LONGEST_STEP = 0.25  # of first_s, since a new arrival waits for the step in progress
_SHORTEST_CAP = 6  # times the fixed cost of a step, which would dominate below that
_SPARE_SLACK = 0.125  # the part of a stream's slack that work in no hurry may use up
_GRACE = 2.0  # times first_s: how far a prompt that will slip anyway steps back for the others


def fill_unpaced(draft: Draft, requests: list[Request], max_rows: int) -> None:
    """Rows are dealt round the parties. Streams go first, then parties' prompts take turns."""
    place = {
        request: (index, request.arrival)
        for party in {request.party for request in requests}
        for index, request in enumerate(party.requests)
    }
    chosen = heapq.nsmallest(max_rows, requests, key=place.__getitem__)
    streams = [request for request in chosen if request.decoding]
    prompts = [request for request in chosen if not request.decoding]
    prompts.sort(key=lambda request: (request.beyond_share, request.party.last_turn))
    for request in streams + prompts:
        draft.add(request)
    # Those left out may hold the very blocks that the chosen are waiting for.
    for request in requests:
        if request.blocks and request not in draft.spans and not draft.full:
            draft.add(request)


def fill_paced(draft: Draft, requests: list[Request], pace: Deadlines) -> None:
    """Earliest due first; requests beyond their party's share get only what is left."""
    step = _PacedStep(draft, requests, pace)
    step.serve([request for request in requests if not request.beyond_share])
    step.leave_slack()
    step.serve([request for request in requests if request.beyond_share])


class _PacedStep:
    def __init__(self, draft: Draft, requests: list[Request], pace: Deadlines) -> None:
        self._draft = draft
        self._pace = pace
        self._rank = {request: self._effective_due(request) for request in requests}
        self._overloaded = any(
            due < draft.now and not (request.decoding or request.beyond_share)
            for request, due in self._rank.items()
        )
        self._cap_s = max(pace.first_s * _LONGEST_STEP, draft.costs.step_s * _SHORTEST_CAP)
        # How long the step may be for urgent work, and for work that can wait.
        self._limit_s = self._relaxed_limit_s = math.inf if self._overloaded else self._cap_s
        self._outranked_limit_s = math.inf

    def serve(self, requests: list[Request]) -> None:
        draft = self._draft
        requests.sort(key=self._rank.__getitem__)
        for request in requests:
            if request.decoding:
                self._protect(request)
        # A stream that cannot sit out this step and wait for the next goes before any prompt.
        horizon_s = 2 * self._cap_s if not self._overloaded else math.inf
        for request in requests:
            if request.decoding and self._time_left_s(request) < horizon_s:
                draft.add(request, self._outranked_limit_s)
        for request in requests:
            if request in draft.spans:
                continue
            was_decoding = request.decoding
            urgent = was_decoding or self._rank[request] - draft.now < self._pace.first_s
            span = draft.add(request, self._limit_s if urgent else self._relaxed_limit_s)
            if span and span.samples and not was_decoding:
                self._finish_in_time(request)

    def leave_slack(self) -> None:
        """From here on, nothing may eat into the slack of those served so far."""
        self._limit_s = self._outranked_limit_s = self._relaxed_limit_s

    def _effective_due(self, request: Request) -> float:
        if request.decoding:
            return request.promised
        # Hurrying a lost cause would make the next prompt late as well, and so on down the queue.
        costs = self._draft.costs
        pending = request.pending if request.blocks else request.charged_tokens
        ready = self._draft.now + costs.chunk_s(len(request.tokens) - pending, pending)
        return request.promised + (_GRACE * self._pace.first_s if ready > request.due else 0)

    def _time_left_s(self, request: Request) -> float:
        return (request.promised - self._draft.now - _TRANSIT_S) / _NOISE

    def _protect(self, stream: Request) -> None:
        # Under overload short steps would only deepen the backlog, and the gate has already
        # widened the gaps of a stream that slipped.
        if self._overloaded and stream.slipped:
            return
        if stream.promised - self._draft.now > self._draft.costs.step_s:
            time_left_s = self._time_left_s(stream)
            self._limit_s = min(self._limit_s, time_left_s)
            self._relaxed_limit_s = min(self._relaxed_limit_s, time_left_s * _NOISE * _SPARE_SLACK)

    def _finish_in_time(self, prompt: Request) -> None:
        if prompt.due - self._draft.now > self._draft.duration_s:
            self._limit_s = min(self._limit_s, self._time_left_s(prompt))
            self._relaxed_limit_s = min(self._relaxed_limit_s, self._limit_s)
