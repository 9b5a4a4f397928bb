"""Reads a caller's JSON. Parsing keeps the GIL, so what would take long is refused before it."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate
from typing import Any

from pydantic_core import from_json

from sordino.app.protocol import limits
from sordino.app.protocol.errors import invalid, too_many_values

_SLICE_BYTES = 16 * 1024
_ALL_BUT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)


def read_json(text: bytes, field: str, most_values: int = limits.VALUES) -> Any:
    """Check the limits, then parse. Half of a surrogate pair becomes U+FFFD."""
    check_json_limits(text, field, most_values)
    try:
        return from_json(text, cache_strings=False)  # all tenants would share that cache
    except ValueError as error:
        # JavaScript cuts strings in mid-character. Python's own parser takes the halves.
        with suppress(ValueError):
            if re.search("hex escape|surrogate", str(error)):
                halves = json.dumps(json.loads(text), ensure_ascii=False).encode(
                    "utf-16", "surrogatepass"
                )
                return from_json(halves.decode("utf-16", "replace"), cache_strings=False)
        raise invalid(field, f"is not valid JSON: {error}") from None


def check_json_limits(text: bytes, field: str, most_values: int = limits.VALUES) -> None:
    """Refuse JSON with too many values, too much nesting or too long a number."""
    values = depth = 0
    for syntax in _outside_strings(text):
        brackets = syntax.translate(None, _ALL_BUT_BRACKETS)
        if (values := values + syntax.count(b",") + len(brackets) // 2) > most_values:
            raise too_many_values(field, most_values)
        depths = list(accumulate((1 if each in b"[{" else -1 for each in brackets), initial=depth))
        depth = depths[-1]
        if max(depths) > limits.JSON_DEPTH:
            raise invalid(field, f"is nested more than {limits.JSON_DEPTH} deep")
        if b"0" * (limits.NUMBER_DIGITS + 1) in syntax.translate(_DIGITS_AS_ZEROS):
            raise invalid(field, f"has a number of more than {limits.NUMBER_DIGITS} digits")


def count_values(text: bytes) -> int:
    """Estimate the number of values in JSON from its commas and opening brackets."""
    return sum(each.count(mark) for each in _outside_strings(text) for mark in (b",", b"[", b"{"))


def _outside_strings(text: bytes) -> Iterator[bytes]:
    """Yield the parts of the JSON that are outside its strings.

    It works in slices, so that the event loop's thread can run between them.
    """
    escape, in_string = b"", 0
    for start in range(0, len(text), _SLICE_BYTES):
        piece = escape + text[start : start + _SLICE_BYTES]
        piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if piece.endswith(b"\\") else b""
        parts = piece.split(b'"')
        yield b"".join(parts[in_string::2])
        in_string = (in_string + len(parts) - 1) % 2
