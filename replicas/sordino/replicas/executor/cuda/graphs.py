"""Replays small passes from CUDA graphs, since launching their kernels takes most of their time."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from sordino.replicas.executor.batch import Batch
from sordino.replicas.executor.cuda.layout import Layout, Sizes, flatten, padding
from sordino.replicas.executor.cuda.llama import CudaLlama
from sordino.replicas.protocol.request import blocks_for

Pass = Callable[[], Tensor]

_BUCKET_ROWS = (1, 4, 16, 32, 64, 128, 256)


def record(forward: Pass) -> Pass:
    """A replay uses the addresses that `forward` did, and overwrites the previous result."""
    forward()  # compiles and loads its kernels, which may not happen during a capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        result = forward()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


class _Graph(NamedTuple):
    sizes: Sizes
    indices: Tensor
    replay: Pass


class Graphed:
    """A graph holds its cache's address, so each cache has graphs of its own that end with it."""

    def __init__(self, model: CudaLlama, rows: int, record: Callable[[Pass], Pass]) -> None:
        self._model, self.sites = model, model.sites
        self._record = record
        self._buckets = _BUCKET_ROWS[: sum(bucket < rows for bucket in _BUCKET_ROWS) + 1]
        self._graphs: dict[int, list[_Graph]] = {}

    def new_cache(self, blocks: int) -> Tensor:
        """Records now, so that no request waits for it."""
        cache = self._model.new_cache(blocks)
        self._graphs[id(cache)] = [self._graph(rows, cache) for rows in self._buckets]
        weakref.finalize(cache, self._graphs.pop, id(cache))
        return cache

    def logits(self, batch: Batch, cache: Tensor) -> Tensor:
        run_tokens = self._model.run_tokens
        for graph in self._graphs.get(id(cache), ()):
            if len(batch.tokens) <= graph.sizes.rows:
                indices, _ = flatten(batch, run_tokens, graph.sizes)
                graph.indices[: len(indices)].copy_(indices)
                return graph.replay()[: len(batch.logit_rows)].clone()
        return self._model.forward(Layout.of(batch, run_tokens, cache.device), cache)

    def _graph(self, rows: int, cache: Tensor) -> _Graph:
        sizes = Sizes(rows, rows, rows)
        most_blocks = blocks_for(self._model.checkpoint.context_tokens)
        indices = padding(sizes, rows * most_blocks).to(cache.device)
        forward = partial(self._model.forward, Layout.over(indices, sizes), cache)
        return _Graph(sizes, indices, self._record(forward))
