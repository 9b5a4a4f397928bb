from collections import Counter

import pytest

from sordino.app.config.loading import read_config
from sordino.app.launch.console import warn_of_full_templates
from sordino.metering.directory.totals import Shape, Totals
from tests.server import config_of


@pytest.mark.parametrize("count", [999, 1000])
def test_a_start_says_that_a_template_takes_no_more_sign_ups(tmp_path, capsys, count):
    keys = {"backend": {"key_env": "BACKEND_KEY", "templates": ["customer"]}}
    fields = config_of("a/model", {}, templates={"customer": {}}, service_keys=keys)
    shapes = Counter({Shape("customer", None, None): count - 1, Shape("customer", 5, None): 1})
    warn_of_full_templates(
        read_config(fields, tmp_path, "a test"), Totals(0, shapes, Counter(), {})
    )
    assert ("raise templates.customer.max_tenants" in capsys.readouterr().err) == (count == 1000)
