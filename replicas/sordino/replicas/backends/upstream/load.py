"""An upstream's load, as its tokens show it: its queue cannot be seen. Times are arguments."""

from dataclasses import dataclass

from sordino.replicas.protocol.deadlines import LevelChange, Load
from sordino.replicas.protocol.request import EngineRequest
from sordino.replicas.scheduler.forecast import Capacity, Pending, TypicalAnswer, forecast
from sordino.replicas.scheduler.timetable import Timetable

_PROMPT_PART = 0.4  # of the time that the pace allows a prompt, taken as its cost
# It serves in order of arrival and not by due time, so it must ask for a level this much sooner.
_MARGIN_S = 0.2
_GAP_RATE = 0.05


@dataclass(eq=False, slots=True)
class Stream:
    request: EngineRequest
    timetable: Timetable
    generated: int
    last_token_s: float | None = None


class ObservedLoad:
    def __init__(self) -> None:
        self._streams: dict[Stream, None] = {}
        self._change: LevelChange | None = None
        self._answers, self._gap_s = TypicalAnswer(), 0.0

    def open(self, request: EngineRequest, now_s: float) -> Stream | None:
        if request.deadlines is None:
            return None
        timetable = Timetable(request.deadlines, now_s, bool(request.produced))
        if self._change:
            timetable.follow(self._change)
        self._streams[stream := Stream(request, timetable, len(request.produced))] = None
        return stream

    def note_token(self, stream: Stream, now_s: float) -> None:
        if stream.last_token_s is not None:
            self._gap_s += (now_s - stream.last_token_s - self._gap_s) * _GAP_RATE
        stream.generated, stream.last_token_s = stream.generated + 1, now_s
        ends_frame = stream.request.framing.ends_after(stream.generated)
        stream.timetable.advance(len(stream.request.prompt) + stream.generated, now_s, ends_frame)

    def close(self, stream: Stream) -> None:
        del self._streams[stream]
        self._answers.note(stream.generated)

    def follow(self, change: LevelChange | None) -> None:
        self._change = change
        if change:
            for stream in self._streams:
                stream.timetable.follow(change)

    def load(self, now_s: float) -> Load:
        # The gap that streams see covers the whole step, so their rows add nothing to it.
        capacity = Capacity(self._gap_s, len(self._streams), self._answers.tokens)
        load, _ = forecast(list(map(_pending, self._streams)), capacity, now_s + _MARGIN_S)
        return load._replace(busy_s=load.busy_s + self._gap_s * len(self._streams))


def _pending(stream: Stream) -> Pending:
    request, timetable, prompt_s = stream.request, stream.timetable, 0.0
    tokens = len(request.prompt) + stream.generated
    if stream.last_token_s is None:
        prompt_s = max(_PROMPT_PART * timetable.deadlines.work_s(tokens, 0), 1e-3)
    return Pending(request, timetable, tokens, stream.generated, prompt_s, 0)
