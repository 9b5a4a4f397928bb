"""The filters, calls and operators that a tenant's chat template may use, and what each costs.

Each pays for its operands before it runs. One whose result can be far larger than those pays for
that too. Whatever is not listed here is refused.
"""

import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from typing import Any

from jinja2.exceptions import SecurityError
from jinja2.runtime import LoopContext, Macro

from sordino.app.tenancy.template_steps import CHARACTERS_A_STEP, spend, spend_on

Function = Callable[..., Any]

# These take the same time whatever they are given.
FREE_FILTERS = {"count", "d", "default", "first", "last", "length"}
FREE_TESTS = {
    *("boolean", "callable", "defined", "false", "float", "integer", "iterable", "mapping"),
    *("none", "number", "sameas", "sequence", "string", "true", "undefined"),
}
# These take a step for each item, and so for each character of a string.
_ITEM_FILTERS = {
    *("dictsort", "items", "join", "list", "map", "max", "min", "reject", "rejectattr"),
    *("select", "selectattr", "sort", "title", "unique"),
}
FILTERS = _ITEM_FILTERS | {
    *("abs", "capitalize", "e", "escape", "float", "format", "indent", "int", "lower"),
    *("replace", "reverse", "safe", "string", "tojson", "trim", "upper"),
}
METHODS = {
    *("capitalize", "copy", "count", "endswith", "find", "format", "get", "index", "isalnum"),
    *("isalpha", "isdigit", "isspace", "items", "join", "keys", "lower", "lstrip", "partition"),
    *("removeprefix", "removesuffix", "replace", "rfind", "rpartition", "rsplit", "rstrip"),
    *("split", "splitlines", "startswith", "strip", "title", "upper", "values"),
}
# The last is what {% generation %} calls.
_FUNCTIONS = {"raise_exception", "safe_range", "strftime_now", "TemplateNamespace", "TemplateDict"}
_FUNCTIONS |= {"changed", "cycle", "_generation_support"}
_MOST_NUMBER = 2**31
# The largest number, or the longest text, that each of these may be given as an option.
_MOST_OPTIONS = {"tojson": 16, "indent": 16, "strftime_now": 64}
_MOST_DIGITS = 100
_PLAIN_PERCENTS = re.compile(r"[^%]*(%[sd%][^%]*)*")


def metered_filter(name: str, function: Function) -> Function:
    # Jinja gives some filters its own state first.
    start = 1 if hasattr(function, "jinja_pass_arg") else 0

    @functools.wraps(function)
    def metered(*given: Any, **named: Any) -> Any:
        subject, *options = map(_listed, given[start:])
        _spend_before(name, subject, [*options, *named.values()])
        if name in _ITEM_FILTERS and isinstance(subject, Sized):
            spend(len(subject))
        if name == "join":
            _spend_on_copies(len(subject), [*options, *named.values()])
        elif name == "format":
            _check_percents(subject)
        return _paid(function(*given[:start], subject, *options, **named))

    return metered


def metered_test(function: Function) -> Function:
    @functools.wraps(function)
    def metered(*given: Any, **named: Any) -> Any:
        spend_on([*given, *named.values()])
        if function.__name__ in ("test_odd", "test_even", "test_divisibleby"):
            _check_numbers([*given, *named.values()])  # on a string, their % would format it
        return function(*given, **named)

    return metered


def metered_call(
    call: Function, callee: Any, given: Sequence[Any], named: Mapping[str, Any]
) -> Any:
    """Make a template's call through `call`, which is the sandbox's own way."""
    if isinstance(callee, Macro | LoopContext):  # its body pays
        spend(2 + len(given) + len(named))
        return call(callee, *given, **named)
    name = getattr(callee, "__name__", type(callee).__name__)
    subject = getattr(getattr(callee, "__wrapped__", callee), "__self__", None)
    given = list(map(_listed, given))
    # Jinja adds the variables of a loop or a block under names of its own.
    options = [*given, *(each for key, each in named.items() if not key.startswith("_"))]
    if isinstance(subject, dict) and name in METHODS:
        spend_on(options[:1])
        spend(len(subject) if name == "copy" else 0)
        return call(callee, *given, **named)
    if isinstance(subject, str | list | tuple):
        _check_method(name, subject, options)
    elif name not in _FUNCTIONS:
        raise SecurityError(f"an adapter's template may not call {name}")
    elif name == "safe_range":
        _check_numbers(options)
    _spend_before(name, subject, options)
    result = call(callee, *given, **named)
    return result if name == "safe_range" else _paid(result)


