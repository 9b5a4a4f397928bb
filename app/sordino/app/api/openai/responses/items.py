"""The items of a response's output, each with the events that begin it, add to it and end it."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple

from sordino.app.api.http.errors import Json
from sordino.app.api.openai.responses.sealing import CARRIER_PREFIX, Seal
from sordino.app.api.openai.responses.tools import Target, Toolbox
from sordino.app.protocol import limits
from sordino.app.protocol.errors import ApiError
from sordino.app.protocol.json_input import read_json

Event = tuple[str, Json]  # its type, without "response.", and its fields
Status = Literal["in_progress", "completed", "incomplete"]


@dataclass(frozen=True)
class OutputOptions:
    """What a call asks of its output's form, beyond what the request path knows."""

    toolbox: Toolbox = field(default_factory=Toolbox)
    seal: Seal | None = None
    has_summary: bool = False
    has_carrier: bool = False


class Place(NamedTuple):
    """Where an item stands."""

    output_id: str  # random, and shared by the items of one response
    position: int


class Item(ABC):
    kind: ClassVar[str]
    id_prefix: ClassVar[str]

    def __init__(self, place: Place) -> None:
        self.id = f"{self.id_prefix}_{place.output_id}{place.position:04x}"
        self.index = place.position
        self.status: Status = "in_progress"
        self._pieces: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    @property
    def is_open(self) -> bool:
        return self.status == "in_progress"

    def body(self) -> Json:
        return {"id": self.id, "type": self.kind, "status": self.status} | self._own_fields()

    def begin(self) -> Iterator[Event]:
        yield "output_item.added", {"output_index": self.index, "item": self.body()}
        yield from self._opening_events()

    def add(self, text: str) -> Iterator[Event]:
        self._pieces.append(text)
        yield from self._delta_events(text)

    def end(self, is_cut: bool) -> Iterator[Event]:
        """End it. `is_cut` says that the answer was cut short, and that this is its last item."""
        self.status = "completed" if self._finish(is_cut) else "incomplete"
        yield from self._closing_events()
        yield "output_item.done", {"output_index": self.index, "item": self.body()}

    def as_input(self) -> Json | None:
        """Return what a reference to it stands for, or None if clients always send it whole."""
        return None

    def _finish(self, is_cut: bool) -> bool:
        """Do what needs its whole text, and return whether it is complete."""
        return not is_cut

    @abstractmethod
    def _own_fields(self) -> Json: ...

    def _opening_events(self) -> Iterator[Event]:
        yield from ()

    def _delta_events(self, text: str) -> Iterator[Event]:
        yield from ()

    def _closing_events(self) -> Iterator[Event]:
        yield from ()

    def _about(self, **more: object) -> Json:
        """Return an event's fields, after those that say which item it is about."""
        return {"item_id": self.id, "output_index": self.index} | more


class Message(Item):
    kind, id_prefix = "message", "msg"

    def as_input(self) -> Json:
        return {"role": "assistant", "content": self.text}

    def _own_fields(self) -> Json:
        return {"role": "assistant", "content": [] if self.is_open else [self._part()]}

    def _opening_events(self) -> Iterator[Event]:
        yield "content_part.added", self._about(content_index=0, part=self._part())

    def _delta_events(self, text: str) -> Iterator[Event]:
        yield "output_text.delta", self._about(content_index=0, logprobs=[], delta=text)

    def _closing_events(self) -> Iterator[Event]:
        yield "output_text.done", self._about(content_index=0, logprobs=[], text=self.text)
        yield "content_part.done", self._about(content_index=0, part=self._part())

    def _part(self) -> Json:
        return {"type": "output_text", "text": self.text, "annotations": [], "logprobs": []}


