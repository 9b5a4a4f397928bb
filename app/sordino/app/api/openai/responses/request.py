"""Turns a body of the Responses API into a chat's."""

from collections.abc import Iterable
from itertools import groupby
from operator import itemgetter
from typing import Any

from sordino.app.api.openai.messages import text_of
from sordino.app.api.openai.requests import only, refuse_unless_neutral, without_nulls
from sordino.app.protocol import limits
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
    items = items if isinstance(items, list) else [{"role": "user", "content": items}]
    if len(items) > limits.MESSAGES:
        raise invalid("input", f"may have {limits.MESSAGES} items at most")
    first = [{"role": "system", "content": instructions}] if instructions else []
    messages = (_message(without_nulls(e) if isinstance(e, dict) else e) for e in first + items)
    chat: list[Json] = []
    for role, grouped in groupby(messages, itemgetter("role")):
        run = list(grouped)
        if role == "system":  # many templates take only one
            chat.append({"role": role, "content": "\n\n".join(each["content"] for each in run)})
        else:
            chat += _answers(run) if role == "assistant" else run
    return chat


def _answers(parts: Iterable[Json]) -> list[Json]:
    answers: list[Json] = []
    for part in parts:
        if not answers or "reasoning" in part or "content" in part.keys() & answers[-1].keys():
            answers.append({"tool_calls": []})
        answers[-1]["tool_calls"] += part.pop("tool_calls", [])
        answers[-1] |= part
    return answers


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
