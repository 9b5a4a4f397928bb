import json
import re
import shutil
import tempfile
from pathlib import Path

import psutil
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


def test_calibrate_times_a_private_service_and_leaves_nothing_of_it(tiny_model, tmp_path):
    path = write_config(tmp_path, config_of(tiny_model, {"a": {}}, pools=POOLS))
    # A short path, since Ray puts sockets under it.
    with tempfile.TemporaryDirectory(prefix="") as temporary:
        words = "calibrate", path, "--context", 32, "--dry-run"
        result = as_a_process.sordino(*words, TMPDIR=temporary)
        assert result.returncode == 0, result.stderr
        assert not list(Path(temporary).glob("sordino-*"))
    everyone = psutil.process_iter(["environ"])
    assert not [each for each in everyone if temporary in (each.info["environ"] or {}).values()]
    assert "Round 3: 8 requests took" in result.stderr
    assert "bits a token" in result.stdout
    with embedded_redis(tmp_path / ".sordino") as url, Redis.from_url(url) as redis:
        assert redis.keys("*") == [b"sordino:format"]


def test_calibrate_stores_the_pace_that_it_shows(tiny_model, tmp_path, monkeypatch):
    path = write_config(tmp_path, config_of(tiny_model, {"a": {}}, pools=POOLS))

    def stored():
        with embedded_redis(tmp_path / ".sordino") as url, Redis.from_url(url) as redis:
            return [json.loads(redis.get(key)) for key in redis.keys("*:pace:*")]

    monkeypatch.setattr("sordino.app.cli.planning.measuring.slowdown_in_service", lambda *_: 1.2)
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
