"""A server that speaks OpenAI's embeddings route, as a backend."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path

from sordino.replicas.backends.base import Capabilities
from sordino.replicas.backends.embedding_steps import Outcome, SteppedEmbedding
from sordino.replicas.backends.upstream import embedding_checks as checks
from sordino.replicas.backends.upstream.embedding_server import EmbeddingServer
from sordino.replicas.backends.upstream.server import Address, RefusedError, UpstreamError
from sordino.replicas.backends.upstream.watch import Watch
from sordino.replicas.model.embedder import Embedder
from sordino.replicas.model.text import Vocabulary
from sordino.replicas.protocol.outputs import Outputs
from sordino.replicas.protocol.pooling import Pooling
from sordino.replicas.protocol.refusal import RequestRefusedError
from sordino.replicas.protocol.request import EngineRequest
from sordino.replicas.scheduler.embedding_queue import Part

_log = logging.getLogger(__name__)


class UpstreamEmbedding(SteppedEmbedding):
    """Sends the server one step at a time, with a call of its own for each request's part.

    Each call has a new cache salt. In one call, two tenants' inputs could hit each other's blocks.
    """

    def __init__(self, address: Address, folder: str, model: Embedder, step_tokens: int) -> None:
        super().__init__(step_tokens)
        self.hardware = f"{address.url} {address.model}, embeddings"
        self._vocabulary = Vocabulary(Path(folder, "tokenizer.json"))
        self._vocabulary.tokenizer.no_truncation()
        self._server = EmbeddingServer(replace(address, prefix_cache=False), model)
        self._calls = checks.SyntheticInputs(self._server, self._vocabulary)
        self._watch = Watch(self._calls, self, address.stall_s)
        self._watching: asyncio.Task[None] | None = None
        self._own = Capabilities(
            invariant=False, prefix_cache="off", logprobs=False, reproducible=False, managed=False
        )

    @property
    def most_silence_s(self) -> float:
        """The longest that a healthy server may now go without making a vector."""
        return self._step_expected_s

    async def generate(self, request: EngineRequest) -> Outputs:
        if self.fault():
            if self._own.managed or request.deadlines:
                return
            raise UpstreamError(self.fault())  # nobody here will mend it, so waiting is no use
        async with aclosing(super().generate(request)) as outputs:
            async for output in outputs:
                yield output

    async def capabilities(self) -> Capabilities:
        await checks.check_model(self._calls, self._vocabulary)
        await checks.check_cache(self._calls)
        fingerprint = await self._fingerprint()
        await self._estimate_costs()
        self._own = self._vouched(replace(self._own, invariant=bool(fingerprint)), fingerprint)
        return self._own

    def join(self, promised: Capabilities) -> None:
        self._watching = asyncio.create_task(self._keep_watch())

    def fault(self) -> str:
        return self._watch.fault and f"{self._server.address.url} is down: {self._watch.fault}"

    def check_health(self) -> None:
        """Pass always, since a new replica would not mend its server."""

    async def stop(self) -> None:
        await super().stop()
        if self._watching:
            self._watching.cancel()
            await asyncio.wait([self._watching])
        await self._server.close()

    def _vouched(self, found: Capabilities, fingerprint: str) -> Capabilities:
        """Promise no more than was found, since the server's owner may change it at any time."""
        return found

    async def _keep_watch(self) -> None:
        while True:
            await self._watch.look()

    async def _fingerprint(self) -> str:
        return await super()._fingerprint() if await checks.ignores_other_calls(self._calls) else ""

    @property
    def _input_tokens(self) -> int:
        return self._server.embedder.input_tokens

    def _random_input(self, length: int, seed: int | None = None) -> list[int]:
        return self._calls.input(length, seed)

    async def _embed_synthetic(self, inputs: Sequence[list[int]]) -> list[bytes]:
        return await self._embed(inputs, Pooling())

    async def _embed_parts(self, parts: list[Part]) -> list[Outcome]:
        return await asyncio.gather(*map(self._embed_part, parts))

    async def _embed_part(self, part: Part) -> Outcome:
        if self.fault():
            return None
        request = part.seq.request
        try:
            return await self._embed(part.inputs, request.pooling)
        except RefusedError as refusal:
            url = self._server.address.url
            _log.error("%s refused request %s: %s.", url, request.request_id, refusal)
            return RequestRefusedError("input")
        except UpstreamError as error:
            return error

    async def _embed(self, inputs: Sequence[list[int]], asked: Pooling) -> list[bytes]:
        return [self._server.finished(each, asked) for each in await self._server.vectors(inputs)]
