"""Threads that run one kernel together, taking its tasks as they come free.

A kernel is a series of stages, and a stage's tasks start once the stage before is done. No thread
is waited for unless it holds a task, so one that the system keeps off a core delays nobody.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types

from sordino.replicas.executor.cpu import simd
from sordino.replicas.executor.cpu.simd import Array, Kernel, Pointer

Member = tuple[Array, int]  # the pool's board, and which thread this is

_LINE = 16  # counters lie this far apart, so that no two share a cache line
_TAKEN, _DONE, _MEMBERS = 0, _LINE, 2 * _LINE
_TICKET, _STAGE_START, _STATE = range(3)  # each member's own
_NEW, _WORKING, _EARLY = range(3)  # early: its ticket is for a later stage
_SPINS = 100_000  # about a tenth of a millisecond
_NAP_US = 50


class ThreadPool:
    def __init__(self, size: int) -> None:
        self.size = size
        # Started on first use, so they inherit the priority of the thread that runs the engine.
        self._others = ThreadPoolExecutor(max(1, size - 1), "engine")

    def run(self, kernel: Kernel, *args: object) -> None:
        """Call `kernel(member, *args)` on every thread. It must end with `finish(member)`."""
        board = np.zeros(_MEMBERS + self.size * _LINE, np.int64)
        for index in range(1, self.size):
            self._others.submit(kernel, (board, index), *args)
        kernel((board, 0), *args)


@simd.helper
def claim(member: Member, tasks: int) -> bool:
    """End this thread's task and take another.

    Return False if the stage has none left. `tasks` is the number of tasks in the stage.
    """
    board, own = member[0], _own(member)
    if own[_STATE] == _WORKING:
        _increment(simd.advance(simd.address(board), _DONE))
    if own[_STATE] != _EARLY:
        own[_TICKET] = _increment(simd.advance(simd.address(board), _TAKEN))
    if claimed(member) >= tasks:
        own[_STAGE_START] += tasks
        own[_STATE] = _EARLY
        return False
    _wait_until_done(board, own[_STAGE_START])
    own[_STATE] = _WORKING
    return True


@simd.inlined
def claimed(member: Member) -> int:
    """Return the number of this thread's task within its stage."""
    own = _own(member)
    task: int = own[_TICKET] - own[_STAGE_START]
    return task


@simd.inlined
def _own(member: Member) -> Pointer:
    return simd.advance(simd.address(member[0]), _MEMBERS + member[1] * _LINE)


@simd.inlined
def finish(member: Member) -> None:
    """Make the calling thread, which is member 0, wait until every task is done."""
    board, index = member
    if index == 0:
        _wait_until_done(board, board[_MEMBERS + _STAGE_START])


@simd.inlined
def _wait_until_done(board: Array, tasks: int) -> None:
    spins = 0
    while _read(simd.advance(simd.address(board), _DONE)) < tasks:
        spins += 1
        # Whoever holds the task has lost its core. Sleeping lets it have this one.
        if spins > _SPINS:
            _sleep(_NAP_US)


@simd.primitive
def _increment(_: Any, counter: Any) -> Any:
    def emit(_c: Any, builder: Any, _s: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", args[0], ir.IntType(64)(1), "acq_rel")

    return types.int64(counter), emit


@simd.primitive
def _read(_: Any, counter: Any) -> Any:
    return types.int64(counter), lambda _c, b, _s, args: b.load_atomic(args[0], "acquire", 8)


@simd.primitive
def _sleep(_: Any, microseconds: Any) -> Any:
    return types.int32(types.int32), lambda _c, b, _s, a: simd.call(b, "usleep", a[0].type, a[0])
