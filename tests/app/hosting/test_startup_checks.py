import contextlib
from dataclasses import replace
from uuid import uuid4

import pytest

from sordino.app.config.schema import Pool
from sordino.app.hosting import quiet
from sordino.app.hosting.startup_checks import StartupChecks, engine_settings
from sordino.app.planning.calibration import Target, choose_pace, forecast
from sordino.app.protocol.errors import SetupError
from sordino.app.serving.reports import isolation_report
from sordino.metering.bound.gate import Tariff
from sordino.metering.presence import live_board
from sordino.metering.store import connect
from sordino.replicas.backends.base import Capabilities
from sordino.replicas.protocol.settings import EngineSettings
from sordino.replicas.scheduler.costs import StepCosts
from sordino.v1.inference_pb2 import Isolation
from tests.app.front import make_plan

COSTS = StepCosts(step_s=0.04, token_s=0.003, sample_s=0.001, key_s=5e-6, pair_s=1e-6)
SLOWER = replace(COSTS, token_s=0.009)


class Backend:
    def __init__(self, costs=COSTS, hardware="cpu", invariant=True, fingerprint="f"):
        self.hardware, self._costs, self._invariant = hardware, costs, invariant
        self._fingerprint = fingerprint if invariant else ""

    async def capabilities(self):
        return Capabilities(self._invariant, fingerprint=self._fingerprint)

    async def measure(self, concurrency, context_tokens):
        return self._costs


@pytest.fixture
def checks(tmp_path, redis_url):
    (tmp_path / "config.json").write_text("{}")
    return StartupChecks("first", Pool(), engine_settings(Pool(), str(tmp_path)), 4096, redis_url)


async def test_a_pace_is_calibrated_once_for_a_model_hardware_and_settings(checks, tmp_path):
    async def pace(checks, **backend):
        restarted = replace(checks, pool_id=uuid4().hex)
        return (await restarted(Backend(SLOWER, **backend))).pace

    first = (await checks(Backend())).pace
    assert (await checks(Backend(SLOWER, hardware="a later replica's"))).pace == first
    assert await pace(checks) == first
    assert await pace(checks, hardware="another") != first
    assert await pace(replace(checks, settings=replace(checks.settings, max_rows=32))) != first
    assert await pace(replace(checks, passes=2)) != first
    assert await pace(replace(checks, settings=replace(checks.settings, gpu_share=0.5))) == first
    (tmp_path / "config.json").write_text('{"layers": 2}')
    assert await pace(checks) != first


async def test_a_later_replica_that_fails_a_check_the_pool_had_passed_never_joins(checks):
    assert (await checks(Backend())).capabilities.invariant
    with pytest.raises(SetupError, match="depend on the batch"):
        await checks(Backend(invariant=False))


async def test_a_pool_whose_first_check_failed_promises_nothing_later(checks):
    assert not (await checks(Backend(invariant=False))).capabilities.invariant
    assert not (await checks(Backend())).capabilities.invariant


@pytest.mark.slow
def test_a_pace_leaves_time_for_each_sensitive_tenants_pass():
    """With costs like a GPU's, where a pass is dear and a row nearly free."""
    costs = StepCosts(step_s=0.01, token_s=3e-5, sample_s=3e-5, key_s=5e-8, pair_s=1e-9)
    target = Target(passes=2)

    def bits(calibrated_for):
        tariff = Tariff(choose_pace(costs, calibrated_for))
        return forecast(costs, EngineSettings(""), target, tariff, load=0.3).bits_per_million_tokens

    assert bits(target) < 5000 < bits(Target())


@pytest.mark.slow
def test_the_forecast_trades_latency_against_bits():
    def at(headroom):
        tariff = Tariff(choose_pace(COSTS, Target(headroom=headroom)))
        return forecast(COSTS, EngineSettings(""), Target(), tariff, load=0.5)

    tight, default = at(0.5), at(Target.headroom)
    assert tight.bits_per_million_tokens > 5000 > default.bits_per_million_tokens
    assert tight.median_request_s < default.median_request_s


