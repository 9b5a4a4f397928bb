"""A loaded model on its device: chunks in, logits out."""

import platform
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from sordino.replicas.attention import Batch, new_cache
from sordino.replicas.batch import Chunk
from sordino.replicas.checkpoint import Checkpoint, UnsupportedModelError
from sordino.replicas.gpt2 import Gpt2
from sordino.replicas.llama import Llama
from sordino.replicas.weights import Weights


class Runner:
    def __init__(self, checkpoint: Checkpoint, device: str) -> None:
        self.checkpoint = checkpoint
        self._device = _choose_device(device)
        self._dtype = torch.bfloat16 if self._device.type == "cuda" else torch.float32
        weights = Weights(checkpoint, self._device, self._dtype)
        rope = checkpoint.rope
        self._model = Llama(checkpoint, weights, rope) if rope else Gpt2(checkpoint, weights)
        weights.check_all_taken()

    def describe_hardware(self) -> str:
        dtype = str(self._dtype).removeprefix("torch.")
        if self._device.type == "cuda":
            return f"{torch.cuda.get_device_name(self._device)}, {dtype}"
        vectors = torch.backends.cpu.get_cpu_capability()
        return f"{_cpu_name()} ({vectors}), {dtype}, {torch.get_num_threads()} threads"

    def new_cache(self, blocks: int) -> Tensor:
        return new_cache(self.checkpoint, blocks, self._device, self._dtype)

    @torch.inference_mode()
    def run(self, chunks: Sequence[Chunk], cache: Tensor) -> Tensor:
        """One forward pass. Returns the logits that the chunks ask for, in their order."""
        batch = Batch(chunks, cache, self.checkpoint.heads)
        hidden = self._model.hidden_states(batch)
        if len(batch.logit_rows):
            return self._model.logits(hidden[batch.logit_rows]).float()
        if cache.is_cuda:
            torch.cuda.synchronize(self._device)  # so that the time counts against this step
        return torch.empty(0, self.checkpoint.vocab_size)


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
