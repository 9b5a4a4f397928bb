"""What became of an admitted request, as plain values for the operator."""

from dataclasses import dataclass

from sordino.app.protocol.frames import Usage
from sordino.replicas.protocol.outputs import EngineOutput, Step


@dataclass(frozen=True)
class Slip:
    token: int  # its place in the answer
    cause: str
    microbits: int
    step: Step | None  # None: the token was never released


@dataclass(frozen=True, repr=False)
class ReleaseSummary:
    usage: Usage
    outputs: list[EngineOutput]  # those that were released
    is_finished: bool
    arrival_s: float
    ready_s: list[float]
    released_s: list[float]
    slacks_s: list[float]  # how long before its due time each token was ready
    slips: list[Slip]
    causes: dict[str, int]  # the micro-bits charged, by what they went to
    replica: str
    failovers: int
