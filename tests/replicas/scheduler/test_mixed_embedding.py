"""An embedding queue with paced and unpaced requests gives each kind its part of the steps."""

import pytest

from sordino.metering.bound.schedule import Pace, Schedule
from sordino.replicas.protocol.deadlines import Deadlines, PacedShare
from sordino.replicas.protocol.request import EngineRequest
from sordino.replicas.protocol.sampling_params import SamplingParams
from sordino.replicas.scheduler.embedding_queue import EmbeddingQueue

DEADLINES = Deadlines(first_due_s=60, schedule=Schedule(Pace(500, 1, 50), adapts=True))


def request(party, part, inputs=200):
    return EngineRequest(
        request_id=party,
        prompt=(1,) * 32 * inputs,
        sampling=SamplingParams(1),
        tenant=party,
        scope=b"",
        party=party,
        deadlines=DEADLINES if party == "trial" else None,
        paced_share=PacedShare(part, notice_s=0.5, gap_s=0.05),
        input_tokens=(32,) * inputs,
    )


@pytest.mark.parametrize("part", [0.25, 0.5, 0.75])
def test_each_kind_gets_its_part_of_the_steps_however_many_unpaced_parties_wait(part):
    queue = EmbeddingQueue(step_tokens=64)
    for party in ("paid-0", "paid-1", "paid-2", "trial"):
        queue.add(request(party, part), 0)
    firsts = [queue.take_step(0)[0].seq.request.party for _ in range(40)]
    assert firsts.count("trial") == pytest.approx(40 * part, abs=1)


def test_the_load_leaves_out_unpaced_requests():
    def load_beside(*parties):
        queue = EmbeddingQueue(step_tokens=64)
        for party in ("trial", *parties):
            queue.add(request(party, 0.5), 0)
        return queue.load(0)

    assert load_beside("paid-0", "paid-1") == load_beside()
    assert load_beside().busy_s > 0
