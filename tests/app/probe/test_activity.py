import asyncio
import json

import pytest

from sordino.app.probe import activity, page
from sordino.app.probe.channels import DEFAULT_CHANNELS
from sordino.app.probe.errors import RejectedError, ThrottledError
from sordino.app.probe.grpc_target import GrpcTarget
from sordino.app.probe.openai_target import OpenAiTarget
from sordino.app.probe.summary import print_summary
from sordino.app.probe.targets import Ask
from sordino.app.serving import enquiries
from tests.app.front import Front, ScriptedEngine, make_plan
from tests.app.probe.simulated_pool import (
    Hidden,
    Levelled,
    Shared,
    Shedding,
    Slipping,
    audit,
    bench_of,
)
from tests.virtual_clock import now, run, use_idle_clock


def result_of(pool, **settings):
    return audit(pool, **settings)["channels"]["activity"]


def shown_by(result):
    features = result["experiments"][0]["features"]
    return {name for name, each in features.items() if each["p_value"] < 0.001}


class Throttled(Hidden):
    """The victim has a bucket of 40 requests, which refills by one a second."""

    empty_at_s = -40

    def admit(self, tenant):
        if tenant == "victim":
            empty_at_s = max(self.empty_at_s, now() - 40) + 1
            if empty_at_s > now():
                raise ThrottledError("429.", empty_at_s - now())
            self.empty_at_s = empty_at_s


def test_it_is_on_by_default_and_runs_before_anything_has_raised_a_level():
    assert DEFAULT_CHANNELS[0] == "activity"


@pytest.mark.parametrize(
    ("pool", "features"),
    [
        (Shared, {"first_token_s", "total_s"}),
        (Slipping, {"slips"}),
        (Shedding, {"refusals"}),
        (Levelled, {"level", "level_rise"}),
    ],
)
def test_a_burst_is_found_by_whatever_shows_it(pool, features):
    result = result_of(pool())
    assert (result["verdict"], result["auc"], result["counts"]) == ("leak", 1, [20, 20])
    assert shown_by(result) == features
    json.dumps(result, allow_nan=False)


@pytest.mark.slow
def test_the_page_shows_samples_that_have_a_refusal_and_no_times():
    assert "<td>refusals</td>" in page.render(audit(Shedding(), samples=4))


def test_the_observer_does_and_sees_the_same_whatever_a_hidden_victim_sends():
    async def transcript(arms):
        bench, watcher = bench_of(pool := Hidden()), activity.Watcher()
        samples = [(await watcher.sample(bench, arm))[0] for arm in arms]
        return pool.victims_sent, pool.observer_sent_s, [each.token_times_s for each in samples]

    idle = run(transcript([activity.IDLE] * 9))
    busy = run(transcript([activity.BURST, activity.BURST, activity.IDLE] * 3))
    assert (idle[0], busy[0]) == (0, 48)
    assert idle[1:] == busy[1:]


@pytest.mark.slow
def test_false_alarms_are_rare_even_if_the_victim_is_throttled():
    results = [result_of(Throttled(seed), seed=seed) for seed in range(30)]
    assert all("refused" in " ".join(each["notes"]) for each in results)
    assert {each["verdict"] for each in results} == {"none_found"}
    assert sum(each["p_value"] < 0.1 for each in results) <= 3


def test_the_smallest_shift_that_it_states_is_one_that_it_finds(capsys):
    print_summary(report := audit(Hidden(), samples=40))
    (found,) = report["channels"]["activity"]["experiments"]
    shift_s = found["features"]["first_token_s"]["smallest_effect"]
    said = " ".join(capsys.readouterr().out.split())
    assert f"likely to show: {1000 * shift_s:.1f} ms" in said
    assert "(mean gap between tokens)" in said

    class Shifted(Hidden):
        async def serve_observer(self, ask, answer):
            await super().serve_observer(ask, answer)
            answer.sent_s -= 1.2 * shift_s * bool(self.victims)

    assert "first_token_s" in shown_by(result_of(Shifted(), samples=40))


def test_it_stops_spending_a_pools_bits_once_the_level_has_risen_often():
    results = audit(pool := Levelled(), ("activity", "size"), samples=100)["channels"]
    assert results["activity"]["verdict"] == "leak"
    assert "rose 24 times" in results["activity"]["notes"][0]
    assert pool.victims_sent == 24 * 8 + 200


def test_a_level_that_the_observer_raises_itself_does_not_end_the_trials():
    class Tight(Hidden):
        def level(self):
            return 3 * any(now() - at_s < 5 for at_s in self.observer_sent_s[-1:])

    result = result_of(Tight())
    assert (result["verdict"], result["counts"]) == ("none_found", [20, 20])


def test_a_level_that_never_comes_down_is_waited_for_once_and_is_mentioned():
    result = result_of(pool := Levelled(stays_s=10**6))
    assert "mostly above level 0" in result["notes"][0]
    assert 130 + 60 * 0.6 < pool.observer_sent_s[-1] < 160 + 60 * 0.6


@pytest.mark.parametrize(
    ("refusal", "note"),
    [
        (ThrottledError("429.", 1), "refused 100% of the victim's"),
        (RejectedError("Long."), "Long."),
    ],
)
def test_bursts_that_were_refused_are_not_taken_for_hidden_ones(refusal, note):
    class Refusing(Hidden):
        def admit(self, tenant):
            if tenant == "victim":
                raise refusal

    result = result_of(Refusing())
    assert result["verdict"] == "inconclusive"
    assert note in result["notes"][0]


@pytest.mark.parametrize("target", [OpenAiTarget, GrpcTarget])
async def test_both_transports_give_the_slips_and_the_level(target, monkeypatch):
    def at_level_three(*args, **options):
        return isolation_report(*args, **options) | {"levels": {"level": 3}}

    use_idle_clock()
    isolation_report = enquiries.isolation_report
    plan = make_plan({"pace": {"first_ms": 20, "prompt_token_ms": 0, "token_ms": 20}})
    async with Front(plan, ScriptedEngine(ready_s=lambda n: 0.06 * n)).listening() as at:
        own = target(at.grpc_address if target is GrpcTarget else f"{at.http_url}/v1", "m", "a")
        slips = [(await own.send(Ask("Hello", tokens))).slips for tokens in (1, 2)]
        levels = [(await own.standing()).level]
        monkeypatch.setattr(enquiries, "isolation_report", at_level_three)
        levels.append((await own.standing()).level)
        await own.close()
    assert (slips, levels) == ([0, 1], [None, 3])


def test_an_interruption_leaves_none_of_the_victims_requests_running():
    async def interrupted():
        bench = bench_of(pool := Hidden())
        task = asyncio.create_task(activity.Watcher().sample(bench, activity.BURST))
        await asyncio.sleep(0.05)
        running = pool.victims
        task.cancel()
        await asyncio.wait([task])
        return running, pool.victims

    assert run(interrupted()) == (8, 0)
