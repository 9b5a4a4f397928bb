"""Turns the items of `input` into a chat's messages, and remembers where each came from."""

import json
from dataclasses import dataclass, field
from typing import Any

from sordino.app.api.http.errors import Json
from sordino.app.api.openai.messages import text_of
from sordino.app.api.openai.requests import without_nulls
from sordino.app.api.openai.responses.references import bad_item
from sordino.app.api.openai.responses.sealing import Seal
from sordino.app.api.openai.responses.tools import (
    CUSTOM_ARGUMENT,
    TOOL_SEARCH,
    Toolbox,
    type_in_words,
)
from sordino.app.protocol.errors import ApiError, invalid

_ROLES = "system", "developer", "user", "assistant"
# Clients add fields of their own to items, and those are ignored. These hold words for a model, in
# some type of item or in a chat's message. So an item that would not read one is refused.
_FIELDS_WITH_WORDS = (
    "content text summary refusal reasoning reasoning_content thinking arguments input output "
    "tool_calls function_call audio images"
)
_FIELDS_READ = {
    "message": ["content"],
    "agent_message": ["content"],
    "reasoning": ["content", "summary"],
    "function_call": ["arguments"],
    "custom_tool_call": ["input"],
    "tool_search_call": ["arguments"],
    "function_call_output": ["output"],
    "custom_tool_call_output": ["output"],
}
_MOST_NAME_CHARACTERS = 1024


@dataclass
class _Turn:
    """One message in the making. An answer's items, from its reasoning to its calls, share one."""

    role: str
    where: str  # its first item's path in the body
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: dict[str, Json] = field(default_factory=dict)  # by their items' paths
    call_id: str | None = None  # that a tool's result answers

    def message(self) -> Json:
        return {
            "role": self.role,
            "content": "\n\n".join(self.texts),
            "reasoning": "\n\n".join(self.thoughts) or None,
            "tool_calls": list(self.calls.values()),
            "tool_call_id": self.call_id,
        }


