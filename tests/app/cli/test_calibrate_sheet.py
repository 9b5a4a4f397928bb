from sordino.app.cli.planning.calibrate import measured_costs
from sordino.app.config.schema import Config
from sordino.replicas.engine import measurement
from sordino.replicas.executor.runner import Runner
from tests.replicas.models import save_tiny
from tests.server import config_of


def test_a_cost_sheet_has_the_cache_that_the_engine_really_made(tmp_path, monkeypatch):
    """A GPU's fills its memory, so a plan from `kv_cache_tokens` would want too many replicas."""
    monkeypatch.setattr(Runner, "cache_blocks", lambda _: 101)  # of which one is spare
    monkeypatch.setattr(measurement, "_BUDGET_S", 0)
    engine = {"device": "cpu", "kv_cache_tokens": 512, "low_priority": False}
    sections = {"pools": {"shared": {"engine": engine}}, "state_dir": str(tmp_path / "state")}
    config = Config.model_validate(config_of(save_tiny(tmp_path / "model"), {"a": {}}, **sections))
    assert measured_costs(config, tmp_path, "shared").engine.kv_cache_tokens == 1600
