"""Reads a request's messages as turns, in which each tool result follows its own call."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from sordino.app.inputs.chats.tags import split_thought
from sordino.app.protocol.errors import ApiError, invalid
from sordino.app.protocol.json_input import read_json
from sordino.app.protocol.request import Message

Json = dict[str, Any]
Role = Literal["system", "user", "assistant", "tool"]


@dataclass(frozen=True)
class Call:
    number: int  # among all calls of the chat
    id: str
    name: str
    arguments: Json = field(repr=False)


@dataclass(frozen=True)
class Turn:
    role: Role
    text: str = field(default="", repr=False)
    index: int | None = None  # of the request's message, or None if Sordino added the turn
    name: str = field(default="", repr=False)
    reasoning: str = field(default="", repr=False)
    calls: tuple[Call, ...] = ()
    answers: int | None = None  # the number of the call whose result this is

    @property
    def field_name(self) -> str:
        return "messages" if self.index is None else f"messages.{self.index}"

    @property
    def thought_and_words(self) -> tuple[str, str]:
        """Split the text into the thought that an assistant began it with, if any, and the rest."""
        return split_thought(self.text) if self.role == "assistant" else ("", self.text)


def read_history(messages: Sequence[Message], id_of: Callable[[Call], str]) -> list[Turn]:
    """Return the chat's turns, with results moved to their calls and put in the calls' order.

    Most templates show no ids, so only its position says which call a result answers.
    `id_of` gives a call the id that the template wants.
    """
    reader = _Reader(id_of)
    for index, message in enumerate(messages):
        reader.read(index, message)
    return reader.turns()


def joined(turns: Sequence[Turn]) -> Turn:
    """Make one turn of several that have the same role."""
    if len(turns) == 1:
        return turns[0]
    return Turn(
        role=turns[0].role,
        text=paragraphs(each.text for each in turns),
        index=next((each.index for each in turns if each.index is not None), None),
        reasoning=paragraphs(each.reasoning for each in turns),
        calls=tuple(call for each in turns for call in each.calls),
    )


def paragraphs(texts: Iterable[str]) -> str:
    return "\n\n".join(text for text in texts if text)


class _Reader:
    def __init__(self, id_of: Callable[[Call], str]) -> None:
        self._id_of = id_of
        self._turns: list[Turn] = []  # all but the results
        self._results: dict[int, Turn] = {}  # by the call's number
        self._call_count = 0
        self._ids_in_prompt: set[str] = set()
        # Clients reuse ids, so an id means the calls that had it in the latest turn to use it.
        self._calls_by_id: dict[str, deque[Call]] = {}
        # The latest turn's calls, for a result without an id. All of them are under None too.
        self._calls_by_name: dict[str | None, deque[Call]] = {}

    def read(self, index: int, message: Message) -> None:
        _refuse_misplaced_fields(index, message)
        if message.role == "tool":
            number = self._call_answered_by(index, message).number
            self._results[number] = Turn("tool", message.content, index, answers=number)
            return
        turn = Turn(
            role="system" if message.role == "developer" else message.role,
            text=message.content,
            index=index,
            name=message.name or "",
            reasoning=message.reasoning or "",
            calls=self._read_calls(message),
        )
        self._turns.append(turn)

    def turns(self) -> list[Turn]:
        ordered: list[Turn] = []
        waiting = deque(self._turns)
        while waiting:
            parts = [waiting.popleft()]
            results = self._results_of(parts[0])
            first_result_index = min((each.index or 0 for each in results), default=0)
            while waiting and _is_remark_before(waiting[0], first_result_index):
                parts.append(waiting.popleft())
            ordered += [replace(joined(parts), name=parts[0].name), *results]
        return ordered

    def _read_calls(self, message: Message) -> tuple[Call, ...]:
        calls = []
        by_id: dict[str, deque[Call]] = defaultdict(deque)
        by_name: dict[str | None, deque[Call]] = defaultdict(deque)
        for past in message.tool_calls:
            call = Call(
                number=self._call_count,
                id=past.id,
                name=past.function.name,
                arguments=_arguments(past.function.arguments),
            )
            call = self._with_own_id(call)
            self._call_count += 1
            calls.append(call)
            by_id[past.id].append(call)
            by_name[call.name].append(call)
            by_name[None].append(call)
        if calls:
            self._calls_by_id.update(by_id)
            self._calls_by_name = dict(by_name)
        return tuple(calls)

    def _with_own_id(self, call: Call) -> Call:
        """Give a call an id that no earlier one has, since some templates look calls up by id."""
        own_id = self._id_of(call)
        attempts = 0
        while not own_id or own_id in self._ids_in_prompt:
            own_id = self._id_of(replace(call, id=f"call_{call.number}_{attempts}"))
            attempts += 1
        self._ids_in_prompt.add(own_id)
        return replace(call, id=own_id)

    def _call_answered_by(self, index: int, result: Message) -> Call:
        id_field = f"messages.{index}.tool_call_id"
        is_named = result.name is not None and result.name in self._calls_by_name
        if result.tool_call_id:
            calls = self._calls_by_id.get(result.tool_call_id)
        else:
            calls = self._calls_by_name.get(result.name if is_named else None)
        if calls is None:
            raise invalid(id_field, "matches no tool call of an earlier message")
        while calls and calls[0].number in self._results:
            calls.popleft()
        if not calls:
            raise invalid(id_field, "answers a tool call that already has a result")
        if is_named and calls[0].name != result.name:
            problem = "names one call's function, while tool_call_id names another call"
            raise invalid(f"messages.{index}.name", problem)
        return calls[0]

    def _results_of(self, turn: Turn) -> list[Turn]:
        """Return a result for each of the turn's calls, or none at all."""
        if not any(call.number in self._results for call in turn.calls):
            return []
        for position, call in enumerate(turn.calls):
            if call.number not in self._results:
                problem = "has no result, so the model could not tell which calls the others answer"
                raise invalid(f"{turn.field_name}.tool_calls.{position}", problem)
        return [self._results[call.number] for call in turn.calls]


def _is_remark_before(turn: Turn, result_index: int) -> bool:
    """Say whether the assistant wrote this text after its calls and before it saw a result."""
    return turn.role == "assistant" and not turn.calls and (turn.index or 0) < result_index


def _refuse_misplaced_fields(index: int, message: Message) -> None:
    for name, role in (
        ("tool_calls", "assistant"),
        ("reasoning", "assistant"),
        ("tool_call_id", "tool"),
    ):
        if getattr(message, name) and message.role != role:
            raise invalid(f"messages.{index}.{name}", f"belongs only in a message of role {role}")


def _arguments(text: str) -> Json:
    """Read a past call's arguments as the object that templates need.

    A broken call must not end the chat, and must not look whole either, so its text is quoted.
    """
    if text.strip() in ("", "null"):
        return {}
    with suppress(ApiError):
        if isinstance(found := read_json(text.encode(), ""), dict):
            return found
    return {"invalid_arguments": text}
