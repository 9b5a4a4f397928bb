"""Checks a machine with a GPU: the CUDA tests, batch invariance, and speed beside vLLM.

It needs no Ray. With no --model it needs no download either: it makes one of Llama 3 8B's shape,
with random weights. It fails if a test does, or if the built-in engine is not batch-invariant.
"""

import argparse
import asyncio
import gc
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

from sordino.replicas.backends.builtin import BuiltinBackend
from sordino.replicas.backends.upstream.backend import ServedModel
from sordino.replicas.backends.vllm.backend import VllmBackend
from sordino.replicas.backends.vllm.launch import Launch
from sordino.replicas.model.outline import outline
from sordino.replicas.protocol.settings import EngineSettings
from tests.replicas import models

TESTS = "tests/replicas/executor/test_cuda.py"
LOADS = [(1, 128, 64), (16, 128, 64), (128, 128, 64), (16, 2000, 1)]  # requests, tokens in and out
CONTEXT_TOKENS, REPEATS = 2048, 3
LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
    "max_position_embeddings": 8192,
    "eos_token_id": models.EOS,
}


def save_random_model(folder):
    with torch.device("cuda"):
        config = transformers.LlamaConfig(**LLAMA_8B)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    tokenizer = models.byte_level_tokenizer()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


async def tokens_per_s(backend, count, prompt_tokens, answer_tokens):
    """Of the answers, or of the prompts where an answer is one token."""
    prompts = (models.random_prompt(prompt_tokens, time.time_ns() + n) for n in range(count))
    requests = [models.make_request(p, answer_tokens, str(n)) for n, p in enumerate(prompts)]
    started_s = time.monotonic()
    answers = await models.together(backend, requests)
    assert [len(each) for each in answers] == [answer_tokens] * count
    tokens = answer_tokens if answer_tokens > 1 else prompt_tokens
    return count * tokens / (time.monotonic() - started_s)


async def measure(make_backend):
    gc.collect()
    torch.cuda.empty_cache()
    backend = make_backend()
    try:
        is_invariant = (await backend.capabilities()).invariant
        print(f"\n{backend.hardware}\nbatch-invariant: {is_invariant}", flush=True)
        print(await backend.measure(32, 1024), flush=True)
        rates = []
        for load in LOADS:
            runs = [await tokens_per_s(backend, *load) for _ in range(REPEATS)]
            print("{} requests, {} tokens in, {} out:".format(*load), *(f"{r:.0f}" for r in runs))
            rates.append(statistics.median(runs))
        return is_invariant, rates
    finally:
        await backend.stop()


def compare(folder, vllm, device="cuda"):
    settings = EngineSettings(folder, device, max_rows=256, max_step_tokens=2048)
    is_invariant, ours = asyncio.run(measure(lambda: BuiltinBackend(settings)))
    if vllm:
        _, vocab_size, eos_ids = outline(Path(folder))
        model = ServedModel(folder, vocab_size, tuple(eos_ids), CONTEXT_TOKENS)
        launch = Launch(tuple(vllm), (), float(device == "cuda"), CONTEXT_TOKENS, settings)
        _, theirs = asyncio.run(measure(lambda: VllmBackend(launch, model)))
        ratios = (f"{a / b:.2f}" for a, b in zip(ours, theirs, strict=True))
        print("\nThe built-in engine's tokens a second, over vLLM's:", *ratios)
    else:
        print("\nvLLM was not measured. Name it with --vllm.")
    return is_invariant


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a folder, or a name on the hub")
    parser.add_argument("--vllm", type=shlex.split, help="its command, such as vllm-env/bin/vllm")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("torch sees no GPU here.")
    print(f"torch {torch.__version__}, transformers {transformers.__version__}", flush=True)
    # They need no Redis, which the folders above theirs would start.
    options = ["-q", "--tb=short", "--numprocesses=4", "--confcutdir=tests/replicas"]
    failed = subprocess.call([sys.executable, "-m", "pytest", *options, TESTS])
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.model or save_random_model(scratch)
        folder = folder if Path(folder).is_dir() else models.download(folder)
        is_invariant = compare(folder, args.vllm)
    if failed or not is_invariant:
        raise SystemExit("Failed: " + ("the tests" if failed else "batch invariance"))


if __name__ == "__main__":
    main()
