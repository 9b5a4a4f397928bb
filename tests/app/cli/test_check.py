import pytest

from sordino.app.cli.service.check import check
from tests.app.front import PACE, make_config
from tests.server import write_config


@pytest.fixture
def warnings_of(tmp_path, capsys):
    def run(**sections):
        check(write_config(tmp_path, make_config(**sections)))
        return capsys.readouterr().err

    return run


def test_a_templates_cache_group_is_warned_of(warnings_of):
    warnings = warnings_of(
        pools={"shared": {}, "other": {}},
        tenants={"a": {"cache_group": "wide"}},
        templates={"t": {"cache_group": "own"}, "u": {"cache_group": "wide", "pool": "other"}},
    )
    assert "members of cache group own can test" in warnings
    assert "cache group wide spans several pools" in warnings


@pytest.mark.parametrize("pace", ["auto", PACE])
def test_a_sensitive_template_is_warned_of_where_the_pace_is_calibrated(warnings_of, pace):
    warnings = warnings_of(pool={"pace": pace}, templates={"t": {"sensitive": True}})
    assert ("calibrated for only one" in warnings) == (pace == "auto")
