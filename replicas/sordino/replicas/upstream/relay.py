"""An upstream server, behind the interface of an engine."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from sordino.replicas.costs import StepCosts
from sordino.replicas.job import FinishReason, Job, Token
from sordino.replicas.scheduler import EngineStats
from sordino.replicas.text import Vocabulary
from sordino.replicas.upstream.checks import Checks
from sordino.replicas.upstream.recut import Cutter
from sordino.replicas.upstream.server import Server, UpstreamError, text_of


class Relay:
    def __init__(
        self, server: Server, vocabulary: Vocabulary, end_id: int, context_tokens: int
    ) -> None:
        self.hardware = f"{server.address.url} {server.address.model}"
        self._server, self._cutter, self._running = server, Cutter(vocabulary, end_id), 0
        # Whole characters only: some servers refuse to go on from a broken one.
        whole = [
            token for token in vocabulary.ordinary_ids() if vocabulary.token_bytes(token).isascii()
        ]
        self.checks = Checks(server, whole, context_tokens)

    async def generate(self, job: Job) -> AsyncGenerator[Token, None]:
        if job.produced and replace(job.sampling, grammar=job.sampling.json_schema).is_steered:
            raise UpstreamError("it cannot take up a schema or a penalty in mid-answer")
        self._running += 1
        try:
            async with aclosing(self._chunks(job)) as chunks:
                async for token in self._cutter.tokens(job, chunks):
                    yield token
        finally:
            self._running -= 1

    async def check_invariance(self) -> bool:
        return await self.checks.is_invariant()

    async def measure(self, concurrency: int, context_tokens: int) -> StepCosts:
        return await self.checks.costs(concurrency, context_tokens)

    async def purge(self, owner: str) -> int:
        """The protocol has no way to. The owner's salt is never sent again."""
        return 0

    def stats(self) -> EngineStats:
        return EngineStats(self._running, *[0] * 7)

    def check_health(self) -> None:
        """A new relay would not mend its server, so jobs fail over and this one stays."""

    async def _chunks(self, job: Job) -> AsyncGenerator[tuple[str, FinishReason | None], None]:
        sampling = replace(job.sampling, max_tokens=job.sampling.max_tokens - len(job.produced))
        events = self._server.events(job.prompt + job.produced, sampling, job.scope)
        async with aclosing(events):
            async for event in events:
                reason = event["choices"][0].get("finish_reason") if event["choices"] else None
                if reason not in (None, "stop", "length"):
                    raise UpstreamError("it gave up on the answer")
                yield text_of(event), reason
        raise UpstreamError("it ended the stream before the answer")