class Conversation:
    def __init__(self, toolbox: Toolbox, seal: Seal) -> None:
        self._toolbox, self._seal = toolbox, seal
        self._turns: list[_Turn] = []

    def messages(self) -> list[Json]:
        return [turn.message() for turn in self._turns]

    def wire_names(self) -> dict[str, str]:
        """Return where in the body each part of `messages` came from."""
        names = {}
        for index, turn in enumerate(self._turns):
            message = f"messages.{index}"
            for own_name in (message, f"{message}.content", f"{message}.reasoning"):
                names[own_name] = turn.where
            if turn.role == "tool":
                names[f"{message}.tool_call_id"] = f"{turn.where}.call_id"
            if turn.calls:
                names[f"{message}.tool_calls"] = next(iter(turn.calls))
            for number, where in enumerate(turn.calls):
                call = f"{message}.tool_calls.{number}"
                names[call] = names[f"{call}.function"] = where
                names[f"{call}.id"] = f"{where}.call_id"
        return names

    def add_user_text(self, text: str, where: str) -> None:
        self._turns.append(_Turn("user", where, [text]))

    def add_instruction(self, text: str, where: str) -> None:
        """Add text to the instructions that open the conversation."""
        if not self._turns or self._turns[0].role != "system":
            self._turns.insert(0, _Turn("system", where))
        self._turns[0].texts.append(text)

    def forget_earlier_reasoning(self) -> None:
        """Keep only the reasoning that follows the user's last message."""
        is_earlier = False
        for turn in reversed(self._turns):
            is_earlier = is_earlier or turn.role == "user"
            if is_earlier:
                turn.thoughts.clear()

    def add_item(self, index: int, item: Any) -> None:
        """Add an item of `input`. Its id, status and phase mean nothing to a model."""
        if not isinstance(item, dict):
            raise bad_item(index, "must be an object")
        kind = item.get("type") or "message"
        if isinstance(kind, str) and kind in _FIELDS_READ:
            _refuse_unread_words(index, item, kind)
        match kind:
            case "message":
                self._add_message(index, item)
            case "reasoning":
                self._add_reasoning(index, item)
            case "function_call" | "custom_tool_call" | "tool_search_call":
                self._add_call(index, item)
            case "function_call_output" | "custom_tool_call_output":
                self._add_result(index, item, _text(index, item.get("output")))
            case "tool_search_output":
                self._add_result(index, item, self._found_tools(index, item))
            case "agent_message":
                self._add_agent_message(index, item)
            case "additional_tools" | "configuration_update":
                pass  # they have been read with the call's tools and settings
            case _:
                raise bad_item(index, f"has {type_in_words(item, 'item')}, which is not supported")

    def _add_message(self, index: int, item: Json) -> None:
        if (role := item.get("role")) not in _ROLES or item.get("content") is None:
            raise bad_item(index, f"must have content, and one of the roles {', '.join(_ROLES)}")
        text = _text(index, item["content"])
        if name := _name(index, item, "name", default=""):  # which this API's messages lack
            text = f"{name}: {text}"
        if role == "assistant":
            turn = self._answer(index)
        elif role == "user":
            turn = self._begin("user", index)
        else:
            turn = self._instructions(index)
        if text:
            turn.texts.append(text)

    def _add_agent_message(self, index: int, item: Json) -> None:
        """Add what one of Codex's agents wrote to another, which reads it as it would a user's."""
        parts = item.get("content")
        if isinstance(parts, list):
            parts = [_without_encryption(part) for part in parts]
        text = f"Message from {_string(index, item, 'author')}:\n{_text(index, parts)}"
        self.add_user_text(text, f"input.{index}")

    def _add_reasoning(self, index: int, item: Json) -> None:
        """Add the fullest form of the thought that the item has."""
        thought = _text(index, item.get("content") or "")
        sealed = _string(index, item, "encrypted_content", default="")
        if sealed and not thought:
            thought = self._seal.open(sealed, "reasoning") or ""
        thought = thought or _text(index, item.get("summary") or "")
        if thought:
            self._answer(index).thoughts.append(thought)
        elif sealed:
            problem = "was not made by this server for this tenant. Leave the item out"
            raise invalid(f"input.{index}.encrypted_content", problem, "invalid_encrypted_content")

    def _add_call(self, index: int, item: Json) -> None:
        if item["type"] == "tool_search_call":
            name, arguments = TOOL_SEARCH, item.get("arguments", {})
        else:
            name = self._toolbox.name_for_model(
                _name(index, item, "namespace", default="") or None, _name(index, item, "name")
            )
            arguments = item.get("arguments") or ""
        if item["type"] == "custom_tool_call":
            arguments = {CUSTOM_ARGUMENT: _string(index, item, "input")}
        if isinstance(arguments, dict):
            arguments = json.dumps(arguments, ensure_ascii=False)
        self._answer(index, is_call=True).calls[f"input.{index}"] = {
            "id": _string(index, item, "call_id"),
            "function": {"name": name, "arguments": arguments},
        }

    def _add_result(self, index: int, item: Json, text: str) -> None:
        turn = self._begin("tool", index)
        turn.texts, turn.call_id = [text], _string(index, item, "call_id")

    def _found_tools(self, index: int, item: Json) -> str:
        """Word the result of a search for tools. Their definitions join the call's other tools."""
        found = Toolbox([(f"input.{index}.tools", without_nulls(item).get("tools"))]).offered
        names = [self._toolbox.name_for_model(each.namespace, each.name) for each in found]
        return f"You can now call: {', '.join(names)}" if names else "No tools were found."

    def _answer(self, index: int, is_call: bool = False) -> _Turn:
        """Return the assistant's message that an item belongs to, which may be a new one.

        A message holds reasoning, text and calls in that order, so more text or reasoning after its
        text begins another. But results must follow their calls, so nothing begins after a call.
        """
        last = self._turns[-1] if self._turns else None
        if last and last.role == "assistant" and (is_call or last.calls or not last.texts):
            return last
        return self._begin("assistant", index)

    def _instructions(self, index: int) -> _Turn:
        """Return the system message that an item belongs to. Items in a row make one."""
        if self._turns and self._turns[-1].role == "system":
            return self._turns[-1]
        return self._begin("system", index)

    def _begin(self, role: str, index: int) -> _Turn:
        self._turns.append(turn := _Turn(role, f"input.{index}"))
        return turn


def _refuse_unread_words(index: int, item: Json, kind: str) -> None:
    for name in _FIELDS_WITH_WORDS.split():
        if item.get(name) and name not in _FIELDS_READ[kind]:
            raise invalid(f"input.{index}.{name}", f"is not a field of this route's {kind} items")


def _text(index: int, content: Any) -> str:
    try:
        return text_of(content, "input")
    except ApiError:
        raise bad_item(index, "must hold text, or parts of type text: no images or files") from None


def _string(index: int, item: Json, name: str, default: str | None = None) -> str:
    if (value := item.get(name)) is None:
        value = default
    if not isinstance(value, str):
        raise invalid(f"input.{index}.{name}", "must be a string")
    return value


def _name(index: int, item: Json, name: str, default: str | None = None) -> str:
    if len(value := _string(index, item, name, default)) > _MOST_NAME_CHARACTERS:
        raise invalid(
            f"input.{index}.{name}", f"may have at most {_MOST_NAME_CHARACTERS} characters"
        )
    return value


def _without_encryption(part: Any) -> Any:
    """Return a part as text. Codex labels as encrypted what the model wrote in a call, in clear."""
    match part:
        case {"type": "encrypted_content", "encrypted_content": text}:
            return text
    return part
