"""What `check`, `serve` and `calibrate` say before they start anything."""

import shutil
import socket
from pathlib import Path

import pytest

from tests.replicas.models import edit_config, save_tiny
from tests.server import config_of, refusal, sordino, write_config

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[3] / "cluster" / "sordino.yaml"


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny"))


def test_check_prints_each_tenants_effective_policy():
    result = sordino("check", EXAMPLE, ACME_KEY="sk-canary-1", GLOBEX_KEY="sk-canary-2")
    assert (result.returncode, result.stderr) == (0, "")
    globex = result.stdout.partition("Tenant globex")[2]
    assert "100 queries, 5000000 tokens, 256 bits per 3600 s; 4 at once" in globex
    assert "trials: 5000 queries, 2048 bits per 3600 s" in globex
    assert "sk-canary" not in result.stdout


def test_check_warns_of_an_unpaced_neighbour_and_of_too_few_bits(tmp_path):
    pools = {"shared": {}, "[bold]open": {"pace": "none"}}
    tenants = {"a": {"budget": {"bits": 60}}, "b": {"pool": "[bold]open", "cache_group": "g"}}
    config = config_of("some/model", tenants, pools=pools)
    result = sordino("check", write_config(tmp_path, config))
    assert result.returncode == 0
    assert "pool [bold]open is unpaced and may share a machine with shared" in result.stderr
    assert "tenant a can run 2 at once, not 16" in result.stderr
    assert "cache group g can test for each other's prompts, without a bound" in result.stderr


@pytest.mark.parametrize("command", ["check", "serve", "calibrate"])
def test_a_missing_or_bad_config(command, tmp_path):
    assert "No such file" in refusal(command, tmp_path / "absent.yaml")
    assert "tenants: is required" in refusal(command, write_config(tmp_path, {"model": "m"}))


@pytest.mark.parametrize("setting", ["grpc_port", "http_port"])
def test_a_port_in_use(tiny_model, tmp_path, setting):
    config = config_of(tiny_model, {"a": {}})
    with socket.create_server(("127.0.0.1", 0)) as taken:
        config["listen"][setting] = port = taken.getsockname()[1]
        message = refusal("serve", write_config(tmp_path, config))
    assert f"127.0.0.1:{port} (listen.{setting}): Address already in use" in message


@pytest.mark.parametrize(
    ("sections", "cause"),
    [
        ({"model": "nobody/no-such-model"}, "cannot get nobody/no-such-model"),
        ({"model": "not a name"}, "cannot get not a name"),
        ({"model": "./absent"}, "there is no folder"),
        ({"redis": "unix:///absent.sock"}, "redis: the server cannot be used"),
        ({"state_dir": "sordino.yaml/state"}, "state_dir: cannot write"),
    ],
)
def test_what_cannot_be_found(tiny_model, tmp_path, sections, cause):
    config = config_of(tiny_model, {"a": {}}) | sections
    assert cause in refusal("serve", write_config(tmp_path, config))


def test_an_architecture_that_cannot_be_served_is_refused_by_name(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    edit_config(model, architectures=["MambaForCausalLM"], model_type="mamba")
    assert "mamba is not supported" in refusal(
        "serve", write_config(tmp_path, config_of("model", {"a": {}}))
    )
