"""A loaded model on its device: chunks in, logits out."""

import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from sordino.replicas.batch import Batch, Chunk
from sordino.replicas.checkpoint import Checkpoint, UnsupportedModelError
from sordino.replicas.cpu.llama import CpuLlama
from sordino.replicas.cpu.team import Team
from sordino.replicas.job import BLOCK_TOKENS
from sordino.replicas.settings import EngineSettings
from sordino.replicas.weights import Weights


class Model(Protocol):
    def new_cache(self, blocks: int) -> Tensor:
        """[layer, block, ...], uninitialised. A block's own layout is the model's affair."""

    def logits(self, batch: Batch, cache: Tensor) -> Tensor:
        """Of the batch's `logit_rows`, in float32. Writes every row's keys and values."""


class Runner:
    def __init__(self, checkpoint: Checkpoint, settings: EngineSettings) -> None:
        self.checkpoint = checkpoint
        self._settings = settings
        self._device = _choose_device(settings.device)
        self._team = Team(settings.threads or torch.get_num_threads())
        self._model = _load_on_cpu(checkpoint, self._team)

    def describe_hardware(self) -> str:
        if self._device.type == "cuda":
            return f"{torch.cuda.get_device_name(self._device)}, bfloat16"
        vectors = torch.backends.cpu.get_cpu_capability()
        return f"{_cpu_name()} ({vectors}), float32, {self._team.size} threads"

    def cache_blocks(self) -> int:
        """The size of the KV pool: never less than `kv_cache_tokens`, which tenants rely on."""
        return self._settings.kv_cache_tokens // BLOCK_TOKENS

    def new_cache(self, blocks: int) -> Tensor:
        return self._model.new_cache(blocks)

    @torch.inference_mode()
    def run(self, chunks: Sequence[Chunk], cache: Tensor) -> Tensor:
        """One forward pass. Returns the logits that the chunks ask for, in their order."""
        shape = self.checkpoint
        batch = Batch(chunks, shape.vocab_size, shape.context_tokens, cache.shape[1])
        return self._model.logits(batch, cache)


def _load_on_cpu(checkpoint: Checkpoint, team: Team) -> Model:
    if checkpoint.rope is None:
        # Imported late: the Llama family does without transformers' memory and start-up time.
        from sordino.replicas.adapted.cpu import CpuKernels
        from sordino.replicas.adapted.model import AdaptedModel

        return AdaptedModel(checkpoint, CpuKernels(team))
    weights = Weights(checkpoint, torch.device("cpu"))
    model = CpuLlama(checkpoint, weights, checkpoint.rope, team)
    weights.check_all_taken()
    return model


def _choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present = ["cpu", "cuda", *gpus] if gpus else ["cpu"]
    if name not in present:
        raise UnsupportedModelError(f"device {name!r} is not among {', '.join(present)}")
    return torch.device(name)


def _cpu_name() -> str:
    listing = Path("/proc/cpuinfo")
    for line in listing.read_text().splitlines() if listing.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()
