"""Sorts an answer's frames into the items of a response's output."""

from collections.abc import Iterator

from sordino.app.api.openai.responses.items import (
    CALLS,
    Call,
    Carrier,
    Event,
    Item,
    Message,
    OutputOptions,
    Place,
    Reasoning,
)
from sordino.app.protocol.frames import Frame, ToolCall


class Output:
    def __init__(self, options: OutputOptions, output_id: str, ends_items_last: bool) -> None:
        """Begin an output with no items.

        A stream of one size `ends_items_last`, in its last frame, since an end repeats the text.
        """
        self.items: list[Item] = []
        self._options, self._ends_items_last = options, ends_items_last
        self._output_id = output_id
        self._calls: dict[int, Call] = {}  # by their indexes among the answer's calls

    def take(self, frame: Frame) -> list[Event]:
        """Add a frame to the items, and return its events."""
        events: list[Event] = []
        if frame.reasoning:
            if not self._is_in(Reasoning):
                events += self._begin(Reasoning(self._next_place(), self._options))
            events += self.items[-1].add(frame.reasoning)
        for part in frame.text_and_calls():
            events += self._add_text(part) if isinstance(part, str) else self._add_to_call(part)
        if frame.finish_reason:
            events += self._finish(is_cut=frame.finish_reason == "length")
        return events

    def may_end_item(self, frame: Frame) -> bool:
        """Return whether taking this frame next could end an item."""
        if frame.finish_reason:
            return True
        if self._ends_items_last or not self.items:
            return False
        return frame.is_landmark or (bool(frame.text) and not self._is_in(Message))

    def _next_place(self) -> Place:
        return Place(self._output_id, len(self.items))

    def _is_in(self, kind: type[Item]) -> bool:
        return bool(self.items) and isinstance(self.items[-1], kind)

    def _add_text(self, text: str) -> Iterator[Event]:
        if not self._is_in(Message):
            yield from self._begin(Message(self._next_place()))
        yield from self.items[-1].add(text)

    def _add_to_call(self, piece: ToolCall) -> Iterator[Event]:
        if piece.name:
            target = self._options.toolbox.target_of(piece.name)
            self._calls[piece.index] = CALLS[target.kind](self._next_place(), piece.id, target)
            yield from self._begin(self._calls[piece.index])
        call = self._calls[piece.index]
        call.is_broken |= piece.is_broken
        if piece.arguments:
            yield from call.add(piece.arguments)

    def _begin(self, item: Item) -> Iterator[Event]:
        if self.items and self.items[-1].is_open and not self._ends_items_last:
            yield from self.items[-1].end(is_cut=False)
        self.items.append(item)
        yield from item.begin()

    def _finish(self, is_cut: bool) -> Iterator[Event]:
        if not self.items:
            yield from self._begin(Message(self._next_place()))
        for item in self.items:
            if item.is_open:
                yield from item.end(is_cut=is_cut and item is self.items[-1])
        seal = self._options.seal
        if self._options.has_carrier and seal and any(each.as_input() for each in self.items):
            yield from self._begin(carrier := Carrier(self._next_place(), self.items, seal))
            yield from carrier.end(is_cut=False)
