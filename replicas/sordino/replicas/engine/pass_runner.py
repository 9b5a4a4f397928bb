"""The seam between the engine, which decides what a pass holds, and whatever computes it."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from sordino.replicas.engine.ticket import LateMasks
from sordino.replicas.executor.logits_processors import LogitsProcessor
from sordino.replicas.model.adapter import Pairs
from sordino.replicas.protocol.outputs import Choice
from sordino.replicas.protocol.settings import EngineSettings
from sordino.replicas.scheduler.block_pool import BlockPool
from sordino.replicas.scheduler.costs import StepCosts
from sordino.replicas.scheduler.sequence import Filler, ScheduledChunk, SequenceState


class ModelFacts(NamedTuple):
    """What the engine needs to know of a model."""

    tokenizer_file: Path
    vocab_size: int
    eos_ids: frozenset[int]
    context_tokens: int


class PassRunner(Protocol):
    """A loaded model and its cache. The engine says which blocks hold what."""

    model: ModelFacts
    hardware: str
    blocks: int  # in its cache. The last is spare, and takes the keys and values of dummy tokens
    block_tokens: int

    def add(self, seq: SequenceState, lora: object, processor: LogitsProcessor | None) -> None:
        """Take note of a request, before any chunk of it runs."""

    def remove(self, seq: SequenceState) -> None:
        """Forget a request that has ended."""

    def run(
        self,
        chunks: Sequence[ScheduledChunk],
        fillers: Sequence[Filler],
        late_masks: LateMasks,
        meanwhile: Callable[[], None],
    ) -> list[Choice | None]:
        """Compute one pass, and return a choice for each of its chunks' draws, in their order.

        None stands for a draw that failed. It calls `meanwhile` before it waits for anything.
        """

    def starts_at_once(self, tokens: int) -> bool:
        """Say whether this thread has only to start a pass of this size, and can then go on."""

    def prefill(self, tokens: Sequence[int], start: int, blocks: Sequence[int]) -> None:
        """Compute the keys and values of the tokens from `start` on, for no request."""

    def try_a_pass(self) -> None:
        """Run one token through the model. It raises if the device fails."""

    def erase(self, blocks: list[int]) -> None:
        """Wipe blocks that have been freed, as far as it can."""

    def load_lora(self, pairs: Pairs) -> object:
        """Make an adapter ready, for as long as the result is kept. Any thread may call this."""

    def measure(self, concurrency: int, context_tokens: int, pool: BlockPool) -> StepCosts:
        """Time synthetic passes around that load. It may borrow the pool's free blocks."""

    def invariant_fingerprint(self) -> str:
        """Return a digest of the model's outputs, or an empty string if they follow the batch."""


def extra_blocks(settings: EngineSettings, block_tokens: int) -> int:
    """Count the blocks beyond `kv_cache_tokens`: the public prefixes', and the spare one.

    There is room for the prefixes even if they have nothing in common.
    """
    return sum(len(prefix) // block_tokens for prefix in settings.public_prefixes) + 1
