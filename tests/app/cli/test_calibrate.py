"""What `sordino calibrate` measures for each kind of pool, and what it stores and writes."""

import asyncio
from dataclasses import replace
from pathlib import Path

import pytest

from sordino.app.cli.planning import calibrate, measuring
from sordino.app.cli.planning.calibrate import measured_costs
from sordino.app.cli.planning.slowdown import Round
from sordino.app.config.loading import load_config
from sordino.app.hosting.backends import starting
from sordino.app.hosting.specs import ClusterSpec
from sordino.app.hosting.startup_checks import StartupChecks, engine_settings
from sordino.app.launch.console import describe_pace
from sordino.app.launch.local_ray import configure_ray
from sordino.app.launch.preflight import prepare
from sordino.app.planning.scenario import Scenario
from sordino.app.planning.trace import CostSheet
from sordino.app.protocol.errors import SetupError
from sordino.replicas.backends.base import Capabilities
from sordino.replicas.backends.builtin import BuiltinBackend
from sordino.replicas.backends.upstream import embedding_checks
from sordino.replicas.backends.upstream.backend import UpstreamBackend
from sordino.replicas.backends.upstream.server import Server
from sordino.replicas.executor.runner import Runner
from sordino.replicas.protocol.settings import EngineSettings
from sordino.replicas.scheduler.costs import StepCosts
from tests.replicas.models import MINILM, download, save_tiny, save_tiny_embedder
from tests.server import config_of, write_config
from tests.stand_in_embedder import StandInEmbedder
from tests.upstream import upstream_server

COSTS = StepCosts(step_s=0.02, token_s=0.001, sample_s=0.001, key_s=3e-6, pair_s=1e-6)
ENGINE = {"device": "cpu", "kv_cache_tokens": 512, "threads": 1, "low_priority": False}
SLOWDOWN = 2


def returning(value):
    async def method(*_):
        return value

    return method


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def configured(tiny, tmp_path, redis_url, monkeypatch):
    """Write a config of one pool, and return its path."""

    def configured(model=tiny, **pool):
        config = config_of(model, {"a": {}}, pools={"shared": pool}, redis=redis_url)
        return write_config(tmp_path, config)

    monkeypatch.setattr("sordino.app.planning.calibration._REQUESTS", 2)
    monkeypatch.setattr(BuiltinBackend, "capabilities", returning(Capabilities(invariant=True)))
    monkeypatch.setattr(BuiltinBackend, "measure", returning(COSTS))
    monkeypatch.setattr(measuring, "slowdown_in_service", lambda *_: SLOWDOWN)
    return configured


def pace_at_start(path, redis_url, rank=0):
    """Return the pace that a replica of `sordino serve` would take. It may not measure one."""
    configure_ray()
    from sordino.app.hosting.application import pool_spec_of  # imports Ray

    async def start():
        checks = StartupChecks(
            f"rank {rank}", spec.pool, settings, spec.context_tokens, redis_url, spec.passes
        )
        async with starting(spec, settings, rank) as backend:
            backend.measure = None
            promise = await checks(backend)
        await backend.stop()
        return describe_pace(promise.pace)

    cluster = ClusterSpec(redis_url, "", {"shared": 0}, {})
    spec = pool_spec_of(prepare(load_config(path), path.parent), "shared", cluster)
    settings = engine_settings(spec.pool, spec.model.folder)
    return asyncio.run(start())


def test_a_cost_sheet_has_the_cache_that_the_engine_really_made(configured, monkeypatch):
    """A GPU's fills its memory, so a plan from `kv_cache_tokens` would want too many replicas."""
    monkeypatch.setattr(Runner, "cache_blocks", lambda _: 101)  # of which one is spare
    config = load_config(configured(engine=ENGINE))
    assert measured_costs(config, Path(), "shared").engine.kv_cache_tokens == 1600


def test_the_sheet_and_the_stored_pace_have_the_costs_of_the_running_service(
    configured, redis_url, tmp_path
):
    path = configured(engine=ENGINE, adapt_bits=2048)
    calibrate.calibrate(path, None, {}, dry_run=False, costs_file=tmp_path / "costs.json")
    sheet = CostSheet.read(tmp_path / "costs.json")
    assert sheet.costs == COSTS.times(SLOWDOWN)
    planned = Scenario(load_config(path), "shared", sheet).tariff.pace
    assert pace_at_start(path, redis_url) == describe_pace(planned)


def test_a_pool_with_adapters_keeps_their_cost_though_the_timed_requests_use_none(
    configured, monkeypatch
):
    async def measure_replica(subject, *_):
        costs = COSTS.times(1.5) if subject.settings.adapters else COSTS
        return measuring._Replica(costs, "a CPU", 512, Capabilities(invariant=True))

    def slowdown(spec, requests, _):
        true = Round.of(COSTS.times(1.2), EngineSettings("", kv_cache_tokens=512), 512)
        return true.predicted_s / requests.predicted_s

    monkeypatch.setattr(measuring, "_measure_replica", measure_replica)
    monkeypatch.setattr(measuring, "slowdown_in_service", slowdown)
    config = load_config(configured(engine=ENGINE, adapters={}))
    costs = measured_costs(config, Path(), "shared").costs
    assert costs.prices() == pytest.approx(COSTS.times(1.5 * 1.2).prices(), rel=0.01)


