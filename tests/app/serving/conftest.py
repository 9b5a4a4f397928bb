from functools import cache

import pytest

from sordino.app.telemetry import recorder


@pytest.fixture
def one_set_of_metrics(monkeypatch):
    """Have all of a test's fronts count into the same series, which take long to make."""
    monkeypatch.setattr(recorder, "Metrics", cache(recorder.Metrics))
