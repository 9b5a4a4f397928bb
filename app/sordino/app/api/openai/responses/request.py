"""Turns a body of the Responses API into a chat's."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from sordino.app.api.http.errors import Json
from sordino.app.api.openai.field_names import WireNames
from sordino.app.api.openai.requests import (
    only,
    refuse_unless_neutral,
    take,
    without,
    without_nulls,
)
from sordino.app.api.openai.responses.conversation import Conversation
from sordino.app.api.openai.responses.items import OutputOptions
from sordino.app.api.openai.responses.parsing import parse_at
from sordino.app.api.openai.responses.references import resolved
from sordino.app.api.openai.responses.sealing import Seal
from sordino.app.api.openai.responses.tools import Toolbox
from sordino.app.protocol import limits
from sordino.app.protocol.errors import invalid
from sordino.app.protocol.request import parse
from sordino.app.protocol.strict import Strict

_STATEFUL = "previous_response_id", "conversation", "background", "context_management"
_NOT_HERE = "n", "echo", "logprobs", "max_tokens", "response_format", "reasoning_effort"
# For the caller's records, or about OpenAI's own tools and storage.
_IGNORED = "client_metadata", "max_tool_calls", "storage_routing"
_WIRE_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
    "response_format.json_schema": "text.format",
    "reasoning_effort": "reasoning.effort",
}
_VERBOSITY_INSTRUCTIONS = {
    "low": "Keep your answers short.",
    "high": "Give thorough, detailed answers.",
}
# In the User-Agent of Vercel's AI SDK. It shows reasoning only from summaries, which it asks of
# OpenAI's models alone, and unless `store` is false it sends back items' ids without their text.
_AI_SDK = "ai-sdk/"

_Summary = Literal["auto", "concise", "detailed", "none"]


class _Reasoning(Strict):
    effort: str | None = None
    summary: _Summary | None = None
    generate_summary: _Summary | None = None  # its older name
    context: Literal["auto", "current_turn", "all_turns"] = "auto"
    mode: Literal["standard"] = "standard"


class _Text(Strict):
    format: dict[str, Any] | None = Field(default=None, repr=False)
    verbosity: Literal["low", "medium", "high"] = "medium"


class _Settings(Strict):
    instructions: str = Field(default="", repr=False)
    include: list[str] = Field(default=[], fail_fast=True)
    store: bool = True
    reasoning: _Reasoning = _Reasoning()
    text: _Text = _Text()


class _Update(Strict):
    """An item that changes settings from there on."""

    reasoning: _Reasoning = _Reasoning()
    text: _Text = _Text()


def as_chat(fields: Json, seal: Seal, user_agent: str) -> tuple[OutputOptions, WireNames]:
    """Rewrite a body's fields in place. Return how to write the answer and how to word errors."""
    _refuse_unsupported(fields)
    given = fields.pop("input")
    items = _items(given, seal)
    settings, wire_names = _updated(parse(_Settings, take(fields, _Settings)), items)
    if any("logprobs" in each for each in settings.include):  # the rest come always, or never
        raise invalid("include", "logprobs are given by /v1/chat/completions")

    toolbox = Toolbox([("tools", fields.pop("tools", [])), *_added_tools(items)])
    tool_choice = toolbox.choose(fields.pop("tool_choice", None))
    conversation = _conversation(given, items, settings, toolbox, seal)
    own = {
        "messages": conversation.messages(),
        "tools": toolbox.functions(),
        "tool_choice": tool_choice,
        "max_tokens": fields.pop("max_output_tokens", None),
        "reasoning_effort": settings.reasoning.effort,
        "response_format": _response_format(settings.text.format),
    }
    fields |= {name: value for name, value in own.items() if value is not None}

    is_ai_sdk = _AI_SDK in user_agent
    summary = settings.reasoning.summary or settings.reasoning.generate_summary
    options = OutputOptions(
        toolbox=toolbox,
        seal=seal,
        has_summary=is_ai_sdk if summary is None else summary != "none",
        has_carrier=is_ai_sdk and settings.store,
    )
    return options, wire_names | conversation.wire_names() | toolbox.wire_names()


def _refuse_unsupported(fields: Json) -> None:
    """Refuse what cannot be honoured, and take out what cannot change the answer."""
    for name in _STATEFUL:
        if fields.pop(name, None):
            raise invalid(name, "Sordino stores no responses, so send the whole conversation")
    for name in _NOT_HERE:
        if name in fields:
            raise invalid(name, "is not a field of this route")
    refuse_unless_neutral(fields, {"top_logprobs": 0, "truncation": "disabled"})
    for name in _IGNORED:
        fields.pop(name, None)


def _items(given: Any, seal: Seal) -> dict[int, Any]:
    """Return the items of `input` by their indexes. A string has none."""
    if isinstance(given, str):
        return {}
    if not isinstance(given, list):
        raise invalid("input", "must be a string or a list of items")
    if len(given) > limits.MESSAGES:
        raise invalid("input", f"may have {limits.MESSAGES} items at most")
    return resolved(given, seal)


def _of_types(items: dict[int, Any], *types: str) -> Iterator[tuple[int, Json]]:
    for index, item in items.items():
        if isinstance(item, dict) and item.get("type") in types:
            yield index, without_nulls(item)


def _added_tools(items: dict[int, Any]) -> Iterator[tuple[str, Any]]:
    for index, item in _of_types(items, "additional_tools", "tool_search_output"):
        yield f"input.{index}.tools", item.get("tools")


def _updated(settings: _Settings, items: dict[int, Any]) -> tuple[_Settings, dict[str, str]]:
    """Return the settings as the conversation's updates leave them, and their names in errors."""
    wire_names = dict(_WIRE_NAMES)
    for index, item in _of_types(items, "configuration_update"):
        update = parse_at(f"input.{index}", _Update, only(item, "reasoning", "text", "tools"))
        for group, changes in update.model_dump(exclude_unset=True).items():
            changed = getattr(settings, group).model_copy(update=changes)
            settings = settings.model_copy(update={group: changed})
            paths = {f"{group}.{name}" for name in changes}
            for own_name, path in _WIRE_NAMES.items():
                if path in paths:
                    wire_names[own_name] = f"input.{index}.{path}"
    return settings, wire_names


def _conversation(
    given: Any, items: dict[int, Any], settings: _Settings, toolbox: Toolbox, seal: Seal
) -> Conversation:
    conversation = Conversation(toolbox, seal)
    if settings.instructions:
        conversation.add_instruction(settings.instructions, "instructions")
    if isinstance(given, str):
        conversation.add_user_text(given, "input")
    for index, item in items.items():
        conversation.add_item(index, item)
    if instruction := _VERBOSITY_INSTRUCTIONS.get(settings.text.verbosity):
        conversation.add_instruction(instruction, "text.verbosity")
    if settings.reasoning.context == "current_turn":
        conversation.forget_earlier_reasoning()
    return conversation


def _response_format(given: Json | None) -> Json | None:
    if given is not None and given.get("type") == "json_schema":
        return {"type": "json_schema", "json_schema": without(given, "type")}
    return given
