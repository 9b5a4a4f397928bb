"""Keeps the text that a padded frame has no room for, and sends it with the next frames.

So a frame needs room for a usual token, and not for the longest. Which frame has which text follows
from the answer alone, and every frame leaves when it would have.
"""

from collections import deque
from dataclasses import replace
from json.encoder import encode_basestring_ascii
from typing import Literal, NamedTuple

from sordino.app.protocol.frames import Frame, ToolCall, Writer

_PIECE_CHARACTERS = 1024  # longer text is cut up at once, so that no frame copies all the rest

_Owner = Literal["reasoning", "text"] | ToolCall


class _Piece(NamedTuple):
    of: _Owner  # a call is given without its arguments
    text: str


class CarryOver:
    """The writer of one choice of a stream. Its last frame takes all that is left."""

    def __init__(self, writer: Writer, room_bytes: int) -> None:
        self._writer, self._room_bytes = writer, room_bytes
        self._waiting: deque[_Piece] = deque()

    async def begin(self) -> None:
        await self._writer.begin()

    async def write(self, frame: Frame) -> None:
        if self._waiting or self._is_too_long(frame):
            self._waiting += _pieces(frame)
            frame = _with_pieces(frame, self._take_all() if frame.finish_reason else self._take())
        await self._writer.write(frame)

    def _is_too_long(self, frame: Frame) -> bool:
        if frame.finish_reason or frame.carries_more:
            return False
        texts = [frame.reasoning, frame.text, *(call.arguments for call in frame.tool_calls)]
        return sum(map(_json_bytes, texts)) > self._room_bytes

    def _take_all(self) -> list[_Piece]:
        pieces, self._waiting = list(self._waiting), deque()
        return pieces

    def _take(self) -> list[_Piece]:
        """Take one frame's text. A call ends it, since a client reads a frame's calls last."""
        pieces, room_bytes = list[_Piece](), self._room_bytes
        while self._waiting:
            of, text = self._waiting[0]
            fitting = _start_within(text, room_bytes)
            if (pieces and not _may_follow(pieces[-1], of)) or (text and not fitting):
                break
            pieces.append(_Piece(of, fitting))
            room_bytes -= _json_bytes(fitting)
            self._waiting.popleft()
            if rest := text[len(fitting) :]:
                self._waiting.appendleft(_Piece(_going_on(of), rest))
        return pieces


def _may_follow(last: _Piece, of: _Owner) -> bool:
    """Say whether one frame would keep the two in order, and have one call at most."""
    if isinstance(last.of, ToolCall):
        return isinstance(of, ToolCall) and of.index == last.of.index
    return (last.of, of) != ("text", "reasoning")


def _going_on(of: _Owner) -> _Owner:
    """Return what the rest of a piece belongs to. Only a call's first piece has its name."""
    return replace(of, id="", name="") if isinstance(of, ToolCall) else of


def _pieces(frame: Frame) -> list[_Piece]:
    whole = [_Piece("reasoning", frame.reasoning)] if frame.reasoning else []
    for part in frame.text_and_calls():
        if isinstance(part, ToolCall):
            whole.append(_Piece(replace(part, arguments=""), part.arguments))
        else:
            whole.append(_Piece("text", part))
    return [
        _Piece(_going_on(of) if at else of, text[at : at + _PIECE_CHARACTERS])
        for of, text in whole
        for at in range(0, max(1, len(text)), _PIECE_CHARACTERS)
    ]


def _with_pieces(frame: Frame, pieces: list[_Piece]) -> Frame:
    text = "".join(each.text for each in pieces if each.of == "text")
    calls, arguments, text_after = dict[int, ToolCall](), dict[int, list[str]](), len(text)
    for of, own in pieces:
        if isinstance(of, ToolCall):
            call = calls.get(of.index) or replace(of, text_after=text_after)
            calls[of.index] = replace(call, is_broken=of.is_broken)
            arguments.setdefault(of.index, []).append(own)
        elif of == "text":
            text_after -= len(own)
    return replace(
        frame,
        reasoning="".join(each.text for each in pieces if each.of == "reasoning"),
        text=text,
        tool_calls=tuple(replace(c, arguments="".join(arguments[c.index])) for c in calls.values()),
    )


def _start_within(text: str, room_bytes: int) -> str:
    for at, character in enumerate(text):
        room_bytes -= _json_bytes(character)
        if room_bytes < 0:
            return text[:at]
    return text


def _json_bytes(text: str) -> int:
    """Return its size in a JSON string, which is never less than in UTF-8."""
    return len(encode_basestring_ascii(text)) - len('""')
