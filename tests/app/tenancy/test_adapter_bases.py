"""An adapter is served only on the model that it was trained on."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from sordino.app.config.schema import Config
from sordino.app.launch.preflight import find_models, with_adapters
from sordino.app.protocol.errors import SetupError
from sordino.client import SordinoError
from sordino.metering.store import connect
from tests.app.front import make_config, make_plan
from tests.app.tenancy.test_tenancy import SECTIONS, serving
from tests.replicas.adapters import save_adapter
from tests.replicas.models import SMOLLM, download, save_tiny


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A model, another of the same shape, and an adapter for the first."""
    root = tmp_path_factory.mktemp("bases")
    save_adapter(save_tiny(root / "tiny"), root / "adapter")
    shutil.copytree(root / "tiny", root / "twin")
    (root / "link").symlink_to(root / "tiny")
    return root


def plan_of(base, model, adapter=None, **terms):
    pool = {"pace": "none", "model": model, "adapters": terms}
    tenants = {"a": {"adapters": {"own": {"path": str(adapter)}} if adapter else {}}}
    config = Config.model_validate(make_config(pool, tenants, **SECTIONS))
    plan, models = make_plan(pool, tenants, **SECTIONS), find_models(config, config.pools, base)
    return replace(plan, tenancy=with_adapters(plan.tenancy, models))


def naming(adapter, base):
    file = Path(adapter, "adapter_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": base}))
    return adapter


def test_a_configs_adapter_for_another_model_of_the_same_shape_is_refused(folders):
    for model in ("./tiny", "./link", str(folders / "tiny")):
        assert plan_of(folders, model, folders / "adapter").tenants["a"].adapters[0].rank == 8
    with pytest.raises(SetupError, match=r"own\.path: .* trained on .*tiny', .* serves \./twin"):
        plan_of(folders, "./twin", folders / "adapter")


def test_the_error_gives_the_setting_that_lets_a_renamed_copy_through(folders):
    with pytest.raises(SetupError) as refusal:
        plan_of(folders, "./twin", folders / "adapter")
    assert f"`adapters: {{base_models: ['{folders / 'tiny'}']}}`" in str(refusal.value)
    assert plan_of(folders, "./twin", folders / "adapter", base_models=[str(folders / "tiny")])


@pytest.mark.slow
def test_a_hub_model_is_known_by_its_name_and_by_any_caches_copy(tmp_path):
    adapter = save_adapter(download(SMOLLM), tmp_path, target_modules=["q_proj"])
    elsewhere = "/home/me/hub/models--HuggingFaceTB--SmolLM2-135M-Instruct/snapshots/abc/"
    for base in (SMOLLM, SMOLLM.lower(), elsewhere):
        assert plan_of(tmp_path, SMOLLM, naming(adapter, base))
    for base, problem in [
        ("HuggingFaceTB/SmolLM2-135M", "it was trained on"),
        ("someone/SmolLM2-135M-Instruct", "it was trained on"),
        *((bad, "does not say which model") for bad in (None, "", 7, "/a\0b")),
    ]:
        with pytest.raises(SetupError, match=problem):
            plan_of(tmp_path, SMOLLM, naming(adapter, base))


async def test_one_is_refused_at_run_time_but_one_that_was_stored_is_still_served(
    folders, redis_url, tmp_path
):
    adapter = shutil.copytree(folders / "adapter", tmp_path / "adapter")
    async with connect(redis_url) as redis, serving(redis, plan_of(folders, "./tiny")) as service:
        await service.admin("AddAdapter", tenant="a", name="old", path=str(adapter))
        naming(adapter, "another/model")  # as an earlier release would have taken it
        with pytest.raises(SordinoError, match="it was trained on 'another/model'"):
            await service.admin("AddAdapter", tenant="a", name="new", path=str(adapter))
        assert not (await service.front.call(1, model="old")).error
