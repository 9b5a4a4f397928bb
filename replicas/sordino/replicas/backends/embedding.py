"""A sentence-transformers model as a backend. A request's one token carries all its vectors."""

import asyncio
import hashlib
import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import Self, TypeVar

import torch

from sordino.replicas.backends.base import Capabilities
from sordino.replicas.engine.ticket import EngineError
from sordino.replicas.engine.worker import yield_the_cpu
from sordino.replicas.executor.transformers.embedding import EmbeddingModel
from sordino.replicas.protocol.deadlines import LevelChange, Load
from sordino.replicas.protocol.outputs import EngineOutput, Outputs
from sordino.replicas.protocol.pooling import Pooling
from sordino.replicas.protocol.request import EngineRequest
from sordino.replicas.protocol.settings import EngineSettings
from sordino.replicas.protocol.tokens import Token
from sordino.replicas.scheduler.costs import CostEstimate, StepCosts, Work
from sordino.replicas.scheduler.embedding_queue import EmbeddingQueue, Part
from sordino.replicas.scheduler.request_queue import EngineStats
from sordino.replicas.scheduler.sequence import SequenceState

_log = logging.getLogger(__name__)
_T = TypeVar("_T")

_CHECKED_LENGTHS = (1, 5, 17, 64, 200, 3, 300, 9)
_SHORT_TOKENS, _ROUNDS = 3, 5


