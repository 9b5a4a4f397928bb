"""A request as an engine is given it, and what comes back. Nothing here loads torch."""

from collections.abc import Callable, Container
from dataclasses import dataclass

from sordino.replicas.protocol.outputs import EngineOutput
from sordino.replicas.protocol.request import EngineRequest
from sordino.replicas.scheduler.sequence import SequenceState

Result = EngineOutput | Exception
# Asked after a step's first pass, and alike from then on: the requests that must do without this
# step, since their grammars' masks were not ready.
LateMasks = Callable[[], Container[SequenceState]]


class EngineError(RuntimeError):
    """A request or the engine failed. Only a cause's type is named: its text may quote data."""


@dataclass(slots=True, eq=False, repr=False)
class Ticket:
    """A request as submitted. Its identity names it, so that request ids may repeat."""

    request: EngineRequest
    received: float
    deliver: Callable[[Result], None]
    lora: object = None  # the request's adapter, as the engine's runner loaded it
