from huggingface_hub.utils import filter_repo_objects

from sordino.app.inputs import model_files

WANTED = ["config.json", "model.safetensors", "additional_chat_templates/tool_use.jinja"]
UNWANTED = ["model.py", "model.bin", "onnx/config.json", "onnx/merges.txt", "models/a.safetensors"]


def test_a_download_takes_every_chat_template_and_no_other_format(monkeypatch):
    taken = []

    def snapshot_download(name, revision, **patterns):
        taken.extend(filter_repo_objects(WANTED + UNWANTED, **patterns))

    monkeypatch.setattr(model_files, "snapshot_download", snapshot_download)
    model_files.Model("", 1, 1, (), "commit", hub_name="some/model").folder_here(weights=True)
    assert taken == WANTED
