import re
import shutil
import subprocess
from pathlib import Path

import pytest

CASES = Path(__file__).with_name("alerts.test.yaml")


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs Prometheus's promtool")
def test_each_alert_fires_and_keeps_quiet_when_it_should():
    result = subprocess.run(["promtool", "test", "rules", CASES], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_every_alert_has_a_case():
    shipped = re.findall(r"alert: (\w+)", (CASES.parents[1] / "cluster/alerts.yaml").read_text())
    assert set(re.findall(r"alertname: (\w+)", CASES.read_text())) == set(shipped)