class EmbeddingBackend:
    _model: EmbeddingModel
    hardware: str

    def __init__(self, settings: EngineSettings) -> None:
        self._settings, self._queue = settings, EmbeddingQueue(settings.max_step_tokens)
        self._thread = ThreadPoolExecutor(
            1, "engine", yield_the_cpu if settings.low_priority else None
        )
        self._vectors: dict[SequenceState, asyncio.Queue[bytes | None]] = {}  # None: it failed
        self._stepping: asyncio.Task[None] | None = None
        self._step_ends_by_s, self._failure = math.inf, ""

    @classmethod
    async def load_model(cls, settings: EngineSettings) -> Self:
        backend = cls(settings)
        backend._model = model = await backend._on_thread(lambda: EmbeddingModel(settings))
        backend.hardware = f"{model.hardware}, embeddings"
        return backend

    async def generate(self, request: EngineRequest) -> Outputs:
        seq, parts = self._queue.add(request, time.monotonic()), list[bytes]()
        made = self._vectors[seq] = asyncio.Queue()
        self._stepping = self._stepping or asyncio.create_task(self._step())
        try:
            while len(parts) < len(request.input_tokens):
                if (vector := await made.get()) is None:
                    raise EngineError("an input could not be embedded")
                parts.append(vector)
        finally:
            del self._vectors[seq]
            self._queue.remove(seq)
        vectors = b"".join(parts)
        # The log digests an answer's text.
        yield EngineOutput(Token(0, hashlib.sha256(vectors).hexdigest(), "stop", vectors=vectors))

    async def capabilities(self) -> Capabilities:
        """Check whether a vector depends on its batch, and take a first measure of the costs."""

        def fingerprint() -> str:
            inputs = [self._model.random_input(length, length) for length in _CHECKED_LENGTHS]
            alone = torch.cat([self._model.embed([each]) for each in inputs])
            batches = self._model.embed(inputs), self._model.embed(inputs[::-1]).flip(0)
            is_invariant = all(torch.equal(each, alone) for each in batches)
            return hashlib.sha256(alone.numpy().tobytes()).hexdigest() if is_invariant else ""

        found = await self._on_thread(fingerprint)
        self._queue.estimate = CostEstimate(await self._on_thread(lambda: self._costs(1, 512)))
        return Capabilities(bool(found), "none", fingerprint=found)

    def join(self, promised: Capabilities) -> None:
        """Do nothing, since a replica that could not keep the promise has been refused."""

    async def measure(self, concurrency: int, context_tokens: int) -> StepCosts:
        longest = self._model.embedder.input_tokens
        return await self._on_thread(lambda: self._costs(_ROUNDS, longest))

    async def purge(self, owner: str) -> int:
        return 0

    def stats(self) -> EngineStats:
        return self._queue.stats()

    def load(self) -> Load:
        return self._queue.load(time.monotonic())

    def follow(self, change: LevelChange | None) -> None:
        self._queue.follow(change)

    def fault(self) -> str:
        is_hung = time.monotonic() > self._step_ends_by_s
        return self._failure or ("a step of the engine does not end" if is_hung else "")

    def check_health(self) -> None:
        if fault := self.fault():
            raise EngineError(fault)

    async def stop(self) -> None:
        if self._stepping:
            self._stepping.cancel()
        self._thread.shutdown(wait=False)

    async def _step(self) -> None:
        """Run steps until no input waits."""
        try:
            while parts := self._queue.take_step(started_s := time.monotonic()):
                tokens = sum(len(each) for part in parts for each in part.inputs)
                work = Work(passes=1, tokens=tokens, samples=0, keys=0, pairs=0)
                expected_s = self._queue.estimate.costs.work_s(work)
                self._step_ends_by_s = started_s + self._settings.hung_after_s(expected_s)
                if not await self._run(parts):
                    await self._retry_one_by_one(parts)
                self._queue.estimate.observe(work, time.monotonic() - started_s)
        finally:
            self._stepping, self._step_ends_by_s = None, math.inf

    async def _run(self, parts: list[Part]) -> bool:
        """Embed these parts and hand out their vectors. Return whether that worked."""
        inputs = [each for part in parts for each in part.inputs]
        seqs = [part.seq for part in parts for _ in part.inputs]
        poolings = [seq.request.pooling for seq in seqs]
        if (rows := await self._on_thread(lambda: self._embed(inputs, poolings))) is None:
            return False
        for seq, row in zip(seqs, rows, strict=True):
            if seq in self._vectors:
                self._vectors[seq].put_nowait(row)
        return True

    async def _retry_one_by_one(self, parts: list[Part]) -> None:
        """Run each part of a failed step alone, so that only the one at fault fails.

        If a synthetic input fails too, the replica is replaced.
        """
        for part in parts:
            if not await self._run([part]) and part.seq in self._vectors:
                self._vectors[part.seq].put_nowait(None)
        synthetic = self._model.random_input(3, 0)
        if not await self._on_thread(lambda: self._embed([synthetic], [Pooling()])):
            self._failure = "the engine can embed nothing"

    def _embed(self, inputs: list[list[int]], poolings: list[Pooling]) -> list[bytes] | None:
        """Return each input's vector as bytes, or None if any fails or is not finite."""
        try:
            vectors = self._model.embed_each(inputs, poolings)
        except Exception as error:
            _log.error("a step failed with %s", type(error).__name__)  # its words may quote ids
            return None
        if not torch.cat(vectors).isfinite().all():
            return None
        return [each.numpy().astype("<f4").tobytes() for each in vectors]

    def _costs(self, rounds: int, longest: int) -> StepCosts:
        """Time the model on short and long inputs, and return its costs.

        A request's due time follows its total, so a token is priced at its dearest.
        """

        def seconds(length: int, count: int) -> float:
            inputs, taken = [self._model.random_input(length) for _ in range(count)], []
            for _ in range(rounds):
                started_s = time.monotonic()
                self._model.embed(inputs)
                taken.append(time.monotonic() - started_s)
            return median(taken)

        token_s = 0.0
        for length in (_SHORT_TOKENS, min(longest, self._model.embedder.input_tokens)):
            count = max(1, self._settings.max_step_tokens // length)
            token_s = max(token_s, seconds(length, count) / (length * count))
        return StepCosts(step_s=seconds(1, 1), token_s=token_s, sample_s=0, key_s=0, pair_s=0)

    async def _on_thread(self, work: Callable[[], _T]) -> _T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)
