"""Calls a function on what a tenant wrote in a process of its own, with limited time and memory.

In a thread, a regular expression or a large parse would keep the GIL, and could not be stopped.
"""

import contextlib
import json
import pickle
import resource
import subprocess
import sys
from collections.abc import Callable
from typing import Any

_MOST_BYTES = 2**31
_WAIT_S_PER_CPU_S = 30  # the machine may be busy
_CHILD = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import answer; answer()"


class ConfinedError(Exception):
    """The function raised, or passed its limits."""


def call_confined(function: Callable[..., Any], *arguments: object, most_cpu_s: int) -> Any:
    """Call `function` in a child process, and return its result, which crosses as JSON.

    The function's module should be quick to import.
    """
    try:
        child = subprocess.run(
            [sys.executable, "-c", _CHILD, *sys.path],
            input=pickle.dumps((function, arguments, most_cpu_s)),
            capture_output=True,
            check=True,
            timeout=most_cpu_s * _WAIT_S_PER_CPU_S,
        )
    except subprocess.SubprocessError:
        raise ConfinedError from None
    return json.loads(child.stdout)


def answer() -> None:
    """Make the call, in the child."""
    function, arguments, most_cpu_s = pickle.load(sys.stdin.buffer)
    for kind, most in ((resource.RLIMIT_CPU, most_cpu_s), (resource.RLIMIT_DATA, _MOST_BYTES)):
        with contextlib.suppress(ValueError):  # a lower limit is in force
            resource.setrlimit(kind, (most, most))
    json.dump(function(*arguments), sys.stdout)
