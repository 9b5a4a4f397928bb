import asyncio
import itertools
import json

import pytest

from sordino.app.probe import wording
from sordino.app.probe.audit import exit_code
from sordino.app.probe.channels import channels
from sordino.app.probe.errors import ProbeError, RejectedError, ThrottledError
from sordino.app.probe.summary import print_summary
from sordino.app.probe.trials import Settings
from tests.app.probe.simulated import ADAPTERS, Server, audit
from tests.virtual_clock import now

EVERY = channels(Settings(**ADAPTERS))


@pytest.mark.slow
@pytest.mark.parametrize("name", EVERY)
def test_each_channel_is_found_where_it_is_planted_and_not_where_it_is_absent(name):
    leaky, clean = audit(Server(name), name), audit(server := Server(), name)
    assert (exit_code(leaky), exit_code(clean)) == (1, 0)
    leak, none = leaky["channels"][name], clean["channels"][name]
    assert leak["bits_per_query"] > 0.2 > 0.1 > none["bits_per_query"]
    assert leak["auc"] > 0.8 > 0.6 > none["auc"]
    assert none["control"]["passed"]
    assert none["bits_per_query_upper"] > 0
    assert server.requests == EVERY[name].requests
    json.dumps([leaky, clean], allow_nan=False)


def test_arms_are_shuffled_together():
    samples = audit(Server(), "size")["channels"]["size"]["samples"]
    runs = [len(list(run)) for _, run in itertools.groupby(each["arm"] for each in samples)]
    assert 70 < len(runs) < 130
    assert max(runs) > 2


def test_load_asks_about_activity_and_about_size():
    result = audit(Server("load"), "load")["channels"]["load"]
    assert [each["p_value"] < 0.001 for each in result["experiments"]] == [True, True]


def test_a_cache_test_whose_control_fails_says_so():
    report = audit(Server(has_cache=False), "cache")
    assert exit_code(report) == 2
    assert "may have no cache, or the test no power" in report["channels"]["cache"]["notes"][0]


def test_too_few_samples_are_inconclusive():
    result = audit(Server(), "size", samples=8)["channels"]["size"]
    assert result["verdict"] == "inconclusive"
    assert "too few samples" in result["notes"][0]


def test_none_found_is_not_worded_as_safe():
    report = audit(Server(), "cache", "eviction")
    words = wording.headline(report) + json.dumps(report["channels"]["eviction"]["notes"])
    assert "does not show that there is none" in words
    assert "safe" not in words.lower()


def test_hours_follow_the_quota_and_query_bits_the_leak():
    leaky, clean = audit(Server("cache"), "cache", quota=50), audit(Server(), "cache", quota=50)
    result = clean["channels"]["cache"]
    assert result["hours_needed"] == result["queries_needed"] / 50
    assert result["queries_needed"] > 20 > leaky["channels"]["cache"]["queries_needed"]
    assert leaky["suggested_query_bits"] == 6 > 5.4 > clean["suggested_query_bits"]


class Throttling(Server):
    """A bucket of four queries for each tenant, which refills by one every ten seconds."""

    def __init__(self, *leaks):
        super().__init__(*leaks)
        self.empty_at, self.refusals = {}, 0

    def admit(self, tenant):
        empty_at = max(self.empty_at.get(tenant, -40), now() - 40) + 10
        if empty_at > now():
            self.refusals += 1
            raise ThrottledError("429.", empty_at - now())
        self.empty_at[tenant] = empty_at


def test_a_throttled_audit_waits_and_loses_no_sample():
    report = audit(server := Throttling("cache"), "cache", "eviction", samples=30)
    assert [each["counts"] for each in report["channels"].values()] == [[30, 30]] * 2
    assert [each["verdict"] for each in report["channels"].values()] == ["leak", "none_found"]
    assert server.refusals > 30
    impatient = audit(Throttling(), "cache", max_wait_s=1)["channels"]["cache"]
    assert "over --max-wait" in impatient["notes"][0]


@pytest.mark.parametrize(
    ("failure", "verdicts"),
    [
        (ProbeError("It broke."), ["leak", "inconclusive", "inconclusive"]),
        (asyncio.CancelledError(), ["leak", "inconclusive", "inconclusive"]),
        (RejectedError("No logprobs."), ["leak", "inconclusive", "none_found"]),
    ],
)
def test_a_failure_keeps_what_was_measured(failure, verdicts):
    class Failing(Server):
        def admit(self, tenant):
            super().admit(tenant)
            if self.requests == EVERY["size"].requests + 150:
                raise failure

    results = audit(Failing("size"), "size", "values", "cache")["channels"]
    assert [each["verdict"] for each in results.values()] == verdicts
    assert results["values"]["samples"]
    assert results["values"]["notes"] == [str(failure) or "The probe was interrupted."]


def test_load_is_found_through_a_dither_in_whole_milliseconds():
    class Ticking(Server):
        async def pause(self, seconds):
            is_busy = len({tenant for tenant, _ in self.running}) > 1
            dither_ms = self.rng.randrange(10) + self.rng.gauss(0.3 * is_busy, 0.1)
            await asyncio.sleep(round(seconds, 3) + dither_ms / 1000)

    activity, _ = audit(Ticking(), "load")["channels"]["load"]["experiments"]
    found = {name for name, each in activity["features"].items() if each["p_value"] < 0.001}
    assert found == {"gap_cosine", "gap_sine"}


@pytest.mark.parametrize("name", EVERY)
@pytest.mark.slow
def test_the_summary_of_no_leak_gives_its_reach_and_no_attack(name, capsys):
    print_summary(audit(Server(name), name))
    assert "Averaging needs" in capsys.readouterr().out
    print_summary(audit(Server(), name))
    said = capsys.readouterr().out
    assert "likely to show" in said
    assert not any(words in said for words in ("Averaging needs", "within a ms", "show: n/a"))
