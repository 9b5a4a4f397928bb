"""Reads the stand-in's command line and environment."""

import argparse
from pathlib import Path

from safetensors import safe_open

from sordino.replicas.protocol.adapters import AdapterLimits, LinearLayer

FLAWS = (
    "ignores-blocks",
    "ignores-masks",
    "ignores-biases",
    "ignores-top-p",
    "ignores-adapters",
    "ignores-the-class",
    "moved-a-module",
    "renamed-a-field",
    "changes-above-64-rows",
)
_NUMBERS = (
    "max-model-len max-num-seqs max-num-batched-tokens max-loras max-cpu-loras max-lora-rank "
    "num-gpu-blocks-override"
)
_TEXTS = "uds served-model-name generation-config structured-outputs-config dtype scheduler-cls"
_SWITCHES = (
    "enforce-eager enable-prompt-tokens-details disable-uvicorn-access-log enable-lora "
    "no-enable-chunked-prefill no-async-scheduling disable-hybrid-kv-cache-manager"
)


def parse(words, environment):
    parser = argparse.ArgumentParser("vllm")
    parser.add_argument("serve", choices=["serve"])
    parser.add_argument("model", type=Path)
    parser.add_argument("--block-size", type=int, default=128)
    parser.add_argument("--pipeline-parallel-size", type=int, default=1)
    parser.add_argument("--flaw", choices=FLAWS)
    for flag in _NUMBERS.split():
        parser.add_argument(f"--{flag}", type=int)
    for flag in _TEXTS.split():
        parser.add_argument(f"--{flag}")
    for flag in _SWITCHES.split():
        parser.add_argument(f"--{flag}", action="store_true")
    args = parser.parse_args(words)
    args.is_invariant = environment["VLLM_BATCH_INVARIANT"] == "1"
    args.is_v2 = environment.get("VLLM_USE_V2_MODEL_RUNNER") == "1"
    args.updates_adapters = environment["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] == "1"
    args.limits = None
    if args.enable_lora:
        args.limits = AdapterLimits(args.max_loras, args.max_lora_rank, projections(args.model))
    return args


def projections(model):
    """List a Llama's linear layers. To ask transformers for them would take five seconds."""
    with safe_open(model / "model.safetensors", "pt") as weights:
        names = [name for name in weights.keys() if name.endswith("_proj.weight")]  # noqa: SIM118
        return tuple(
            LinearLayer(name.removesuffix(".weight"), *weights.get_slice(name).get_shape())
            for name in names
        )
