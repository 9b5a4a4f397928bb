"""Chat messages and tools as clients send them, with fields of their own added.

Clients keep records in fields such as `id` and `parsed`, which are left out. A field that may hold
something meant for the model is read, or refused.
"""

import json
from collections.abc import Collection
from typing import Any

from sordino.app.api.openai.requests import only
from sordino.app.protocol.errors import invalid

_MESSAGE_FIELDS = "role", "content", "name", "tool_calls", "tool_call_id"
_REASONING_FIELDS = (
    "reasoning_content",
    "reasoning",
    "thinking",
    "tool_plan",
    "thinking_blocks",
    "reasoning_details",
)
_IN_A_THOUGHT = "thinking", "text", "content", "summary"
_FUNCTION_FIELDS = "name", "description", "parameters", "strict"
# No template is given these, but they would have changed the answer elsewhere.
_REFUSED = (
    "audio images videos files attachments documents function_call function_calls tool_call "
    "tool_responses tools functions prefix partial"
)
# Where other APIs have a message's content, a call's arguments and a tool's parameters.
_LIKE_CONTENT = "text", "parts", "contents", "message", "value", "output", "result"
_LIKE_ARGUMENTS = "args", "input", "parameters", "params"
_LIKE_PARAMETERS = "input_schema", "inputSchema", "schema", "params", "properties", "arguments"


def plain_message(message: Any) -> Any:
    """Return the fields of a `Message`. What is not an object is left for that model to refuse."""
    if not isinstance(message, dict):
        return message
    given = _without_nulls(message)
    for name in filter(given.get, _REFUSED.split()):
        raise invalid("messages", f"a message's `{name}` is not supported")
    _refuse_in_place_of("content", _LIKE_CONTENT, given, field="messages")
    plain = only(given, *_MESSAGE_FIELDS)
    thought_parts = []
    if isinstance(parts := plain.get("content"), list):
        thought_parts = [each for each in parts if _is_thought(each)]
        plain["content"] = text_of([each for each in parts if not _is_thought(each)])
    if isinstance(refusal := given.get("refusal"), str) and refusal != plain.get("content"):
        plain["content"] = text_of([each for each in (plain.get("content"), refusal) if each])
    if isinstance(calls := plain.get("tool_calls"), list):
        plain["tool_calls"] = list(map(_plain_call, calls))
    return plain | {"reasoning": _reasoning(given, thought_parts)}


def plain_tool(tool: Any) -> Any:
    """Return the fields of a `Tool`. Some clients put `strict` beside the function."""
    plain = only(tool, "type", "function")
    if isinstance(plain, dict) and isinstance(function := plain.get("function"), dict):
        _refuse_in_place_of("parameters", _LIKE_PARAMETERS, function, field="tools")
        plain["function"] = only(tool, *_FUNCTION_FIELDS) | only(function, *_FUNCTION_FIELDS)
    return plain


def text_of(content: Any, field: str = "messages") -> str:
    """Return the text of a string, a part or a list of parts, and refuse any other content."""
    match content:
        case str(text) | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": str(kind), "text": str(text)} if kind.endswith("text"):
            return text
        case list():
            return "\n".join(text_of(part, field) for part in content)
    raise invalid(field, "only content parts of type text are supported")


def _is_thought(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("thinking", "redacted_thinking")


def _reasoning(message: dict[str, Any], thought_parts: list[Any]) -> str | None:
    """Return a message's reasoning. Clients send it under several names, often the same twice."""
    thoughts = [_text_of_thought(message.get(name)) for name in _REASONING_FIELDS]
    thoughts.append(_text_of_thought(thought_parts))
    # A copy may differ in its whitespace, if a client joined the pieces of a stream.
    distinct: dict[str, str] = {}
    for thought in filter(None, thoughts):
        distinct.setdefault("".join(thought.split()), thought)
    return "\n\n".join(distinct.values()) or None


def _text_of_thought(thought: Any) -> str:
    """Return the words in a string, a block or a list of them. An encrypted block has none."""
    match thought:
        case str():
            return thought
        case list():
            return "\n".join(filter(None, map(_text_of_thought, thought)))
        case dict():
            return _text_of_thought(next(filter(None, map(thought.get, _IN_A_THOUGHT)), None))
    return ""


def _plain_call(call: Any) -> Any:
    plain = only(_without_nulls(call), "id", "type", "function")
    if isinstance(plain, dict) and isinstance(function := plain.get("function"), dict):
        _refuse_in_place_of("arguments", _LIKE_ARGUMENTS, function, field="messages")
        function = plain["function"] = only(_without_nulls(function), "name", "arguments")
        if isinstance(function.get("arguments"), dict):
            function["arguments"] = json.dumps(function["arguments"])
    return plain


def _refuse_in_place_of(
    wanted: str, others: Collection[str], given: dict[str, Any], field: str
) -> None:
    if not given.get(wanted):
        for name in filter(given.get, others):
            raise invalid(field, f"`{name}` is not supported; send it as `{wanted}`")


def _without_nulls(fields: Any) -> Any:
    """Remove an object's own nulls. Those inside a call's arguments have a meaning."""
    if not isinstance(fields, dict):
        return fields
    return {name: value for name, value in fields.items() if value is not None}
