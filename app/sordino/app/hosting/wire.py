"""What crosses a link, as MessagePack.

A value is its type's name and its fields. It is rebuilt from that type's annotations, so a new
field crosses by itself, and no message can make anything but the types listed here.
"""

import inspect
from dataclasses import fields
from functools import cache
from operator import attrgetter
from types import NoneType, UnionType
from typing import Any, get_args, get_type_hints

from msgspec import Raw, msgpack

from sordino.metering.client import Meter
from sordino.replicas.protocol.outputs import EngineOutput
from sordino.replicas.protocol.request import EngineRequest
from sordino.replicas.reservations.messages import (
    Cancellation,
    Entry,
    LevelNotice,
    OpenFeed,
    StepReport,
    Submission,
)

# A type's name, and the encoded value.
Encoded = tuple[str, Raw]


def _alternatives(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)


def _tuple_of(annotations: list[Any]) -> Any:
    return tuple.__class_getitem__(tuple(annotations))


_METER_METHODS = {
    name: get_type_hints(method)
    for name, method in inspect.getmembers(Meter, inspect.iscoroutinefunction)
}
_METER_ANSWERS = [
    each for hints in _METER_METHODS.values() for each in _alternatives(hints["return"])
]
_PLAIN = [NoneType, int, float, str, bytes, *_METER_ANSWERS]
_PLAIN += [OpenFeed, Cancellation, LevelNotice, StepReport]

# The route is the ingress's own note of where the request has been.
_REQUEST_FIELDS = [each.name for each in fields(EngineRequest) if each.name != "route"]
_request_values = attrgetter(*_REQUEST_FIELDS)
_REQUEST = _tuple_of([get_type_hints(EngineRequest)[each] for each in _REQUEST_FIELDS])

_ANNOTATIONS: dict[str, Any] = {
    **{each.__name__: each for each in _PLAIN},
    # A call to a Meter goes by its method's name.
    **{
        method: _tuple_of([hint for name, hint in hints.items() if name != "return"])
        for method, hints in _METER_METHODS.items()
    },
    "EngineRequest": _REQUEST,
    "Submission": _tuple_of([Entry, _REQUEST]),
    "list": list[EngineOutput],  # a frame
}


def _encode_range(value: object) -> tuple[int, int, int]:
    if not isinstance(value, range):
        raise TypeError(f"a {type(value).__name__} cannot cross a link")
    return value.start, value.stop, value.step


_encode = msgpack.Encoder(enc_hook=_encode_range).encode


@cache
def _decoder(name: str) -> msgpack.Decoder[Any]:
    # Not strict, so that a whole float passes for an int, as a model's own defaults may have it.
    return msgpack.Decoder(
        _ANNOTATIONS[name], strict=False, dec_hook=lambda _, bounds: range(*bounds)
    )


def encode(value: Any) -> Encoded:
    """Encode a request or an answer. A tuple is a Meter's method and all of its arguments."""
    if isinstance(value, EngineRequest):
        return "EngineRequest", Raw(_encode(_request_values(value)))
    if isinstance(value, Submission):
        return "Submission", Raw(_encode((value.entry, _request_values(value.request))))
    if type(value) is tuple:
        return value[0], Raw(_encode(value[1:]))
    return type(value).__name__, Raw(_encode(value))


def decode(encoded: Encoded) -> Any:
    """Rebuild what `encode` was given. Raises if the fields do not fit the type."""
    name, raw = encoded
    value = _decoder(name).decode(raw)
    if name == "EngineRequest":
        return _request_of(value)
    if name == "Submission":
        return Submission(value[0], _request_of(value[1]))
    return (name, *value) if name in _METER_METHODS else value


def _request_of(values: tuple[Any, ...]) -> EngineRequest:
    return EngineRequest(**dict(zip(_REQUEST_FIELDS, values, strict=True)))
