"""The replica's end of its link to the scheduler class. It knows what vLLM's worker holds."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import NamedTuple

import numpy as np
from msgspec import msgpack
from numpy.typing import NDArray

from sordino.replicas.backends.upstream.server import UpstreamError
from sordino.replicas.backends.vllm.adapters import AdapterCopy
from sordino.replicas.backends.vllm.plugin.messages import Continued, Drawn, Hello, Pass, Started
from sordino.replicas.backends.vllm.sampling import has_penalties, sampling_fields
from sordino.replicas.engine.pass_runner import ModelFacts
from sordino.replicas.protocol.outputs import Choice
from sordino.replicas.protocol.sampling_params import SamplingParams

UNWANTED_DRAW = SamplingParams(1, temperature=0)


@dataclass(eq=False, slots=True, repr=False)
class Text:
    """A prompt and its answer. Whoever owns `tokens` appends each one that is drawn."""

    tokens: list[int]
    prompt_tokens: int
    sampling: SamplingParams = UNWANTED_DRAW
    adapter: AdapterCopy | None = None


class Row(NamedTuple):
    """A text's part of a pass. It draws a token only if it reaches the text's end."""

    text: Text
    start: int
    end: int
    blocks: list[int]
    mask: bytes = b""


def bitmask(allowed: NDArray[np.bool_], vocab_size: int) -> bytes:
    """Pack a mask as vLLM takes it, in whole words of 32 bits."""
    return (
        np.packbits(allowed[:vocab_size], bitorder="little")
        .tobytes()
        .ljust(4 * math.ceil(vocab_size / 32), b"\0")
    )


@dataclass(slots=True)
class _Held:
    """A text as the worker has it."""

    id: str
    prompt_tokens: int
    is_stale: bool  # its sampling was right for one token only
    computed: int = 0
    blocks: list[int] = field(default_factory=list)


class Passes:
    def __init__(self, connection: Connection, model: ModelFacts, max_rows: int) -> None:
        self._connection, self._model, self._max_rows = connection, model, max_rows
        self.hello = msgpack.decode(self._receive(), type=Hello)
        self._decoder, self._ids = msgpack.Decoder(Drawn), map(str, itertools.count())
        self._held: dict[Text, _Held] = {}  # the longest unused first
        self._dropped: list[str] = []
        # How a worker lays out a pass follows the passes before it: which rows it kept, and in what
        # order. Set this to give it every row anew, at some cost.
        self.orders_anew = False

    def run(
        self, rows: Sequence[Row], meanwhile: Callable[[], None] = lambda: None
    ) -> list[Choice | None]:
        """Run a pass, and return each row's choice. It is None if the row drew none, or failed."""
        message, unwanted = Pass(), []
        ids = []
        for row in rows:
            if row.end == len(row.text.tokens):
                ids.append(self._add_drawing(row, message))
                continue
            # On a CPU, vLLM 0.32 dies if a request with a seed has a row that draws nothing.
            part = Text(row.text.tokens[: row.end], row.end, adapter=row.text.adapter)
            self._add_drawing(row._replace(text=part), message)
            unwanted.append(part)
            ids.append("")
        while self.hello.takes_answers and len(self._held) > self._max_rows:
            self.forget(next(iter(self._held)))
        message.dropped, self._dropped = self._dropped, []
        self._send(message)
        for part in unwanted:
            self.forget(part)
        meanwhile()
        drawn = self._decoder.decode(self._receive())
        return [self._choice(drawn, id, row.text) for id, row in zip(ids, rows, strict=True)]

    def forget(self, text: Text) -> None:
        """Have the worker drop a text before the next pass."""
        if held := self._held.pop(text, None):
            self._dropped.append(held.id)

    def _add_drawing(self, row: Row, message: Pass) -> str:
        """Add a row that reaches its text's end, and return the id by which it will be answered."""
        held, blocks = self._held.get(row.text), row.blocks
        is_as_left = (
            held is not None
            and held.computed == row.start
            and held.blocks == blocks[: len(held.blocks)]
        )
        has_moved = self.orders_anew or not is_as_left
        # A worker that takes no answers must keep a text, or its random numbers would start anew.
        if held is None or held.is_stale or (self.hello.takes_answers and has_moved):
            self.forget(row.text)
            held = self._start(row, message)
        else:
            continued = Continued(
                id=held.id,
                computed=row.start,
                tokens=row.end - row.start,
                answer_tokens=row.end - held.prompt_tokens,
                new_blocks=blocks if has_moved else blocks[len(held.blocks) :],
                has_moved=has_moved,
            )
            message.continued.append(continued)
            del self._held[row.text]
        self._held[row.text], held.computed, held.blocks = held, row.end, blocks.copy()
        if row.mask:
            message.masks[held.id] = row.mask
        return held.id

    def _start(self, row: Row, message: Pass) -> _Held:
        text = row.text
        hidden = [] if self.hello.takes_answers else text.tokens[text.prompt_tokens :]
        held = _Held(
            id=next(self._ids),
            prompt_tokens=text.prompt_tokens + len(hidden),
            is_stale=bool(hidden) and has_penalties(text.sampling),
        )
        started = Started(
            id=held.id,
            tokens=text.tokens,
            prompt_tokens=held.prompt_tokens,
            computed=row.start,
            blocks=row.blocks,
            sampling=sampling_fields(text.sampling, self._model, hidden),
            adapter=(text.adapter.number, text.adapter.folder) if text.adapter else None,
        )
        message.started.append(started)
        return held

    def _choice(self, drawn: Drawn, id: str, text: Text) -> Choice | None:
        if not 0 <= (token := drawn.tokens.get(id, -1)) < self._model.vocab_size:
            return None
        if text.sampling.logprobs is None:
            return Choice(token)
        own, *likeliest = drawn.logprobs[id]
        if not math.isfinite(own[1]):
            return None
        likeliest.sort(key=lambda pair: (-pair[1], pair[0]))
        return Choice(token, (own, *likeliest[: text.sampling.logprobs]))

    def _send(self, message: Pass) -> None:
        try:
            self._connection.send_bytes(msgpack.encode(message))
        except OSError:
            raise UpstreamError("it ended") from None

    def _receive(self) -> bytes:
        try:
            return self._connection.recv_bytes()
        except (EOFError, OSError):
            raise UpstreamError("it ended") from None
