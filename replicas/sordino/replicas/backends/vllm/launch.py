"""The command line and the environment that a replica gives its vLLM."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from sordino.replicas.backends.vllm.plugin.messages import SOCKET_VARIABLE
from sordino.replicas.protocol.hardware import cpu_name, gpu_name
from sordino.replicas.protocol.settings import EngineSettings

MODEL_NAME = "model"
# In the replica's private folder: the copy of the scheduler class, and the socket that it calls.
PLUGIN_PATH, PASSES_SOCKET = "python/sordino_plugin", "passes"

_GPU_MEMORY_FRACTION = 0.9  # of the replica's share
_CPU_BLOCK_TOKENS = 32  # the least that its kernels take
_RANKS = 8, 16, 32, 64, 128, 256, 512  # the values that vLLM takes for --max-lora-rank
# Any other variable may hold a key, or put our packages before vLLM's.
_INHERITED_PREFIXES = (
    "PATH HOME USER LANG LC_ XDG_ LD_ CC CXX HF_HOME HF_HUB_ "
    "VLLM_ CUDA NVIDIA_ NCCL_ HIP_ ROC TORCH PYTORCH_ TRITON_ FLASHINFER_"
)
_WITHHELD_SUFFIXES = "_KEY", "VLLM_SERVER_DEV_MODE"


@dataclass(frozen=True)
class Launch:
    command: tuple[str, ...]
    args: tuple[str, ...]
    gpus: float
    context_tokens: int
    settings: EngineSettings
    has_class: bool = False  # it runs Sordino's scheduler class
    reserved_shares: tuple[float, ...] = ()  # which the class must keep

    def hardware(self, version: str) -> str:
        """Describe all that the speed of this vLLM depends on."""
        device = f"{max(self.gpus, 1):g} x {gpu_name()}" if self.gpus else cpu_name()
        described = f"{device}, vLLM {version} {' '.join((*self.command, *self.args))}"
        return f"{described}, with the scheduler class" if self.has_class else described

    def arguments(self, socket: Path) -> list[str]:
        """Build the command line: our defaults, the operator's flags, then our fixed ones.

        The last use of a flag counts, so the operator can replace the defaults and nothing else.
        """
        defaults: dict[str, object] = {
            "generation-config": "vllm",  # not the model's: a request states all its settings
            "structured-outputs-config": '{"backend": "guidance"}',
        }
        if self.gpus:
            defaults["gpu-memory-utilization"] = round(_GPU_MEMORY_FRACTION * min(self.gpus, 1), 4)
        if self.gpus > 1 and not any(a.startswith(("-pp", "--pipeline")) for a in self.args):
            defaults["tensor-parallel-size"] = int(self.gpus)
        fixed = {
            "uds": socket,
            "served-model-name": MODEL_NAME,
            "max-model-len": self.context_tokens,
            "max-num-seqs": self.settings.max_rows,
            "max-num-batched-tokens": self.settings.max_step_tokens,
        }
        switches = ["--enable-prompt-tokens-details", "--disable-uvicorn-access-log"]
        if self.has_class:
            fixed["scheduler-cls"] = f"{Path(PLUGIN_PATH).name}.scheduler.ReplicaScheduler"
            # The replica plans each pass from the last one's tokens, and has one table of blocks.
            switches += ["--no-async-scheduling", "--disable-hybrid-kv-cache-manager"]
            if not self.gpus:
                defaults["block-size"] = _CPU_BLOCK_TOKENS
        elif not self.gpus:
            # On a CPU, vLLM 0.32 dies if it cuts a sampled prompt with a seed into chunks.
            switches.append("--no-enable-chunked-prefill")
            fixed["max-num-batched-tokens"] = max(self.context_tokens, self.settings.max_rows)
        if limits := self.settings.adapters:
            switches.append("--enable-lora")
            fixed["max-lora-rank"] = min(rank for rank in _RANKS if rank >= limits.max_rank)
            fixed["max-loras"] = limits.slots + 1  # for the bare model's blank one
            # vLLM cannot be told to free an adapter, so leave room for those unloaded lately.
            fixed["max-cpu-loras"] = 2 * (limits.slots + 1)
        serve = *self.command, "serve", self.settings.model_dir
        return [*serve, *_flags(defaults), *self.args, *_flags(fixed), *switches]

    def environment(self, inherited: Mapping[str, str], private: Path) -> dict[str, str]:
        """Build the environment: our defaults, what may be inherited, then our fixed values."""
        defaults = {
            "VLLM_BATCH_INVARIANT": str(int(self.gpus > 0)),  # it has such kernels for GPUs alone
        }
        fixed = {
            "VLLM_NO_USAGE_STATS": "1",
            "DO_NOT_TRACK": "1",
            "HF_HUB_OFFLINE": "1",
            "VLLM_USE_FLASHINFER_SAMPLER": "0",  # it needs nvcc, and no request with a seed uses it
            # Its workers listen for each other, with no authentication.
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "VLLM_RPC_BASE_PATH": str(private),
            "TMPDIR": str(private),
            "VLLM_ALLOW_RUNTIME_LORA_UPDATING": str(int(bool(self.settings.adapters))),
            "OMP_NUM_THREADS": str(self.settings.threads or 1),
        }
        if self.has_class:
            fixed["PYTHONPATH"] = str((private / PLUGIN_PATH).parent)
            fixed[SOCKET_VARIABLE] = str(private / PASSES_SOCKET)
        if not self.gpus:
            fixed["CUDA_VISIBLE_DEVICES"] = ""
            # If vLLM bound its threads, replicas would take the same cores.
            defaults["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
        if folder := os.path.dirname(self.command[0]):  # noqa: PTH120 (a bare name has none)
            fixed["PATH"] = f"{folder}:{inherited.get('PATH', os.defpath)}"  # for its compilers
        names = (name for name in inherited if name.startswith(tuple(_INHERITED_PREFIXES.split())))
        kept = {name: inherited[name] for name in names if not name.endswith(_WITHHELD_SUFFIXES)}
        return defaults | kept | fixed


def _flags(values: Mapping[str, object]) -> list[str]:
    return [word for name, value in values.items() for word in (f"--{name}", str(value))]