def test_an_engine_whose_steps_take_seconds_is_measured_alone(configured, monkeypatch):
    monkeypatch.setattr(BuiltinBackend, "measure", returning(slow := COSTS.times(100)))
    assert measured_costs(load_config(configured(engine=ENGINE)), Path(), "shared").costs == slow


@pytest.mark.parametrize(("name", "why"), [("", "it is a folder"), ("no/costs.json", "no folder")])
def test_a_costs_file_that_has_no_place_is_refused_before_anything_is_loaded(
    configured, tmp_path, name, why
):
    with pytest.raises(SetupError, match=why):
        calibrate.calibrate(configured("./no-such-model"), None, {}, False, tmp_path / name)


def test_it_says_what_it_is_doing_before_each_slow_step(configured, monkeypatch, capsys):
    async def measure(*_):
        said.append(capsys.readouterr().err)
        return COSTS

    def forecast(*args, **options):
        said.append(capsys.readouterr().err)
        return real_forecast(*args, **options)

    said, real_forecast = [], calibrate.forecast
    monkeypatch.setattr(BuiltinBackend, "measure", measure)
    monkeypatch.setattr(calibrate, "forecast", forecast)
    calibrate.calibrate(configured(engine=ENGINE), None, {}, dry_run=True)
    assert "Loading and checking the model" in said[0]
    assert said[0].endswith("Measuring 2 streams at 256 tokens\n")
    assert ["Simulating" in each for each in said[1:]] == [True, False, False] * 5


@pytest.mark.slow
def test_an_upstream_is_measured_and_its_costs_are_planned_behind_the_queue(
    configured, redis_url, tmp_path, capsys
):
    with upstream_server(context=512, work=lambda _: None) as server:
        path = configured(upstream={"urls": [server.url]})
        calibrate.calibrate(path, None, {}, dry_run=False, costs_file=tmp_path / "costs.json")
        printed = capsys.readouterr()
        assert f"gives pace: {pace_at_start(path, redis_url)}" in printed.out
    assert "Set pools.shared.engine.kv_cache_tokens" in printed.err
    sheet = CostSheet.read(tmp_path / "costs.json")
    assert (sheet.context_tokens, sheet.engine.max_rows) == (512, 256)
    assert Scenario.of(sheet).simulated(trace=[]).has_server


@pytest.mark.slow
def test_an_upstreams_cost_sheet_has_the_cache_that_its_server_reports(configured, monkeypatch):
    monkeypatch.setattr(Server, "kv_cache_tokens", returning(4096))
    monkeypatch.setattr(UpstreamBackend, "measure", returning(COSTS))
    with upstream_server(work=lambda _: None) as server:
        config = load_config(configured(upstream={"urls": [server.url]}))
        assert measured_costs(config, Path(), "shared").engine.kv_cache_tokens == 4096


def test_every_server_of_an_upstream_gets_the_pace_of_the_slowest(
    configured, redis_url, tmp_path, monkeypatch, capsys
):
    async def measure(backend, *_):
        return slower if "/slow/" in backend.hardware else COSTS

    slower, unmanaged = replace(COSTS, token_s=0.003), Capabilities(False, managed=False)
    monkeypatch.setattr(UpstreamBackend, "capabilities", returning(unmanaged))
    monkeypatch.setattr(UpstreamBackend, "measure", measure)
    with upstream_server() as server:
        urls = [server.url.replace("/v1", f"/{name}/v1") for name in ("first", "slow", "last")]
        path = configured(upstream={"urls": urls})
        calibrate.calibrate(path, None, {}, dry_run=False, costs_file=tmp_path / "costs.json")
        (pace,) = {pace_at_start(path, redis_url, rank) for rank in range(3)}
    assert f"gives pace: {pace}" in capsys.readouterr().out
    assert CostSheet.read(tmp_path / "costs.json").costs == slower


@pytest.mark.slow
def test_an_embedder_is_measured_and_gets_a_pace_but_no_table(
    configured, redis_url, tmp_path, capsys
):
    model = save_tiny_embedder(tmp_path / "embedder")
    path = configured(model, task="embed", engine=ENGINE)
    calibrate.calibrate(path, None, {}, dry_run=False)
    printed = capsys.readouterr().out
    assert f"gives pace: {pace_at_start(path, redis_url)}" in printed
    assert "Embedders are not simulated" in printed
    assert "bits a token" not in printed


@pytest.mark.slow
async def test_an_upstream_that_embeds_gets_a_pace_too(configured, redis_url, capsys, monkeypatch):
    monkeypatch.setattr(embedding_checks, "check_cache", returning(None))
    async with StandInEmbedder(download(MINILM)).listening() as server:
        pool = {"upstream": {"urls": [server.url]}, "engine": {"max_step_tokens": 256}}
        path = configured(server.folder, task="embed", **pool)
        await asyncio.to_thread(calibrate.calibrate, path, None, {}, dry_run=False)
        pace = await asyncio.to_thread(pace_at_start, path, redis_url)
    printed = capsys.readouterr()
    assert f"gives pace: {pace}" in printed.out
    assert "how large its cache is" not in printed.out + printed.err


def test_an_embedders_costs_file_is_refused_before_anything_is_loaded(configured, tmp_path):
    path = configured("./no-such-model", task="embed")
    with pytest.raises(SetupError, match="embeds, which `sordino plan` does not simulate"):
        calibrate.calibrate(path, None, {}, dry_run=False, costs_file=tmp_path / "costs.json")
    with pytest.raises(SetupError, match="embeds"):
        measured_costs(load_config(path), tmp_path, "shared")
