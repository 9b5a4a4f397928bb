"""The GPU's kernels in Triton's interpreter, in float32. test_cuda_logic.py runs this file."""

import weakref
from functools import partial

import pytest
import torch

from sordino.replicas.executor.batch import Chunk
from sordino.replicas.executor.cuda import graphs, layout, lora, sampling, tiles
from sordino.replicas.executor.cuda.graphs import Graphed
from sordino.replicas.executor.cuda.llama import CudaLlama
from sordino.replicas.executor.cuda.matmul import Linear
from sordino.replicas.executor.cuda.rows import gate
from sordino.replicas.executor.lora import Lora
from sordino.replicas.executor.transformers.cuda import CudaKernels
from sordino.replicas.executor.transformers.model import TransformersModel
from sordino.replicas.executor.weights import Weights
from sordino.replicas.model.adapter import read_adapter
from sordino.replicas.model.checkpoint import inspect_checkpoint
from tests.replicas.adapters import limits_of, reference_adapted, save_adapter
from tests.replicas.executor import sampling_cases
from tests.replicas.executor.interpreter import (
    mend_interpreter,
    multiply_in_order,
    quicken_interpreter,
)
from tests.replicas.models import (
    load_runner,
    logits_in_chunks,
    random_prompt,
    reference_logits,
    save_tiny,
)

mend_interpreter()
quicken_interpreter()

CPU = torch.device("cpu")
WINDOW = {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 0}
SMALL = {"num_hidden_layers": 1, "num_attention_heads": 3, "num_key_value_heads": 1}


class Recorder:
    """Like a graph, a replay uses the recorded tensors and overwrites its previous result."""

    def __init__(self):
        self.replayed_rows = []

    def __call__(self, passes):
        return [partial(self._replay, forward, forward()) for forward in passes]

    def _replay(self, forward, result):
        self.replayed_rows.append(len(result))
        return result.copy_(forward())


def interpreted(folder, record=None, rows=1, limits=None):
    max_rank, names = (limits.max_rank, [e.name for e in limits.layers]) if limits else (0, [])
    runner, checkpoint = load_runner(folder), inspect_checkpoint(str(folder))
    if checkpoint.rope is None:
        runner._model = TransformersModel(
            checkpoint, CudaKernels(CPU, torch.float32, max_rank), names
        )
    else:
        model = CudaLlama(checkpoint, Weights(checkpoint, CPU), checkpoint.rope, max_rank)
        runner._model = Graphed(model, rows, record or Recorder())
    return runner


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("qwen2", {"num_attention_heads": 4, "intermediate_size": 140}),
        ("qwen3", SMALL | WINDOW | {"head_dim": 24}),
        ("llama", SMALL | {"num_attention_heads": 4, "head_dim": 128}),
        ("gpt2", {"n_layer": 1}),
    ],
)
def test_logits_match_transformers_over_stale_slots(tmp_path, family, overrides):
    folder, tokens = save_tiny(tmp_path, family, **overrides), random_prompt(45)
    logits = logits_in_chunks(interpreted(folder), tokens, 41, torch.nan, stranger=1)
    torch.testing.assert_close(logits, reference_logits(folder, tokens), atol=2e-4, rtol=0)


def test_chunking_changes_no_bit(tmp_path, monkeypatch):
    """The window makes a token's first tile of keys depend on the tokens beside it."""
    multiply_in_order(monkeypatch.setattr)
    runner, tokens = interpreted(save_tiny(tmp_path, "qwen2", **SMALL, **WINDOW)), random_prompt(44)
    whole = logits_in_chunks(runner, tokens, 44)
    assert torch.equal(logits_in_chunks(runner, tokens, 39, stranger=2), whole)


@pytest.mark.parametrize("window", [{}, WINDOW | {"sliding_window": 70}], ids=["full", "window"])
def test_a_token_has_the_same_bits_whether_its_keys_are_split_or_not(tmp_path, monkeypatch, window):
    """Prefilled, one program takes all three of its segments. Decoded, each has its own."""
    multiply_in_order(monkeypatch.setattr)
    monkeypatch.setattr(layout, "SEGMENT_KEYS", 64)
    folder, tokens = save_tiny(tmp_path, "qwen2", **SMALL, **window), random_prompt(140)
    runner, blocks = interpreted(folder, rows=2), range(9)
    cache = runner.new_cache(9).fill_(torch.nan)
    whole = runner.run([Chunk(tokens, 0, blocks, 140)], cache)
    torch.testing.assert_close(whole, reference_logits(folder, tokens), atol=2e-4, rtol=0)

    def again(*spans):
        chunks = [Chunk(tokens[start:end], start, blocks, end - start) for start, end in spans]
        expected = torch.cat([whole[start:end] for start, end in spans])
        return torch.equal(runner.run(chunks, cache), expected)

    assert again((139, 140))
    assert again((63, 64), (64, 65), (127, 128), (128, 129))
    assert again((110, 135))  # two runs, of which one crosses a border
    monkeypatch.setattr(layout, "MOST_PARTS", 4)
    assert again((130, 131), (131, 132), (70, 71))  # there is room to split only the first

    # The control: the bits do follow the order of the sums.
    monkeypatch.setattr(layout, "SEGMENT_KEYS", 256)
    assert not again((136, 140))


