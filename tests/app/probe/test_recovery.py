import json

import numpy as np
import pytest

from sordino.app.probe import page, wording
from sordino.app.probe.audit import exit_code
from sordino.app.probe.errors import ProbeError, ThrottledError
from sordino.app.probe.summary import print_summary
from sordino.metering.statistics import events
from tests.app.probe.simulated_pool import Delayed, Hidden, Levelled, Shared, audit


def recovered(pool, names=(), requests=48):
    return audit(pool, names, recover_requests=requests)


@pytest.mark.parametrize("pool", [Shared(), Levelled(stays_s=0.5)], ids=["delays", "levels"])
def test_times_and_lengths_are_recovered_where_they_show(pool):
    report = recovered(pool)
    times, lengths = report["recovery"]["times"], report["recovery"]["lengths"]
    assert exit_code(report) == 1
    assert times["of"] == 24 >= times["recovered"] >= 22 > 9 > times["by_guessing"] > 3
    assert lengths["of"] == times["recovered"] >= lengths["recovered"] >= 20
    assert lengths["by_guessing"] == pytest.approx(lengths["of"] / 3, abs=0.3)
    assert pool.victims_sent == 48
    json.dumps(report, allow_nan=False)


@pytest.mark.parametrize("delay_s", [1.3, 6])
def test_a_victim_that_shows_after_a_fixed_delay_is_not_called_hidden(delay_s):
    report = recovered(Delayed(delay_s))
    assert exit_code(report) == 1
    assert report["recovery"]["times"]["recovered"] >= 18


def test_a_hidden_victim_is_recovered_no_better_than_by_guessing():
    report = recovered(Hidden())
    assert exit_code(report) == 0
    assert report["recovery"]["times"]["recovered"] < 10
    assert "None was found in: the recovery run." in wording.headline(report)


@pytest.mark.slow
def test_p_values_hold_if_the_signals_follow_only_the_events_that_were_taught(monkeypatch):
    def drawn(start_s):
        times_s = start_s + np.cumsum(1 + rng.exponential(1.5, 16))
        return events.Events(start_s, times_s[-1], times_s[:-1], rng.permutation([1, 2, 3] * 5))

    monkeypatch.setattr(events, "_SHUFFLES", 199)
    rng, scores = np.random.default_rng(0), []
    for _ in range(150):
        taught = drawn(0)
        true = drawn(taught.end_s)
        signal = events.signal(list(zip(taught.times_s, taught.sizes, strict=True)), true.end_s)
        signals = (signal + rng.exponential(0.1, len(signal)))[:, np.newaxis]
        span = {"start_s": true.start_s, "end_s": true.end_s}
        guessed = events.guess_events(signals, taught, count=15, **span)
        scores.append(events.score_guesses(guessed, true, rng))
    for each in zip(*scores, strict=True):
        assert np.mean([score.p_value <= 0.1 for score in each]) <= 0.12
        assert np.mean([score.right - score.by_guessing for score in each]) == pytest.approx(
            0, abs=0.3
        )


def test_the_console_and_the_page_give_the_counts_beside_guessing(capsys):
    print_summary(report := recovered(Shared(), requests=24))
    found, guessing = (report["recovery"]["times"][name] for name in ("recovered", "by_guessing"))
    assert found > 3 * guessing
    for text in (" ".join(capsys.readouterr().out.split()), html := page.render(report)):
        assert f"{found} of 12 requests, to within 0.25 s. Guessing gets {guessing:.1f}" in text
        assert "(22, 66 or 200 words)" in text
        assert "A leak was found in: the recovery run." in text
    assert html.count("<img") == 1


def test_a_victim_with_a_third_of_its_requests_refused_is_not_called_hidden():
    class Crowded(Hidden):
        calls = 0

        def admit(self, tenant):
            if tenant == "victim":
                self.calls += 1
                if self.calls % 3 == 0:
                    raise ThrottledError("429.", 1)

    assert exit_code(recovered(Crowded(), requests=24)) == 2


def test_a_report_from_before_there_was_such_a_run_still_opens(capsys):
    del (report := audit(Hidden(), ["size"], samples=2))["recovery"]
    print_summary(report)
    assert "recovery" not in capsys.readouterr().out + page.render(report)


@pytest.mark.parametrize(
    ("refused", "failure", "note", "goes_on"),
    [
        ("victim", ThrottledError("429.", 1), "24 of the victim's requests failed", True),
        ("observer", ThrottledError("429.", 1), "refused all of the observer's", True),
        ("observer", ProbeError("It broke."), "It broke.", False),
    ],
)
def test_a_run_that_could_not_be_made_is_inconclusive(refused, failure, note, goes_on):
    class Refusing(Hidden):
        def admit(self, tenant):
            if tenant == refused:
                raise failure

    report = audit(Refusing(), ["size"], recover_requests=24, samples=2)
    assert report["recovery"]["verdict"] == "inconclusive"
    assert note in report["recovery"]["notes"][0]
    assert (report["channels"]["size"]["notes"] != report["recovery"]["notes"]) == goes_on
    assert "No conclusion for: size, the recovery run." in page.render(report)
