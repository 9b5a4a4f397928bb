"""Keeps the text that a padded frame has no room for, and sends it with the next frames.

So a frame needs room for a usual token, and not for the longest. Which frame has which text follows
from the answer alone, and every frame leaves when it would have.
"""

from collections import deque
from dataclasses import replace
from json.encoder import encode_basestring_ascii
from typing import Literal, NamedTuple

from sordino.app.protocol.frames import Frame, ToolCall, Writer


class _Piece(NamedTuple):
    of: Literal["reasoning", "text"] | ToolCall  # a call is given without its arguments
    text: str


class CarryOver:
    """The writer of one choice of a stream. Its last frame takes all that is left."""

    def __init__(self, writer: Writer, room_bytes: int) -> None:
        self._writer, self._room_bytes = writer, room_bytes
        self._waiting: deque[_Piece] = deque()

    async def begin(self) -> None:
        await self._writer.begin()

    async def write(self, frame: Frame) -> None:
        is_too_long = not frame.carries_more and _json_bytes(_all_text(frame)) > self._room_bytes
        if is_too_long or self._waiting:
            self._waiting += _pieces(frame)
            frame = _with_pieces(frame, self._take_all() if frame.finish_reason else self._take())
        await self._writer.write(frame)

    def _take_all(self) -> list[_Piece]:
        pieces, self._waiting = list(self._waiting), deque()
        return pieces

    def _take(self) -> list[_Piece]:
        """Take one frame's text. It has one call at most, since each has syntax of its own."""
        pieces, room_bytes, calls = list[_Piece](), self._room_bytes, set[int]()
        while self._waiting:
            of, text = self._waiting[0]
            if isinstance(of, ToolCall):
                calls.add(of.index)
            fitting = _start_within(text, room_bytes)
            if len(calls) > 1 or (text and not fitting):
                break
            pieces.append(_Piece(of, fitting))
            room_bytes -= _json_bytes(fitting)
            self._waiting.popleft()
            if rest := text[len(fitting) :]:
                more_of = ToolCall(index=of.index) if isinstance(of, ToolCall) else of
                self._waiting.appendleft(_Piece(more_of, rest))
        return pieces


def _all_text(frame: Frame) -> str:
    text = frame.reasoning + frame.text
    for call in frame.tool_calls:
        text += call.arguments
    return text


def _pieces(frame: Frame) -> list[_Piece]:
    texts = _Piece("reasoning", frame.reasoning), _Piece("text", frame.text)
    calls = (_Piece(replace(call, arguments=""), call.arguments) for call in frame.tool_calls)
    return [*(piece for piece in texts if piece.text), *calls]


def _with_pieces(frame: Frame, pieces: list[_Piece]) -> Frame:
    texts, calls = {"reasoning": "", "text": ""}, dict[int, ToolCall]()
    for of, text in pieces:
        if isinstance(of, ToolCall):
            call = calls.get(of.index, of)
            calls[of.index] = replace(call, arguments=call.arguments + text)
        else:
            texts[of] += text
    return replace(
        frame, reasoning=texts["reasoning"], text=texts["text"], tool_calls=tuple(calls.values())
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
