"""Chat messages and tools as clients send them, with fields of their own added."""

import json
from typing import Any

from sordino.app.api.openai.requests import only, without_nulls
from sordino.app.protocol.errors import invalid

# No template would see any other field, but these would have changed the answer elsewhere.
_REFUSED = "audio", "images", "function_call", "prefix", "partial"


def plain_message(message: Any) -> Any:
    if not isinstance(message, dict):
        return message
    given = without_nulls(message)
    for name in filter(given.get, _REFUSED):
        raise invalid("messages", f"a message's `{name}` is not supported")
    plain = only(given, "role", "content", "name", "tool_calls", "tool_call_id")
    thoughts = [given.get(name) for name in ("reasoning_content", "reasoning")]
    if isinstance(parts := plain.get("content"), list):
        thoughts += [text_of(each.get("thinking", "")) for each in parts if _is_thought(each)]
        plain["content"] = text_of([each for each in parts if not _is_thought(each)])
    if not plain.get("content") and "refusal" in given:
        plain["content"] = given["refusal"]
    if isinstance(calls := plain.get("tool_calls"), list):
        plain["tool_calls"] = list(map(_plain_call, calls))
    return plain | {
        "reasoning": next((each for each in thoughts if each and isinstance(each, str)), None)
    }


def plain_tool(tool: Any) -> Any:
    if isinstance(tool := only(tool, "type", "function"), dict) and "function" in tool:
        tool["function"] = only(tool["function"], "name", "description", "parameters", "strict")
    return tool


def text_of(content: Any, field: str = "messages") -> str:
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


def _plain_call(call: Any) -> Any:
    if isinstance(call := only(call, "id", "type", "function"), dict) and "function" in call:
        call["function"] = function = only(call["function"], "name", "arguments")
        if isinstance(function, dict) and isinstance(function.get("arguments"), dict):
            function["arguments"] = json.dumps(function["arguments"])
    return call
