"""Finds the smallest reserved shares with which a trace's tenants meet their targets.

A larger share is not always quicker, since it makes every step longer. So shares are tried upwards
from the least that could do, and not by halving.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sordino.app.planning.figures import Figures
from sordino.app.planning.front import SimulatedFront
from sordino.app.planning.refill import Played, simulate_within_refill
from sordino.app.planning.runs import Arrival, Run
from sordino.app.planning.scenario import Holder, Scenario
from sordino.app.planning.simulation import Progress, simulate_pool
from sordino.app.protocol.errors import SetupError

SHARES = (0.01, 0.02, 0.03, 0.05, 0.07, 0.1, 0.12, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5, 0.6, 0.75, 0.9)

_MOST_SETBACKS = 2  # attempts in a row that are no better than the best, after which it gives up


@dataclass(frozen=True)
class Targets:
    """What a reserved party should get. None of its requests may be refused, either."""

    slowdown: float = 1.8  # of its median request, against a plain engine
    first_token_s: float | None = None  # at the 99th percentile
    token_s: float | None = None  # likewise, of each request's mean gap after that


class Outcome(NamedTuple):
    """What came of some tenants' requests, beside what a plain engine made of them."""

    figures: Figures
    plain: Figures

    @classmethod
    def of(cls, run: Run, plain: Run) -> "Outcome":
        return cls(Figures.of(run.interactive), Figures.of(plain.interactive))

    @property
    def slowdown(self) -> float:
        return self.figures.median_request_s / self.plain.median_request_s

    def excess(self, targets: Targets) -> float:
        """Return by what part the worst of its figures is above its target, or else 0."""
        first_part = self.figures.p99_first_token_s / (targets.first_token_s or math.inf)
        token_part = self.figures.p99_token_s / (targets.token_s or math.inf)
        return max(self.slowdown / targets.slowdown, first_part, token_part, 1) - 1


@dataclass(frozen=True)
class Attempt:
    """One simulation, with one share for each party."""

    shares: Mapping[Holder, float]
    played: Played
    reserved: Mapping[Holder, Outcome]
    others: Outcome | None  # if the trace has any

    def unmet(self, targets: Targets) -> list[Holder]:
        """Return the parties that miss a target."""
        outcomes = self.reserved.items()
        return [holder for holder, own in outcomes if own.figures.refused or own.excess(targets)]

    def shortfall(self, targets: Targets) -> tuple[int, float]:
        """Return how far it is from the targets. Refusals count first."""
        outcomes = self.reserved.values()
        refused = sum(each.figures.refused for each in outcomes)
        return refused, sum(each.excess(targets) for each in outcomes)


class ShareSearch:
    def __init__(
        self, scenario: Scenario, trace: Sequence[Arrival], tenants: Collection[str], replicas: int
    ) -> None:
        """Find each party's least share. Raise SetupError if one of them can have none."""
        self._scenario, self._trace, self._replicas = scenario, trace, replicas
        self._plain_runs: dict[int, Run] = {}  # by the length of the trace, which may be repeated
        names = sorted({each.tenant for each in trace})
        self._members = {
            holder: {name for name in names if scenario.holder_of(name) == holder}
            for holder in map(scenario.holder_of, tenants)
        }
        self.held_back: dict[Holder, int] = {}  # by the tokens of its longest request, not its load
        self._least = {holder: self._least_share(holder) for holder in self._members}
        scenario.with_shares(self._least)  # which must also fit together

    def attempts(self, targets: Targets, progress: Progress | None = None) -> Iterator[Attempt]:
        """Yield an attempt at the least shares, and then raise those of the parties that miss."""
        shares: Mapping[Holder, float] | None = self._least
        best, setbacks = (math.inf, math.inf), 0
        while shares and setbacks < _MOST_SETBACKS:
            attempt = self._attempt(shares, progress)
            yield attempt
            shortfall = attempt.shortfall(targets)
            setbacks = 0 if shortfall < best else setbacks + 1
            best = min(best, shortfall)
            shares = self._raised(shares, attempt.unmet(targets))

    def _attempt(self, shares: Mapping[Holder, float], progress: Progress | None) -> Attempt:
        pool = self._scenario.with_shares(shares).simulated(self._trace, self._replicas)
        played = simulate_within_refill(pool, self._trace, progress)
        run, plain = played.run, self._plain_run(played.trace, progress)
        reserved = {}
        for holder, members in self._members.items():
            if not (own := run.of_tenants(members)).served:
                raise SetupError(f"--reserve: the config refuses all of {holder.name}'s requests.")
            reserved[holder] = Outcome.of(own, plain.of_tenants(members))
        named = set[str]().union(*self._members.values())
        rest = run.without(named)
        others = Outcome.of(rest, plain.without(named)) if rest.served else None
        return Attempt(shares, played, reserved, others)

    def _plain_run(self, trace: Sequence[Arrival], progress: Progress | None) -> Run:
        if len(trace) not in self._plain_runs:
            pool = self._scenario.plain(self._trace, self._replicas)
            self._plain_runs[len(trace)] = simulate_pool(pool, trace, progress=progress)
        return self._plain_runs[len(trace)]

    def _raised(
        self, shares: Mapping[Holder, float], holders: list[Holder]
    ) -> dict[Holder, float] | None:
        """Give these parties the next share up. Return None if none needs it, or it cannot be."""
        if not holders or any(shares[each] == SHARES[-1] for each in holders):
            return None
        raised = dict(shares) | {each: SHARES[SHARES.index(shares[each]) + 1] for each in holders}
        try:
            self._scenario.with_shares(raised)
        except SetupError:
            return None
        return raised

    def _least_share(self, holder: Holder) -> float:
        """Return the share to start from: about its mean load, and room for its longest request."""
        own = [each for each in self._trace if each.tenant in self._members[holder]]
        seconds = self._trace[-1].at_s - self._trace[0].at_s
        sheet = self._scenario.sheet
        load = (
            sum(map(sheet.work_s, sheet.as_served(own, self._replicas))) / seconds / self._replicas
        )
        start = max((share for share in SHARES if share <= load), default=SHARES[0])
        errors = []
        for share in SHARES[SHARES.index(start) :]:
            try:
                pool = self._scenario.with_shares({holder: share}).simulated(self._trace)
            except SetupError as error:
                errors.append(error)
                continue
            too_long = list(filter(SimulatedFront(pool, secret=b"").is_too_long, own))
            if not too_long:
                return share
            self.held_back[holder] = max(a.prompt_tokens + a.output_tokens for a in too_long)
        if holder not in self.held_back:
            raise errors[0]
        raise SetupError(
            f"--reserve: {holder.name} has a request of {self.held_back[holder]} tokens, which no "
            "share can hold. Does it fit the model? If so, raise engine.kv_cache_tokens."
        )
