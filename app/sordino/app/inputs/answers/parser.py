"""Puts reasoning and calls into a chat's frames. It keeps every frame, and changes no time."""

import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Protocol

from sordino.app.inputs.answers.conformance import Conformance
from sordino.app.inputs.answers.reader import Piece
from sordino.app.protocol.frames import Frame, ToolCall
from sordino.app.protocol.json_input import is_json_object


class PieceReader(Protocol):
    @property
    def unparsed(self) -> int:
        """Tokens that it keeps, to parse all at once."""

    def feed(self, text: str, is_last: bool = False) -> Iterator[Piece]: ...


class PlainReader:
    """For a raw prompt, whose answer is all content."""

    unparsed = 0

    def feed(self, text: str, is_last: bool = False) -> Iterator[Piece]:
        yield Piece("content", text)


@dataclass
class AnswerParser:
    reader: PieceReader
    marks: Mapping[int, str]  # of control tokens, but for end tokens
    is_single: bool = False  # calls after the first are dropped
    # A call that comes whole would show in a padded frame's size, so it waits for the last.
    # So does one that has yet to be checked, since a client may act on whatever it is sent.
    holds_calls: bool = False
    conformance: Conformance | None = None

    def __post_init__(self) -> None:
        self._arguments: list[list[str]] = []  # of each call so far
        self._unsent: dict[int, ToolCall] = {}
        self._tokens = 0
        self.withheld_tokens = 0  # the latest, whose frames were empty since calls are held
        self._content: list[str] = []  # kept only to be checked

    def checks(self, frame: Frame) -> bool:
        """Says whether parsing this frame compiles schemas, which is too slow for the loop."""
        return bool(self.conformance and frame.finish_reason)

    def parsed(self, frame: Frame) -> Frame:
        """Token by token, so that nothing depends on how they are cut into frames."""
        texts: dict[str, list[str]] = {"content": [], "reasoning": []}
        pieces, reasoning_tokens = list[Piece](), 0
        for token in frame.tokens:
            pieces += (own := list(self.reader.feed(token.text + self.marks.get(token.id, ""))))
            reasoning_tokens += any(piece.kind == "reasoning" for piece in own)
        pieces += self.reader.feed("", is_last=True) if frame.finish_reason else ()
        for kind, text in pieces:
            texts[kind].append(text) if kind in texts else self._add_to_call(kind, text)
        reason, calls = frame.finish_reason, list[ToolCall]()
        self._tokens += len(frame.tokens)
        if self.conformance:
            self._content += texts["content"]
            if reason:
                made = [(call.name, call.arguments) for call in self._unsent.values()]
                self.conformance.check("".join(self._content), made, reason)
        if reason or not self.holds_calls:
            calls, self._unsent = list(self._unsent.values()), {}
        if self.holds_calls:
            is_empty = not (reason or any(map(any, texts.values())) or frame.tokens[0].logprob)
            self.withheld_tokens = self.withheld_tokens + len(frame.tokens) if is_empty else 0
        if reason == "stop" and self._arguments:  # a stop string, or the model, may have broken one
            kept = self._arguments[: 1 if self.is_single else None]
            reason = (
                "tool_calls" if all(is_json_object("".join(each)) for each in kept) else "length"
            )
        return replace(
            frame,
            text="".join(texts["content"]),
            reasoning="".join(texts["reasoning"]),
            reasoning_tokens=reasoning_tokens,
            tool_calls=tuple(calls),
            finish_reason=reason,
            held_tokens=self._tokens * bool(reason and self.holds_calls),
        )

    def _add_to_call(self, kind: str, text: str) -> None:
        self._arguments += [[]] * (kind == "name")
        if (index := len(self._arguments) - 1) and self.is_single:
            return
        text = text.encode(errors="replace").decode()  # an escape can give half a character
        if kind == "name":  # some templates take only ids of nine letters and digits
            self._unsent[index] = ToolCall(secrets.token_hex(5)[:9], text, "", index)
        elif text:
            call = self._unsent.get(index, ToolCall(index=index))
            self._unsent[index] = replace(call, arguments=call.arguments + text)
            self._arguments[index].append(text)
