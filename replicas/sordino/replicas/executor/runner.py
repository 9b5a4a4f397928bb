"""A loaded model on its device: chunks in, logits out.

Each device's kernels are imported when they are needed: the CPU's need Numba, and a GPU's Triton.
"""

from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from typing import Protocol

import torch
from torch import Tensor

from sordino.replicas.executor.batch import Batch, Chunk
from sordino.replicas.executor.cuda import memory, tiles
from sordino.replicas.executor.devices import choose_device
from sordino.replicas.executor.draws import Draw
from sordino.replicas.executor.lora import Lora, Site
from sordino.replicas.executor.sampling import choose
from sordino.replicas.executor.weights import Weights
from sordino.replicas.model.adapter import Pairs, synthetic_pairs
from sordino.replicas.model.checkpoint import Checkpoint, UnsupportedModelError
from sordino.replicas.protocol.hardware import cpu_name
from sordino.replicas.protocol.request import BLOCK_TOKENS
from sordino.replicas.protocol.sampling_params import MOST_LOGPROBS, SamplingParams
from sordino.replicas.protocol.settings import MOST_DRAFTS, EngineSettings

_GPU_SCRATCH_BLOCKS = 512


class Model(Protocol):
    sites: list[Site]  # in the order of an adapter's table
    replayed_rows: int  # a pass of up to this many rows is replayed from a graph

    def new_cache(self, blocks: int) -> Tensor:
        """Allocate an uninitialised [layer, block, ...]. The model chooses a block's layout."""

    def logits(self, batch: Batch, cache: Tensor) -> Tensor:
        """Cache every row's keys and values, and return the logits of `logit_rows` in float32."""


