"""Checks a prompt by rendering its chat once more, with tracers on every piece."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

from sordino.app.inputs.answers import formats
from sordino.app.inputs.answers.arguments import properties_of
from sordino.app.inputs.chats.history import Call, Json, Turn
from sordino.app.inputs.chats.tracers import Tracers

# Returns the prompt for these turns and tools, or None if the template refuses them.
Render = Callable[[Sequence[Turn], Sequence[Json]], str | None]

_SWITCH = re.compile(r"(?<!\S)/\w+(?!\S)")  # such as /no_think, which a template obeys and removes
_PHRASE = re.compile(r"\w+(?: \w+)*")  # which quoting and trimming leave as it is
_END_CHARACTERS = 64
_WINDOW_TURNS = 64


def find_loss(
    render: Render, turns: Sequence[Turn], tools: Sequence[Json], ids_hold_names: bool
) -> str | None:
    """Return the field of the first piece that the template loses, repeats or misplaces.

    Each text must come out once and whole, each call with all its arguments, and both in the
    chat's order. Each tool's name, description and parameters must come out. Past reasoning need
    not: many templates drop it on purpose.

    Some templates take time by the square of the turns, so a long chat is checked in windows.
    """
    first, *later = _windows(turns)
    if loss := _TracedChat(first, tools, ids_hold_names).first_loss(render):
        return loss
    for window in later:
        chat = [Turn("user", "Go on."), *window]
        traced = _TracedChat(chat, formats.TOOLS[:1] if tools else (), ids_hold_names)
        if loss := traced.first_loss(render):
            return loss
    return None


def find_missing_text(turns: Sequence[Turn], prompt: str) -> str | None:
    """Return the field of the first text whose first or last words are not in their place.

    This looks at the real prompt, since tracers and windows can change what a template does.
    """
    instructions = list(takewhile(lambda turn: turn.role == "system", turns))
    # The first instructions may stand anywhere, so they are looked for apart.
    for part in (instructions, turns[len(instructions) :]):
        reached = 0
        for turn in part:
            reached = _end_of(turn, prompt, reached)
            if reached < 0:
                return turn.field_name
    return None


def _end_of(turn: Turn, prompt: str, start: int) -> int:
    """Return an offset from which to look for the next turn, or -1 if this one is missing."""
    phrases = _first_and_last_phrase(turn.thought_and_words[1])
    if not phrases:
        return start
    if turn.role == "system":  # which a template may reword in part
        return _find(phrases, prompt, start)
    for phrase in phrases:
        start = _find([phrase], prompt, start)
        if start < 0:
            return -1
    return start + len(phrases[-1])


def _windows(turns: Sequence[Turn]) -> Iterator[list[Turn]]:
    """Split a chat where the assistant begins to answer, since any template takes such a piece."""
    window: list[Turn] = []
    for turn in turns:
        is_full = len(window) >= _WINDOW_TURNS
        if is_full and turn.role == "assistant" and window[-1].role in ("user", "tool"):
            yield window
            window = []
        window.append(turn)
    yield window


@dataclass
class _TracedTurn:
    field_name: str
    may_move: bool  # some templates put the first instructions into the last user's turn
    text: str = ""
    around_text: tuple[str, str] | None = None
    call_names: list[str] = field(default_factory=list)
    in_arguments: list[str] = field(default_factory=list)


class _TracedChat:
    """A chat with tracers, and what the template must do with them."""

    def __init__(self, turns: Sequence[Turn], tools: Sequence[Json], ids_hold_names: bool) -> None:
        self._tracers = Tracers()
        self._ids_hold_names = ids_hold_names
        self._expected: list[_TracedTurn] = []
        self._in_tools: list[list[str]] = []
        self._turns = [self._traced_turn(turn) for turn in turns]
        self._tools = [self._traced_tool(tool) for tool in tools]

    def first_loss(self, render: Render) -> str | None:
        rendered = render(self._turns, self._tools)
        if rendered is None:
            return "messages"
        places = self._tracers.places_in(rendered)
        reached = -1
        for turn in self._expected:
            offsets = _offsets(turn, places, rendered)
            if offsets is None:
                return turn.field_name
            if offsets and not turn.may_move:
                if min(offsets) < reached:
                    return turn.field_name
                reached = max(offsets)
        for position, tracers in enumerate(self._in_tools):
            if not all(places.get(each) for each in tracers):
                return f"tools.{position}"
        return None

    def _traced_turn(self, turn: Turn) -> Turn:
        is_at_start = not self._expected or self._expected[-1].may_move
        expected = _TracedTurn(turn.field_name, may_move=is_at_start and turn.role == "system")
        self._expected.append(expected)
        thought, text = turn.thought_and_words
        if words := text.strip():
            # Inside the whitespace, so that a template that trims does as it would without them.
            start, end = self._tracers.new(), self._tracers.new()
            expected.text, expected.around_text = words, (start, end)
            text = text.replace(words, start + words + end, 1)
        calls = tuple(self._traced_call(call, expected) for call in turn.calls)
        return replace(turn, text=thought + text, calls=calls)

    def _traced_call(self, call: Call, expected: _TracedTurn) -> Call:
        tracer = self._tracers.new()
        expected.call_names.append(tracer)
        arguments = self._traced_value(call.arguments, expected.in_arguments)
        if self._ids_hold_names:
            return replace(call, id=call.id + tracer, arguments=arguments)
        return replace(call, name=call.name + tracer, arguments=arguments)

    def _traced_value(self, value: Any, tracers: list[str]) -> Any:
        if isinstance(value, dict):
            return {
                self._traced_value(key, tracers): self._traced_value(each, tracers)
                for key, each in value.items()
            }
        if isinstance(value, list):
            return [self._traced_value(each, tracers) for each in value]
        if isinstance(value, str) and value:
            tracers.append(self._tracers.new())
            return value + tracers[-1]
        return value

    def _traced_tool(self, tool: Json) -> Json:
        tracers: list[str] = []
        self._in_tools.append(tracers)

        def described(schema: Any) -> Any:
            if not (isinstance(schema, dict) and isinstance(schema.get("description"), str)):
                return schema
            return schema | {"description": self._traced_value(schema["description"], tracers)}

        function = described(tool["function"])
        parameters = function["parameters"]
        if properties := properties_of(parameters):
            traced = {self._traced_value(n, tracers): described(s) for n, s in properties.items()}
            parameters = parameters | {"properties": traced}
        name = self._traced_value(function["name"], tracers)
        return tool | {"function": function | {"name": name, "parameters": parameters}}


def _offsets(turn: _TracedTurn, places: dict[str, list[int]], rendered: str) -> list[int] | None:
    """Return where the turn's pieces stand, or None if the turn did not come out whole."""
    if not all(places.get(each) for each in (*turn.call_names, *turn.in_arguments)):
        return None
    # A name may come again, over its result. If one comes more often, it is over another's.
    if len({len(places[each]) for each in turn.call_names}) > 1:
        return None
    offsets = [places[each][0] for each in turn.call_names]
    if offsets != sorted(offsets):
        return None
    offsets += [places[each][0] for each in turn.in_arguments]
    if turn.around_text:
        starts, ends = (places.get(each, []) for each in turn.around_text)
        if len(starts) != 1 or len(ends) != 1:
            return None
        start, end = starts[0] + len(turn.around_text[0]), ends[0]
        if end - start < len(turn.text) and _is_cut(turn.text, shown=rendered[start:end]):
            return None
        offsets += [*starts, *ends]
    return offsets


def _is_cut(text: str, shown: str) -> bool:
    """Say whether words were taken out of a text that came out shorter. Whitespace is no loss."""
    return len("".join(shown.split())) < len("".join(_SWITCH.sub("", text).split()))


def _first_and_last_phrase(text: str) -> list[str]:
    words = _SWITCH.sub("\n", text).strip()
    first = _PHRASE.findall(words[:_END_CHARACTERS])[:1]
    return first + _PHRASE.findall(words[-_END_CHARACTERS:])[-1:]


def _find(phrases: list[str], prompt: str, start: int) -> int:
    """Return the first offset of any phrase, which a template may have written as JSON."""
    forms = {*phrases, *(json.dumps(each)[1:-1] for each in phrases)}
    # The span doubles, so that a form which is absent does not cost a search to the prompt's end.
    span = 2 * _END_CHARACTERS
    while True:
        found = [at for form in forms if (at := prompt.find(form, start, start + span)) >= 0]
        if found or start + span >= len(prompt):
            return min(found, default=-1)
        span *= 2
