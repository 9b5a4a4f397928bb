"""Makes an error name each field as its route spells it, wherever the error was raised.

The request path knows a `Request`'s names alone. A route that has others lists them by dotted path,
as in {"max_tokens": "max_output_tokens", "messages.2": "input.5"}.
"""

import re
from collections.abc import Mapping

from sordino.app.protocol.errors import ApiError

WireNames = Mapping[str, str]

# The names that an error's sentence may mention. A bare "messages" or "tools" is also a plain word.
_MENTIONED = re.compile(
    r"\b(?:max_tokens|response_format|reasoning_effort|(?:messages|tools)\.\d+)\b"
)


def respell(error: ApiError, wire_names: WireNames) -> None:
    """Change the names in an error's field and message. Do it only once to each error."""
    start, sentence = "", error.message
    if error.field is not None:
        field, error.field = error.field, _spelled(error.field, wire_names)
        if sentence.startswith(f"{field}:"):
            start, sentence = error.field, sentence.removeprefix(field)
    error.message = start + _MENTIONED.sub(lambda found: _spelled(found[0], wire_names), sentence)


def _spelled(field: str, wire_names: WireNames) -> str:
    """Replace the longest start of a dotted path that has another name."""
    parts = field.split(".")
    for length in range(len(parts), 0, -1):
        if name := wire_names.get(".".join(parts[:length])):
            return ".".join([name, *parts[length:]])
    return field
