"""Settings of the interpreter, for a process that must keep to a clock."""

import gc
import sys


def shorten_interpreter_pauses() -> None:
    # A full collection over torch's and Ray's objects would stall every stream.
    gc.collect()
    gc.freeze()
    gc.set_threshold(5000)  # most of a request's objects are gone by then
    sys.setswitchinterval(0.001)  # the longest that a look waits for another thread
