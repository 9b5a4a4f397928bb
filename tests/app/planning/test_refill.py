from dataclasses import replace

import pytest

from sordino.app.planning.calibration import Target, choose_pace
from sordino.app.planning.figures import Figures
from sordino.app.planning.refill import Played, simulate_within_refill
from sordino.app.planning.runs import Arrival, Run, SimulatedPool
from sordino.app.planning.simulation import simulate_pool
from sordino.app.planning.trace import repeated
from sordino.metering.bound.descent import HELD
from sordino.metering.bound.gate import Tariff
from tests.replicas.scheduler.traffic import COSTS, SETTINGS

POOL = SimulatedPool(
    COSTS, SETTINGS, Tariff(choose_pace(COSTS, Target(adapts=True))), 2048, fullness=0.5
)
HOUR = [Arrival(0, 9, 9, "a"), Arrival(3600, 9, 9, "a")]


@pytest.mark.parametrize("thrift", [0, HELD - 1])
def test_a_short_trace_that_draws_on_the_bucket_is_played_on_until_it_does_not(thrift):
    trace = [Arrival(20 * (n // 6) + n / 100, 150, 8, str(n % 6)) for n in range(12)]
    pool = replace(POOL, adapt_bits=512, thrift=thrift)
    assert Played(simulate_pool(pool, trace), pool, trace).overspent_bits > 0
    played = simulate_within_refill(pool, trace)
    assert 0 < Figures.of(played.run).pool_bits_an_hour <= 512
    assert played.trace[-1].at_s > 200 and played.run.requests == len(played.trace)


@pytest.mark.parametrize(
    ("settles_at", "is_hopeless", "tried"),
    [
        (2, False, [(3, 0.5)]),
        (6, False, [(3, 0.5), (6, 0.5)]),
        (99, False, [(3, 0.5), (HELD - 1, 0.5), (HELD - 1, 0)]),
        (99, True, [(3, 0.5)]),
    ],
)
def test_the_next_run_starts_as_thriftily_as_the_last_one_ended(
    monkeypatch, settles_at, is_hopeless, tried
):
    def simulate(pool, trace, progress):
        started.append((pool.thrift, pool.fullness))
        microbits = (2048 + settles_at - pool.thrift) * 10**6
        return Run([], [], [], microbits, seconds=3600, thrift=min(settles_at, HELD))

    started = []
    monkeypatch.setattr("sordino.app.planning.refill.simulate_pool", simulate)
    pool = replace(POOL, thrift=3)
    played = simulate_within_refill(pool, HOUR, is_hopeless=lambda _: is_hopeless)
    assert started == tried
    assert (played.trace, (played.pool.thrift, played.pool.fullness)) == (HOUR, tried[-1])


def test_a_repeated_trace_keeps_its_rate_and_has_new_sessions_and_one_batch():
    chat = Arrival(0, 9, 9, "a", session="s")
    trace = [chat, Arrival(1, 9, 9, "a", "flex"), Arrival(2, 9, 9, "a")]
    longer = repeated(trace, 3)
    assert [each.at_s for each in longer] == [0, 1, 2, 3, 5, 6, 8]
    assert len({each.session for each in longer if each.session}) == 3
    assert sum(not each.session for each in longer) == 4
