import json
import re
import shutil

from redis import Redis

from sordino.app.launch.embedded_redis import embedded_redis
from tests import server as as_a_process
from tests.e2e.helpers import ENGINE, config_of, refusal, sordino
from tests.server import write_config

POOLS = {"shared": {"engine": ENGINE}}


def test_weights_that_fail_inside_a_replica(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "model.safetensors").write_bytes(b"cut short")
    path = write_config(tmp_path, config_of("model", {"a": {}}, pools=POOLS))
    assert "model.safetensors" in as_a_process.refusal("serve", path)


def test_calibrate_shows_the_trade_and_stores_the_pace_unless_told_not_to(tiny_model, tmp_path):
    path = write_config(tmp_path, config_of(tiny_model, {"a": {}}, pools=POOLS))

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
    result = as_a_process.sordino("demo")
    assert result.returncode == 0, result.stderr
    for line in [
        r"violin\?\n\w+",
        r"Alice's repeat: +32 of 44",
        r"Bob, the same prompt: +0 of 44",
        r"RESOURCE_EXHAUSTED: The tenant's budget of queries is spent",
        r"unpaced, Bob busy .*\(not bounded\)",
        r"unpaced, Carol busy +[▁-█]{23} ",
        r"Her first request took [1-9]\d* ms, and Bob's [1-9]\d* ms",
        r" paced, Bob busy .*bits charged: [\d.]+ \(bounded",
    ]:
        assert re.search(line, result.stdout), result.stdout
