import json
import re
import shutil
import socket
from pathlib import Path

import pytest
from redis import Redis

from sordino.app.launch.embedded_redis import embedded_redis
from tests.replicas.models import edit_config
from tests.server import config_of, sordino, write_config

EXAMPLE = Path(__file__).parents[2] / "cluster" / "sordino.yaml"


def refusal(*args):
    result = sordino(*args, HF_HUB_OFFLINE="1")
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert result.stderr.count("Error:") == 1
    return result.stderr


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


def test_weights_that_fail_inside_a_replica(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "model.safetensors").write_bytes(b"cut short")
    message = refusal("serve", write_config(tmp_path, config_of("model", {"a": {}})))
    assert "model.safetensors" in message


def test_calibrate_shows_the_trade_and_stores_the_pace_unless_told_not_to(tiny_model, tmp_path):
    path = write_config(tmp_path, config_of(tiny_model, {"a": {}}))

    def stored():
        with embedded_redis(tmp_path / ".sordino") as url, Redis.from_url(url) as redis:
            return [json.loads(redis.get(key)) for key in redis.keys("*:pace:*")]

    result = sordino("calibrate", path, "--context", 32, "--dry-run")
    assert "bits a token" in result.stdout
    assert stored() == []
    result = sordino("calibrate", path, "--context", 32, "--concurrency", 4, "--headroom", 50)
    assert "a step for 4 streams" in result.stdout
    assert [pace["token_ms"] for pace in stored()] == [
        float(re.search(r" token_ms: (\d+)", result.stdout)[1])
    ]
    assert "--concurrency 64" in refusal("calibrate", path, "--concurrency", 1000)


def test_the_demo_shows_each_claim_from_real_responses():
    result = sordino("demo")
    assert result.returncode == 0, result.stderr
    for line in [
        r"violin\?\n\w+",
        r"Alice's repeat: +32 of 44",
        r"Bob, the same prompt: +0 of 44",
        r"RESOURCE_EXHAUSTED: The tenant's budget of queries is spent",
        r"unpaced, Bob busy .*\(not bounded\)",
        r" paced, Bob busy .*bits charged: [\d.]+ \(bounded",
    ]:
        assert re.search(line, result.stdout), result.stdout
