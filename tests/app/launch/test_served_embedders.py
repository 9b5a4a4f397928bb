"""What is found and refused, before any start, of an embedding pool on vLLM or on an upstream."""

import json
import shutil
from pathlib import Path

import pytest

from sordino.app.config.loading import load_config
from sordino.app.inputs import model_files
from sordino.app.launch.preflight import find_models, prepare, prepare_again
from sordino.app.protocol.errors import SetupError
from tests.replicas.models import MINILM, download
from tests.server import config_of, write_config

URLS = {"urls": ["http://127.0.0.1:1"]}
VLLM = {"backend": "vllm", "command": "true"}
POOLS = [{"upstream": URLS}, {"engine": VLLM}]


@pytest.fixture
def folder(tmp_path):
    """Return a copy of MiniLM with no weights."""
    weights = shutil.ignore_patterns("*.safetensors")
    return shutil.copytree(download(MINILM), tmp_path / "model", ignore=weights)


def configured(folder, model=None, tenant=None, **pool):
    pools = {"shared": {"task": "embed"} | pool}
    config = config_of(model or str(folder), {"a": tenant or {}}, pools=pools)
    return load_config(write_config(folder.parent, config))


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("pool", POOLS)
def test_only_an_upstream_spares_the_weights(folder, monkeypatch, pool):
    def snapshot(_, allow_patterns, **__):
        asked.extend(allow_patterns)
        return folder

    asked = []
    monkeypatch.setattr(model_files, "snapshot_download", snapshot)
    (model,) = find_models(configured(folder, MINILM, **pool), ["shared"], Path()).values()
    assert model.embedder.dimensions.whole == 384
    assert any("safetensors" in each for each in asked) == ("upstream" not in pool)


@pytest.mark.parametrize(
    "pool",
    [
        {"upstream": URLS | {"context_tokens": 128}},
        {"engine": VLLM | {"args": "--max-model-len 128"}},
    ],
)
def test_a_stated_context_limits_each_input_and_a_reload_can_lift_it(folder, pool):
    spec = prepare(configured(folder, **pool), folder)
    assert spec.models["shared"].embedder.input_tokens == 128
    assert spec.context_tokens("shared") == 32_768
    unstated = POOLS["engine" in pool]
    again = prepare_again(configured(folder, **unstated), folder, {}, spec)
    assert again.models["shared"].embedder.input_tokens == 256


@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize(
    ("pooling", "reason"),
    [
        ({"pooling_mode_max_tokens": True}, "its pooling is max and mean"),
        ({"include_prompt": False}, "it sets include_prompt: false"),
    ],
)
def test_a_pooling_that_servers_lack_is_refused_by_name(folder, pool, pooling, reason):
    edit(folder / "1_Pooling/config.json", **pooling)
    edit(folder / "config_sentence_transformers.json", prompts={"query": "query: "})
    assert find_models(configured(folder), ["shared"], folder)["shared"].embedder
    with pytest.raises(SetupError, match=reason):
        find_models(configured(folder, **pool), ["shared"], folder)


@pytest.mark.parametrize(
    ("pool", "tenant", "reason"),
    [
        ({"upstream": URLS | {"prefix_cache": False}}, {}, "prefix_cache: does not go with"),
        ({"engine": VLLM, "adapters": {}}, {}, "takes no adapters"),
        ({"upstream": URLS}, {"sensitive": True}, "needs a pool to itself"),
    ],
)
def test_a_setting_that_it_cannot_keep_is_refused(folder, pool, tenant, reason):
    with pytest.raises(SetupError, match=reason):
        configured(folder, tenant=tenant, **pool)
