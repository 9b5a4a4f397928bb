import asyncio

import pytest

from sordino.app.hosting import encoders
from sordino.app.inputs.model_files import find_model
from sordino.app.protocol.errors import SetupError
from tests.replicas.models import save_tiny


@pytest.mark.slow
async def test_a_model_that_this_node_lacks_stops_a_new_ingress_and_not_a_running_one(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(encoders, "_RETRY_S", 0.01)
    model = find_model(save_tiny(folder := tmp_path / "model"), tmp_path)
    away = folder.rename(tmp_path / "away")
    loader = encoders.EncoderLoader()
    with pytest.raises(SetupError, match="there is no folder"):
        await loader.load(model, is_serving=lambda: False)

    loading = asyncio.create_task(loader.load(model, is_serving=lambda: True))
    while not loading.done() and "The last config stays in force" not in caplog.text:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    away.rename(folder)
    await loading
    assert model in loader.loaded
