"""`sordino plan --reserve`, and what `plan` and `calibrate` make of a config with a reservation."""

import json
from dataclasses import asdict
from pathlib import Path

import pytest
import redis
import yaml

from sordino.app.cli.planning import calibrate
from sordino.app.config.schema import Config
from sordino.app.hosting.startup_checks import costs_key
from sordino.app.planning.calibration import Target, pace_on_clock
from sordino.app.planning.scenario import Scenario
from sordino.app.planning.trace import CostSheet
from tests.app.front import make_config
from tests.replicas.models import save_tiny
from tests.server import write_config

COSTS = Path(__file__).parents[3] / "cluster/h100-8b-estimate.json"
SHEET = CostSheet.read(COSTS)
PROMPT_TOKENS = {"bank": 400, "clinic": 60, "shop": 500}
LARGE_CACHE = {"front_ms": 30, "engine": {"kv_cache_tokens": 400_000}}


@pytest.fixture
def plan(sordino, tmp_path):
    def run(*args, pool=None, tenants=None, **sections):
        if tenants:
            (folder := tmp_path / "planned").mkdir(exist_ok=True)
            config = make_config(LARGE_CACHE | (pool or {"pace": "none"}), tenants, **sections)
            args = *args, "--config", write_config(folder, config)
        usual = "plan", trace, "--costs", COSTS, "--plot", tmp_path / "plan.png"
        return sordino(*usual, *args, config=False)

    rows = [f"{n / 2},{size},12,{name}" for n in range(4) for name, size in PROMPT_TOKENS.items()]
    trace = tmp_path / "trace.csv"
    trace.write_text("\n".join(["arrival_s,prompt_tokens,output_tokens,tenant", *rows]))
    return run


def settings_in(printed):
    return yaml.safe_load(printed[printed.index("pools:\n") :])


@pytest.mark.slow
def test_each_tenant_gets_the_first_share_that_meets_the_targets(plan):
    asked = "--reserve", "bank", "--reserve", "clinic", "--max-slowdown", 2.5, "--json"
    found = json.loads(plan(*asked))
    shares = {name: own["reserved_share"] for name, own in found["settings"]["tenants"].items()}
    assert found["meets_targets"] and shares["clinic"] < shares["bank"]
    tried = [own for attempt in found["attempts"] for own in attempt["reserved"]]
    assert all((own["slowdown"] <= 2.5) == (own["share"] == shares[own["name"]]) for own in tried)
    others = [attempt["others"] for attempt in found["attempts"]]
    assert others[0]["requests"] == 4 and 1 < others[0]["slowdown"] < others[-1]["slowdown"]


def test_it_prints_the_others_figures_and_lines_that_load(plan):
    printed = plan("--reserve", "clinic", "--max-slowdown", 3)
    assert "the others" in printed and "The smallest of these" in printed
    loose = settings_in(printed)
    config = Config.model_validate(
        make_config(loose["pools"]["shared"] | {"front_ms": None}, loose["tenants"])
    )
    assert not config.pools["shared"].is_paced
    tight = settings_in(
        plan("--reserve", "clinic", "--max-slowdown", 3, "--max-first-token-s", 0.1)
    )
    assert tight["tenants"]["clinic"]["reserved_share"] > config.reservations("shared")[0].share


def test_a_reserved_tenants_tokens_can_have_a_target_too(plan):
    printed = plan("--reserve", "clinic", "--max-slowdown", 9, "--max-token-ms", 1)
    assert "None of these" in printed and "within 1 ms a token" in printed and "token ms" in printed


def test_a_budget_groups_member_reserves_for_the_whole_group(plan):
    tenants = {name: {"budget_group": "trust"} for name in ("bank", "clinic")}
    asked = "--reserve", "clinic", "--max-slowdown", 9, "--json"
    found = json.loads(plan(*asked, tenants=tenants, budget_groups={"trust": {}}))
    assert found["attempts"][0]["reserved"][0]["requests"] == 8
    assert list(found["settings"]["budget_groups"]["trust"]) == ["reserved_share"]


