"""Whatever a reserved party sends, all that everyone else gets is the same.

The party's work moves how long each step and each message really takes. Dummy tokens take no time
here, so nothing masks that. One of the observers, the clinic, has a reservation of its own.
"""

from dataclasses import replace

import pytest

from sordino.metering.bound.reserved.model_clock import ModelClock
from sordino.metering.bound.reserved.reports import HeldReports
from sordino.replicas.reservations.inputs import Inputs
from sordino.replicas.reservations.slices import SlicedScheduler
from tests.reservations import observer
from tests.reservations.observer import MEMBER, Scene, call, differences, play, secret_calls
from tests.reservations.world import UNPACED

pytestmark = pytest.mark.slow

LEVELLED = {"pace": {"first_ms": 300, "prompt_token_ms": 1, "token_ms": 50}, "adapt_bits": 4096}
BANK = {"bank": MEMBER | {"reserved_share": 0.2}}
SENSITIVE_BANK = {"bank": BANK["bank"] | {"sensitive": True}}
BRANCHES = {name: MEMBER | {"budget_group": "bank"} for name in ("north", "south")}
CALLS = observer.varied_calls()
BURST = [call(0.3 + 0.0013 * n, "a", 200, 5, opening=str(n), ingress=n) for n in range(8)]


def dying_in_step(last):
    return {"step_s": lambda n, worked_s: None if n == last else worked_s}


TWO_OF_EACH = {
    "replicas": [dying_in_step(38), {}],
    "ingresses": 2,
    "budget_groups": {"bank": {"reserved_share": 0.2}},
}
SCENES = {
    "unpaced": Scene(UNPACED, BANK, CALLS, 4),
    "unpaced, sensitive": Scene(UNPACED, SENSITIVE_BANK, CALLS, 4),
    "levels, sensitive": Scene(LEVELLED, SENSITIVE_BANK, CALLS + BURST, 4),
    "unpaced, group, failover": Scene(UNPACED, BRANCHES, CALLS, 4, TWO_OF_EACH),
    "levels, group, failover": Scene(LEVELLED, BRANCHES, CALLS + BURST, 4, TWO_OF_EACH),
}
_idle_runs = {}


@pytest.fixture
def runs(redis_url, monkeypatch):
    """Play a scene with the party idle, and again with it busy."""

    def runs(name, kind="everything"):
        scene = SCENES[name]
        if name not in _idle_runs:
            _idle_runs[name] = play(scene, [], redis_url, monkeypatch)
        busy = play(scene, secret_calls(kind, scene.party), redis_url, monkeypatch)
        return _idle_runs[name], busy

    return runs


def check_that_the_party_was_felt(idle, busy):
    slices = [each.scheduler.slices.values() for each in busy.world.replicas.values()]
    used_s = [
        each.used_s for own in slices for each in own if "bank" in each.terms.reservation.party
    ]
    assert sum(used_s) > 0.02
    idle_ends, busy_ends = (
        [replica.really_ended_s[:50] for replica in each.world.replicas.values()]
        for each in (idle, busy)
    )
    assert idle_ends != busy_ends


@pytest.mark.parametrize("kind", ["many", "long", "jobs"])
def test_in_an_unpaced_pool_the_others_get_the_same(kind, runs):
    idle, busy = runs("unpaced", kind)
    assert differences(idle, busy) == []
    check_that_the_party_was_felt(idle, busy)
    own = busy.world.replicas["0"].host.status.slices["tenant:bank"]
    assert bool(own.stalls) == (kind == "jobs")


def test_the_others_calls_use_all_that_they_are_meant_to(runs):
    seen = runs("unpaced, sensitive")[0].seen
    ended = [each for each in seen["calls"] if each.ended_at and not each.error]
    assert len(ended) > 10 and any(each.usage.cached_tokens for each in ended)
    assert any(each.frames and not each.ended_at for each in seen["calls"])  # it left midway
    reasons = {each.error["reason"] for each in seen["calls"] if each.error}
    assert reasons == {"queries_exhausted", "context_length_exceeded"}
    assert all(len(lines) > 2 for lines in seen["exports"].values()) and all(seen["usage"])
    assert max(status.figures["streams"] for status, _ in seen["autoscaler"]) > 3
    assert max(each["streams"] for each in seen["traffic"]) > 3


@pytest.mark.parametrize("name", list(SCENES)[1:])
def test_the_others_get_the_same_in_the_scene(name, runs):
    idle, busy = runs(name)
    assert differences(idle, busy) == []
    check_that_the_party_was_felt(idle, busy)
    if "levels" in name:
        assert len(set(idle.seen["levels"]) - {None}) > 2
    if "failover" in name:
        assert list(busy.seen["loads"][-1][0]) == ["1"]
        assert busy.world.replicas["0"].scheduler.seqs  # so these went on elsewhere
        assert "engine_unavailable" not in repr([each.error for each in busy.seen["calls"]])
    if name == "levels, group, failover":
        assert any(each.client.spillway._spilled_to for each in busy.world.ingresses)


def a_lent_slice(monkeypatch):
    def plan(self, now_s, unready, *, stretch, entries_s):
        bank = self.slices["tenant:bank"]
        stretch *= 1 if bank.seqs else 1 - bank.terms.reservation.share
        return usual(self, now_s, unready, stretch=stretch, entries_s=entries_s)

    usual = SlicedScheduler.plan_unreserved
    monkeypatch.setattr(SlicedScheduler, "plan_unreserved", plan)


def a_margin_that_follows_measured_times(monkeypatch):
    def end_step(self, ends_s, really_ended_s):
        self._margin += 0.001 * (really_ended_s - ends_s)
        return usual(self, ends_s, really_ended_s)

    usual = ModelClock.end_step
    monkeypatch.setattr(ModelClock, "end_step", end_step)


def inputs_that_enter_when_they_came(monkeypatch):
    def receive(self, input, planned_s):
        usual(self, input._replace(entry=input.entry._replace(at_s=planned_s + 1e-3)), planned_s)

    usual = Inputs.receive
    monkeypatch.setattr(Inputs, "receive", receive)


def reports_that_are_read_when_they_came(monkeypatch):
    async def read_at_once(_self, first, later, deliver):
        deliver(first)
        async for report in later:
            deliver(report)

    monkeypatch.setattr(HeldReports, "run", read_at_once)


def no_reservation(monkeypatch):
    return {"bank": MEMBER}


@pytest.mark.parametrize(
    "flaw",
    [
        None,
        a_lent_slice,
        a_margin_that_follows_measured_times,
        inputs_that_enter_when_they_came,
        reports_that_are_read_when_they_came,
        no_reservation,
    ],
)
def test_the_others_calls_show_the_party_only_with(flaw, redis_url, monkeypatch):
    party = (flaw and flaw(monkeypatch)) or SENSITIVE_BANK
    calls = [call(0.2 + 0.0713 * n, "a", 5, 2) for n in range(12)]
    scene = replace(SCENES["unpaced"], party=party, calls=calls, ends_s=2)
    idle, busy = (
        play(scene, secret, redis_url, monkeypatch)
        for secret in ([], [call(0, "bank", 150, 20, leaves_after_s=1.3)])
    )
    assert [len(each.frames) for each in idle.seen["calls"] + busy.seen["calls"]] == [2] * 24
    assert ("calls" in differences(idle, busy)) == bool(flaw)
