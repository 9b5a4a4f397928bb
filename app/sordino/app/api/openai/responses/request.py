"""Turns a body of the Responses API into a chat's."""

from typing import Any

from sordino.app.api.openai.messages import text_of
from sordino.app.api.openai.requests import only, refuse_unless_neutral, without_nulls
from sordino.app.protocol.errors import invalid

_STATEFUL = "previous_response_id", "conversation", "background", "context_management"
_NOT_HERE = "n", "echo", "logprobs", "max_tokens", "response_format", "reasoning_effort"
_WIRE_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
}

Json = dict[str, Any]


def as_chat(fields: Json) -> dict[str, str]:
    for name in _STATEFUL:
        if fields.pop(name, None):
            raise invalid(name, "Sordino stores no responses, so send the whole conversation")
    for name in fields.keys() & _NOT_HERE:
        raise invalid(name, "is not a field of this route")
    text, reasoning = (_object(fields, name) for name in ("text", "reasoning"))
    refuse_unless_neutral(fields, {"top_logprobs": 0, "truncation": "disabled"})
    refuse_unless_neutral(text, {"verbosity": "medium"})
    if "logprobs" in str(fields.pop("include", "")):  # the rest are of things that never come
        raise invalid("include", "logprobs are given by /v1/chat/completions")
    fields.pop("max_tool_calls", None)  # of OpenAI's own tools
    own = {
        "messages": _messages(fields.pop("instructions", None), fields.pop("input")),
        "max_tokens": fields.pop("max_output_tokens", None),
        "reasoning_effort": reasoning.get("effort"),
        "response_format": _format(text.get("format")),
    }
    fields |= {name: value for name, value in own.items() if value is not None}
    if isinstance(fields.get("tools"), list):
        fields["tools"] = [_function(each, "tools") for each in fields["tools"]]
    if isinstance(fields.get("tool_choice"), dict):
        fields["tool_choice"] = _function(fields["tool_choice"], "tool_choice")
    return _WIRE_NAMES


def _object(fields: Json, name: str) -> Json:
    if not isinstance(found := fields.pop(name, {}), dict):
        raise invalid(name, "must be an object")
    return found


def _function(given: Any, field: str) -> Json:
    if not (isinstance(given, dict) and given.get("type") == "function"):
        raise invalid(field, "only functions are supported")
    return {"function": only(given, "name", "description", "parameters", "strict")}


def _format(given: Any) -> Any:
    if isinstance(given, dict) and given.get("type") == "json_schema":
        return {
            "type": "json_schema",
            "json_schema": only(given, "name", "description", "strict", "schema"),
        }
    return given


def _messages(instructions: Any, items: Any) -> list[Json]:
    """An answer's items, from its reasoning to its calls, become one message."""
    chat: list[Json] = (
        [{"role": "system", "content": text_of(instructions, "instructions")}]
        if instructions
        else []
    )
    for item in items if isinstance(items, list) else [{"role": "user", "content": items}]:
        last = chat[-1] if chat else {"role": ""}
        if (message := _message(without_nulls(item) if isinstance(item, dict) else item))[
            "role"
        ] != last["role"]:
            chat.append(message)
        elif last["role"] == "assistant" and (
            "tool_calls" in message or ("content" in message and "content" not in last)
        ):
            last |= message | {
                "tool_calls": last.get("tool_calls", []) + message.get("tool_calls", [])
            }
        elif last["role"] == "system":  # many templates take only one
            last["content"] += f"\n\n{message['content']}"
        else:
            chat.append(message)
    return chat


def _message(item: Any) -> Json:
    match item:
        case {"type": "function_call", "call_id": call_id}:
            call = {"id": call_id, "function": only(item, "name", "arguments")}
            return {"role": "assistant", "tool_calls": [call]}
        case {"type": "function_call_output", "call_id": call_id, "output": output}:
            return {"role": "tool", "tool_call_id": call_id, "content": text_of(output, "input")}
        case {"type": "reasoning"}:
            thought = item.get("content") or item.get("summary") or ""
            return {"role": "assistant", "reasoning": text_of(thought, "input") or None}
        case {"role": str(role), "content": content} if item.get("type", "message") == "message":
            return {
                "role": "system" if role == "developer" else role,
                "content": text_of(content, "input"),
            }
    raise invalid(
        "input", "an item must be a whole message, function_call, function_call_output or reasoning"
    )
