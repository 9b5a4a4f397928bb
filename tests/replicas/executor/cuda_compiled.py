"""Compiles what a forward pass launches, for GPUs that are absent. test_cuda_logic.py runs this."""

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from sordino.replicas.executor.batch import Batch, Chunk
from sordino.replicas.executor.cuda.layout import Layout
from sordino.replicas.executor.cuda.llama import CudaLlama
from sordino.replicas.executor.weights import Weights
from sordino.replicas.model.checkpoint import inspect_checkpoint
from tests.replicas.models import save_tiny

SHARED_MEMORY_BYTES = 99 * 1024  # the least that a GPU with bfloat16 gives a program
SHAPE = {"hidden_size": 512, "intermediate_size": 512, "num_attention_heads": 4, "head_dim": 128}


@pytest.mark.parametrize(
    ("capability", "family", "bias"), [(80, "llama", False), (90, "qwen3", True)]
)
def test_every_batch_uses_the_same_code_and_it_compiles(
    tmp_path, monkeypatch, capability, family, bias
):
    target = GPUTarget("cuda", capability, 32)
    backend, variants = make_backend(target), {}

    def note_variant(kernel, *args, grid, warmup, **named):
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        bound, specialisation, options = bind(*args, **named)
        _, *source = kernel._pack_args(backend, named, bound, specialisation, options)
        variants[kernel.__name__, str(specialisation)] = ASTSource(kernel, *source)

    monkeypatch.setattr(JITFunction, "run", note_variant)
    folder = save_tiny(tmp_path, family, dtype=torch.bfloat16, attention_bias=bias, **SHAPE)
    checkpoint, cpu = inspect_checkpoint(folder), torch.device("cpu")
    model = CudaLlama(checkpoint, Weights(checkpoint, cpu), checkpoint.rope, max_rank=32)
    counts = set()
    for rows in (1, 2, 7, 16, 65):
        batch = Batch([Chunk([0] * rows, 3, range(5), rows)], 1, 80, 5)
        model.forward(Layout.of(batch, model.run_tokens, cpu), model.new_cache(5))
        counts.add(len(variants))
    assert len(counts) == 1
    assert len({name for name, _ in variants}) == 8
    for source in variants.values():
        compiled = triton.compile(source, target)
        assert compiled.asm["cubin"]
        assert compiled.metadata.shared <= SHARED_MEMORY_BYTES
