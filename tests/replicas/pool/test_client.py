from dataclasses import replace

import pytest

from sordino.metering.bound.schedule import Framing
from sordino.replicas.pool.client import PoolClient, in_frames
from sordino.replicas.protocol.outputs import EngineOutput, Step
from sordino.replicas.protocol.request import EngineRequest
from sordino.replicas.protocol.sampling_params import SamplingParams
from sordino.replicas.protocol.tokens import Logprob, Token
from tests.app.front import ScriptedEngine
from tests.replicas.deadlines import due_in
from tests.virtual_clock import now, run


def request_for(tokens, **fields):
    return EngineRequest("r", (1,), SamplingParams(tokens), "t", b"", "t", **fields)


def frames_of(request, ready_s=lambda n: 0):
    async def sent():
        frames = in_frames(ScriptedEngine(ready_s).generate(request), request)
        return [(len(frame), can_wait) async for frame, can_wait in frames]

    return run(sent())


@pytest.mark.parametrize(
    ("request_", "sizes"),
    [
        (request_for(3), [1, 1, 1]),
        (request_for(10, framing=Framing(4)), [4, 4, 2]),
        (request_for(7, framing=Framing(4), produced=(1,)), [3, 4]),
        (request_for(161, framing=Framing(8, is_unary=True)), [8] * 16 + [16, 16, 1]),
    ],
)
def test_a_replica_sends_whole_frames(request_, sizes):
    assert frames_of(request_) == [(size, False) for size in sizes]


def test_a_slow_replica_sends_what_it_has_each_second():
    frames = frames_of(request_for(8, framing=Framing(8)), lambda n: 0.4 * (n + 1))
    assert [size for size, _ in frames] == [3, 3, 2]


def test_only_frames_that_are_far_ahead_of_a_gate_can_wait():
    paced = request_for(8, framing=Framing(2), deadlines=due_in(0.3, 0.2, 0.3, 0, 1))
    assert [wait for _, wait in frames_of(replace(paced, is_gated=True))] == [0, 0, 1, 1]
    assert not any(wait for _, wait in frames_of(paced))


class Replicas:
    """Four that are dead but still listed, and from 7 s one that works."""

    logprob = Logprob(b"x", -1.0)
    output = EngineOutput(
        Token(7, "x", "stop", logprob, (logprob,)), 16, Step(0.1, 1, 2, 3, 4, True)
    )

    async def running(self):
        return [*"abcd", *["new"] * (now() >= 7)]

    async def call(self, replica, request):
        async def outputs():
            yield self.output

        if replica != "new":
            raise ConnectionRefusedError
        async for frame, _ in in_frames(outputs(), request):
            yield frame


def test_a_request_outlasts_replicas_that_cannot_be_reached_and_its_outputs_cross_whole():
    async def call():
        return [each async for each in PoolClient(Replicas()).generate(request_for(1))], now()

    (output,), at_s = run(call())
    assert (output, output.token.text, output.step.drafted) == (Replicas.output, "x", True)
    assert 7 <= at_s <= 7.25
