"""Resumes a request on another replica, from the tokens that have come so far."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import replace

from sordino.replicas.protocol.outputs import Outputs
from sordino.replicas.protocol.request import EngineRequest

# Few attempts without a new token, since it may be the request that kills its replicas.
_PAUSES_S = (0, 5)


async def resuming(generate: Callable[[EngineRequest], Outputs], request: EngineRequest) -> Outputs:
    """A token's randomness depends on its position alone, so the text is an unbroken run's."""
    now = asyncio.get_running_loop().time
    started_s, attempt, pauses_s = now(), request, iter(_PAUSES_S)
    produced: list[int] = []
    while True:
        try:
            async with aclosing(generate(attempt)) as outputs:
                async for output in outputs:
                    produced.append(output.token.id)
                    yield output
                    if output.token.finish_reason:
                        return
            raise ConnectionError("the stream ended before its last token")
        except Exception:
            request.route.disrupted = True
            request.route.failed.append(request.route.replica or "")
            if len(produced) > len(attempt.produced):
                pauses_s = iter(_PAUSES_S)
            if (pause_s := next(pauses_s, None)) is None:
                raise
        await asyncio.sleep(pause_s)
        attempt = replace(request, produced=tuple(produced))
        if due := request.deadlines:
            next_due_s = due.first_due_s + len(produced) * due.token_s - (now() - started_s)
            attempt = replace(attempt, deadlines=replace(due, first_due_s=next_due_s))
