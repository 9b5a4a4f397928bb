from dataclasses import replace

import pytest

from sordino.app.planning.calibration import Target, choose_pace
from sordino.app.planning.runs import Arrival, SimulatedPool
from sordino.app.planning.simulation import simulate_pool
from sordino.metering.bound.gate import Tariff
from sordino.replicas.scheduler.server_queue import ServerQueue
from tests.replicas.scheduler.traffic import COSTS, SETTINGS


def test_a_floods_overdue_prompts_neither_delay_the_others_nor_raise_the_level():
    honest = [Arrival(1.5 * n, 100, 16, f"honest{n % 8}") for n in range(60)]
    flood = [Arrival(30 + n / 100, *((500, 4) if n % 2 else (32, 128)), "trial") for n in range(32)]
    tariff = Tariff(choose_pace(COSTS, Target(adapts=True)))
    run = simulate_pool(SimulatedPool(COSTS, SETTINGS, tariff, 2048), sorted(honest + flood))
    assert {each.arrival.tenant for each in run.served if each.slips} == {"trial"}
    assert max(level for _, level in run.levels) <= 5


@pytest.mark.parametrize("adapt_bits", [0, 2048])
def test_a_simulated_server_finishes_the_requests_that_its_queue_preempts(adapt_bits, monkeypatch):
    def counted(queue, seq):
        preempted.append(seq.request.tenant)
        requeue(queue, seq)

    requeue, preempted = ServerQueue.requeue, []
    monkeypatch.setattr(ServerQueue, "requeue", counted)
    trace = [Arrival(0, 1800, 200, "large"), *(Arrival(6 + n, 300, 8, f"t{n}") for n in range(4))]
    tariff = Tariff(choose_pace(COSTS, Target(adapts=adapt_bits > 0)))
    small = replace(SETTINGS, kv_cache_tokens=2048)
    run = simulate_pool(SimulatedPool(COSTS, small, tariff, adapt_bits, has_server=True), trace)
    assert set(preempted) == {"large"}
    assert [each.arrival for each in run.served] == trace
    assert not any(each.slips for each in run.served[1:])
    assert run.served[0].made_s < run.served[0].request_s
