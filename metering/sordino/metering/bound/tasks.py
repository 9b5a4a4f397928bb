"""Tasks and objects that outlive whoever made them."""

import asyncio
from collections.abc import Coroutine
from contextvars import Context
from typing import Any, TypeVar

_T = TypeVar("_T")


def spawn(tasks: set[asyncio.Task[Any]], work: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
    """Start a task, and keep it in `tasks` until it ends: the loop has only a weak reference.

    It gets a context of its own, since Serve mixes up concurrent calls that share a request's.
    """
    task = asyncio.create_task(work, context=Context())
    tasks.add(task)
    task.add_done_callback(tasks.discard)
    return task


async def uninterrupted(work: Coroutine[Any, Any, _T]) -> _T:
    """Run `work` to its end, even if the caller is cancelled meanwhile.

    That cancellation is raised by the caller's next wait, or in place of an error of the work's.
    """
    task, cancellation = asyncio.create_task(work), None
    while not task.done():
        try:
            await asyncio.shield(task)
        except asyncio.CancelledError as error:
            cancellation = error
        except Exception:
            break
    if cancellation and (caller := asyncio.current_task()):
        if task.cancelled() or task.exception():
            raise cancellation
        caller.uncancel()
        caller.cancel()
    return task.result()


def keep_alive(weakly_held: object, for_s: float) -> None:
    """Have a timer hold an object, so that it is not forgotten before then."""
    asyncio.get_running_loop().call_later(for_s, id, weakly_held)