def report(plan, **changes):
    pool = replace(plan.pools["shared"], **changes)
    return Isolation(**isolation_report(plan.tenants["a"], pool))


@pytest.mark.parametrize(
    ("pool", "modes"),
    [
        ({}, (True, "paced", "masked", "bound")),
        ({"shadow": True}, (False, "shadow", "visible", "not_enforced")),
        ({"pace": "none"}, (False, "none", "visible", "estimate")),
    ],
)
def test_the_isolation_report_claims_a_bound_only_behind_the_gate(pool, modes):
    seen = report(make_plan(pool))
    assert (seen.bounded, seen.pacing.mode, seen.ordering.mode, seen.bit_budget.mode) == modes
    assert seen.HasField("pace") == seen.bounded


def test_the_isolation_report_names_each_gap_that_applies():
    grouped = make_plan(tenants={"a": {"budget_group": "g"}}, budget_groups={"g": {}})
    always = set(report(make_plan()).outside_the_bound)
    for seen, words in [
        (report(make_plan(invariant=False)), "Output values"),
        (report(make_plan(), shares_machine_with=("b",)), "Another pool on the same machine"),
        (report(make_plan({"pace": "none"})), "All timing"),
        (report(grouped), "budget group"),
    ]:
        (gap,) = set(seen.outside_the_bound) - always
        assert words in gap


async def test_a_replica_whose_outputs_differ_from_its_pools_never_joins(checks):
    first = await checks(Backend())
    assert await checks(Backend(hardware="another, with the same bits")) == first
    with pytest.raises(SetupError, match="outputs, on a newer CPU, differ from its pool's"):
        await checks(Backend(hardware="a newer CPU", fingerprint="g"))
    assert (await replace(checks, pool_id="next")(Backend(fingerprint="g"))).id != first.id


@pytest.fixture
async def board(redis_url, monkeypatch):
    monkeypatch.setattr(quiet, "EVERY_S", 0.01)
    monkeypatch.setattr(quiet, "_PATIENCE_S", 0.5)
    async with connect(redis_url) as redis:
        yield live_board(redis)


async def test_a_measurement_that_a_request_ran_beside_is_thrown_away(checks, board, monkeypatch):
    class Disturbed(Backend):
        async def measure(self, *_):
            await board.post("old", quiet.whereabouts() | {"streams": 0, "served": 8})
            return next(costs)

    monkeypatch.setattr(quiet, "_PATIENCE_S", 600)
    costs = iter([SLOWER, COSTS])
    await board.post("old", quiet.whereabouts() | {"streams": 0, "served": 7})
    assert (await checks(Disturbed())).pace == choose_pace(COSTS, Target())


@pytest.mark.parametrize("same", ["host", "machine", None])
async def test_no_pace_is_measured_on_a_machine_that_serves(checks, board, same):
    here = {fact: quiet.whereabouts()[fact] for fact in [same] if same}
    await board.post("old", {"host": "h", "machine": "m", "streams": 1, "served": 1} | here)
    with pytest.raises(SetupError, match="State the pool") if same else contextlib.nullcontext():
        assert (await checks(Backend())).pace


async def test_a_pool_that_finds_no_quiet_keeps_its_last_pace_and_measures_later(checks, board):
    last = (await checks(Backend())).pace
    await board.post("ingress", quiet.whereabouts() | {"streams": 1, "served": 1})
    assert (await replace(checks, pool_id="busy", passes=2)(Backend(SLOWER))).pace == last
    await board.post("ingress", quiet.whereabouts() | {"streams": 0, "served": 1})
    assert (await replace(checks, pool_id="idle", passes=2)(Backend(SLOWER))).pace != last


async def test_a_level_zero_never_stands_in_for_a_fixed_pace(checks, board):
    adaptive = replace(checks, pool=Pool(adapt_bits=64))
    fixed = (await checks(Backend())).pace
    assert (await replace(adaptive, pool_id="levels")(Backend())).pace != fixed
    await board.post("ingress", quiet.whereabouts() | {"streams": 1, "served": 1})
    assert (await replace(checks, pool_id="busy", passes=2)(Backend())).pace == fixed
