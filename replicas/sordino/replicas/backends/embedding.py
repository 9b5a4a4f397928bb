"""A sentence-transformers model, run in this process, as a backend."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Self, TypeVar

import torch

from sordino.replicas.backends.base import Capabilities
from sordino.replicas.backends.embedding_steps import Outcome, SteppedEmbedding
from sordino.replicas.engine.ticket import EngineError
from sordino.replicas.engine.worker import yield_the_cpu
from sordino.replicas.executor.transformers.embedding import EmbeddingModel
from sordino.replicas.protocol.pooling import Pooling
from sordino.replicas.protocol.settings import EngineSettings
from sordino.replicas.scheduler.embedding_queue import Part

_log = logging.getLogger(__name__)
_T = TypeVar("_T")


class EmbeddingBackend(SteppedEmbedding):
    _model: EmbeddingModel

    def __init__(self, settings: EngineSettings) -> None:
        super().__init__(settings.max_step_tokens)
        self._settings, self._failure = settings, ""
        self._thread = ThreadPoolExecutor(
            1, "engine", yield_the_cpu if settings.low_priority else None
        )

    @classmethod
    async def load_model(cls, settings: EngineSettings) -> Self:
        backend = cls(settings)
        backend._model = model = await backend._on_thread(lambda: EmbeddingModel(settings))
        backend.hardware = f"{model.hardware}, embeddings"
        return backend

    async def capabilities(self) -> Capabilities:
        """Check whether a vector depends on its batch, and take a first measure of the costs."""
        found = await self._fingerprint()
        await self._estimate_costs()
        return Capabilities(bool(found), "none", fingerprint=found)

    def fault(self) -> str:
        patience_s = self._settings.hung_after_s(self._step_expected_s)
        is_hung = time.monotonic() > self._step_started_s + patience_s
        return self._failure or ("a step of the engine does not end" if is_hung else "")

    def check_health(self) -> None:
        if fault := self.fault():
            raise EngineError(fault)

    async def stop(self) -> None:
        await super().stop()
        self._thread.shutdown(wait=False)

    @property
    def _input_tokens(self) -> int:
        return self._model.embedder.input_tokens

    def _random_input(self, length: int, seed: int | None = None) -> list[int]:
        return self._model.random_input(length, seed)

    async def _embed_synthetic(self, inputs: Sequence[list[int]]) -> list[bytes]:
        return await self._on_thread(lambda: _as_bytes(self._model.embed(inputs)))

    async def _embed_parts(self, parts: list[Part]) -> list[Outcome]:
        """Run the parts together, and if that fails, each alone.

        If a synthetic input fails too, the replica is replaced.
        """
        if (together := await self._run(parts)) is not None:
            return together
        outcomes: list[Outcome] = []
        for part in parts:
            outcomes += await self._run([part]) or [EngineError("an input could not be embedded")]
        synthetic = self._random_input(3, 0)
        if not await self._on_thread(lambda: self._embed([synthetic], [Pooling()])):
            self._failure = "the engine can embed nothing"
        return outcomes

    async def _run(self, parts: list[Part]) -> list[Outcome] | None:
        """Embed these parts in one batch. Return each one's vectors, or None if any fails."""
        inputs = [each for part in parts for each in part.inputs]
        poolings = [part.seq.request.pooling for part in parts for _ in part.inputs]
        if (rows := await self._on_thread(lambda: self._embed(inputs, poolings))) is None:
            return None
        rest = iter(rows)
        return [list(islice(rest, len(part.inputs))) for part in parts]

    def _embed(self, inputs: list[list[int]], poolings: list[Pooling]) -> list[bytes] | None:
        """Return each input's vector as bytes, or None if any fails or is not finite."""
        try:
            vectors = self._model.embed_each(inputs, poolings)
        except Exception as error:
            _log.error("a step failed with %s", type(error).__name__)  # its words may quote ids
            return None
        return _as_bytes(vectors) if torch.cat(vectors).isfinite().all() else None

    async def _on_thread(self, work: Callable[[], _T]) -> _T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)


def _as_bytes(vectors: Iterable[torch.Tensor]) -> list[bytes]:
    return [each.numpy().astype("<f4").tobytes() for each in vectors]
