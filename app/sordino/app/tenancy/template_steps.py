"""Counts the work that a tenant's chat template does, and stops it at a limit.

A step is about a microsecond, or 32 characters. Steps are counted and not timed, so whether a
template passes its limit follows from the template and the request alone.
"""

import contextlib
import math
from collections.abc import ItemsView, Iterator, KeysView, ValuesView
from contextvars import ContextVar
from dataclasses import dataclass
from types import MethodType
from typing import Any

from jinja2.utils import Namespace

from sordino.app.protocol.errors import ApiError, invalid

CHARACTERS_A_STEP = 32
_COLLECTIONS = list, tuple, set, range, KeysView, ValuesView, ItemsView


@dataclass
class _Allowance:
    steps: float


_allowance: ContextVar[_Allowance] = ContextVar("allowance")


@contextlib.contextmanager
def allowing(steps: float) -> Iterator[None]:
    token = _allowance.set(_Allowance(steps))
    try:
        yield
    finally:
        _allowance.reset(token)


def spend(steps: int) -> bool:
    """Take steps from the allowance, or raise. It returns True so that a test can begin with it."""
    allowance = _allowance.get()
    allowance.steps -= steps
    if allowance.steps < 0:
        raise too_much_work()
    return True


def too_much_work() -> ApiError:
    return invalid("messages", "the adapter's chat template passes its limits on this chat")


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
    """Return what `spend_on` would spend."""
    with allowing(math.inf):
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
