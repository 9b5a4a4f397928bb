"""Makes `grpc.aio` free the operations of a call whose client has left.

grpcio 1.86 frees a batch of operations, with its message, metadata and status, on the line after
`await future` in `execute_batch`. A batch that fails or is cancelled never gets there. A handler
cannot avoid that: it hears of a departure late, and gRPC sends the last status itself.
See https://github.com/grpc/grpc/issues/43360.
"""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any

from grpc._cython import cygrpc

_Batch = Coroutine[asyncio.Future[None], None, None]


def free_every_batch() -> None:
    """Patch gRPC for all servers in this process. Its clients are left as they are."""
    if not isinstance(cygrpc.execute_batch, partial):
        cygrpc.execute_batch = partial(_execute, cygrpc.execute_batch)


def _execute(grpcs_own: Callable[..., _Batch], call: object, *args: object) -> Any:
    batch = grpcs_own(call, *args)
    return _to_its_end(batch) if isinstance(call, cygrpc.RPCState) else batch


async def _to_its_end(batch: _Batch) -> None:
    """Await a batch, and let it reach its clean-up whatever happens.

    The caller still sees a failure or a cancellation, but the batch sees neither.
    """
    ended = batch.send(None)
    ended.add_done_callback(partial(_resume, batch))
    await asyncio.shield(ended)


def _resume(batch: _Batch, ended: asyncio.Future[None]) -> None:
    """Run the rest of a batch whose operations have ended, which frees them."""
    ended.exception()  # else asyncio logs it, if its caller has gone
    with suppress(StopIteration):
        batch.throw(StopIteration)  # which makes its `await` return, whatever the future holds
