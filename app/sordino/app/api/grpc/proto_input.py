"""Reads a caller's protobuf. Parsing keeps the GIL, so what would take long is refused first."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message

from sordino.app.protocol import limits
from sordino.app.protocol.errors import invalid, too_many_values

_M = TypeVar("_M", bound=Message)

_VARINT, _SIZED = 0, 2  # wire types
_FIXED_BYTES = {1: 8, 5: 4}
_TOKEN_ID_BYTES = 3


def read_proto(kind: type[_M], data: bytes, most_values: int = limits.VALUES) -> _M:
    with suppress(DecodeError, IndexError):
        values = 0
        for count in _values(kind.DESCRIPTOR, data, 0, len(data)):
            if (values := values + count) > most_values:
                raise too_many_values("request", most_values)
        return kind.FromString(data)
    raise invalid("request", f"is not a {kind.DESCRIPTOR.name}, or has text that is not UTF-8")


def _values(descriptor: Any, data: bytes, at: int, end: int) -> Iterator[int]:
    """How many each field holds. Two bytes on the wire can become a hundred in memory."""
    while at < end:
        tag, at = _varint(data, at)
        size, start = _varint(data, at) if tag & 7 in (_VARINT, _SIZED) else (0, at)
        at = start + (size if tag & 7 == _SIZED else _FIXED_BYTES.get(tag & 7, 0))
        field = descriptor.fields_by_number.get(tag % 2**32 >> 3) if tag & 7 == _SIZED else None
        yield 1 + size // _TOKEN_ID_BYTES if field and field.is_packed else 1
        if field and field.message_type:
            yield from _values(field.message_type, data, start, at)


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for n in range(10):
        value |= (data[at + n] & 127) << 7 * n
        if data[at + n] < 128:
            return value, at + n + 1
    raise DecodeError
