"""When a step's tokens leave the engine's thread. The CPU stands in for a GPU's graphs."""

import pytest

from sordino.replicas.engine.core import Engine
from sordino.replicas.engine.ticket import Ticket
from sordino.replicas.engine.worker import EngineWorker
from sordino.replicas.executor.cpu.llama import CpuLlama
from sordino.replicas.executor.runner import Runner
from sordino.replicas.protocol.settings import EngineSettings
from tests.replicas.models import collect, make_request, random_prompt, start


async def events_of(tiny, monkeypatch, request):
    events, run, hand_over = [], Runner.run, EngineWorker._hand_over

    def noting_hand_over(worker):
        events.extend("token" for each in worker._unsent.values() for _ in each)
        hand_over(worker)

    with start(tiny) as worker:
        monkeypatch.setattr(Runner, "run", lambda *args: events.append("pass") or run(*args))
        monkeypatch.setattr(EngineWorker, "_hand_over", noting_hand_over)
        await collect(worker, request)
    return " ".join(events)


@pytest.mark.parametrize(
    ("replayed_rows", "expected"),
    [(0, "pass token pass token pass token"), (8, "pass pass token pass token token")],
)
async def test_tokens_wait_only_for_a_pass_that_starts_at_once(
    tiny, monkeypatch, replayed_rows, expected
):
    monkeypatch.setattr(CpuLlama, "replayed_rows", replayed_rows)
    assert await events_of(tiny, monkeypatch, make_request(random_prompt(5), 3)) == expected


def test_tokens_do_not_wait_for_a_pass_that_is_too_large_for_a_graph(tiny, monkeypatch):
    monkeypatch.setattr(CpuLlama, "replayed_rows", 8)
    events, run = [], Runner.run
    engine = Engine(
        EngineSettings(tiny, "cpu"),
        meanwhile=lambda engine: events.extend("token" for _ in engine.take_results()),
    )
    monkeypatch.setattr(Runner, "run", lambda *args: events.append("pass") or run(*args))
    for prompt_tokens in (5, 50):
        engine.submit(Ticket(make_request(random_prompt(prompt_tokens)), 0, print))
        engine.step()
    assert events == ["pass", "token", "pass"]
