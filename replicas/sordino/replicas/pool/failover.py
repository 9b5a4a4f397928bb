"""Resumes a request on another replica, from the tokens that have come so far."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import replace

from sordino.replicas.protocol.outputs import Outputs
from sordino.replicas.protocol.refusal import RequestRefusedError
from sordino.replicas.protocol.request import EngineRequest

# Few attempts without a new token, since it may be the request that kills its replicas.
_PAUSES_S = (0, 5)
_ALL_DECLINED_S = 0.25


async def resuming(generate: Callable[[EngineRequest], Outputs], request: EngineRequest) -> Outputs:
    """Yield a request's tokens, and call `generate` again whenever a replica fails or declines.

    A token's randomness depends on its position alone, so the text is an unbroken run's.
    """
    now = asyncio.get_running_loop().time
    started_s, attempt, pauses_s = now(), request, iter(_PAUSES_S)
    produced: list[int] = []
    while True:
        route, pause_s = request.route, 0.0
        try:
            async with aclosing(generate(attempt)) as outputs:
                async for output in outputs:
                    produced.append(output.token.id)
                    yield output
                    if output.token.finish_reason:
                        return
            if len(produced) > len(attempt.produced):
                raise ConnectionError("the stream ended before its last token")
            # It declined, as one of another rollout does. That uses up no attempt.
            if (route.replica or "") in route.failed:
                route.failed.remove(route.replica or "")
                pause_s = _ALL_DECLINED_S
                if route.current_promise:
                    request = replace(request, promise=route.current_promise())
            route.failed_here()
        except RequestRefusedError:
            route.disrupted = True  # so that its slips are not put down to overload
            raise
        except Exception:
            route.failed_here()
            if len(produced) > len(attempt.produced):
                pauses_s = iter(_PAUSES_S)
            if (pause_s := next(pauses_s, -1)) < 0:
                raise
        await asyncio.sleep(pause_s)
        attempt = replace(request, produced=tuple(produced))
        if deadlines := request.deadlines:
            due_s = started_s + deadlines.first_due_s + len(produced) * deadlines.schedule.gap_s()
            attempt = replace(attempt, deadlines=replace(deadlines, first_due_s=due_s - now()))