def test_every_tile_gives_the_same_bits_and_so_does_a_gate_within_the_product(monkeypatch):
    multiply_in_order(monkeypatch.setattr)
    torch.manual_seed(0)
    rows, weight, bias = torch.randn(150, 70), torch.randn(268, 70), torch.randn(268)
    expected = Linear(weight, bias)(rows)
    torch.testing.assert_close(expected, rows @ weight.T + bias, atol=1e-4, rtol=0)
    for tile in {*tiles.NARROW.values(), *tiles.WIDE.values()}:
        assert torch.equal(Linear(weight, bias)(rows, tile), expected)
        assert torch.equal(Linear(weight, bias, gates=True)(rows, tile), gate(expected))


def test_a_product_covers_more_rows_than_one_group_of_tiles():
    torch.manual_seed(0)
    rows, weight = torch.randn(17 * 16 + 3, 64), torch.randn(32, 64)
    product = Linear(weight)(rows, tiles.Tile(rows=16, outputs=16, warps=1, stages=1))
    torch.testing.assert_close(product, rows @ weight.T, atol=1e-4, rtol=0)


def test_a_streams_next_indices_are_made_before_its_step(tmp_path, monkeypatch):
    runner = interpreted(save_tiny(tmp_path, **SMALL), rows=2)
    cache = runner.new_cache(3).normal_()
    plain, events = cache.clone(), []
    runner.run([Chunk([1], 15, [2], 1), Chunk([3], 4, [0], 1)], cache)
    plain.copy_(cache)
    step = [Chunk([7], 16, [2, 1], 1), Chunk([8], 5, [0], 1)]  # with a block that it lacked then

    def noting(event, function):
        return lambda *args: events.append(event) or function(*args)

    monkeypatch.setattr(graphs, "Template", noting("indices", layout.Template))
    monkeypatch.setattr(CudaLlama, "head", noting("launched", CudaLlama.head))
    logits = runner.run(step, cache)
    assert events == ["launched", "indices"]
    assert torch.equal(logits, runner.run(step, plain))


def test_sampling_makes_numpys_choices(monkeypatch):
    monkeypatch.setattr(sampling, "_MOST_TILE", 128)  # so that a row has three, and part of one
    sampling_cases.check_against_numpy(sampling.choose_on_device, CPU, every=13)


@pytest.mark.parametrize(("family", "shape"), [("llama", SMALL), ("gpt2", {"n_layer": 1})])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_adapters_match_peft_in_any_batch_and_in_a_graph(tmp_path, monkeypatch, family, shape):
    multiply_in_order(monkeypatch.setattr)
    model, tokens = save_tiny(tmp_path / "model", family, **shape), random_prompt(13)
    folders = [save_adapter(model, tmp_path / f"{rank}", rank, r=rank) for rank in (20, 3)]
    runner = interpreted(model, rows=4, limits=(limits := limits_of(model)))
    pack, sites = partial(lora.pack, CPU, torch.float32), runner._model.sites
    own, other = (Lora.of(read_adapter(each, limits)[0], sites, pack) for each in folders)
    whole = logits_in_chunks(runner, tokens, 13, stranger=2, loras=(own, None))
    with torch.no_grad():
        expected = reference_adapted(model, folders[0])(input_ids=torch.tensor([tokens])).logits[0]
    torch.testing.assert_close(whole, expected, atol=2e-4, rtol=0)
    assert torch.equal(logits_in_chunks(runner, tokens, 11, 0, 1, (own, other)), whole)


def test_a_padded_replay_equals_a_plain_pass_and_writes_only_its_own_slots(tmp_path):
    recorder = Recorder()
    runner = interpreted(save_tiny(tmp_path, **SMALL), recorder, rows=3)
    cache = runner.new_cache(4).normal_()
    steps = [
        [Chunk([1, 2], 15, [3, 1], 2), Chunk([3], 4, [2], 0)],
        [Chunk([4], 17, [3, 1], 1), Chunk([5], 5, [2], 1)],
    ]
    before, plain = cache.clone(), cache.clone()
    expected = [runner.run(chunks, plain) for chunks in steps]
    assert recorder.replayed_rows == []  # the copy has no graphs
    replayed = [runner.run(chunks, cache) for chunks in steps]
    assert recorder.replayed_rows == [4, 2]
    assert all(map(torch.equal, replayed, expected))
    assert torch.equal(cache, plain)
    written = (cache != before)[0].flatten(2).any(2).nonzero().tolist()
    assert written == [[1, 0], [1, 1], [2, 4], [2, 5], [3, 15]]


def test_graphs_end_with_their_cache(tmp_path):
    recorded = []

    def record(_):
        def replay():
            """A real graph holds addresses, and no reference to its cache."""

        recorded.append(weakref.ref(replay))
        return [replay]

    runner = interpreted(save_tiny(tmp_path, **SMALL), record)
    caches = [runner.new_cache(1), runner.new_cache(1)]
    del caches[0]
    assert [each() is not None for each in recorded] == [False, True]