class Runner:
    def __init__(self, checkpoint: Checkpoint, settings: EngineSettings) -> None:
        self.checkpoint = checkpoint
        self._settings = settings
        self._device = choose_device(settings.device)
        self._threads = settings.threads or torch.get_num_threads()
        if self._device.type == "cuda":
            self._model = _load_on_cuda(checkpoint, settings, self._device)
        else:
            self._model = _load_on_cpu(checkpoint, settings, self._threads)

    def starts_at_once(self, rows: int) -> bool:
        """Say whether `run` only starts a pass of this many rows, for the device to finish."""
        return rows <= self._model.replayed_rows

    @property
    def most_draws(self) -> int:
        """The most draws in a step: one a row, its drafts, and as many scored prompt tokens."""
        drafts = MOST_DRAFTS if self._settings.speculation else 0
        return self._settings.max_rows * (2 + drafts)

    def kernel_rows(self) -> list[int]:
        """List a number of rows for each kernel that the device chooses by that number."""
        if self._device.type != "cuda":
            return []
        most = self._settings.max_step_tokens
        return sorted({int(min(rows, most)) for rows in (*tiles.NARROW, *tiles.WIDE)})

    def describe_hardware(self) -> str:
        if self._device.type == "cuda":
            return f"{torch.cuda.get_device_name(self._device)}, bfloat16"
        vectors = torch.backends.cpu.get_cpu_capability()
        weights = "int8" if self._settings.quantization == "int8" else "float32"
        return f"{cpu_name()} ({vectors}), {weights}, {self._threads} threads"

    def cache_blocks(self) -> int:
        """Return the KV pool's size in blocks.

        It is never less than `kv_cache_tokens`, which tenants rely on.
        """
        if self._device.type != "cuda":
            return self._settings.kv_cache_tokens // BLOCK_TOKENS
        block_bytes = self.new_cache(1).nbytes
        with self._on_device():
            measured = memory.measure(self._largest_step)
        return memory.pool_blocks(measured, self._settings, block_bytes, _GPU_SCRATCH_BLOCKS)

    def scratch_blocks(self) -> int:
        """Return the most blocks that a calibration may hold beside the pool."""
        return _GPU_SCRATCH_BLOCKS if self._device.type == "cuda" else self.cache_blocks()

    def new_cache(self, blocks: int) -> Tensor:
        with self._on_device():
            return self._model.new_cache(blocks)

    def load_lora(self, pairs: Pairs) -> Lora:
        """Put an adapter on the device. Any thread may call this, while passes go on."""
        if self._device.type == "cpu":
            from sordino.replicas.executor.cpu import lora as cpu_lora

            return Lora.of(pairs, self._model.sites, cpu_lora.pack)
        from sordino.replicas.executor.cuda.lora import pack

        return Lora.of(pairs, self._model.sites, partial(pack, self._device, torch.bfloat16))

    def synthetic_loras(self, most: int) -> list[Lora]:
        """Load up to `most` adapters that cost as much to run as any that the pool takes.

        The list is empty if the pool takes none.
        """
        if not (limits := self._settings.adapters):
            return []
        return [self.load_lora(synthetic_pairs(limits, n)) for n in range(min(most, limits.slots))]

    @torch.inference_mode()
    def run(self, chunks: Sequence[Chunk], cache: Tensor) -> Tensor:
        """Run one forward pass, and return the logits that the chunks ask for, in their order."""
        shape = self.checkpoint
        batch = Batch(chunks, shape.vocab_size, shape.context_tokens, cache.shape[1])
        with self._on_device():
            return self._model.logits(batch, cache)

    def _on_device(self) -> torch.cuda.device:
        """Make this GPU the thread's current one, which Triton and graphs use.

        On the CPU the index is -1, which selects nothing.
        """
        return torch.cuda.device(self._device if self._device.type == "cuda" else -1)

    def _largest_step(self) -> None:
        """Run the most tokens and draws that a step may have, in the costliest way."""
        rows, draws = self._settings.max_step_tokens, self.most_draws
        length = min(rows, BLOCK_TOKENS, self.checkpoint.context_tokens)
        chunks = [
            Chunk([0] * length, 0, [n], logits=min(length, max(0, draws - n * length)))
            for n in range(-(-rows // length))
        ]
        cache = self.new_cache(len(chunks))
        logits = self.run(chunks, cache)
        choose(logits, [Draw(SamplingParams(1, logprobs=MOST_LOGPROBS), position=0)] * len(logits))


def _adaptable(settings: EngineSettings) -> list[str]:
    return [layer.name for layer in settings.adapters.layers] if settings.adapters else []


def _load_on_cpu(checkpoint: Checkpoint, settings: EngineSettings, thread_count: int) -> Model:
    from sordino.replicas.executor.cpu.llama import CpuLlama
    from sordino.replicas.executor.cpu.thread_pool import ThreadPool

    threads, int8 = ThreadPool(thread_count), settings.quantization == "int8"
    if checkpoint.rope is None:
        # Imported late: the Llama family does without transformers' memory and start-up time.
        from sordino.replicas.executor.transformers.cpu import CpuKernels
        from sordino.replicas.executor.transformers.model import TransformersModel

        return TransformersModel(checkpoint, CpuKernels(threads, int8), _adaptable(settings))
    weights = Weights(checkpoint, torch.device("cpu"))
    model = CpuLlama(checkpoint, weights, rope=checkpoint.rope, threads=threads, int8=int8)
    weights.check_all_taken()
    return model


def _load_on_cuda(checkpoint: Checkpoint, settings: EngineSettings, device: torch.device) -> Model:
    if torch.cuda.get_device_capability(device) < (8, 0):
        raise UnsupportedModelError("the GPU lacks bfloat16: it needs compute capability 8.0")
    if not find_spec("triton"):
        raise UnsupportedModelError("the GPU's kernels need Triton, which is not installed")
    from sordino.replicas.executor.cuda.graphs import Graphed, record
    from sordino.replicas.executor.cuda.llama import CudaLlama

    max_rank = settings.adapters.max_rank if settings.adapters else 0
    try:
        with torch.cuda.device(device):
            if checkpoint.rope is None:
                from sordino.replicas.executor.transformers.cuda import CudaKernels
                from sordino.replicas.executor.transformers.model import TransformersModel

                kernels = CudaKernels(device, torch.bfloat16, max_rank)
                return TransformersModel(checkpoint, kernels, _adaptable(settings))
            weights = Weights(checkpoint, device)
            model = CudaLlama(checkpoint, weights, checkpoint.rope, max_rank)
    except torch.OutOfMemoryError:
        raise UnsupportedModelError("the weights do not fit in the GPU's free memory") from None
    weights.check_all_taken()
    return Graphed(model, settings.max_step_tokens, record)
