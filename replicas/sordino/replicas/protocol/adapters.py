"""LoRA adapters, as the front names them to a replica."""

from dataclasses import dataclass, field
from typing import NamedTuple


class LinearLayer(NamedTuple):
    name: str  # as transformers has it
    outputs: int
    inputs: int


@dataclass(frozen=True)
class AdapterLimits:
    """What a pool takes."""

    slots: int  # adapters that a replica holds at once
    max_rank: int
    layers: tuple[LinearLayer, ...] = field(repr=False)  # that an adapter may change

    @property
    def most_parameters(self) -> int:
        return self.max_rank * sum(layer.outputs + layer.inputs for layer in self.layers)


class AdapterRef(NamedTuple):
    id: str  # one tenant's alone, even if another has the same file
    path: str
    digest: str  # of its weights, when it was added
    load_s: float = 0  # the time that its pool allows for loading it
