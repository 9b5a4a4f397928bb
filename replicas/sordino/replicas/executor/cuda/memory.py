"""How many blocks of KV cache fit in a replica's share of its GPU."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from sordino.replicas.model.checkpoint import UnsupportedModelError
from sordino.replicas.protocol.request import BLOCK_TOKENS
from sordino.replicas.protocol.settings import EngineSettings

_GIB = 2**30
_UNCOUNTED_BYTES = _GIB  # CUDA's context and loaded kernels, which torch does not see
_SLACK_BYTES = _GIB // 4  # for the allocator's rounding
_ADAPTER_BYTES = 2  # for each parameter


class Memory(NamedTuple):
    total_bytes: int
    free_bytes: int
    held_bytes: int  # by this replica: its weights
    working_bytes: int  # one cache's graphs, and the largest pass with its sampling


def measure(largest_step: Callable[[], object]) -> Memory:
    """Run the largest step once, and report the memory that it needs and that is free."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    largest_step()
    torch.cuda.synchronize()
    working = torch.cuda.max_memory_reserved() - before
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    return Memory(total, free, torch.cuda.memory_reserved(), working)


def pool_blocks(
    memory: Memory, settings: EngineSettings, block_bytes: int, scratch_blocks: int
) -> int:
    """Count the blocks that fit, and raise if they are fewer than `kv_cache_tokens` needs."""
    share = int(settings.gpu_share * memory.total_bytes) - memory.held_bytes - _UNCOUNTED_BYTES
    # Twice, since a check or a calibration has a cache and graphs of its own beside the pool's.
    reserve = 2 * memory.working_bytes + scratch_blocks * block_bytes + _SLACK_BYTES
    if limits := settings.adapters:
        reserve += limits.slots * limits.most_parameters * _ADAPTER_BYTES
    blocks = max(0, min(share, memory.free_bytes) - reserve) // block_bytes
    if blocks < max(1, settings.kv_cache_tokens // BLOCK_TOKENS):
        raise UnsupportedModelError(
            f"kv_cache_tokens needs {settings.kv_cache_tokens} tokens, but {blocks * BLOCK_TOKENS} "
            f"fit: the replica may fill {settings.gpu_share:.0%} of the GPU's "
            f"{memory.total_bytes / _GIB:.1f} GiB, its weights take "
            f"{memory.held_bytes / _GIB:.1f} GiB, {memory.free_bytes / _GIB:.1f} GiB are free, "
            f"and it keeps {reserve / _GIB:.1f} GiB for its work and its adapters"
        )
    return blocks
