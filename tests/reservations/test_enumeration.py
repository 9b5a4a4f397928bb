"""Counts every transcript that real times can make of a model clock, on the real stepper and feed.

An adversary chooses when things really happen, and tries several times within each rung. So a
real time that shows without a look adds transcripts that cost nothing more.
"""

import asyncio
import contextlib
import itertools
from typing import NamedTuple

import pytest

from sordino.metering.bound.clock import FrontClock, sleep_until
from sordino.metering.bound.look import MICROBITS_PER_BIT, Look, Purse, due_look
from sordino.metering.bound.reserved import reports, stalls
from sordino.metering.bound.reserved.allowances import Allowances
from sordino.metering.bound.reserved.reports import TRANSIT_S
from sordino.metering.bound.reserved.stalls import Series
from sordino.replicas.protocol.request import EngineRequest, Route
from sordino.replicas.protocol.sampling_params import SamplingParams
from sordino.replicas.protocol.settings import EngineSettings
from sordino.replicas.reservations.feed import Feed, ReplicaError
from sordino.replicas.reservations.terms import ClockTerms, Reservation
from sordino.replicas.scheduler.costs import StepCosts
from tests.app.serving.adversary import Adversary, kraft_sum, most_per_allowed
from tests.reservations.replica import Cut, Link, Replica, loop_time
from tests.virtual_clock import now, run

BIT = MICROBITS_PER_BIT
# An event in time costs 1 bit, a stall 2, and each of the two rungs 1: the cover is 4.
LOOK = Look({"in time": BIT, "late": 2 * BIT, "ended": 2 * BIT})
RUNGS_S, COVER_BITS = (1, 2), 4
LATE_S = [-0.01, 0.2, 0.5, 0.8, 1.3, 1.7, 3]  # in time, in each rung, and past the last
SETTINGS = EngineSettings("model", kv_cache_tokens=256)
COSTS = StepCosts(step_s=0.25, token_s=1e-3, sample_s=1e-3, key_s=0, pair_s=0)
TERMS = ClockTerms.of(
    [Reservation("tenant:bank", 0.1)],
    COSTS,
    SETTINGS,
    context_tokens=64,
    is_invariant=True,
    on_gpu=True,
)
CLOCK = FrontClock(pool="", front_s=0.03, dither_s=0, sleep_until=sleep_until, count_late=print)
ENDS_S = 7


class Prepaid(Allowances):
    """Stands for a ledger too. The purses of some kinds have a few bits, and never get more."""

    offset_s = 0.0

    def __init__(self, purse_bits, most_events):
        super().__init__(buy=None)
        self.allowances, self.small, self.needless_microbits = self, [], 0
        self._purse_bits, self._most_events = purse_bits, most_events

    def new_purse(self, kind, party=""):
        def take(look, observe):
            """Note the price of an event that the adversary left in time, having no say in it."""
            outcome = Purse.take(purse, look, observe)
            if look is not stalls.RUNG_LOOK:
                is_chosen = 0 <= next(events) < self._most_events
                if outcome in (True, "in time") and not is_chosen:
                    self.needless_microbits += look.prices[outcome]
            return outcome

        purse, events = super().new_purse(kind, party), itertools.count(-(kind == "report"))
        purse.held_microbits = 10**4 * BIT
        if kind in self._purse_bits and not party:
            purse.held_microbits, purse.take = self._purse_bits[kind] * BIT, take
            self.small.append(purse)
        return purse

    async def keep_up(self):
        pass


class Play:
    """One run, in which the adversary times the first events of each of the `kinds`."""

    def __init__(self, adversary, kinds, most_events):
        self._adversary, self._kinds, self._ledger = adversary, kinds, Prepaid(kinds, most_events)
        self._is_open = False
        self._events, self._most_events = dict.fromkeys(kinds, 0), most_events
        self._stalls, self._seen = 0, []

    async def watch(self):
        """Return the transcript, and the ledger that paid for it."""
        self._replica = Replica(TERMS, SETTINGS, self._ledger, self._step_s, start_s=0.1)
        self._replica.executor.has_mask = lambda _: self._choose("job", [True, False])
        link = Link(self._replica, self._input_s, self._report_s)
        feed = Feed(link, self._ledger, lambda: CLOCK)
        feed.takes_requests, feed._open_lanes = True, [""]  # so that the first steps are watched
        asked = [(0, 5)]
        if "input" in self._kinds:
            asked = [(0.2 + 0.1 * n, len(self._kinds)) for n in range(self._most_events)]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(ENDS_S):
                feeding = asyncio.create_task(feed.run(self._ledger, on_open=lambda: None))
                await asyncio.gather(*(self._call(feed, *each) for each in asked))
        feeding.cancel()
        return tuple(sorted(self._seen)), self._ledger

    async def _call(self, feed, at_s, max_tokens):
        await asyncio.sleep(at_s)
        sampling = SamplingParams(max_tokens, grammar="a" if "job" in self._kinds else "")
        route = Route(arrival_s=at_s)
        request = EngineRequest("id", (1,), sampling, "a", b"", "tenant:a", route=route)
        with contextlib.suppress(ReplicaError):
            async for (output,) in feed.call(request):
                self._seen.append((at_s, now(), output.token.text))
        self._seen.append((at_s, now(), "its end"))

    def _choose(self, kind, options):
        """Choose for an event. The first option is in time."""
        if kind not in self._kinds or self._events[kind] == self._most_events:
            return options[0]
        if kind != "job" and self._stalls > (self._events[kind] < 2):  # no purse would be covered
            return options[0]
        self._events[kind] += 1
        chosen = self._adversary.choose(options)
        self._stalls += chosen != options[0]
        return chosen

    def _step_s(self, _number, worked_s):
        if not worked_s:  # the clock has paused
            return 0
        late_s = self._choose("step", [None, *LATE_S[1:]])
        if late_s is None:
            return worked_s
        stepper = self._replica.stepper
        return stepper._clock.steps.due_s(stepper._ends_s + TERMS.slack_s) + late_s - loop_time()

    def _input_s(self, message):
        late_s = self._choose("input", LATE_S)
        return max(0.001, message.entry.at_s + late_s - loop_time())

    def _report_s(self, report):
        """Delay a report, or lose it and let the replica die."""
        if not self._is_open:  # when a link opens is outside the claim
            self._is_open = True
            return 0.001
        deaths = [("dies", each) for each in LATE_S[1:]]
        late_s = self._choose("report", LATE_S + deaths)
        if isinstance(late_s, tuple):
            return Cut(report.stamp_s - 0.3 + late_s[1] - loop_time())
        return max(0.001, report.stamp_s + TRANSIT_S + late_s - loop_time())


