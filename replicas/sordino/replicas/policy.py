"""Who runs in a step, and how long the step may be. Prefix matches never advance a request."""

import heapq
import math

from sordino.replicas.costs import StepCosts
from sordino.replicas.draft import Draft
from sordino.replicas.job import Deadlines
from sordino.replicas.requests import Request

_TRANSIT_S = 0.03  # a token must be ready this long before the gate looks
_NOISE = 1.45  # a step may take this many times its estimate
_SPARE_SLACK = 0.25  # the part of a stream's slack that work in no hurry may use up
_EFFICIENT_STEP = 6  # times a step's fixed cost: no pace caps steps below this

# In units of the pace's first_s:
_LONGEST_STEP = 0.25  # a new arrival waits for the step in progress
_LONGEST_OVERLOADED_STEP = 0.6
_URGENT = 2  # a prompt due this soon may use up all the streams' slack
_LONG_PROMPT = 0.5  # with more work left than this, a prompt could make new arrivals late
_YIELDING = 4  # such a prompt, or one beyond its party's lanes, ranks as due no sooner than this
_GRACE = 10  # how far a prompt that will slip anyway steps back for the others


def fill_unpaced(draft: Draft, requests: list[Request], max_rows: int) -> None:
    """Rows are dealt round the parties. Streams go first, then parties' prompts take turns."""
    place = {
        request: (index, request.arrival)
        for party in {request.party for request in requests}
        for index, request in enumerate(party.requests)
    }
    chosen = heapq.nsmallest(max_rows, requests, key=place.__getitem__)
    for request in sorted(
        chosen, key=lambda r: (r.beyond_share, not r.decoding, r.party.last_turn)
    ):
        draft.add(request)
    # Those left out may hold the very blocks that the chosen are waiting for.
    for request in requests:
        if request.blocks and request not in draft.spans and not draft.full:
            draft.add(request)
    draft.add_guesses()


def fill_paced(draft: Draft, requests: list[Request], pace: Deadlines) -> None:
    """Earliest due first; requests beyond their party's share get only what is left."""
    step = _PacedStep(draft, requests, pace)
    step.serve([request for request in requests if not request.beyond_share])
    step.leave_slack()
    step.serve([request for request in requests if request.beyond_share])
    step.guess()


def _rank(
    requests: list[Request], draft: Draft, pace: Deadlines
) -> tuple[dict[Request, float], bool]:
    """The due time by which each request is served, and whether the engine is overloaded."""
    rank = {request: request.promised for request in requests}
    work_s = {r: _prefill_s(r, draft.costs) for r in requests if not r.decoding}
    overdrawn = {prompt for prompt in work_s if prompt.promised > prompt.due + pace.first_s}
    overdue = set()
    for prompt in work_s.keys() - overdrawn:
        # Hurrying a lost cause would make the next prompt late as well, and so on down the queue.
        if draft.now + work_s[prompt] > prompt.due:
            rank[prompt] += _GRACE * pace.first_s
        if rank[prompt] < draft.now:
            overdue.add(prompt)
    # One party's backlog is its own trouble, unless nobody else is here.
    parties = len({request.party for request in requests})
    overloaded = len({prompt.party for prompt in overdue}) >= min(2, parties)
    yielding = overdrawn
    if not overloaded:
        yielding |= overdue | {p for p in work_s if work_s[p] > _LONG_PROMPT * pace.first_s}
    for prompt in yielding:
        rank[prompt] = max(rank[prompt], draft.now + _YIELDING * pace.first_s)
    return rank, overloaded


def _prefill_s(prompt: Request, costs: StepCosts) -> float:
    pending = prompt.pending if prompt.blocks else prompt.charged_tokens
    return costs.chunk_s(len(prompt.tokens) - pending, pending)


class _PacedStep:
    def __init__(self, draft: Draft, requests: list[Request], pace: Deadlines) -> None:
        self._draft = draft
        self._pace = pace
        self._rank, self._overloaded = _rank(requests, draft, pace)
        longest = _LONGEST_OVERLOADED_STEP if self._overloaded else _LONGEST_STEP
        self._cap_s = max(pace.first_s * longest, draft.costs.step_s * _EFFICIENT_STEP)
        # How long the step may be for urgent work, and for work that can wait.
        self._limit_s = self._relaxed_limit_s = self._cap_s
        self._stream_limit_s = math.inf  # binds only streams beyond their share

    def serve(self, requests: list[Request]) -> None:
        draft = self._draft
        requests.sort(key=lambda request: (self._rank[request], request.promised))
        for request in requests:
            if request.decoding:
                self._protect(request)
        # A stream that cannot sit out this step and wait for the next goes before any prompt.
        horizon_s = 2 * self._cap_s
        for request in requests:
            if request.decoding and self._time_left_s(request) < horizon_s:
                draft.add(request, self._stream_limit_s)
        for request in requests:
            if request in draft.spans:
                continue
            was_decoding = request.decoding
            urgent = was_decoding or self._rank[request] - draft.now < _URGENT * self._pace.first_s
            span = draft.add(request, self._limit_s if urgent else self._relaxed_limit_s)
            if span and span.samples and not was_decoding:
                self._finish_in_time(request)

    def leave_slack(self) -> None:
        """From here on, nothing may eat into the slack of those served so far."""
        self._limit_s = self._stream_limit_s = self._relaxed_limit_s

    def guess(self) -> None:
        self._draft.add_guesses(self._relaxed_limit_s)

    def _time_left_s(self, request: Request) -> float:
        return (request.promised - self._draft.now - _TRANSIT_S) / _NOISE

    def _protect(self, stream: Request) -> None:
        # Under overload, short steps for streams that have already slipped deepen the backlog.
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
