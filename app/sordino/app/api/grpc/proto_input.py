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
    """Parse a message of type `kind`, unless it holds more than `most_values` values."""
    with suppress(DecodeError, IndexError):
        values = 0
        for count in _values(kind.DESCRIPTOR, data, 0, len(data)):
            if (values := values + count) > most_values:
                raise too_many_values("request", most_values)
        return kind.FromString(data)
    raise invalid("request", f"is not a {kind.DESCRIPTOR.name}, or has text that is not UTF-8")


def _values(descriptor: Any, data: bytes, at: int, end: int) -> Iterator[int]:
    """Yield the number of values in each field, at any depth, without parsing the message.

    Values are counted because two bytes on the wire can become a hundred in memory.
    """
    while at < end:
        tag, at = _varint(data, at)
        wire_type = tag & 7
        size, start = _varint(data, at) if wire_type in (_VARINT, _SIZED) else (0, at)
        if wire_type == _SIZED:
            at = start + size
            field = descriptor.fields_by_number.get(tag % 2**32 >> 3)
        else:
            at = start + _FIXED_BYTES.get(wire_type, 0)
            field = None
        yield 1 + size // _TOKEN_ID_BYTES if field and field.is_packed else 1
        if field and field.message_type:
            yield from _values(field.message_type, data, start, at)


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """Read the varint at offset `at`. Return its value and the offset after it."""
    value = 0
    for n in range(10):
        value |= (data[at + n] & 127) << 7 * n
        if data[at + n] < 128:
            return value, at + n + 1
    raise DecodeError