class Tree(NamedTuple):
    costs: list  # the least that each distinct transcript cost, in bits
    overdrawn: bool


def walk(kinds, most_events, monkeypatch):
    """Try every play, or enough to exceed Kraft's sum. `kinds` has the bits of each small purse.

    It counts less than was spent, and so more strictly: only looks that could have gone otherwise.
    """
    monkeypatch.setattr(stalls, "STALL_LOOK", LOOK)
    monkeypatch.setattr(stalls, "JOB_LOOK", due_look(1))
    monkeypatch.setattr(stalls, "COVER_MICROBITS", COVER_BITS * BIT)
    monkeypatch.setattr(stalls, "RUNGS_S", RUNGS_S)
    if "report" in kinds:
        monkeypatch.setattr(reports, "RUNGS_S", RUNGS_S)
    adversary, found, overdrawn = Adversary(), {}, False
    for _ in adversary.plays():
        seen, ledger = run(Play(adversary, kinds, most_events).watch())
        overdrawn |= any(each.spent_microbits > each.held_microbits for each in ledger.small)
        bits = (
            sum(each.spent_microbits for each in ledger.small) - ledger.needless_microbits
        ) / BIT
        found[seen] = min(bits, found.get(seen, bits))
        if kraft_sum(found.values()) > 1:
            break
    return Tree(list(found.values()), overdrawn)


# Only a link can end, so the other series leave that outcome's part of Kraft's sum unused.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("kinds", "most_events", "least_sum"),
    [
        ({"step": 7}, 4, 0.45),
        ({"report": 7}, 3, 0.7),
        ({"input": 7}, 4, 0.45),
        ({"job": 5}, 5, 0.99),
        (dict.fromkeys(["step", "report", "input", "job"], 30), 1, 0.4),
    ],
)
def test_at_most_two_to_the_bits_transcripts_cost_that_many(
    kinds, most_events, least_sum, monkeypatch
):
    tree = walk(kinds, most_events, monkeypatch)
    assert len(tree.costs) > 8 and not tree.overdrawn
    assert most_per_allowed(tree.costs) <= 1
    assert least_sum < kraft_sum(tree.costs) <= 1


def stalls_that_count_from_their_real_times(monkeypatch):
    def count_from(self, public_s, came_s, **end):
        before = self.stalls
        at_s = usual(self, public_s, came_s, **end)
        return came_s if at_s and self.stalls > before else at_s

    usual = Series.count_from
    monkeypatch.setattr(Series, "count_from", count_from)


def a_free_rung(monkeypatch):
    monkeypatch.setattr("sordino.metering.bound.look.check_krafts_inequality", lambda _: None)
    monkeypatch.setattr(stalls, "RUNG_LOOK", Look({True: 0, False: 0}))


def a_death_that_is_acted_on_at_once(monkeypatch):
    def count_from(self, public_s, came_s, is_end=False):
        at_s = usual(self, public_s, came_s, is_end=is_end)
        return None if is_end else at_s

    usual = Series.count_from
    monkeypatch.setattr(Series, "count_from", count_from)


@pytest.mark.parametrize(
    ("flaw", "kind"),
    [
        (stalls_that_count_from_their_real_times, "report"),
        (stalls_that_count_from_their_real_times, "step"),
        (a_free_rung, "report"),
        (a_death_that_is_acted_on_at_once, "report"),
    ],
)
def test_krafts_sum_is_exceeded_with(flaw, kind, monkeypatch):
    flaw(monkeypatch)
    assert kraft_sum(walk({kind: 7}, 3, monkeypatch).costs) > 1


def test_looks_with_no_cover_spend_more_than_was_bought_and_show_too_much(monkeypatch):
    monkeypatch.setattr(Purse, "covers", lambda self, microbits: True)
    tree = walk({"job": 3}, 4, monkeypatch)
    assert tree.overdrawn and len(tree.costs) > 2**3
