"""Counts the work that a chat template does, and stops it at a limit.

A step is up to a microsecond, or 32 characters. Steps are counted and not timed, so whether a
template passes its limit follows from the template and the request alone.
"""

import contextlib
import math
import sys
from collections.abc import ItemsView, Iterator, KeysView, ValuesView
from contextvars import ContextVar
from dataclasses import dataclass
from types import MethodType
from typing import Any

from jinja2.utils import Namespace

CHARACTERS_A_STEP = 32
MOST_STEPS = 4_000_000  # for all the renders of one request
_COLLECTIONS = list, tuple, set, range, KeysView, ValuesView, ItemsView


class TooMuchWorkError(Exception):
    """The template has passed a limit on its work, or on the length of what it writes."""


@dataclass
class Allowance:
    steps: float  # that are left. Below zero once the limit is passed


_allowance: ContextVar[Allowance] = ContextVar("allowance")


@contextlib.contextmanager
def allowing(steps: float) -> Iterator[Allowance]:
    """Limit the steps within the block. They count against any allowance around it too."""
    outer = _allowance.get(Allowance(math.inf))
    given = min(steps, outer.steps)
    token = _allowance.set(own := Allowance(given))
    try:
        yield own
    finally:
        _allowance.reset(token)
        outer.steps -= given - own.steps


def spend(steps: int) -> bool:
    """Take steps from the allowance, or raise. It returns True so that a test can begin with it."""
    allowance = _allowance.get()
    allowance.steps -= steps
    if allowance.steps < 0:
        raise TooMuchWorkError
    return True


def spend_on(value: Any, depth: int = 0) -> int:
    """Spend the steps that printing or comparing all of a value would take, and return them."""
    if isinstance(value, str):
        spend(steps := 1 + len(value) // CHARACTERS_A_STEP)
        return steps
    steps = 1 + depth // 4  # deep values are printed with a long indent
    if isinstance(value, int):
        steps += value.bit_length() // CHARACTERS_A_STEP
    spend(steps)
    for part in _parts(value):
        steps += spend_on(part, depth + 1)
    return steps


def steps_of(value: Any) -> int:
    """Return the steps that printing a value would take, outside a template."""
    with allowing(sys.maxsize):
        return spend_on(value)


def _parts(value: Any) -> Any:
    if value is None or isinstance(value, int):
        return ()
    if isinstance(value, dict):
        return *value, *value.values()
    if isinstance(value, _COLLECTIONS):
        return value
    if isinstance(value, Namespace):
        return (object.__getattribute__(value, "__dict__"),)
    if isinstance(value, MethodType):  # which prints its object
        return (value.__self__,)
    return ()
