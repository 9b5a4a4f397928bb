"""What crosses a feed: the link between one ingress and one replica on a model clock.

Times are on the ledger's clock. An input names the time from which it counts, and a report the time
from which it may be read.
"""

from typing import NamedTuple

from sordino.replicas.protocol.deadlines import LevelChange, Load
from sordino.replicas.protocol.outputs import EngineOutput
from sordino.replicas.protocol.request import EngineRequest


class OpenFeed(NamedTuple):
    """An ingress's call for every report from now on."""

    feed: str


class Entry(NamedTuple):
    """What every input has."""

    feed: str
    number: int  # of the request, or of the notice. It rises with each
    at_s: float
    party: str = ""  # only if it is reserved


class Submission(NamedTuple):
    entry: Entry
    request: EngineRequest  # whose deadlines count from the entry's time


class Cancellation(NamedTuple):
    entry: Entry


class LevelNotice(NamedTuple):
    entry: Entry
    change: LevelChange


Input = Submission | Cancellation | LevelNotice

DECLINED = ""


class Answer(NamedTuple):
    number: int
    result: EngineOutput | str  # or the type of the error that ended it, or `DECLINED`


class StepReport(NamedTuple):
    """What one step made for one ingress."""

    stamp_s: float
    answers: list[Answer]
    reserved_answers: list[Answer]
    load: Load  # of unreserved work
    takes_requests: bool  # or else it is draining, or cannot pay for its steps
    # The reserved parties whose inputs it can pay for, and "" if it can for everyone else's.
    open_lanes: list[str]
