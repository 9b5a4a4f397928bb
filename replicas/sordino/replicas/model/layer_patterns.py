"""Matches layers' names against an adapter's regular expressions, with `re` as PEFT does."""

import re
from collections.abc import Sequence

from sordino.replicas.model.confined import ConfinedError, call_confined

_MOST_CPU_S = 2
_PLAIN_NAME = re.compile(r"\^?(\w|\\?\.)+")  # it repeats nothing, so it cannot take long


class PatternError(Exception):
    """A pattern is invalid or too slow. The message goes after the setting's name."""


def first_matches(patterns: Sequence[str], names: Sequence[str], form: str) -> list[int | None]:
    """Return the index of the first pattern that each name matches.

    `form` is a regular expression with `{}` where a pattern goes.
    """
    expressions = [form.format(each) for each in patterns]
    if all(map(_PLAIN_NAME.fullmatch, patterns)):
        return _first_matches(expressions, names)
    try:
        found: list[int | None] = call_confined(
            _first_matches, expressions, names, most_cpu_s=_MOST_CPU_S
        )
    except ConfinedError:
        raise PatternError(
            f"holds a regular expression that is not valid, or takes more than {_MOST_CPU_S} s"
        ) from None
    return found


def _first_matches(expressions: Sequence[str], names: Sequence[str]) -> list[int | None]:
    compiled = list(enumerate(map(re.compile, expressions)))
    return [next((n for n, each in compiled if each.match(name)), None) for name in names]
