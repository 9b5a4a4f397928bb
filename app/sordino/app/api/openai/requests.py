"""What OpenAI's bodies have in common. A field that could change the answer is never ignored."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pydantic import ConfigDict

from sordino.app.protocol import limits
from sordino.app.protocol.errors import invalid
from sordino.app.protocol.json_input import read_json
from sordino.app.protocol.request import Request, parse
from sordino.app.protocol.strict import Strict

# These fields are for the caller's own records, or are hints about speed and storage.
_IGNORED = (
    "user safety_identifier metadata prediction prompt_cache_key prompt_cache_retention "
    "prompt_cache_options cache_control cache_prompt request_id session_id"
)
# What clients send by habit. At these values the features that Sordino lacks do nothing.
_NEUTRAL: dict[str, object] = {
    "best_of": 1,
    "suffix": "",
    "modalities": ["text"],
    "verbosity": "medium",
    "functions": [],
    "skip_special_tokens": True,
    "spaces_between_special_tokens": True,
    "include_stop_str_in_output": False,
    "use_beam_search": False,
    "length_penalty": 1,
    "priority": 0,
    "include_reasoning": True,
    "bad_words": [],
    "documents": [],
    "vllm_xargs": {},
    "stream_interval": 1,
    "return_token_ids": False,
    "return_tokens_as_token_ids": False,
    "return_token_offsets": False,
    "return_prompt_text": False,
    "watermarking": False,
}
_SCHEMAS = "schema", "json", "parameters", "chat_template_kwargs"


class _StreamOptions(Strict):
    model_config = ConfigDict(extra="ignore")

    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = True


class _Delivery(Strict):
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()


@dataclass(frozen=True)
class Body:
    """A parsed body: the request, and how its reply is to be delivered."""

    request: Request
    stream: bool
    usage_in_own_chunk: bool
    counts_in_each_chunk: bool


def read_fields(body: bytes, most_values: int) -> dict[str, Any]:
    """Parse a JSON object, and drop its nulls and all the fields that are ignored."""
    return without(_read_fields_and_store(body, most_values), "store")


def _read_fields_and_store(body: bytes, most_values: int) -> dict[str, Any]:
    """Do as `read_fields` does, but keep `store`, which one route reads."""
    if not isinstance(fields := read_json(body, "body", most_values), dict):
        raise invalid("body", "must be a JSON object")
    return without(without_nulls(fields), *_IGNORED.split())


def read_body(
    wanted: str,
    read_own: Callable[[dict[str, Any]], dict[str, str]],
    body: bytes,
    most_values: int = limits.VALUES,
) -> Body:
    """Parse the body of a generation route, whose required input is the field `wanted`.

    `read_own` rewrites the route's own fields in place as a `Request`'s, and returns their wire
    names.
    """
    refuse_unless_neutral(fields := _read_fields_and_store(body, most_values), _NEUTRAL)
    delivery = parse(_Delivery, take(fields, _Delivery))
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]] if fields["stop"] else []
    if wanted not in fields:
        raise invalid(wanted, "is required")
    for name in ("prompt", "messages", "prompt_token_ids", "more_prompts", "include_obfuscation"):
        if name in fields and name != wanted:
            raise invalid(name, "is not a field of this route")
    options = delivery.stream_options
    fields["include_obfuscation"] = options.include_obfuscation
    wire_names = read_own(fields)
    request = parse(Request, without(fields, "store"), wire_names)
    if request.more_prompts and options.continuous_usage_stats:
        raise invalid("stream_options", "continuous_usage_stats cannot go with several prompts")
    return Body(
        request=request,
        stream=delivery.stream,
        usage_in_own_chunk=options.include_usage,
        counts_in_each_chunk=options.continuous_usage_stats,
    )


def refuse_unless_neutral(fields: dict[str, Any], neutrals: dict[str, object]) -> None:
    """Remove each unsupported field, and refuse one that is not at its neutral value."""
    for name, neutral in neutrals.items():
        if fields.pop(name, neutral) != neutral:
            raise invalid(name, "is not supported, except at its default")


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    """Drop null fields at any depth, except inside a schema, where null has a meaning."""

    def cleaned(name: str, value: Any) -> Any:
        if isinstance(value, list) and name in ("tools", "tool_calls"):
            return [cleaned("", each) for each in value]
        return without_nulls(value) if isinstance(value, dict) and name not in _SCHEMAS else value

    return {name: cleaned(name, value) for name, value in fields.items() if value is not None}


def take(fields: dict[str, Any], model: type[Strict]) -> dict[str, Any]:
    """Remove the fields that belong to `model`, and return them."""
    return {name: fields.pop(name) for name in model.model_fields if name in fields}


def without(fields: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in names}


def only(fields: Any, *names: str) -> Any:
    """Keep only the named fields. What is not an object is left for its model to refuse."""
    return {n: fields[n] for n in names if n in fields} if isinstance(fields, dict) else fields
