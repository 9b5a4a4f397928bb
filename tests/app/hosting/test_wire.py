"""What crosses a link. Values are drawn from the annotations, so a new field is tested too."""

import dataclasses
import inspect
import math
import types
import typing

import pytest
from msgspec import Raw, ValidationError, msgpack

from sordino.app.hosting.wire import decode, encode
from sordino.metering.client import Meter
from sordino.replicas.protocol.outputs import EngineOutput
from sordino.replicas.protocol.request import EngineRequest, Route

# Two of each, which are no field's default.
PLAIN = {
    int: (2**64 - 1, -(2**63)),
    float: (0.1 + 0.2, -math.inf),
    str: ("null", "東\0"),
    bytes: (b"\xff\0", b"text"),
    bool: (True, False),
    range: (range(5, 900), range(3, 4)),
    types.NoneType: (None, None),
}
METER_METHODS = dict(inspect.getmembers(Meter, inspect.iscoroutinefunction))


def example(annotation, which):
    """`which` is 0 or 1, and picks among values and among a union's types."""
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation is Route:
        return Route("a conversation", choose=min)
    if origin is typing.Literal:
        return parts[-which]
    if origin in (types.UnionType, typing.Union):
        return example(parts[-which], which)
    if origin is dict:
        return {example(parts[0], which): example(parts[1], which)}
    if origin is list or ... in parts:
        return origin(example(parts[0], each) for each in (0, 1))
    if origin is tuple:
        return tuple(example(each, which) for each in parts)
    if annotation in PLAIN:
        return PLAIN[annotation][which]
    hints = typing.get_type_hints(annotation)
    return annotation(**{name: example(hint, which) for name, hint in hints.items()})


def spelled_out(value):
    """With every type and field, which `==` and `repr` leave out."""
    if dataclasses.is_dataclass(value):
        names = [each.name for each in dataclasses.fields(value) if each.name != "route"]
        return type(value), {name: spelled_out(getattr(value, name)) for name in names}
    if isinstance(value, tuple | list):
        return type(value), [spelled_out(each) for each in value]
    return type(value), value


def assert_crosses(value):
    assert spelled_out(decode(encode(value))) == spelled_out(value)


@pytest.mark.parametrize("which", [0, 1])
def test_a_request_and_a_frame_arrive_with_every_field_and_type(which):
    assert_crosses(example(EngineRequest, which))
    assert_crosses(example(list[EngineOutput], which))


@pytest.mark.parametrize("which", [0, 1])
@pytest.mark.parametrize("method", METER_METHODS)
def test_each_call_to_a_meter_and_each_answer_arrives_whole(method, which):
    hints = typing.get_type_hints(METER_METHODS[method])
    assert_crosses(example(hints.pop("return"), which))
    assert_crosses((method, *(example(hint, which) for hint in hints.values())))


def test_a_requests_route_stays_with_the_ingress():
    assert decode(encode(example(EngineRequest, 0))).route.conversation == ""


def test_a_message_can_name_no_other_type_or_method():
    for name in ("Path", "grant", "__init__"):
        with pytest.raises(KeyError):
            decode((name, Raw(msgpack.encode([]))))
    with pytest.raises(ValidationError):
        decode(encode(("admit", "not a claim")))
