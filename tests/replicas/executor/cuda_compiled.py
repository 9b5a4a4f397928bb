"""Compiles what a step launches, for GPUs that are absent. test_cuda_logic.py runs this.

With `-s` it prints each kernel's registers and shared memory.
"""

import re
import subprocess
from typing import NamedTuple

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from sordino.replicas.executor.batch import Batch, Chunk
from sordino.replicas.executor.cuda import matmul, overlap, tiles
from sordino.replicas.executor.cuda.layout import Layout
from sordino.replicas.executor.cuda.llama import CudaLlama
from sordino.replicas.executor.cuda.sampling import choose_on_device
from sordino.replicas.executor.draws import Draw
from sordino.replicas.executor.weights import Weights
from sordino.replicas.model.checkpoint import inspect_checkpoint
from sordino.replicas.protocol.sampling_params import SamplingParams
from tests.replicas.models import save_tiny

CPU = torch.device("cpu")
# What a program may have: on the least of GPUs with bfloat16, and on an H100.
SHARED_BYTES = {80: matmul.LEAST_SHARED_BYTES, 90: 227 * 1024}
# Before Hopper, a product's operands take registers too, and attention lacks a few.
SPILLED_BYTES = {(80, "_attend"): 256}
# Llama 3 8B's heads. A product's code does not follow its sizes, if they are whole tiles.
SHAPE = {
    "hidden_size": 512,
    "intermediate_size": 512,
    "num_hidden_layers": 1,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 512,
}


class Kernel(NamedTuple):
    name: str
    ptx: str


class Compiler:
    """Notes each variant of a kernel that is launched, and runs none."""

    def __init__(self, capability, monkeypatch, folder):
        self.capability, self.variants, self._folder = capability, {}, folder
        self._target = GPUTarget("cuda", capability, 32)
        backend = make_backend(self._target)

        def note_variant(kernel, *args, grid, warmup, **named):
            bind = create_function_from_signature(kernel.signature, kernel.params, backend)
            bound, specialisation, given = bind(*args, **named)
            options, *source = kernel._pack_args(backend, named, bound, specialisation, given)
            key = kernel.__name__, str(specialisation), str(given)
            self.variants[key] = ASTSource(kernel, *source), options

        monkeypatch.setattr(JITFunction, "run", note_variant)
        monkeypatch.setattr(matmul, "shared_bytes", lambda _: SHARED_BYTES[capability])

    def compile(self):
        """Compiles them all, and checks that each fits in shared memory and in registers."""
        kernels = []
        for (name, *_), (source, options) in self.variants.items():
            compiled = triton.compile(source, self._target, options.__dict__)
            (cubin := self._folder / "kernel.cubin").write_bytes(compiled.asm["cubin"])
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin]
            usage = re.search(r"REG:(\d+) STACK:(\d+)", subprocess.check_output(command, text=True))
            registers, spilled_bytes, shared = (
                int(usage[1]),
                int(usage[2]),
                compiled.metadata.shared,
            )
            print(f"sm_{self.capability} {name}: {registers=} {spilled_bytes=} {shared=}")
            assert shared <= SHARED_BYTES[self.capability], name
            assert spilled_bytes <= SPILLED_BYTES.get((self.capability, name), 0), name
            kernels.append(Kernel(name, compiled.asm["ptx"]))
        return kernels


@pytest.fixture(params=[80, 90])
def compiler(request, monkeypatch, tmp_path):
    return Compiler(request.param, monkeypatch, tmp_path)


def run_passes(folder, family, max_rank=32, **overrides):
    """Yields after each of several passes, whose rows all take the same tiles."""
    folder = save_tiny(folder, family, dtype=torch.bfloat16, **SHAPE | overrides)
    checkpoint = inspect_checkpoint(folder)
    model = CudaLlama(checkpoint, Weights(checkpoint, CPU), checkpoint.rope, max_rank)
    for rows, start in ((1, 0), (2, 700), (7, 3), (16, 300), (61, 300)):
        batch = Batch([Chunk([0] * rows, start, range(48), rows)], 1, 1024, 48)
        layout = Layout.of(batch, model.run_tokens, CPU)
        model.head(layout, model.forward(layout, model.new_cache(48)), rows)
        yield


def instructions(kernel, pattern):
    return set(re.findall(rf"\b(?:{pattern})[\w.:]*", kernel.ptx))


def test_every_batch_uses_the_same_code_and_loads_whole_vectors(compiler, tmp_path):
    family, bias = {80: ("llama", False), 90: ("qwen3", True)}[compiler.capability]
    counts = {len(compiler.variants) for _ in run_passes(tmp_path, family, attention_bias=bias)}
    assert len(counts) == 1
    kernels = compiler.compile()
    assert len({kernel.name for kernel in kernels}) == 8
    for kernel in kernels:
        if kernel.name in ("_attend", "_shrink", "_expand"):
            assert instructions(kernel, r"cp\.async\.cg")  # which copies 16 bytes
            assert not instructions(kernel, r"ld\.global\.b16"), kernel.name
        if kernel.name in ("_attend", "_merge_parts"):  # they must round alike
            assert not instructions(kernel, r"fma\.rn\.f32")
        if kernel.name == "_attend":
            assert bool(instructions(kernel, r"wgmma\.mma_async")) == (compiler.capability == 90)


def test_every_tile_sums_with_one_kind_of_instruction_in_steps_of_16(compiler):
    weight = torch.empty(512, 512, dtype=torch.bfloat16)
    for tile in tiles.NARROW.values():
        matmul.Linear(weight)(weight, tile)
    for tile in tiles.WIDE.values():
        matmul.Linear(weight, gates=True)(weight, tile)
        matmul.Linear(weight, result=torch.float32)(weight, tile)
    expected = {80: "mma.sync.aligned.m16n_k16", 90: "wgmma.mma_async.sync.aligned.m64n_k16"}
    for kernel in compiler.compile():
        products = instructions(kernel, r"wgmma\.mma_async|mma\.sync")
        kinds = {re.sub(r"n\d+(k\d+).*", r"n_\1", each) for each in products}
        assert kinds == {expected[compiler.capability]}
        assert instructions(kernel, r"cp\.async\.cg")
        assert not instructions(kernel, r"ld\.global")


def test_a_kernel_that_overlaps_touches_no_memory_before_its_turn(monkeypatch, tmp_path):
    compiler = Compiler(90, monkeypatch, tmp_path)
    monkeypatch.setattr(overlap, "IS_WANTED", True)
    monkeypatch.setattr(overlap, "can_overlap", lambda _: True)
    next(run_passes(tmp_path, "llama", max_rank=0))
    kernels = compiler.compile()
    assert len({kernel.name for kernel in kernels}) == 5
    for kernel in kernels:
        first = re.search(r"griddepcontrol\.wait|(ld|st)\.global|cp\.async", kernel.ptx)
        assert first[0] == "griddepcontrol.wait", kernel.name


def test_one_kernel_samples_every_step(compiler, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "tolist", lambda results: [[[0, 0]]] * len(results))
    for rows, logprobs in ((1, None), (3, 7), (16, 20)):
        draws = [Draw(SamplingParams(1, top_p=0.9, logprobs=logprobs), 0)] * rows
        choose_on_device(torch.empty(rows, 128_256), draws)
    (kernel,) = compiler.compile()
    assert instructions(kernel, r"ld\.global\.v4")
