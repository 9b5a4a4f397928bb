"""Resumes a job on another replica, from the tokens that have come so far."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace

from sordino.replicas.job import Job, Token

# Few attempts without a new token, since it may be the job that kills its replicas.
_PAUSES_S = (0, 5)


async def resuming(
    generate: Callable[[Job], AsyncGenerator[Token, None]], job: Job
) -> AsyncGenerator[Token, None]:
    """A token's randomness depends on its position alone, so the text is an unbroken run's."""
    now = asyncio.get_running_loop().time
    started_s, attempt, pauses_s = now(), job, iter(_PAUSES_S)
    produced: list[int] = []
    while True:
        try:
            async with aclosing(generate(attempt)) as tokens:
                async for token in tokens:
                    produced.append(token.id)
                    yield token
                    if token.finish_reason:
                        return
            raise ConnectionError("the stream ended before its last token")
        except Exception:
            job.route.disrupted = True
            job.route.failed.append(job.route.replica or "")
            if len(produced) > len(attempt.produced):
                pauses_s = iter(_PAUSES_S)
            if (pause_s := next(pauses_s, None)) is None:
                raise
        await asyncio.sleep(pause_s)
        attempt = replace(job, produced=tuple(produced))
        if due := job.deadlines:
            next_due_s = due.first_due_s + len(produced) * due.token_s - (now() - started_s)
            attempt = replace(attempt, deadlines=replace(due, first_due_s=next_due_s))