def spend_on_operator(operator: str, left: Any, right: Any) -> None:
    """Pay for an arithmetic operator, before it runs."""
    if operator == "**":
        raise SecurityError("an adapter's template may not use **")
    if operator == "+" and isinstance(left, Sized) and isinstance(right, Sized):
        spend(_copy_steps(left) + _copy_steps(right))
    elif operator == "*" and isinstance(left, Sized) and isinstance(right, int):
        spend(_copy_steps(left, times=right))
    elif operator == "*" and isinstance(left, int) and isinstance(right, Sized):
        spend(_copy_steps(right, times=left))
    elif operator == "%" and isinstance(left, str):
        _check_percents(left)
        spend(len(left) + spend_on(right))
    else:
        _check_numbers([left, right])


def copied(value: Any) -> Any:
    """Pay for a slice, and return it."""
    spend(_copy_steps(value))
    return value


def weighed(value: Any) -> Any:
    """Pay for a value that is about to be printed, compared or hashed, and return it."""
    spend_on(value)
    return value


def _spend_before(name: str, subject: Any, options: Sequence[Any]) -> None:
    subject_steps, options_steps = spend_on(subject), sum(map(spend_on, options))
    spend(subject_steps * (options_steps - len(options)))  # as a search for long text may take
    if name == "replace":
        _spend_on_replacing(str(subject), options)
    elif name == "int":
        _check_small([str(subject)], _MOST_DIGITS)
    elif name in _MOST_OPTIONS:
        _check_small(options, _MOST_OPTIONS[name])
        if name == "indent":
            spend(2 * len(str(subject).splitlines()))


def _spend_on_replacing(text: str, options: Sequence[Any]) -> None:
    """Count the work of a `replace`. Options may come by name, so either may be the old text."""
    most_places = max(text.count(str(each)) for each in options)
    _spend_on_copies(most_places, options)


def _spend_on_copies(count: int, values: Sequence[Any]) -> None:
    spend(sum(_copy_steps(str(each), times=count) for each in values))


def _check_method(name: str, subject: Any, options: Sequence[Any]) -> None:
    if name not in METHODS:
        raise SecurityError(f"an adapter's template may not call {name}")
    if name == "format" and "{" in subject.replace("{}", ""):
        raise SecurityError("an adapter's template may format with {} alone")
    if name == "join":
        _spend_on_copies(sum(map(len, options)), [subject])
    if name in ("format", "join"):
        spend(len(subject) + sum(len(each) for each in options if isinstance(each, Sized)))


def _check_percents(form: Any) -> None:
    spend(len(str(form)))
    if not _PLAIN_PERCENTS.fullmatch(str(form)):
        raise SecurityError("an adapter's template may format with %s and %d alone")


def _check_numbers(values: Sequence[Any]) -> None:
    if not all(isinstance(each, int | float) and abs(each) < _MOST_NUMBER for each in values):
        raise SecurityError("an adapter's template may reckon with small numbers alone")


def _check_small(options: Sequence[Any], most: int) -> None:
    for each in options:
        if (each if isinstance(each, int) else len(str(each))) > most:
            raise SecurityError("an adapter's template gives too long an indent, format or number")


def _copy_steps(value: Any, times: int = 1) -> int:
    items_a_step = CHARACTERS_A_STEP if isinstance(value, str) else 4
    return 1 + len(value) * max(times, 0) // items_a_step


def _listed(value: Any) -> Any:
    """Turn what a filter yields into a list, whose size can be known."""
    return list(value) if isinstance(value, Iterator) else value


def _paid(result: Any) -> Any:
    if isinstance(result, Iterator):
        return iter(weighed(list(result)))
    return weighed(result)
