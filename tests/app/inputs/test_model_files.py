import json

import pytest
from huggingface_hub.utils import filter_repo_objects

from sordino.app.hosting.startup_checks import pace_key
from sordino.app.inputs import model_files
from sordino.app.inputs.prompts import PromptEncoder
from sordino.app.protocol.errors import SetupError
from sordino.replicas.protocol.settings import EngineSettings
from tests.replicas.models import EOS, byte_level_tokenizer

WANTED = ["config.json", "model.safetensors", "additional_chat_templates/tool_use.jinja"]
UNWANTED = ["model.py", "model.bin", "onnx/config.json", "onnx/merges.txt", "models/a.safetensors"]


def test_a_download_takes_every_chat_template_and_no_other_format(monkeypatch):
    taken = []

    def snapshot_download(name, revision, **patterns):
        taken.extend(filter_repo_objects(WANTED + UNWANTED, **patterns))

    monkeypatch.setattr(model_files, "snapshot_download", snapshot_download)
    model_files.Model("", 1, 1, (), "commit", hub_name="some/model").folder_here(weights=True)
    assert taken == WANTED


BASIC = ["config.json", "tokenizer.json"]
EXTRAS = ["tokenizer.model", "tokenizer.model.v3", "qwen.tiktoken", "modeling_new.py"]
NEVER = ["original/tokenizer.model", "onnx/model.bin", "training_args.bin", "optimizer.pt"]
INDEX = "model.safetensors.index.json"


@pytest.fixture
def fetched(tmp_path, monkeypatch):
    def fetched(files, backend="vllm", weights=True):
        def snapshot_download(name, revision, **patterns):
            assert revision == "commit"
            for file in filter_repo_objects(BASIC + EXTRAS + NEVER + files, **patterns):
                (folder / file).parent.mkdir(parents=True, exist_ok=True)
                (folder / file).write_text('{"weight_map": {"a": "part[1].safetensors"}}')
            return folder

        folder = tmp_path / "commit"
        monkeypatch.setattr(model_files, "snapshot_download", snapshot_download)
        model_files.Model("", 1, 1, (), "commit", "some/model", backend).folder_here(weights)
        return {str(path.relative_to(folder)) for path in folder.rglob("*")}

    return fetched


@pytest.mark.parametrize(
    ("needed", "spare"),
    [
        (["model.safetensors"], ["consolidated.safetensors", "pytorch_model.bin"]),
        ([INDEX, "part[1].safetensors"], ["consolidated.safetensors"]),
        (["gptq_model-4bit.safetensors"], ["pytorch_model.bin"]),
        (["pytorch_model-1.bin", "pytorch_model-2.bin"], ["weights.pt"]),
        (["weights.pt"], []),
    ],
)
def test_vllm_gets_its_tokenizers_files_and_one_set_of_weights(fetched, needed, spare):
    assert fetched(needed + spare) == {*BASIC, *EXTRAS, *needed}


@pytest.mark.parametrize(("backend", "weights"), [("builtin", True), ("vllm", False)])
def test_only_a_node_that_runs_vllm_gets_code_or_pickles(fetched, backend, weights):
    assert fetched(["pytorch_model.bin"], backend, weights) == set(BASIC)


GEMMA = {
    "model_type": "gemma3",
    "eos_token_id": [1, 106],
    "text_config": {"model_type": "gemma3_text"},
}
NEW = {"model_type": "brand_new", "quantization_config": {"bits": 4}, "vocab_size": 512}


@pytest.mark.parametrize(
    ("config", "limit", "found"),
    [
        (GEMMA, 1e30, (131_072, 262_208, (1, 106, EOS))),
        (NEW, 4096, (4096, 512, (EOS,))),
        (NEW | {"max_position_embeddings": 999}, 4096, (999, 512, (EOS,))),
        (None, int(1e30), (2**31, EOS + 1, (EOS,))),
    ],
)
def test_a_model_that_another_program_runs_needs_only_its_tokenizer(tmp_path, config, limit, found):
    byte_level_tokenizer().save(str(tmp_path / "tokenizer.json"))
    settings = {"model_max_length": limit, "eos_token": "</s>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    if config:
        (tmp_path / "config.json").write_text(json.dumps(config))
    model = model_files.find_model(str(tmp_path), tmp_path, backend="vllm")
    assert (model.context_tokens, model.vocab_size, model.eos_ids) == found
    assert model.folder_here(weights=True) == str(tmp_path)
    assert PromptEncoder(model.folder, model.vocab_size, model.eos_ids).public_forms("Hi")
    assert pace_key(EngineSettings(model.folder), "", 1)
    with pytest.raises(SetupError, match="cannot be served"):
        model_files.find_model(str(tmp_path), tmp_path)
