"""What surrounds the private copy of the service. The end-to-end tests run a real one."""

import itertools
import os
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from grpc import StatusCode

from sordino.app.cli.planning import other_programs, scratch_service
from sordino.app.config.schema import Pool
from sordino.app.hosting import quiet
from sordino.app.protocol.errors import SetupError
from sordino.client import SordinoError
from sordino.metering.presence import live_board

SPEC = SimpleNamespace(pool=Pool(), model=SimpleNamespace(folder="/model", vocab_size=10))


@pytest.fixture
def copy(monkeypatch):
    """Stand in for the service, and note what it was started with."""

    @contextmanager
    def local_service(config, *_):
        seen.config, seen.environ = config, dict(os.environ)
        try:
            yield SimpleNamespace(grpc_address="127.0.0.1:1")
        finally:
            seen.has_stopped = True

    seen = SimpleNamespace(has_stopped=False)
    monkeypatch.setattr(scratch_service, "local_service", local_service)
    return seen


def measured(slowdown, redis_url):
    return scratch_service.slowdown_in_service(SPEC, SimpleNamespace(slowdown=slowdown), redis_url)


@pytest.mark.parametrize(
    ("error", "raised"),
    [
        (KeyboardInterrupt(), KeyboardInterrupt),
        (SordinoError(StatusCode.UNAVAILABLE, "gone"), SetupError),
    ],
)
def test_a_failure_or_an_interrupt_stops_the_copy_and_removes_its_state(
    copy, redis_url, error, raised
):
    async def slowdown(*_):
        assert copy.config.state_dir.exists()
        raise error

    with pytest.raises(raised):
        measured(slowdown, redis_url)
    assert copy.has_stopped
    assert not copy.config.state_dir.exists()


def test_the_copy_has_its_own_ledger_and_sends_no_spans(copy, redis_url, monkeypatch):
    async def slowdown(*_):
        return 1.2

    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "console")
    assert measured(slowdown, redis_url) == 1.2
    assert copy.config.redis is None
    assert "OTEL_TRACES_EXPORTER" not in copy.environ
    assert os.environ["OTEL_TRACES_EXPORTER"] == "console"


def test_a_timing_that_a_real_tenants_request_ran_beside_is_thrown_away(
    copy, redis_url, monkeypatch
):
    async def slowdown(*_):
        async with scratch_service.connect(redis_url) as redis:
            await live_board(redis).post("replica", quiet.whereabouts() | {"served": 1})
        return next(ratios)

    ratios = iter([5, 1.2])
    monkeypatch.setattr(quiet, "EVERY_S", 0)
    assert measured(slowdown, redis_url) == 1.2


@pytest.mark.parametrize(("others_s", "warns"), [(1, False), (10, True)])
def test_it_warns_if_other_programs_were_busy(monkeypatch, capsys, others_s, warns):
    def spending(seconds):
        times = ({"user": n * seconds} for n in itertools.count())
        rest = dict.fromkeys(["nice", "system", "children_user", "children_system"], 0)
        return lambda: SimpleNamespace(**next(times), **rest)

    child = SimpleNamespace(cpu_times=spending(15))
    own = SimpleNamespace(cpu_times=spending(4), children=lambda recursive: [child])
    clock = SimpleNamespace(monotonic=itertools.count(step=10).__next__)
    monkeypatch.setattr(other_programs, "time", clock)
    monkeypatch.setattr(other_programs.psutil, "Process", lambda: own)
    monkeypatch.setattr(other_programs.psutil, "cpu_times", spending(19 + others_s))
    with other_programs.warning_of_other_programs():
        pass
    assert ("other programs used" in capsys.readouterr().err) == warns
