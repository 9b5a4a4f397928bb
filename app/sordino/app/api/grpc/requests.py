"""Reads a `sordino.v1.GenerateRequest`."""

from typing import Any

from sordino.app.api.grpc.proto_input import read_proto
from sordino.app.protocol import limits
from sordino.app.protocol.errors import invalid
from sordino.app.protocol.json_input import read_json
from sordino.app.protocol.request import EmbedRequest, Request, parse
from sordino.v1 import inference_pb2 as pb

_WIRE_NAMES = {name: f"sampling.{name}" for name in pb.Sampling.DESCRIPTOR.fields_by_name}
_SWITCHES = (
    "parallel_tool_calls",
    "add_special_tokens",
    "include_obfuscation",
    "continue_final_message",
    "add_generation_prompt",
)


def read_embed_request(data: bytes, most_values: int) -> EmbedRequest:
    """Parse a serialised `EmbedRequest`, and validate its fields."""
    request = read_proto(pb.EmbedRequest, data, most_values)
    if request.input and request.input_ids:
        raise invalid("input", "send input or input_ids, not both")
    fields: dict[str, Any] = {
        "model": request.model,
        "service_tier": request.service_tier or "auto",
        "input_texts": list(request.input),
        "input_ids": [list(each.ids) for each in request.input_ids],
        "input_type": request.input_type or None,
    }
    for name in ("truncate_prompt_tokens", "dimensions"):
        if request.HasField(name):
            fields[name] = getattr(request, name)
    return parse(EmbedRequest, fields, {"input_texts": "input"})


def read_request(data: bytes, most_values: int) -> Request:
    """Parse a serialised `GenerateRequest`, and validate its fields."""
    request = read_proto(pb.GenerateRequest, data, most_values)
    for field, most in (("messages", limits.MESSAGES), ("tools", limits.TOOLS)):
        if len(getattr(request, field)) > most:
            raise invalid(field, f"may be {most} at most")
    if sum(map(bool, (request.prompt, request.prompt_token_ids, request.messages))) != 1:
        raise invalid("prompt", "send exactly one of prompt, prompt_token_ids and messages")
    if sum(len(tool.parameters) for tool in request.tools) > 4 * limits.TOOLS_BYTES:
        raise invalid("tools", f"has more than {limits.TOOLS_BYTES} bytes")  # white space aside
    fields: dict[str, Any] = {field.name: value for field, value in request.sampling.ListFields()}
    fields |= {
        "stop": list(request.sampling.stop),
        "stop_token_ids": list(request.sampling.stop_token_ids),
        "logit_bias": dict(request.sampling.logit_bias),
        "model": request.model,
        "cache_salt": request.cache_salt,
        "service_tier": request.service_tier or "auto",
        "prompt": request.prompt or None,
        "prompt_token_ids": list(request.prompt_token_ids) or None,
        "messages": [_message(message) for message in request.messages] or None,
        "tools": [_tool(tool) for tool in request.tools],
    }
    fields["parallel_tool_calls"] = False  # a client of version 0.1 would join two calls' pieces
    fields |= {each.name: value for each, value in request.ListFields() if each.name in _SWITCHES}
    if request.chat_template_kwargs:
        fields["chat_template_kwargs"] = _schema(
            request.chat_template_kwargs, "chat_template_kwargs"
        )
    fields["reasoning_effort"] = request.reasoning_effort or None
    if choice := request.tool_choice:
        is_mode = choice in ("auto", "none", "required")
        fields["tool_choice"] = choice if is_mode else {"function": {"name": choice}}
    if (wanted := request.response_format).type or wanted.json_schema:
        fields["response_format"] = {"type": wanted.type or "json_schema"}
        if wanted.json_schema:
            schema = _schema(wanted.json_schema, "response_format.json_schema")
            fields["response_format"]["json_schema"] = {"schema": schema}
    if request.HasField("structured_outputs"):
        fields["structured_outputs"] = _structured_outputs(request.structured_outputs)
    return parse(Request, fields, _WIRE_NAMES)


def _structured_outputs(wanted: pb.StructuredOutputs) -> dict[str, Any]:
    fields = {field.name: value for field, value in wanted.ListFields()}
    return fields | {"choice": list(wanted.choice) or None}


def _message(message: pb.Message) -> dict[str, Any]:
    calls = [
        {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}
        for call in message.tool_calls
    ]
    names = {name: getattr(message, name) or None for name in ("name", "tool_call_id", "reasoning")}
    return {"role": message.role, "content": message.content, "tool_calls": calls} | names


def _tool(tool: pb.Tool) -> dict[str, Any]:
    schema = {"parameters": _schema(tool.parameters, "tools.parameters")} if tool.parameters else {}
    return {
        "function": {"name": tool.name, "description": tool.description, "strict": tool.strict}
        | schema
    }


def _schema(text: str, field: str) -> Any:
    return read_json(text.encode(), field)
