"""Replays small passes from CUDA graphs, since launching their kernels takes most of their time."""

import weakref
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from sordino.replicas.executor.batch import Batch, Outline
from sordino.replicas.executor.cuda.layout import Layout, Sizes, Template, longest_tail, zeros
from sordino.replicas.executor.cuda.llama import CudaLlama

Pass = Callable[[], Tensor]
Record = Callable[[Sequence[Pass]], list[Pass]]

# Beyond the last, an H100 should take longer to run a pass of an 8B model than Python to launch it.
GRAPH_ROWS = (1, 2, 4, 8, *range(16, 256, 16), *range(256, 513, 32))


def record(passes: Sequence[Pass]) -> list[Pass]:
    """Record passes, given from the smallest to the largest, and return a replay of each.

    They share their memory, so any replay may overwrite the result of any earlier one.
    """
    pool, replays = torch.cuda.graph_pool_handle(), []
    for forward in reversed(passes):  # so that the smaller fit into what the larger have freed
        forward()  # compiles and loads its kernels, which may not happen during a capture
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
            result = forward()
        replays.append(partial(_replay, graph, result))
    return [*reversed(replays)]


def _replay(graph: torch.cuda.CUDAGraph, result: Tensor) -> Tensor:
    graph.replay()
    return result


class _Graph(NamedTuple):
    layout: Layout
    replay: Pass


class Graphed:
    """A model whose small passes are replayed from graphs.

    A graph holds its cache's address, so each cache has graphs of its own that end with it.
    """

    def __init__(self, model: CudaLlama, most_rows: int, record: Record) -> None:
        self._model, self.sites = model, model.sites
        self._record = record
        self._rows = GRAPH_ROWS[: bisect_left(GRAPH_ROWS, most_rows) + 1]
        self.replayed_rows = self._rows[-1]
        self._graphs: dict[int, tuple[Tensor, list[_Graph]]] = {}  # with the indices that they read
        self._expected: Template | None = None

    def new_cache(self, blocks: int) -> Tensor:
        """Allocate a cache, and record its graphs now, so that no request waits for that."""
        cache = self._model.new_cache(blocks)
        self._graphs[id(cache)] = self._graphs_for(cache)
        weakref.finalize(cache, self._graphs.pop, id(cache))
        return cache

    def logits(self, batch: Batch, cache: Tensor) -> Tensor:
        size = bisect_left(self._rows, len(batch.tokens))
        if size < len(self._rows) and id(cache) in self._graphs:
            indices, graphs = self._graphs[id(cache)]
            layout, replay = graphs[size]
            filled = self._template(batch, layout.sizes).filled(batch)
            indices[: len(filled)].copy_(filled, non_blocking=True)
            states = replay()
        else:
            layout = Layout.of(batch, self._model.run_tokens, cache.device)
            states = self._model.forward(layout, cache)
        logits = self._model.head(layout, states, batch.logit_count)
        self._expect_after(batch)
        return logits

    def _template(self, outline: Outline, sizes: Sizes) -> Template:
        if self._expected and self._expected.spans == outline.spans:
            return self._expected
        return Template(outline, self._model.run_tokens, sizes)

    def _expect_after(self, batch: Batch) -> None:
        """Make the indices of the likeliest next pass while the GPU works.

        That pass has one token for each stream.
        """
        spans = [(start + length, 1, 1) for start, length, logits in batch.spans if logits]
        self._expected = None
        if 0 < len(spans) <= self.replayed_rows:
            sizes = Sizes.for_any(self._rows[bisect_left(self._rows, len(spans))])
            self._expected = Template(Outline(spans), self._model.run_tokens, sizes)

    def _graphs_for(self, cache: Tensor) -> tuple[Tensor, list[_Graph]]:
        """Record every size. All read one array of indices, each in its own way."""
        all_sizes, model = [Sizes.for_any(rows) for rows in self._rows], self._model
        tail_length = longest_tail(all_sizes[-1], model.checkpoint.context_tokens)
        indices = torch.from_numpy(zeros(all_sizes[-1], tail_length)).to(cache.device)
        layouts = [Layout.over(indices, sizes, model.run_tokens) for sizes in all_sizes]
        replays = self._record([partial(model.forward, layout, cache) for layout in layouts])
        return indices, list(map(_Graph, layouts, replays))
