"""8-bit weights on the CPU."""

import pytest
import torch

from sordino.replicas.executor.cpu import int8, matmul
from sordino.replicas.executor.cpu.thread_pool import ThreadPool
from tests.replicas.models import (
    load_runner,
    logits_in_chunks,
    random_prompt,
    reference_logits,
    save_tiny,
)


@pytest.mark.slow
@pytest.mark.parametrize("inputs", [7, 64, 100])
def test_a_product_is_that_of_the_rounded_weights_and_no_row_touches_another(inputs):
    weight, bias, rows = torch.randn(37, inputs), torch.randn(37), torch.randn(13, inputs)
    weight[0] = 0
    rows[1], rows[2], rows[3, -1], rows[4, 0] = 0, 1e20, torch.nan, torch.inf
    linear = matmul.Linear(ThreadPool(2), weight, bias, in_int8=True)
    out, finite = linear(rows), [0, 1, 2, *range(5, 13)]
    error = (out - (rows @ int8.rounded(weight).T + bias)).abs().amax(1)
    assert (error <= 1e-3 * rows.abs().amax(1))[finite].all()
    assert out[3:5].isnan().all()
    assert all(torch.equal(linear(rows[n : n + 1])[0], out[n]) for n in finite)
    assert (int8.rounded(weight) - weight).abs().max() <= weight.abs().max() / 250
    looked_up = matmul.weight_rows(linear.packed, torch.arange(37).numpy(), inputs)
    assert torch.equal(torch.from_numpy(looked_up), int8.rounded(weight))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "overrides"), [("llama", {}), ("qwen2", {"tie_word_embeddings": True}), ("gpt2", {})]
)
def test_logits_are_close_to_float32_and_the_same_bits_however_cut(tmp_path, family, overrides):
    folder, tokens = save_tiny(tmp_path, family, **overrides), random_prompt(700)
    runner, exact = load_runner(folder, quantization="int8"), reference_logits(folder, tokens)
    whole = logits_in_chunks(runner, tokens, 700)
    assert 1e-3 < (whole - exact).std() / exact.std() < 0.05
    on_three = load_runner(folder, quantization="int8", threads=3)
    for each, step, stranger in [(runner, 1, 0), (on_three, 61, 2), (runner, 300, 33)]:
        assert torch.equal(logits_in_chunks(each, tokens, step, torch.nan, stranger), whole)
