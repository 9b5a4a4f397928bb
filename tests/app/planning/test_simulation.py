from sordino.app.planning.calibration import Target, choose_pace
from sordino.app.planning.simulation import Arrival, SimulatedPool, simulate_pool
from sordino.metering.bound.gate import Tariff
from tests.replicas.scheduler.traffic import COSTS, SETTINGS


def test_a_floods_overdue_prompts_neither_delay_the_others_nor_raise_the_level():
    honest = [Arrival(1.5 * n, 100, 16, f"honest{n % 8}") for n in range(60)]
    flood = [Arrival(30 + n / 100, *((500, 4) if n % 2 else (32, 128)), "trial") for n in range(32)]
    tariff = Tariff(choose_pace(COSTS, Target(adapts=True)))
    run = simulate_pool(SimulatedPool(COSTS, SETTINGS, tariff, 2048), sorted(honest + flood))
    assert {each.arrival.tenant for each in run.served if each.slips} == {"trial"}
    assert max(level for _, level in run.levels) <= 5