def test_a_small_cache_is_named_as_what_sets_the_share(plan):
    pool = {"pace": "none", "engine": {"kv_cache_tokens": 1600}}
    printed = plan("--reserve", "bank", pool=pool, tenants={"bank": {}})
    assert "bank's longest request, of 412 tokens" in printed
    assert settings_in(printed)["tenants"]["bank"] == {"reserved_share": 0.3}


def test_a_target_that_a_paced_tenant_cannot_meet_gets_a_remedy(plan):
    pool = {"pace": "auto", "engine": {"kv_cache_tokens": 1600}}
    printed = plan("--reserve", "bank", pool=pool, tenants={"bank": {}})
    assert "None of these" in printed and "Give it `pace: none`" in printed


@pytest.mark.parametrize(
    ("args", "config", "said"),
    [
        (["--reserve", "bnak"], {}, "is bnak's. They are: bank, clinic, shop"),
        (["--max-slowdown", 2], {}, "Name one with --reserve"),
        (["--reserve", "bank", "--max-slowdown", "inf"], {}, "must be a finite number"),
        (["--reserve", "bank", "--replicas", 1, "--replicas", 2], {}, "one number of --replicas"),
        (
            ["--reserve", "bank"],
            {"pool": {"upstream": {"urls": ["http://127.0.0.1:1/v1"]}}, "tenants": {"a": {}}},
            "an upstream cannot keep one",
        ),
        (
            ["--reserve", "bank"],
            {"pool": {"engine": {"kv_cache_tokens": 400}}, "tenants": {"a": {}}},
            "412 tokens, which no share can hold",
        ),
        (
            ["--reserve", "bank", "--pool", "shared"],
            {"tenants": {"bank": {"pool": "dedicated"}}},
            "does not put bank in pool shared",
        ),
    ],
)
def test_bad_questions_are_refused(plan, args, config, said):
    assert said in plan(*args, **config)


@pytest.mark.slow
def test_a_configs_reserved_and_unpaced_tenants_are_planned_as_they_would_run(plan):
    tenants = {"bank": {"reserved_share": 0.2}, "clinic": {"reserved_share": 0.1, "pace": "none"}}
    pool = {"pace": "auto", "adapt_bits": 2048}
    found = json.loads(plan("--replicas", 1, "--json", pool=pool, tenants=tenants))
    config = Config.model_validate(make_config(LARGE_CACHE | pool, tenants))
    clock, option = Scenario(config, "shared", SHEET).clock, found["options"][0]
    pace = pace_on_clock(clock, Target(adapts=True, step_tokens=2048))
    assert found["settings"]["pools"]["shared"]["pace"] == asdict(pace)
    own = clock.pace_of(clock.slice_of("tenant:bank"), streams=16, prompt_clocks=1)
    paced, unpaced = option["tenants"]["paced"], option["tenants"]["unpaced"]
    first_s = {name: each["median_first_token_s"] for name, each in paced.items()}
    assert first_s["clinic"] < own.first_ms / 1000 < first_s["bank"]
    gaps_s = 11 * own.token_ms / 1000
    assert unpaced["bank"]["median_request_s"] < gaps_s < paced["bank"]["median_request_s"]
    assert option["paced"]["requests"] == 4


@pytest.mark.slow
def test_calibrate_stores_the_costs_that_a_model_clock_reads(
    sordino, tmp_path, redis_url, monkeypatch
):
    def measure(subject, _):
        keys.append(costs_key(subject.settings, "a CPU"))
        return calibrate.Measured(SHEET, ["a CPU"])

    keys = []
    monkeypatch.setattr(calibrate, "measure", measure)
    monkeypatch.setattr("sordino.app.planning.calibration._REQUESTS", 2)
    pool = {"pace": "auto", "front_ms": 30, "engine": {"kv_cache_tokens": 1024}}
    tenants = {"bank": {"reserved_share": 0.125}, "a": {}}
    config = make_config(pool, tenants, model=save_tiny(tmp_path / "model"), redis=redis_url)
    printed = sordino("calibrate", write_config(tmp_path, config), config=False)
    assert "bank may use 128 tokens of context, with pace: {first_ms" in printed
    with redis.from_url(redis_url) as store:
        assert json.loads(store.get(keys[0])) == asdict(SHEET.costs)
