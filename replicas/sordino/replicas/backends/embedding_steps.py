"""What all embedding backends share. A request's one token carries all its vectors."""

import asyncio
import hashlib
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from statistics import median

from sordino.replicas.backends.base import Capabilities
from sordino.replicas.protocol.deadlines import LevelChange, Load
from sordino.replicas.protocol.outputs import EngineOutput, Outputs
from sordino.replicas.protocol.request import EngineRequest
from sordino.replicas.protocol.tokens import Token
from sordino.replicas.scheduler.costs import CostEstimate, StepCosts, Work
from sordino.replicas.scheduler.embedding_queue import EmbeddingQueue, Part
from sordino.replicas.scheduler.request_queue import EngineStats
from sordino.replicas.scheduler.sequence import SequenceState

_CHECKED_LENGTHS = (1, 5, 17, 64, 200, 3, 300, 9)
_SHORT_TOKENS, _FIRST_LONG_TOKENS, _ROUNDS = 3, 512, 5

# What became of a part: its vectors as little-endian float32, or why it failed. None declines it.
Outcome = list[bytes] | Exception | None


class SteppedEmbedding(ABC):
    """Takes one step at a time from an `EmbeddingQueue`. A subclass makes the vectors."""

    hardware: str

    def __init__(self, step_tokens: int) -> None:
        self._step_tokens, self._queue = step_tokens, EmbeddingQueue(step_tokens)
        self._outcomes: dict[SequenceState, asyncio.Queue[Outcome]] = {}
        self._stepping: asyncio.Task[None] | None = None
        self._step_started_s, self._step_expected_s = math.inf, 0.0

    # What a replica calls

    async def generate(self, request: EngineRequest) -> Outputs:
        seq, rows = self._queue.add(request, time.monotonic()), list[bytes]()
        outcomes = self._outcomes[seq] = asyncio.Queue()
        self._stepping = self._stepping or asyncio.create_task(self._step())
        try:
            while len(rows) < len(request.input_tokens):
                if (outcome := await outcomes.get()) is None:
                    return
                if isinstance(outcome, Exception):
                    raise outcome
                rows += outcome
        finally:
            del self._outcomes[seq]
            self._queue.remove(seq)
        vectors = b"".join(rows)
        # The log digests an answer's text.
        yield EngineOutput(Token(0, hashlib.sha256(vectors).hexdigest(), "stop", vectors=vectors))

    def join(self, promised: Capabilities) -> None:  # noqa: B027
        """Do nothing, since a replica that could not keep the promise has been refused."""

    async def measure(self, concurrency: int, context_tokens: int) -> StepCosts:
        return await self._costs(_ROUNDS, self._input_tokens)

    async def purge(self, owner: str) -> int:
        return 0

    def stats(self) -> EngineStats:
        return self._queue.stats()

    def load(self) -> Load:
        return self._queue.load(time.monotonic())

    def follow(self, change: LevelChange | None) -> None:
        self._queue.follow(change)

    async def stop(self) -> None:
        if self._stepping:
            self._stepping.cancel()

    # What each kind fills in

    @property
    @abstractmethod
    def _input_tokens(self) -> int:
        """The most tokens in one input."""

    @abstractmethod
    def _random_input(self, length: int, seed: int | None = None) -> list[int]:
        """Make up an input of this length, or of the greatest that is allowed."""

    @abstractmethod
    async def _embed_synthetic(self, inputs: Sequence[list[int]]) -> list[bytes]:
        """Embed made-up inputs together, and return their whole vectors."""

    @abstractmethod
    async def _embed_parts(self, parts: list[Part]) -> list[Outcome]:
        """Run one step. A part that is at fault must not make the others fail."""

    # What each kind may call

    async def _fingerprint(self) -> str:
        """Return a digest of some vectors if they are the same in any batch, or else nothing."""
        inputs = [self._random_input(length, length) for length in _CHECKED_LENGTHS]
        alone = [(await self._embed_synthetic([each]))[0] for each in inputs]
        for order in (1, -1):
            if await self._embed_synthetic(inputs[::order]) != alone[::order]:
                return ""
        return hashlib.sha256(b"".join(alone)).hexdigest()

    async def _estimate_costs(self) -> None:
        """Give the queue a first, quick measure of the costs."""
        self._queue.estimate = CostEstimate(await self._costs(1, _FIRST_LONG_TOKENS))

    async def _costs(self, rounds: int, longest: int) -> StepCosts:
        """Time steps of short and long inputs, and return their costs.

        A request's due time follows its total, so a token is priced at its dearest.
        """

        async def seconds(length: int, count: int) -> float:
            taken_s = []
            for _ in range(rounds):
                inputs = [self._random_input(length) for _ in range(count)]
                started_s = time.monotonic()
                await self._embed_synthetic(inputs)
                taken_s.append(time.monotonic() - started_s)
            return median(taken_s)

        token_s = 0.0
        for length in (_SHORT_TOKENS, min(longest, self._input_tokens)):
            count = max(1, self._step_tokens // length)
            token_s = max(token_s, await seconds(length, count) / (length * count))
        return StepCosts(step_s=await seconds(1, 1), token_s=token_s, sample_s=0, key_s=0, pair_s=0)

    async def _step(self) -> None:
        """Run steps until no input waits."""
        try:
            while parts := self._queue.take_step(started_s := time.monotonic()):
                tokens = sum(len(each) for part in parts for each in part.inputs)
                work = Work(passes=1, tokens=tokens, samples=0, keys=0, pairs=0)
                self._step_started_s = started_s
                self._step_expected_s = self._queue.estimate.costs.work_s(work)
                outcomes = await self._embed_parts(parts)
                for part, outcome in zip(parts, outcomes, strict=True):
                    if part.seq in self._outcomes:
                        self._outcomes[part.seq].put_nowait(outcome)
                if all(isinstance(each, list) for each in outcomes):
                    self._queue.estimate.observe(work, time.monotonic() - started_s)
                else:
                    await asyncio.sleep(0)  # so that the requests that have ended leave the queue
        finally:
            self._stepping, self._step_started_s, self._step_expected_s = None, math.inf, 0
