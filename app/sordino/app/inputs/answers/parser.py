"""Puts reasoning and calls into a chat's frames. It keeps every frame, and changes no time."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import groupby

from sordino.app.inputs.answers.conformance import Conformance
from sordino.app.inputs.answers.pieces import Ending, Piece, PieceReader
from sordino.app.protocol.frames import Frame, ToolCall


@dataclass
class AnswerParser:
    reader: PieceReader
    marks: Mapping[int, str]  # of control tokens, but for end tokens
    # A call that comes whole would show in a padded frame's size, so it waits for the last.
    # So does one that has yet to be checked, since a client may act on whatever it is sent.
    holds_calls: bool = False
    # The last frame takes whatever was held back. If it had room for that only when it was needed,
    # its size would show how long the held text was.
    pads_last_frame: bool = False
    conformance: Conformance | None = None
    has_stops: bool = False  # so that `stop` need not mean that the model had finished
    may_compile: bool = False  # reading its calls may need a schema or a pattern compiled

    def __post_init__(self) -> None:
        self._calls, self._is_broken = 0, False
        self._held: list[Piece] = []
        self._tokens = 0
        self.withheld_tokens = 0  # the latest, whose frames were empty since calls are held
        self._content: list[str] = []  # kept only to be checked

    def checks(self, frame: Frame) -> bool:
        """Say whether parsing this frame may compile schemas, which is too slow for the loop."""
        return bool((self.conformance or self.may_compile) and frame.finish_reason)

    def parsed(self, frame: Frame) -> Frame:
        """Return the frame with its text split into reasoning, content and calls."""
        counted = self.reader.thought_tokens.count
        pieces, reason = self._read(frame), frame.finish_reason
        if self.holds_calls:
            pieces = self._without_held_calls(pieces, frame)
        text = "".join(text for kind, text in pieces if kind == "content")
        calls = self._tool_calls(pieces, len(text))
        if self.conformance:
            self._content.append(text)
            if reason:
                self.conformance.check("".join(self._content), calls, reason)
        if reason:  # only now, since a check that fails leaves them unsent
            self.withheld_tokens = 0
        if reason == "stop" and self._calls:
            reason = "length" if self._is_broken else "tool_calls"
        is_padded_for_all = reason and (self.holds_calls or self.pads_last_frame)
        return replace(
            frame,
            text=text,
            reasoning="".join(text for kind, text in pieces if kind == "reasoning"),
            reasoning_tokens=self.reader.thought_tokens.count - counted,
            tool_calls=calls,
            finish_reason=reason,
            held_tokens=self._tokens if is_padded_for_all else 0,
        )

    def _read(self, frame: Frame) -> list[Piece]:
        """Read token by token, so that nothing depends on how tokens are cut into frames."""
        pieces: list[Piece] = []
        for token in frame.tokens:
            pieces += self.reader.feed(token.text + self.marks.get(token.id, ""))
        self._tokens += len(frame.tokens)
        if frame.finish_reason:
            stop: Ending = "unsure" if self.has_stops else "stop"
            pieces += self.reader.finish("cut" if frame.finish_reason == "length" else stop)
        return pieces

    def _without_held_calls(self, pieces: list[Piece], frame: Frame) -> list[Piece]:
        """Keep back the calls' pieces, and return them with the last frame's."""
        if frame.finish_reason:
            return self._held + pieces
        texts = [each for each in pieces if each.kind in ("content", "reasoning")]
        self._held += [each for each in pieces if each.kind not in ("content", "reasoning")]
        is_empty = not (any(each.text for each in texts) or frame.tokens[0].logprob)
        self.withheld_tokens = self.withheld_tokens + len(frame.tokens) if is_empty else 0
        return texts

    def _tool_calls(self, pieces: list[Piece], text_characters: int) -> tuple[ToolCall, ...]:
        """Join a frame's pieces into one for each call."""
        calls: dict[int, ToolCall] = {}
        for kind, run in groupby(pieces, lambda each: each.kind):
            texts = [each.text for each in run]
            if kind == "content":
                text_characters -= sum(map(len, texts))
            elif kind == "name":
                for name in texts:
                    call_id = secrets.token_hex(5)[:9]  # some templates take no other length
                    call = ToolCall(call_id, name, index=self._calls, text_after=text_characters)
                    calls[self._calls] = call
                    self._calls += 1
            elif kind != "reasoning":
                index = self._calls - 1
                self._is_broken |= kind == "broken"
                call = calls.get(index, ToolCall(index=index, text_after=text_characters))
                arguments = call.arguments + "".join(texts)
                calls[index] = replace(call, arguments=arguments, is_broken=self._is_broken)
        return tuple(calls.values())
