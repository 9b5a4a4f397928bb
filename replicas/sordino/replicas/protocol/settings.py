"""What an operator can set about an engine."""

from dataclasses import dataclass, field

from sordino.replicas.protocol.adapters import AdapterLimits
from sordino.replicas.protocol.request import BLOCK_TOKENS

MOST_DRAFTS = 11  # for one request in one step
_HUNG_S, _HUNG_STEPS = 30, 20


@dataclass(frozen=True, slots=True)
class EngineSettings:
    model_dir: str
    device: str = "auto"  # "auto" is CUDA where there is one
    kv_cache_tokens: int = 32_768
    max_rows: int = 64  # requests in one forward pass
    max_step_tokens: int = 256  # tokens in one forward pass
    gpu_share: float = 1.0  # the part of its GPU's memory that the replica may fill
    threads: int | None = None  # None leaves the count to torch
    low_priority: bool = False  # yield the CPU to a front on the same machine
    speculation: bool = False
    quantization: str = "none"  # or "int8", on the CPU
    # Computed at start and pinned for every scope, in blocks beyond `kv_cache_tokens`.
    public_prefixes: tuple[tuple[int, ...], ...] = field(default=(), repr=False)
    adapters: AdapterLimits | None = None
    block_tokens: int = BLOCK_TOKENS  # no setting: vLLM's kernels may need a multiple of ours

    @property
    def blocks(self) -> int:
        return self.kv_cache_tokens // self.block_tokens

    @property
    def hung_s(self) -> float:
        """The least time after which an engine counts as hung.

        A GPU can hang without an error. The time is longer at idle priority, where an engine may
        only be starved.
        """
        return _HUNG_S * (10 if self.low_priority else 1)

    def hung_after_s(self, expected_s: float) -> float:
        """Return the time after which a step that should take `expected_s` counts as hung."""
        return self.hung_s + _HUNG_STEPS * expected_s
