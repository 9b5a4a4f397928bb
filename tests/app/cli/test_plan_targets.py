"""`sordino plan` with targets, cached tokens and a small refill."""

import json
from functools import partial

import pytest
from typer.testing import CliRunner

from sordino.app.cli.commands import cli
from sordino.app.cli.planning import printing
from sordino.app.planning.runs import SimulatedPool
from tests.app.front import make_config
from tests.server import write_config

HEADER = "arrival_s,prompt_tokens,output_tokens,tenant"
# A prompt of 1,000 tokens takes 0.1 s of a replica.
SHEET = {
    "costs": {"step_s": 0.01, "token_s": 1e-4, "sample_s": 0, "key_s": 0, "pair_s": 0},
    "engine": {"kv_cache_tokens": 65536, "max_rows": 32, "max_step_tokens": 512},
}
PACE = {"first_ms": 500, "prompt_token_ms": 0.2, "token_ms": 80}
BURST = [*(f"{n / 100},1000,4,t{n}" for n in range(16)), "10,100,4,t0"]


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """Plays rows against a stated, fixed pace. Returns what was printed."""

    def run(rows, *args, columns="", pool=None, tenants=None):
        (trace := tmp_path / "trace.csv").write_text("\n".join([HEADER + columns, *rows]))
        own = {"pace": PACE, "engine": SHEET["engine"], "front_ms": 10} | (pool or {})
        config = write_config(tmp_path, make_config(own, tenants))
        usual = "plan", trace, "--costs", costs, "--config", config, "--adapt-bits", 0
        result = CliRunner().invoke(cli, [*map(str, usual + args)], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result

    (costs := tmp_path / "costs.json").write_text(json.dumps(SHEET))
    monkeypatch.setattr("sordino.app.cli.planning.size.plot", lambda *_: None)
    return run


def test_it_finds_the_fewest_replicas_that_are_inside_both_targets(plan):
    asked = partial(plan, BURST, "--max-first-token-s", 1, "--max-token-ms", 100)
    found = json.loads(asked("--json").stdout)
    inside = {each["replicas"]: each["inside"] for each in found["options"]}
    fewest = found["settings"]["pools"]["shared"]["replicas"]["min"]
    assert found["meets_targets"] and inside[fewest - 1] < 0.99 <= inside[fewest]
    printed = asked()
    assert "The smallest pool that keeps 99% of requests inside 1 s to a" in printed.stdout
    assert "inside" in printed.stdout.splitlines()[4] and " 100.0% " in printed.stdout
    assert f"Replicas: {fewest}, paced\n" in printed.stderr
    too_few = asked("--replicas", 1).stdout
    assert "None of these keeps" in too_few and "have a late first token" in too_few


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["--max-first-token-s", 0.6], "the pace needs 0.7 s for these prompts' first tokens."),
        (["--max-token-ms", 70], "the pace needs 80 ms a token."),
    ],
)
def test_it_says_when_the_pace_itself_is_too_slow(plan, args, said):
    printed = plan(BURST, *args).stdout
    assert printed.startswith("No number of replicas keeps 99%") and said in printed
    found = json.loads(plan(BURST, *args, "--json").stdout)
    assert (found["meets_targets"], found["settings"]) == (False, None) and said in found["verdict"]
    assert said in plan(BURST, *args, "--replicas", 1).stderr


def test_it_says_when_more_replicas_do_not_help_an_engine_that_is_too_slow(plan):
    rows, hasty = ["0,20000,2,a", "60,100,2,a"], {"pace": PACE | {"prompt_token_ms": 0.001}}
    printed = plan(rows, "--max-first-token-s", 1, pool=hasty).stdout
    assert "more replicas no longer help" in printed and "An unpaced pool misses too" in printed
    assert "50.0% have a late first token" in printed


def test_cached_tokens_meet_a_target_that_the_same_prompts_would_miss(plan):
    rows = [f"{10 * n},{2000 * (n + 1)},2,a,s,{2000 * n}" for n in range(4)]
    asked = partial(plan, rows, "--max-first-token-s", 1)
    printed = asked(columns=",session,cached_tokens").stdout
    assert "calls 60% of its prompts' tokens cached" in printed and "The smallest pool" in printed
    assert "60% brought a paced first token forward" in printed
    misspelt = asked(columns=",session,cache_tokens")
    assert "ignored: 'cache_tokens'" in misspelt.stderr and "No number of" in misspelt.stdout


@pytest.mark.slow
@pytest.mark.parametrize("args", [[], ["--max-first-token-s", 0.8]])
def test_the_suggested_pool_keeps_to_its_refill_even_if_it_is_only_the_nearest(plan, args):
    rows = [*BURST, "100,100,4,t0"]
    result = plan(rows, "--adapt-bits", 256, "--replicas", 1, "--json", *args)
    (option,) = json.loads(result.stdout)["options"]
    assert 0 < option["paced"]["pool_bits_an_hour"] <= 256
    assert "again with slower changes" in result.stderr


def test_a_long_simulation_reports_its_progress_every_few_seconds(monkeypatch):
    lines, times_s = [], iter([0, 5, 11, 12, 13])
    monkeypatch.setattr(printing, "progress", lines.append)
    monkeypatch.setattr(printing, "monotonic", lambda: next(times_s))
    first, second = (SimulatedPool(None, None, None, replicas=n) for n in (1, 2))
    report = printing.ProgressLines()
    for pool, part in [(first, 0), (first, 0.2), (first, 0.4), (first, 0.6), (second, 0)]:
        report(pool, part)
    assert lines == [
        "Replicas: 1, unpaced",
        "Replicas: 1, unpaced: 40% of requests sent",
        "Replicas: 2, unpaced",
    ]
