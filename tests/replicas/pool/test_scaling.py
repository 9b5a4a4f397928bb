import random
from dataclasses import replace

import pytest

from sordino.app.planning.calibration import Target, capacity_per_s, choose_pace, even_traffic
from sordino.metering.bound.gate import Tariff
from sordino.replicas.pool.scaling import Demand, is_short_of_slack, wanted_replicas
from sordino.replicas.protocol.settings import EngineSettings
from sordino.replicas.scheduler.costs import StepCosts
from sordino.replicas.scheduler.simulation import simulate
from tests.metering.gates import gate_at, replay
from tests.replicas.deadlines import due_in
from tests.replicas.models import make_request
from tests.replicas.scheduler import traffic

COSTS = StepCosts(step_s=0.014, token_s=0.0016, sample_s=0.0005, key_s=3e-6, pair_s=1e-6)


def test_a_paced_request_counts_from_its_wait_on_the_prompt_clock_to_its_last_due_time():
    demand, request = Demand(), make_request([1], 3)
    paced = demand.open(replace(request, deadlines=due_in(30, 1, 2, 0, 1)), 0)
    unpaced, cancelled = demand.open(request, 0), demand.open(paced.request, 0)
    assert demand.by_tenant(0) == {"a": 3}
    for stream in (paced, unpaced):
        for n in range(3):
            demand.note_token(stream, n == 2, 0.1)
    for stream in (paced, unpaced, cancelled):
        demand.close(stream)
    assert [demand.figures(at_s)["streams"] for at_s in (1, 31.9, 32.1)] == [1, 1, 0]


def test_flex_work_keeps_a_replica_and_asks_for_more_only_once_it_is_late():
    def figures(made_at_s, level=0):
        deadlines = due_in(12, 1, 2, tier="flex", adapts=True)
        demand, request = Demand(), replace(make_request([1], 3), tier="flex", deadlines=deadlines)
        streams = [demand.open(request, 0) for _ in range(100)]
        demand.follow(level)
        for stream in streams:
            demand.note_token(stream, False, made_at_s)
        return wanted_replicas(**demand.figures(made_at_s), running=1, target=8)

    assert [figures(5), figures(13), figures(13, level=1)] == [1, 2, 1]


def test_replicas_follow_the_sum_of_demand_unless_slack_is_short():
    def wanted(streams, tight):
        return wanted_replicas(streams, jobs=100, tight=tight, running=3, target=8)

    assert [wanted(streams, 0) for streams in (0, 8, 9, 50)] == [0, 1, 2, 7]
    assert [wanted(8, tight) for tight in (0, 4, 20)] == [1, 3, 4]


@pytest.mark.slow
def test_slack_runs_short_at_a_lower_load_than_tokens_slip():
    pace = choose_pace(COSTS, Target())

    def at(load):
        rng, figures, slips = random.Random(0), {"jobs": 0, "tight": 0}, 0
        even = even_traffic(Target(), load * capacity_per_s(COSTS, Target()))
        requests = [
            (a.at_s, traffic.request(a.tenant, a.prompt_tokens, a.output_tokens)) for a in even
        ]
        arrivals = traffic.paced(requests, pace=pace)
        ready_s = simulate(COSTS, EngineSettings(""), arrivals, noise=lambda: rng.uniform(0.8, 1.2))
        for arrival_s, request in arrivals:
            stream, times_s = Demand().open(request, arrival_s), ready_s[request.request_id]
            for at_s in times_s:
                Demand().note_token(stream, False, at_s)
            replay(
                gate := gate_at(Tariff(pace), arrival_s + request.deadlines.first_due_s, 99),
                times_s,
            )
            figures = {"jobs": figures["jobs"] + 1, "tight": figures["tight"] + stream.is_tight}
            slips += gate.slips > 0
        return is_short_of_slack(**figures), slips / len(arrivals)

    (light, _), (heavier, slipping), (_, overloaded) = map(at, (0.2, 0.6, 0.9))
    assert (light, heavier) == (False, True)
    assert slipping == 0 < overloaded