class Reasoning(Item):
    """A thought. Its summary and its encrypted content are each the whole of it again."""

    kind, id_prefix = "reasoning", "rs"

    def __init__(self, place: Place, options: OutputOptions) -> None:
        super().__init__(place)
        self._seal, self._has_summary = options.seal, options.has_summary
        self._sealed: str | None = None

    def as_input(self) -> Json:
        return {"type": self.kind, "content": self.text}

    def _finish(self, is_cut: bool) -> bool:
        if self._seal:
            self._sealed = self._seal.close(self.text, "reasoning")
        return not is_cut

    def _own_fields(self) -> Json:
        if self.is_open:
            return {"summary": [], "content": []}
        return {
            "summary": [self._summary()] if self._has_summary else [],
            "content": [self._part()],
            "encrypted_content": self._sealed,
        }

    def _opening_events(self) -> Iterator[Event]:
        yield "content_part.added", self._about(content_index=0, part=self._part())
        if self._has_summary:
            yield "reasoning_summary_part.added", self._about(summary_index=0, part=self._summary())

    def _delta_events(self, text: str) -> Iterator[Event]:
        yield "reasoning_text.delta", self._about(content_index=0, delta=text)
        if self._has_summary:
            yield "reasoning_summary_text.delta", self._about(summary_index=0, delta=text)

    def _closing_events(self) -> Iterator[Event]:
        yield "reasoning_text.done", self._about(content_index=0, text=self.text)
        yield "content_part.done", self._about(content_index=0, part=self._part())
        if self._has_summary:
            yield "reasoning_summary_text.done", self._about(summary_index=0, text=self.text)
            yield "reasoning_summary_part.done", self._about(summary_index=0, part=self._summary())

    def _part(self) -> Json:
        return {"type": "reasoning_text", "text": self.text}

    def _summary(self) -> Json:
        return {"type": "summary_text", "text": self.text}


class Carrier(Item):
    """An empty reasoning item whose id holds the other items, sealed.

    A client that sends back ids alone thus sends back the text too. The items' own ids cannot hold
    it, since a stream gives each id before any of its text.
    """

    kind, id_prefix = "reasoning", "rs"

    def __init__(self, place: Place, others: Sequence[Item], seal: Seal) -> None:
        super().__init__(place)
        carried = {each.id: given for each in others if (given := each.as_input())}
        self.id = CARRIER_PREFIX + seal.close(carried, "items")

    def _own_fields(self) -> Json:
        return {"summary": []}


class Call(Item):
    """A call of any kind of tool. Its text is the arguments as the model wrote them, in JSON."""

    def __init__(self, place: Place, call_id: str, target: Target) -> None:
        super().__init__(place)
        self.is_broken = False
        self._call_id, self._target = call_id, target

    def _finish(self, is_cut: bool) -> bool:
        return not self.is_broken

    def _head(self) -> Json:
        head = {"call_id": self._call_id, "name": self._target.name}
        if self._target.namespace is not None:
            head["namespace"] = self._target.namespace
        return head

    def _arguments(self) -> Json | None:
        """Return the arguments, or None if they are not a JSON object that can be passed on."""
        try:
            arguments = read_json(self.text.encode(), "arguments", limits.VALUES)
            json.dumps(arguments, allow_nan=False)  # 1e400 is read as infinity, which JSON lacks
        except (ApiError, ValueError):
            return None
        return arguments if isinstance(arguments, dict) and not self.is_broken else None


class FunctionCall(Call):
    kind, id_prefix = "function_call", "fc"

    def _own_fields(self) -> Json:
        return self._head() | {"arguments": self.text}

    def _delta_events(self, text: str) -> Iterator[Event]:
        yield "function_call_arguments.delta", self._about(delta=text)

    def _closing_events(self) -> Iterator[Event]:
        done = self._about(arguments=self.text, name=self._target.name)
        yield "function_call_arguments.done", done


class CustomCall(Call):
    """A call with free text. That comes in one piece, once it can be taken out of its JSON."""

    kind, id_prefix = "custom_tool_call", "ctc"
    _input = ""

    def as_input(self) -> Json:
        return {"type": self.kind} | self._own_fields()

    def _finish(self, is_cut: bool) -> bool:
        match list((self._arguments() or {}).values()):
            case [str(text)]:
                self._input = text
                return True
        # Clients run a call whatever its status. They get all that the model wrote, still wrapped,
        # so that the tool refuses it and does not act on a part.
        self._input = self.text
        return False

    def _own_fields(self) -> Json:
        return self._head() | {"input": self._input}

    def _closing_events(self) -> Iterator[Event]:
        yield "custom_tool_call_input.delta", self._about(delta=self._input)
        yield "custom_tool_call_input.done", self._about(input=self._input)


class ToolSearchCall(Call):
    """A search for more tools, which the client runs."""

    kind, id_prefix = "tool_search_call", "tsc"
    _query: Json | str = ""

    def as_input(self) -> Json:
        return {"type": self.kind} | self._own_fields()

    def _finish(self, is_cut: bool) -> bool:
        arguments = self._arguments()
        self._query = self.text if arguments is None else arguments
        return arguments is not None

    def _own_fields(self) -> Json:
        return {"call_id": self._call_id, "execution": "client", "arguments": self._query}


CALLS: dict[str, type[Call]] = {
    "function": FunctionCall,
    "custom": CustomCall,
    "tool_search": ToolSearchCall,
}
