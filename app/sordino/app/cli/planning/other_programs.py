"""Notices when other programs take the CPU from a measurement."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from sordino.app.launch.console import warn

_HARMLESS_CORES = 0.25


@contextmanager
def warning_of_other_programs() -> Iterator[None]:
    """Warn after the block if processes that this one did not start were busy during it."""
    started_s, before_s = time.monotonic(), _others_cpu_s()
    yield
    cores = (_others_cpu_s() - before_s) / (time.monotonic() - started_s)
    if cores > _HARMLESS_CORES:
        warn(
            f"other programs used {cores:.1f} cores meanwhile, so these costs may be far too high. "
            "Measure again when the machine is idle."
        )


def _others_cpu_s() -> float:
    """Return the machine's CPU time so far, less that of this process and its descendants."""
    machine, own = psutil.cpu_times(), psutil.Process()
    seconds: float = machine.user + machine.nice + machine.system
    for process in (own, *own.children(recursive=True)):
        with suppress(psutil.Error):
            used = process.cpu_times()
            seconds -= used.user + used.system + used.children_user + used.children_system
    return seconds
