"""What OpenAI's bodies have in common. A field is honoured or refused by name, never ignored."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sordino.app.protocol import limits
from sordino.app.protocol.errors import invalid
from sordino.app.protocol.json_input import read_json
from sordino.app.protocol.request import Request, Strict, parse
from sordino.replicas.protocol.sampling_params import UNSUPPORTED

# What clients send by habit. At these values the features that Sordino lacks do nothing.
_NEUTRAL: dict[str, object] = {
    "best_of": 1,
    "echo": False,
    "suffix": "",
    "store": False,
    "metadata": {},
    "modalities": ["text"],
    "logit_bias": {},
    **UNSUPPORTED,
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


@dataclass(frozen=True)
class Body:
    request: Request
    stream: bool
    usage_in_own_chunk: bool
    counts_in_each_chunk: bool


def read_body(
    wanted: str,
    read_own: Callable[[dict[str, Any]], dict[str, str]],
    body: bytes,
    most_values: int = limits.VALUES,
) -> Body:
    """`read_own` turns a route's own fields into a Request's, and returns their wire names."""
    fields = read_json(body, "body", most_values)
    if not isinstance(fields, dict):
        raise invalid("body", "must be a JSON object")
    fields = without_nulls(fields)
    for name, neutral in _NEUTRAL.items():
        if fields.pop(name, neutral) != neutral:
            raise invalid(name, "is not supported, except at its default")
    delivery = parse(_Delivery, take(fields, _Delivery))
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    if wanted not in fields:
        raise invalid(wanted, "is required")
    for name in ("prompt", "messages", "prompt_token_ids"):
        if name in fields and name != wanted:
            raise invalid(name, "is not a field of this route")
    request, options = parse(Request, fields, read_own(fields)), delivery.stream_options
    return Body(request, delivery.stream, options.include_usage, options.continuous_usage_stats)


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    """At any depth, except inside a schema, where a null has a meaning."""

    def cleaned(name: str, value: Any) -> Any:
        if isinstance(value, list) and name in ("tools", "tool_calls"):
            return [cleaned("", each) for each in value]
        is_plain = isinstance(value, dict) and name not in ("schema", "parameters")
        return without_nulls(value) if is_plain else value

    return {name: cleaned(name, value) for name, value in fields.items() if value is not None}


def take(fields: dict[str, Any], model: type[Strict]) -> dict[str, Any]:
    return {name: fields.pop(name) for name in model.model_fields if name in fields}
