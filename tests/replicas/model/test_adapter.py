import json
import os
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from sordino.replicas.model.adapter import (
    CONFIG_FILE,
    WEIGHTS_FILE,
    inspect_adapter,
    read_adapter,
)
from sordino.replicas.model.lora_config import AdapterError
from tests.replicas.adapters import limits_of, save_adapter
from tests.replicas.models import save_tiny

FIRST = "base_model.model.model.layers.0.mlp.up_proj.lora_B.weight"


@pytest.fixture(scope="module")
def good(tiny, tmp_path_factory):
    return save_adapter(tiny, tmp_path_factory.mktemp("good"))


@pytest.fixture
def folder(good, tmp_path):
    return shutil.copytree(good, tmp_path / "adapter")


def config(**changes):
    def spoil(folder):
        path = folder / CONFIG_FILE
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return spoil


def weights(change):
    def spoil(folder):
        tensors = {name: each.clone() for name, each in load_file(folder / WEIGHTS_FILE).items()}
        change(tensors)
        save_file(tensors, folder / WEIGHTS_FILE)

    return spoil


def content(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


def pickled(name):
    def spoil(folder):
        (folder / WEIGHTS_FILE).unlink()
        torch.save({}, folder / name)

    return spoil


def pipe(folder):
    (folder / WEIGHTS_FILE).unlink()
    os.mkfifo(folder / WEIGHTS_FILE)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (shutil.rmtree, "there is no folder"),
        (lambda folder: (folder / CONFIG_FILE).unlink(), "has no adapter_config.json"),
        (pickled("adapter_model.bin"), "Pickles, such as .bin, are never read"),
        (pickled(WEIGHTS_FILE), "damaged"),
        (pipe, "has no adapter_model.safetensors"),
        (content(WEIGHTS_FILE, lambda data: data[:-5]), "damaged"),
        (content(WEIGHTS_FILE, lambda data: b""), "damaged"),
        (content(WEIGHTS_FILE, lambda data: b"\xff" * 8 + data[8:]), "a header of more than"),
        (content(CONFIG_FILE, lambda data: data[:-5]), "not valid JSON"),
        (content(CONFIG_FILE, lambda data: b"[" * 10**5), "nested too deeply"),
        (content(CONFIG_FILE, lambda data: data + b" " * 10**6), "more than 262,144 bytes"),
        (config(r=33), "its rank is 33, and the pool's adapters.max_rank is 32"),
        (config(r=4), "has shape (8, 72), but this model and the adapter's rank imply (4, 72)"),
        (config(r=True), "whole number for r"),
        (config(lora_alpha=float("nan")), "a number for lora_alpha"),
        (config(lora_alpha=10**400), "a number for lora_alpha"),
        (config(peft_type="IA3"), "only LORA"),
        (config(use_dora=True), "use_dora"),
        (config(bias="all"), "bias"),
        (config(modules_to_save=["lm_head"]), "modules_to_save"),
        (config(init_lora_weights="pissa"), "changes the model's own weights"),
        (config(alpha_pattern={"((.*)*)*x": 1}), "alpha_pattern holds a regular expression"),
        (config(rank_pattern={"[": 1}), "rank_pattern holds a regular expression that is not"),
        (config(rank_pattern=[1]), "rank_pattern must map"),
        (weights(lambda found: found.pop(FIRST)), f"it lacks {FIRST}"),
        (weights(dict.clear), "holds no weights"),
        (weights(lambda found: found[FIRST][0].fill_(torch.nan)), "hold NaN"),
        (weights(lambda found: found[FIRST][0].fill_(1e30)), "a number over"),
        (weights(lambda found: found.update({FIRST: found[FIRST].char()})), "is I8"),
        (weights(lambda found: found.update({"\x1b[2J": torch.ones(1)})), r"it holds '\x1b[2J'"),
    ],
)
def test_a_bad_adapter_is_refused_with_the_reason(tiny, folder, spoil, reason):
    spoil(folder)
    for read in (inspect_adapter, read_adapter):
        with pytest.raises(AdapterError, match=re.escape(reason)):
            read(str(folder), limits_of(tiny))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"target_modules": ["q_proj"]}, "weights for model.layers.0.self_attn.k_proj"),
        ({"target_modules": r".*\.0\..*"}, "weights for model.layers.1.self_attn.q_proj"),
        ({"target_modules": ["q_proj"], "layers_to_transform": 1}, "layers.0.self_attn.q_proj"),
        ({"exclude_modules": ["up_proj"]}, "weights for model.layers.0.mlp.up_proj"),
        ({"exclude_modules": ".*1.*v_proj"}, "weights for model.layers.1.self_attn.v_proj"),
        ({"use_something_newer": True}, "it sets 'use_something_newer'"),
    ],
)
def test_one_that_peft_would_run_otherwise_cannot_be_added(tiny, folder, changes, reason):
    config(**changes)(folder)
    with pytest.raises(AdapterError, match=re.escape(reason)):
        inspect_adapter(str(folder), limits_of(tiny))
    assert read_adapter(str(folder), limits_of(tiny))[1].rank == 8  # one that is stored loads


@pytest.mark.filterwarnings("ignore:.*(tie|embedding)")
@pytest.mark.parametrize(
    ("shape", "options", "reason"),
    [
        ({"intermediate_size": 90}, {}, "has shape"),
        ({"num_hidden_layers": 3}, {}, "no such layer"),
        ({"num_hidden_layers": 1}, {"target_modules": None}, "it lacks model.layers.1"),
        ({"family": "phi3"}, {}, "no such layer"),
        ({}, {"target_modules": ["q_proj", "lm_head"]}, "lm_head"),
        ({}, {"target_modules": ["embed_tokens"]}, "embed_tokens"),
    ],
)
def test_one_for_another_model_or_layer_is_refused(tiny, tmp_path, shape, options, reason):
    folder = save_adapter(save_tiny(tmp_path / "model", **shape), tmp_path / "adapter", **options)
    with pytest.raises(AdapterError, match=reason):
        inspect_adapter(folder, limits_of(tiny))


def test_a_link_may_lead_into_the_hubs_cache_and_nowhere_else(tiny, good, tmp_path):
    (snapshot := tmp_path / "snapshots" / "abc").mkdir(parents=True)
    for name in (CONFIG_FILE, WEIGHTS_FILE):
        (snapshot / name).symlink_to(f"../../blobs/{name}")
    (tmp_path / "blobs").symlink_to(good)
    with pytest.raises(AdapterError, match="leads out of its folder"):
        inspect_adapter(str(snapshot), limits_of(tiny))
    (tmp_path / "blobs").unlink()
    shutil.copytree(good, tmp_path / "blobs")
    assert inspect_adapter(str(snapshot), limits_of(tiny)).rank == 8


def test_the_digest_follows_what_is_computed_and_not_how_it_was_saved(tiny, good, folder):
    def digest(where):
        return inspect_adapter(str(where), limits_of(tiny)).digest

    for encoding in ("utf-8-sig", "utf-16"):
        text = json.dumps(json.loads((folder / CONFIG_FILE).read_bytes()), indent=1)
        (folder / CONFIG_FILE).write_text(text, encoding, newline="\r\n")
        assert digest(folder) == digest(good)
    shutil.copy(f"{good}/{CONFIG_FILE}", folder)
    config(lora_alpha=17)(folder)
    assert digest(folder) != digest(good)
