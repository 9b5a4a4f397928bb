"""Starting and stopping `sordino serve`, with a tiny model."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import grpc
import httpx
import psutil
import pytest
from redis import Redis

from sordino.app.launch.embedded_redis import embedded_redis
from sordino.client import Client, SordinoError
from tests.server import (
    PATIENCE_S,
    config_of,
    eventually,
    key_of,
    refusal,
    serving,
    sordino,
    still_running,
    write_config,
)

OTEL_AS_WRITTEN = {"OTEL_TRACES_EXPORTER": "Console", "OTEL_PROPAGATORS": "b3"}


def logged(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


@pytest.fixture
def guard(tmp_path):
    """An environment with an empty home, in which outside hosts are noted and refused."""
    (home := tmp_path / "home").mkdir()
    folders = str(Path(__file__).with_name("guard")), os.environ.get("PYTHONPATH")
    return {
        "HOME": str(home),
        "PYTHONPATH": os.pathsep.join(filter(None, folders)),
        "SORDINO_TEST_HOSTS_LOG": str(tmp_path / "hosts.log"),
    }


def test_the_guard_sees_ray_ask_for_cloud_metadata_when_nothing_stops_it(guard):
    code = (
        "from ray._common.usage.usage_lib import get_cluster_config_to_report as ask; import os;"
        "ask(os.path.expanduser('~/ray_bootstrap_config.yaml'))"
    )
    subprocess.run([sys.executable, "-c", code], env=guard, check=True)
    assert "outside" in Path(guard["SORDINO_TEST_HOSTS_LOG"]).read_text()


def test_a_life_from_first_start_through_a_drain_to_a_restart(tiny_model, tmp_path, guard):
    config = config_of(tiny_model, {"acme": {"budget": {"queries": 3, "per": "300d"}}})
    config["tenants"]["acme"] |= {"key_env": "ACME_KEY", "key_sha256": None, "sensitive": True}
    path, env = write_config(tmp_path, config), guard | {"ACME_KEY": key_of("acme")}

    with serving(path, **env) as server, Client(server.grpc_address, key_of("acme")) as acme:
        pasted = re.search(r"^curl .*", server.output, re.M)[0]
        answer = subprocess.run(pasted, shell=True, env=os.environ | env, capture_output=True)
        assert b'"bounded":true' in answer.stdout
        assert b'"obfuscation":' in answer.stdout
        pace = acme.isolation().pace
        assert "another Sordino is using" in sordino("serve", path, **env).stderr

        started = server.descendants()
        assert not any("ACME_KEY" in process.environ() for process in started)
        stream = acme.generate("Hello", max_tokens=200, ignore_eos=True)
        next(stream)
        os.killpg(server.process.pid, signal.SIGINT)  # as a terminal sends Ctrl-C
        rest = list(stream)
        assert rest[-1].usage.completion_tokens == 200
        assert len({response.ByteSize() for response in rest}) == 1
        assert server.process.wait(PATIENCE_S) == 0
    assert len(started) > 5
    assert not still_running(started)
    assert "Traceback" not in server.output
    (controllers_log,) = tmp_path.glob(".sordino/logs/ray/serve/controller_*.log")
    first_run = controllers_log.read_bytes()

    with serving(path, **env) as server, Client(server.grpc_address, key_of("acme")) as acme:
        assert acme.isolation().pace == pace
        assert acme.budget().tokens.remaining <= 5_000_000 - 200
        acme.complete("Hello", max_tokens=1)
        with pytest.raises(SordinoError, match="budget of queries is spent"):
            acme.complete("Hello", max_tokens=1)
        started = server.descendants()
        # Not in a temporary folder, which a kill would orphan and a reboot would erase.
        (running_log,) = tmp_path.glob(".sordino/logs/ray/serve/controller_*.log")
        assert running_log.resolve().is_relative_to(tmp_path.resolve())
        assert (tmp_path / ".sordino/logs").stat().st_mode & 0o077 == 0
    assert server.process.returncode == 0  # after SIGTERM
    assert not still_running(started)
    assert first_run in logged(tmp_path / ".sordino/earlier-logs")

    hosts = Path(guard["SORDINO_TEST_HOSTS_LOG"]).read_text()
    assert "dashboard.py" in hosts  # the process that would ask
    assert "outside" not in hosts


def test_two_processes_share_loopback_ports_the_budget_and_a_scrape(tiny_model, tmp_path):
    def served():
        """By process. Each scrape may go to either."""
        text = httpx.get(metrics_url, headers={"authorization": "Bearer token"}, timeout=4).text
        series = r'requests_total{outcome="served".*process="(\d)".*tenant="acme"} (\d+)'
        return {process: int(count) for process, count in re.findall(series, text)}

    def scraped_unless_frozen():
        with contextlib.suppress(httpx.TimeoutException):
            return served()

    listen = {"grpc_port": 0, "http_port": 0, "metrics_port": 0, "processes": 2}
    listen["metrics_token_env"] = "METRICS_TOKEN"
    pool = {"pace": {"first_ms": 100, "prompt_token_ms": 0, "token_ms": 10}, "frame_tokens": 4}
    tenants = {"acme": {"budget": {"queries": 48, "per": "366d", "bits": 10**6, "concurrent": 1}}}
    config = config_of(tiny_model, tenants, listen=listen, pools={"shared": pool})
    with serving(write_config(tmp_path, config), METRICS_TOKEN="token") as server:
        metrics_url = re.search(r"http\S+/metrics", server.output)[0]
        assert httpx.get(metrics_url).status_code == 401
        listening = server.listening()
        assert int(server.http_url.rpartition(":")[2]) in {each.port for each in listening}
        assert len(listening) > 10  # Ray's own, and two for each replica
        assert {each.ip.removeprefix("::ffff:") for each in listening} <= {"127.0.0.1", "::1"}

        for _ in range(24):
            with Client(server.grpc_address, key_of("acme")) as acme:  # a connection of its own
                assert len(list(acme.generate("Hi", max_tokens=6, ignore_eos=True))) == 2
        over_grpc, headers = served(), {"authorization": f"Bearer {key_of('acme')}"}
        url, body = f"{server.http_url}/v1/completions", {"prompt": "Hi", "max_tokens": 1}
        statuses = [httpx.post(url, json=body, headers=headers).status_code for _ in range(25)]
        assert statuses == [200] * 24 + [429]
        for counts in (served() for _ in range(4)):
            assert all(0 < over_grpc[process] < counts[process] for process in "01")
            assert sum(counts.values()) == 48

        frozen = next(p for p in server.descendants() if "sordino:ingress" in " ".join(p.cmdline()))
        frozen.suspend()
        try:
            assert len(eventually(scraped_unless_frozen)) == 1
        finally:
            frozen.resume()

        (other := tmp_path / "other").mkdir()
        config["listen"] |= {"http_port": int(server.http_url.rpartition(":")[2])}
        assert "METRICS_TOKEN is not set" in refusal("serve", write_config(other, config))
        del config["listen"]["metrics_token_env"]
        assert "listen.http_port" in refusal("serve", write_config(other, config))


def test_an_interrupted_start_leaves_no_process(tiny_model, tmp_path):
    path = write_config(tmp_path, config_of(tiny_model, {"acme": {}}))
    with serving(path, until="Starting pool") as server:
        started = server.descendants()
    assert started
    assert not still_running(started)
    assert "Traceback" not in server.output


def test_an_external_redis_and_a_shadow_pool(tiny_model, tmp_path):
    hopeless = {"first_ms": 0, "prompt_token_ms": 0, "token_ms": 1}
    pools = {"shared": {"pace": hopeless, "shadow": True}}
    with embedded_redis(tmp_path / "external") as url, Redis.from_url(url) as redis:
        config = config_of(tiny_model, {"acme": {"budget": {"bits": 0}}}, redis=url, pools=pools)
        with (
            serving(path := write_config(tmp_path, config), **OTEL_AS_WRITTEN) as server,
            Client(server.grpc_address, key_of("acme")) as acme,
        ):
            assert "another Sordino is using" in refusal("serve", path)
            assert "OTEL_PROPAGATORS=b3 is not supported" in server.output
            leakage = acme.complete("Hello", max_tokens=5, ignore_eos=True).usage.leakage
            assert (leakage.bits_charged, leakage.bounded) == (0, False)
            server.wait_for("Shadow of pool shared: over 1 requests")
            assert "caused 0 slips" not in server.output

            def health():
                return httpx.get(f"{server.http_url}/health").status_code

            ledger = psutil.Process(redis.info()["process_id"])
            ledger.suspend()
            try:
                with pytest.raises(SordinoError) as refused:
                    acme.complete("Hello", max_tokens=1)
                assert refused.value.code == grpc.StatusCode.UNAVAILABLE
                eventually(lambda: health() == 503)
            finally:
                ledger.resume()
            eventually(lambda: health() == 200)
            assert acme.complete("Hello", max_tokens=1).finish_reason

            redis.config_set("appendfsync", "everysec")
            eventually(lambda: health() == 503)
            with pytest.raises(SordinoError) as refused:
                acme.complete("Hello", max_tokens=1)
            assert refused.value.code == grpc.StatusCode.UNAVAILABLE
            assert "`CONFIG SET appendfsync always`" in sordino("status", path).stderr
            redis.config_set("appendfsync", "always")
            eventually(lambda: health() == 200)
    logs = logged(tmp_path / ".sordino/logs")
    assert b"CONFIG SET appendfsync always" in logs
    assert b'"name": "meter admit"' in logs  # from the console exporter
