"""An upstream server, as a backend."""

import time
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from sordino.replicas.backends.base import Capabilities
from sordino.replicas.backends.upstream.checks import Checks
from sordino.replicas.backends.upstream.load import ObservedLoad
from sordino.replicas.backends.upstream.retokenise import Chunks, Retokeniser
from sordino.replicas.backends.upstream.server import Server, UpstreamError, text_of
from sordino.replicas.model.text import Vocabulary
from sordino.replicas.protocol.deadlines import LevelChange, Load
from sordino.replicas.protocol.outputs import EngineOutput, Outputs
from sordino.replicas.protocol.request import EngineRequest
from sordino.replicas.scheduler.costs import StepCosts
from sordino.replicas.scheduler.scheduler import EngineStats

LACKING: dict[str, Any] = dict.fromkeys(("grammars", "logprobs", "reproducible", "managed"), False)


class UpstreamBackend:
    def __init__(
        self, server: Server, vocabulary: Vocabulary, end_id: int, context_tokens: int
    ) -> None:
        self.hardware = f"{server.address.url} {server.address.model}"
        self._server, self._retokeniser, self._running = server, Retokeniser(vocabulary, end_id), 0
        self._observed = ObservedLoad()
        # Whole characters only: some servers refuse to go on from a broken one.
        whole = [t for t in vocabulary.ordinary_ids() if vocabulary.token_bytes(t).isascii()]
        self.checks = Checks(server, whole, context_tokens)

    async def generate(self, request: EngineRequest) -> Outputs:
        as_grammar = replace(request.sampling, grammar=request.sampling.json_schema)
        if request.produced and as_grammar.needs_logits_processor:
            raise UpstreamError("it cannot take up a schema or a penalty in mid-answer")
        self._running += 1
        stream = self._observed.open(request, time.monotonic())
        try:
            async with aclosing(self._chunks(request)) as chunks:
                async for token in self._retokeniser.tokens(request, chunks):
                    if stream:
                        self._observed.note_token(stream, time.monotonic())
                    yield EngineOutput(token)
        finally:
            self._running -= 1
            if stream:
                self._observed.close(stream)

    async def capabilities(self) -> Capabilities:
        cache, schemas = await self.checks.cache(), await self.checks.follows_schemas()
        return Capabilities(await self.checks.is_invariant(), cache, schemas, **LACKING)

    async def measure(self, concurrency: int, context_tokens: int) -> StepCosts:
        return await self.checks.costs(concurrency, context_tokens)

    async def purge(self, owner: str) -> int:
        """The protocol has no way to. The owner's salt is never sent again."""
        return 0

    def stats(self) -> EngineStats:
        return EngineStats(self._running, *[0] * 7)

    def load(self) -> Load:
        return self._observed.load(time.monotonic())

    def follow(self, change: LevelChange | None) -> None:
        self._observed.follow(change)

    def check_health(self) -> None:
        """A new replica would not mend its server, so requests fail over and this one stays."""

    async def _chunks(self, request: EngineRequest) -> Chunks:
        left = request.sampling.max_tokens - len(request.produced)
        sampling = replace(request.sampling, max_tokens=left)
        events = self._server.events(request.prompt + request.produced, sampling, request.scope)
        async with aclosing(events):
            async for event in events:
                reason = event["choices"][0].get("finish_reason") if event["choices"] else None
                if reason not in (None, "stop", "length"):
                    raise UpstreamError("it gave up on the answer")
                yield text_of(event), reason
        raise UpstreamError("it ended the stream before the answer")
