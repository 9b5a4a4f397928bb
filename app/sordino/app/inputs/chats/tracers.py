"""Numbers that are put into a template's input, to see where in the prompt each piece comes out."""

import secrets
from collections import defaultdict

_SECRET_DIGITS, _COUNT_DIGITS = 15, 7


class Tracers:
    """Makes the tracers of one render. They never reach a prompt.

    They are digits, which no quoting, trimming or change of case alters. They begin with a
    random number, so no text of a caller's is taken for one.
    """

    def __init__(self) -> None:
        least = 10 ** (_SECRET_DIGITS - 1)
        self._secret = str(least + secrets.randbelow(9 * least))
        self._count = 0

    def new(self) -> str:
        self._count += 1
        return f"{self._secret}{self._count:0{_COUNT_DIGITS}}"

    def places_in(self, rendered: str) -> dict[str, list[int]]:
        """Return the offsets at which each tracer stands. One that was lost has none."""
        places = defaultdict(list)
        at = rendered.find(self._secret)
        while at >= 0:
            end = at + _SECRET_DIGITS + _COUNT_DIGITS
            places[rendered[at:end]].append(at)
            at = rendered.find(self._secret, end)
        return places
