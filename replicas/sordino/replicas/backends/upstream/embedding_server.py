"""A server's route `/v1/embeddings`. Of all that it sends, only the vectors go on."""

import asyncio
import base64
import json
import secrets
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sordino.replicas.backends.upstream.server import (
    Address,
    Server,
    UpstreamError,
    prompt_tokens_of,
)
from sordino.replicas.model.embedder import Embedder
from sordino.replicas.protocol.pooling import Pooling

_INPUTS_A_CALL = 64  # so that reading one reply never holds the event loop for long
# Of a reply, even one that is indented: for each number, and for all else about each vector.
_MOST_NUMBER_BYTES, _MOST_OTHER_BYTES = 48, 4096
_LEAST_NORM = 1e-12  # as in sentence-transformers

Vector = NDArray[np.float32]
Input = Sequence[int] | str  # text only in the check of its tokenizer


class EmbeddingServer(Server):
    def __init__(self, address: Address, model: Embedder) -> None:
        super().__init__(address)
        self.embedder = model

    async def vectors(self, inputs: Sequence[Input], salt: bytes | None = None) -> list[Vector]:
        """Return each input's whole vector. Only the check of the cache gives a salt."""
        starts = range(0, len(inputs), _INPUTS_A_CALL)
        calls = (self._call(inputs[start : start + _INPUTS_A_CALL], salt) for start in starts)
        vectors: list[Vector] = []
        # All of them end first, so that none is left to run beside the next step.
        for outcome in await asyncio.gather(*calls, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome
            vectors += outcome
        return vectors

    def finished(self, vector: Vector, asked: Pooling) -> bytes:
        """Cut a whole vector to the length asked for, and normalise it if the model does."""
        vector = vector[: asked.dimensions]
        if self.embedder.normalises:
            # In float64 and with no BLAS, whose sums follow the machine and the alignment.
            wide = vector.astype(np.float64)
            vector = wide / max(np.sqrt(np.square(wide).sum()), _LEAST_NORM)
        return vector.astype("<f4").tobytes()

    async def _call(self, inputs: Sequence[Input], salt: bytes | None) -> list[Vector]:
        width = self.embedder.dimensions.whole
        room = len(inputs) * (width * _MOST_NUMBER_BYTES + _MOST_OTHER_BYTES)
        data = bytearray()
        async with self._reply("embeddings", self._embedding_body(inputs, salt)) as reply:
            async for chunk in reply.content.iter_any():
                data += chunk
                if len(data) > room:
                    raise UpstreamError(f"its reply is too long for vectors of {width} numbers")
        vectors = _read(data, inputs, width)
        self.heard_s = self._now()
        return vectors

    def _embedding_body(self, inputs: Sequence[Input], salt: bytes | None) -> dict[str, Any]:
        if not (salt and self.may_cache):
            salt = secrets.token_bytes(32)  # vLLM has no switch, but can then find no hit
        return {
            "model": self.model,
            "input": inputs,
            "encoding_format": "base64",
            "cache_salt": salt.hex(),
            "cache_prompt": self.may_cache,
            # By the names of vLLM and llama.cpp.
            "use_activation": self.embedder.normalises,
            "embd_normalize": 2 if self.embedder.normalises else -1,
        }


def _read(data: bytearray, inputs: Sequence[Input], width: int) -> list[Vector]:
    """Return a reply's vectors in the inputs' order, if it has a sound one for each."""
    try:
        reply = json.loads(data)
        by_index = {each["index"]: _vector(each["embedding"]) for each in reply["data"]}
        vectors = [by_index[index] for index in range(len(inputs))]
    except (KeyError, TypeError, ValueError, OverflowError, RecursionError):
        raise UpstreamError("it sent an error, or something else that is no vector") from None
    for vector in vectors:
        if vector.shape != (width,):
            raise UpstreamError(f"its vectors do not have the model's {width} numbers")
        if not np.isfinite(vector).all():
            raise UpstreamError("it sent a vector that is not finite")
    # A count of 0 is a server's way to give none.
    counted = None if isinstance(inputs[0], str) else prompt_tokens_of(reply)
    if counted and counted != sum(map(len, inputs)):
        raise UpstreamError("it cut an input short, or added tokens to one")
    return vectors


def _vector(sent: object) -> Vector:
    """Read a vector in base64, or as the list that a server sends if it ignores the format."""
    if isinstance(sent, str):
        return np.frombuffer(base64.b64decode(sent, validate=True), "<f4")
    with np.errstate(over="ignore"):
        return np.array(sent, dtype=np.float32)
