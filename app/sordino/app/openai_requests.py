"""Reads OpenAI's two request bodies. A field is honoured or refused by name, never ignored."""

from dataclasses import dataclass
from typing import Any

from sordino.app import limits
from sordino.app.errors import invalid
from sordino.app.json_input import read_json
from sordino.app.request import Request, Strict, parse

# What clients send by habit. At these values the features that Sordino lacks do nothing.
_NEUTRAL: dict[str, object] = {
    "best_of": 1,
    "echo": False,
    "suffix": "",
    "store": False,
    "metadata": {},
    "modalities": ["text"],
    "service_tier": "auto",
    "logit_bias": {},
    "min_p": 0,
    "repetition_penalty": 1,
    "skip_special_tokens": True,
}


class _StreamOptions(Strict):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class _Delivery(Strict):
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    user: str = ""  # a label for the caller's own records
    parallel_tool_calls: bool = True  # an answer has one call at most, which suits either


class _ChatLogprobs(Strict):
    logprobs: bool = False
    top_logprobs: int = 0


@dataclass(frozen=True)
class Body:
    request: Request
    chat: bool
    stream: bool
    usage_in_own_chunk: bool
    counts_in_each_chunk: bool


def read_body(body: bytes, chat: bool, most_values: int = limits.VALUES) -> Body:
    fields = read_json(body, "body", most_values)
    if not isinstance(fields, dict):
        raise invalid("body", "must be a JSON object")
    fields = _without_nulls(fields)
    for name, neutral in _NEUTRAL.items():
        if fields.pop(name, neutral) != neutral:
            raise invalid(name, "is not supported, except at its default")
    delivery = parse(_Delivery, _take(fields, _Delivery))
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    wanted, other = ("messages", "prompt") if chat else ("prompt", "messages")
    if wanted not in fields:
        raise invalid(wanted, "is required")
    for name in (other, "prompt_token_ids"):
        if name in fields:
            raise invalid(name, "is not a field of this route")
    wire_names = _read_chat(fields) if chat else _read_completion(fields)
    request = parse(Request, fields, wire_names)
    options = delivery.stream_options
    return Body(
        request, chat, delivery.stream, options.include_usage, options.continuous_usage_stats
    )


def _read_completion(fields: dict[str, Any]) -> dict[str, str]:
    match prompt := fields.pop("prompt"):
        case [str() | list() as only]:
            prompt = only
    match prompt:
        case str():
            fields["prompt"] = prompt
        case [int(), *_]:
            fields["prompt_token_ids"] = prompt
        case _:
            raise invalid("prompt", "must be one string, or one list of token ids")
    return {"prompt_token_ids": "prompt"}


def _read_chat(fields: dict[str, Any]) -> dict[str, str]:
    wire_names = {"logprobs": "top_logprobs"}
    if "max_completion_tokens" in fields:
        limit = fields.pop("max_completion_tokens")
        if fields.setdefault("max_tokens", limit) != limit:
            raise invalid("max_completion_tokens", "differs from max_tokens; send only one")
        wire_names["max_tokens"] = "max_completion_tokens"
    asked = parse(_ChatLogprobs, _take(fields, _ChatLogprobs))
    if asked.logprobs:
        fields["logprobs"] = asked.top_logprobs
    elif asked.top_logprobs:
        raise invalid("top_logprobs", "needs `logprobs: true`")
    if isinstance(fields["messages"], list):
        fields["messages"] = [_plain_message(message) for message in fields["messages"]]
    return wire_names


def _plain_message(message: Any) -> Any:
    if not isinstance(message, dict):
        return message
    message = _without_nulls(message)
    if message.get("annotations") == []:  # clients send an answer back as they got it
        del message["annotations"]
    if isinstance(parts := message.get("content"), list):
        message["content"] = "\n".join(map(_text_of, parts))
    return message


def _text_of(part: Any) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
    raise invalid("messages", "only content parts of type text are supported")


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    """At any depth, except inside a schema, where a null has a meaning."""

    def cleaned(name: str, value: Any) -> Any:
        if isinstance(value, list) and name in ("tools", "tool_calls"):
            return [cleaned("", each) for each in value]
        is_plain = isinstance(value, dict) and name not in ("schema", "parameters")
        return _without_nulls(value) if is_plain else value

    return {name: cleaned(name, value) for name, value in fields.items() if value is not None}


def _take(fields: dict[str, Any], model: type[Strict]) -> dict[str, Any]:
    return {name: fields.pop(name) for name in model.model_fields if name in fields}
