"""Adds each row's own adapter to a layer's outputs, with the same ordered sums as the layer's."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sordino.replicas.executor.batch import Batch
from sordino.replicas.executor.cpu import simd
from sordino.replicas.executor.cpu.matmul import aligned, multiply, padded
from sordino.replicas.executor.cpu.simd import LANES, Array, Pointer
from sordino.replicas.executor.cpu.thread_pool import Member, ThreadPool, claim, claimed, finish
from sordino.replicas.executor.lora import COLUMN, FIELDS, INPUTS, OUTPUTS, RANK, A, B
from sordino.replicas.model.adapter import Pair

_RUN_ROWS = 24
_NEGLIGIBLE = 2.0**-50  # smaller weights would give denormals, which slow the whole batch


class Runs(NamedTuple):
    """The runs of a batch's rows that have an adapter."""

    runs: Array  # each one's first row, its length, and its table's address
    scratch: Array  # [thread, row, lane]

    @classmethod
    def of(cls, batch: Batch, threads: int) -> "Runs":
        firsts, lengths, chunks = batch.runs(_RUN_ROWS)
        runs = np.stack([firsts, lengths, batch.loras[chunks]], axis=1)
        return cls(runs[runs[:, 2] != 0], aligned(threads, _RUN_ROWS, LANES))


def pack(pair: Pair, column: int) -> Pair:
    """Lay an adapter's pair of matrices out in panels.

    Zeros go before `b`, so that its panels line up with those of a layer in which its outputs start
    at `column`.
    """

    def panels(matrix: Tensor, before: int) -> Tensor:
        whole = functional.pad(matrix, (0, 0, before, -(before + len(matrix)) % LANES))
        by_panel: Tensor = whole.hardshrink(_NEGLIGIBLE).unflatten(0, (-1, LANES))
        return by_panel.transpose(1, 2).contiguous()

    return Pair(panels(pair.a, 0), panels(pair.b, column % LANES))


def add_to(threads: ThreadPool, runs: Runs, site: int, rows: Tensor, outputs: Tensor) -> Tensor:
    """Return `outputs` plus each row's adapter at one site. This is for use from torch."""
    width = outputs.shape[1]
    sums = np.zeros((len(rows), padded(width)), np.float32)
    sums[:, :width] = outputs.numpy()
    threads.run(_add_alone, runs, site, rows.float().contiguous().numpy(), sums)
    return torch.from_numpy(sums[:, :width])


@simd.kernel
def _add_alone(member: Member, runs: Runs, site: int, inputs: Array, out: Array) -> None:
    add(member, runs, site, 1, inputs, out)
    finish(member)


@simd.helper
def add(member: Member, runs: Runs, first: int, sites: int, inputs: Array, out: Array) -> None:
    """Add each run's adapter to `out`, at `sites` fused sites from `first` on.

    One thread takes all of a run's fused sites, since two of them may share a panel.
    """
    while claim(member, len(runs.runs)):
        run = runs.runs[claimed(member)]
        table = simd.pointer_to(run[2], run)
        for site in range(first, first + sites):
            rows = inputs[run[0] : run[0] + run[1]]
            entry = simd.advance(table, site * FIELDS)
            _add_one(entry, rows, runs.scratch[member[1]], out[run[0] :])


@simd.inlined
def _add_one(entry: Pointer, inputs: Array, scratch: Array, out: Array) -> None:
    rows, rank, depth, before = len(inputs), entry[RANK], entry[INPUTS], entry[COLUMN] % LANES
    a, b = simd.pointer_to(entry[A], out), simd.pointer_to(entry[B], out)
    x, low = (simd.address(inputs), inputs.shape[1]), (simd.address(scratch), LANES)
    for at in range(0, rank, LANES):
        for row in range(rows):
            simd.store(low[0], row * LANES, simd.splat(0))
        multiply(rows, depth, x, (simd.advance(a, at * depth), LANES), low, low)
        for column in range(0, before + entry[OUTPUTS], LANES):
            sums = simd.advance(simd.address(out), entry[COLUMN] - before + column), out.shape[1]
            panel = simd.advance(b, column * rank + at * LANES), LANES
            multiply(rows, min(LANES, rank - at), low, panel, sums, sums)
