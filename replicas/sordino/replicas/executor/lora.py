"""An adapter on its device. Kernels find it by address, so loading one copies into no slot."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sordino.replicas.model.adapter import Pair, Pairs

# A row of the table. A rank of 0 means that the adapter leaves that layer alone.
A, B, RANK, COLUMN, OUTPUTS, INPUTS, FIELDS = range(7)


class Site(NamedTuple):
    """A linear layer in a model's forward pass."""

    name: str
    column: int = 0  # where its outputs start, if it is fused with others


@dataclass(frozen=True, eq=False, repr=False)
class Lora:
    table: Tensor  # a row for each of the model's sites
    pairs: list[Pair]  # the matrices that the table points to

    @classmethod
    def of(cls, pairs: Pairs, sites: Sequence[Site], pack: Callable[[Pair, int], Pair]) -> "Lora":
        """Pack an adapter's matrices with the device's `pack`, and build the table of them.

        The shapes must have been checked already, because kernels follow them blindly.
        """
        rows, kept = [], []
        for name, column in sites:
            if name not in pairs:
                rows.append([0] * FIELDS)
                continue
            kept.append(packed := pack(pairs[name], column))
            (rank, inputs), outputs = pairs[name].a.shape, len(pairs[name].b)
            rows.append([packed.a.data_ptr(), packed.b.data_ptr(), rank, column, outputs, inputs])
        if len(kept) != len(pairs):
            raise ValueError("the adapter changes a layer that the engine does not run")
        return cls(torch.tensor(rows, dtype=torch.int64, device=kept[0].a.device), kept)
