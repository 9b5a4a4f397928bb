"""Adapters in the built-in engine, against PEFT."""

import pytest
import torch

from sordino.replicas.backends.adapter_cache import AdapterCache
from sordino.replicas.model.adapter import read_adapter
from tests.replicas.adapters import limits_of, reference_adapted, save_adapter, with_adapter
from tests.replicas.models import (
    SMOLLM,
    collect,
    download,
    ids,
    load_runner,
    logits_in_chunks,
    make_request,
    random_prompt,
    reference_greedy,
    save_tiny,
    start,
    together,
)

PATTERNS = {
    "rank_pattern": {"k_proj": 3, r"^model\.layers\.1\.mlp\.up_proj": 20},
    "alpha_pattern": {"layers.0.self_attn.v_proj": 40, "v_proj": 2, "^mlp.down_proj": 99},
}
CASES = {
    "every layer": ("llama", {}),
    "PEFT's default layers": ("qwen2", {"target_modules": None}),
    "one layer, in bfloat16": (
        "qwen3",
        {
            "layers_to_transform": [1],
            "target_modules": ["k_proj", "up_proj"],
            "dtype": torch.bfloat16,
        },
    ),
    "patterns and rsLoRA": ("llama", PATTERNS | {"use_rslora": True, "r": 17}),
    "regular expressions": (
        "llama",
        {
            "target_modules": r"^(?!.*gate).*_proj",
            "rank_pattern": {r".*\.layers\.1\..*_proj": 4, "[qk]_proj|up_proj": 12},
            "alpha_pattern": {r".*\.layers\.1\..*_proj": 40, r"\d+\.mlp\.(?!up)\w+": 3},
        },
    ),
    "Conv1D": ("gpt2", {"fan_in_fan_out": True}),
    "fused projections": ("phi3", {"r": 1}),
}


def loaded(tmp_path, name, **settings):
    family, options = CASES[name]
    model = save_tiny(tmp_path / "model", family)
    adapters = [save_adapter(model, tmp_path / f"{n}", n, **options) for n in range(2)]
    runner = load_runner(model, adapters=(limits := limits_of(model)), **settings)
    loras = [runner.load_lora(read_adapter(each, limits)[0]) for each in adapters]
    return runner, loras, reference_adapted(model, adapters[0])


@pytest.mark.filterwarnings("ignore:The following alpha_pattern")
@pytest.mark.parametrize("name", CASES)
def test_logits_are_pefts_and_no_mate_or_chunking_changes_a_bit(tmp_path, name):
    runner, (own, other), reference = loaded(tmp_path, name, threads=2)
    tokens = random_prompt(70)
    whole, bare = (logits_in_chunks(runner, tokens, 70, loras=(e, None)) for e in (own, None))
    with torch.no_grad():
        expected = reference(input_ids=torch.tensor([tokens])).logits[0]
    torch.testing.assert_close(whole, expected, atol=3e-4, rtol=0)
    assert (bare - expected).abs().max() > 0.05
    for step, mate in [(1, other), (7, None), (31, own)]:
        assert torch.equal(logits_in_chunks(runner, tokens, step, torch.nan, 5, (own, mate)), whole)
    assert torch.equal(logits_in_chunks(runner, tokens, 9, torch.nan, 5, (None, own)), bare)


@pytest.mark.parametrize("name", ["every layer", "Conv1D"])
def test_an_adapter_that_overflows_spoils_only_its_own_rows(tmp_path, name):
    runner, (own, other), _ = loaded(tmp_path, name)
    for pair in other.pairs:
        pair.b.fill_(torch.inf)
    tokens = random_prompt(20)
    assert logits_in_chunks(runner, tokens, 20, loras=(other, None)).isnan().all()
    alone = logits_in_chunks(runner, tokens, 20, loras=(own, None))
    assert torch.equal(logits_in_chunks(runner, tokens, 3, 0, 4, (own, other)), alone)


async def test_no_cached_block_crosses_between_adapters_or_from_a_public_prefix(tiny, tmp_path):
    limits, prompt = limits_of(tiny), random_prompt(70)
    plain = make_request(prompt, logprobs=0)
    one, other = (
        with_adapter(plain, save_adapter(tiny, tmp_path / f"{n}", n), limits) for n in (1, 2)
    )
    with start(tiny, adapters=limits) as worker:
        expected = await collect(AdapterCache(worker, limits), one)
    with start(tiny, adapters=limits, public_prefixes=(prompt[:32],)) as worker:
        cache = AdapterCache(worker, limits)
        answers = [await collect(cache, each) for each in (plain, other, one, one, plain)]
        assert await worker.check_invariance()
    assert [each.cached_tokens for each in answers] == [32, 0, 0, 64, 64]
    assert [each == expected for each in answers] == [False, False, True, True, False]


@pytest.mark.slow
async def test_a_real_models_greedy_text_is_pefts_with_adapters_mixed_in_a_batch(tmp_path):
    from transformers import AutoTokenizer

    limits = limits_of(model := download(SMOLLM))
    prompt = AutoTokenizer.from_pretrained(model).encode("The best way to cross a river is")
    folders = [
        save_adapter(model, tmp_path / "a", 1, 0.1, r=16),
        save_adapter(model, tmp_path / "b", 2, 0.5, target_modules=None),
    ]
    requests = [with_adapter(make_request(prompt, 24, f), f, limits) for f in folders]
    with start(model, adapters=limits) as worker:
        await together(cache := AdapterCache(worker, limits), requests)
        *answers, bare = await together(cache, [*requests, make_request(prompt, 24)])
    for folder, answer in zip(folders, answers, strict=True):
        assert ids(answer) == reference_greedy(reference_adapted(model, folder), prompt, 24)
        assert ids(answer) != ids(bare)
