import asyncio
from types import SimpleNamespace

import pytest

from sordino.app.inputs.model_files import find_model
from sordino.app.launch.local_ray import configure_ray
from sordino.app.protocol.errors import SetupError
from tests.replicas.models import save_tiny


@pytest.mark.slow
async def test_a_model_that_this_node_lacks_stops_a_new_ingress_and_not_a_running_one(
    tmp_path, monkeypatch, caplog
):
    configure_ray()
    from sordino.app.hosting import ingress

    monkeypatch.setattr(ingress, "_ADOPTION_PATIENCE_S", 0.01)
    model = find_model(save_tiny(folder := tmp_path / "model"), tmp_path)
    away = folder.rename(tmp_path / "away")
    own = SimpleNamespace(_encoders={}, _adopted=None)
    with pytest.raises(SetupError, match="there is no folder"):
        await ingress.Ingress._load_encoder(own, model)

    own._adopted = "the last config"
    loading = asyncio.create_task(ingress.Ingress._load_encoder(own, model))
    while not loading.done() and "The last config stays in force" not in caplog.text:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    away.rename(folder)
    await loading
    assert model in own._encoders
