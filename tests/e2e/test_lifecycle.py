"""Starting and stopping `sordino serve`, with a tiny model.

The tests of the second life share it, and run in order.
"""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from sordino.client import Client, SordinoError
from tests import server as as_a_process
from tests.e2e.helpers import (
    ENGINE,
    config_of,
    contents_of,
    http,
    on_other_ports,
    output_of,
)
from tests.server import (
    PATIENCE_S,
    eventually,
    key_of,
    serving,
    still_running,
    titled,
    write_config,
)

CONTROLLERS_LOG = ".sordino/logs/ray/serve/controller_*.log"


def guarded(folder):
    """Return an environment with an empty home, in which outside hosts are noted and refused."""
    (folder / "home").mkdir()
    return {"HOME": str(folder / "home"), "SORDINO_TEST_HOSTS_LOG": str(folder / "hosts.log")}


def first_config(model):
    acme = {"key_env": "ACME_KEY", "key_sha256": None, "sensitive": True}
    acme["budget"] = {"queries": 3, "tokens": 5000, "bits": 10**6, "per": "300d"}
    pair = {"budget": {"queries": 48, "per": "366d", "bits": 10**6, "concurrent": 1}}
    pools = {"shared": {"engine": ENGINE}}
    return config_of(model, {"acme": acme, "pair": pair}, pools=pools, drain_s=PATIENCE_S)


def second_config(model):
    config = first_config(model)
    config["listen"] |= {"processes": 2, "metrics_token_env": "METRICS_TOKEN"}
    config["pools"]["shared"]["frame_tokens"] = 4
    return config


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("lives")


@pytest.fixture(scope="module")
def env(folder):
    return guarded(folder) | {"ACME_KEY": key_of("acme")}


@pytest.fixture(scope="module")
def first_life(tiny_model, folder, env):
    """What was seen from a first start to a Ctrl-C in the middle of a stream."""
    path, seen = write_config(folder, first_config(tiny_model)), SimpleNamespace()
    with serving(path, **env) as server, Client(server.grpc_address, key_of("acme")) as acme:
        pasted = re.search(r"^curl .*", server.output, re.M)[0]
        seen.answer = subprocess.run(pasted, shell=True, env=os.environ | env, capture_output=True)
        seen.pace = acme.isolation().pace
        seen.second_start = as_a_process.sordino("serve", on_other_ports(path), **env)
        seen.started = server.descendants()
        seen.variables = {name for process in seen.started for name in process.environ()}

        stream = acme.generate("Hello", max_tokens=200, ignore_eos=True)
        next(stream)
        os.killpg(server.process.pid, signal.SIGINT)  # as a terminal sends Ctrl-C
        seen.rest = list(stream)
        seen.exit_code = server.process.wait(PATIENCE_S)
    seen.left_running, seen.output = still_running(seen.started), server.output
    (controllers_log,) = folder.glob(CONTROLLERS_LOG)
    seen.controllers_log = controllers_log.read_bytes()
    return seen


@pytest.fixture(scope="module")
def server(first_life, tiny_model, folder, env):
    """The second life, on the first one's state, with two ingress processes."""
    path = write_config(folder, second_config(tiny_model))
    with serving(path, METRICS_TOKEN="token", **env) as server:
        yield server


def test_the_guard_sees_ray_ask_for_cloud_metadata_when_nothing_stops_it(tmp_path):
    code = (
        "from ray._common.usage.usage_lib import get_cluster_config_to_report as ask; import os;"
        "ask(os.path.expanduser('~/ray_bootstrap_config.yaml'))"
    )
    guard = guarded(tmp_path) | {"PYTHONPATH": os.environ["PYTHONPATH"]}
    subprocess.run([sys.executable, "-c", code], env=guard, check=True)
    assert "outside" in Path(guard["SORDINO_TEST_HOSTS_LOG"]).read_text()


def test_an_interrupted_start_leaves_no_process(tiny_model, tmp_path):
    config = config_of(tiny_model, {"acme": {}}, pools={"shared": {"engine": ENGINE}})
    with serving(write_config(tmp_path, config), until="Starting pool") as server:
        started = server.descendants()
    assert started
    assert not still_running(started)
    assert "Traceback" not in server.output


def test_a_first_start_serves_the_call_that_it_offers_and_keeps_its_state_to_itself(first_life):
    assert b'"bounded":true' in first_life.answer.stdout
    assert b'"obfuscation":' in first_life.answer.stdout
    assert "another Sordino is using" in first_life.second_start.stderr
    assert "ACME_KEY" not in first_life.variables


def test_ctrl_c_drains_a_stream_and_leaves_no_process(first_life):
    assert first_life.rest[-1].usage.completion_tokens == 200
    assert len({response.ByteSize() for response in first_life.rest}) == 1
    assert first_life.exit_code == 0
    assert len(first_life.started) > 5
    assert not first_life.left_running
    assert "Traceback" not in first_life.output


def test_a_restart_keeps_the_pace_the_spending_and_the_logs(first_life, server, folder):
    with Client(server.grpc_address, key_of("acme")) as acme:
        assert acme.isolation().pace == first_life.pace
        assert acme.budget().tokens.remaining <= 5000 - 200
        acme.complete("Hello", max_tokens=1)
        with pytest.raises(SordinoError, match="budget of queries is spent"):
            acme.complete("Hello", max_tokens=1)
    # Not in a temporary folder, which a kill would orphan and a reboot would erase.
    (running_log,) = folder.glob(CONTROLLERS_LOG)
    assert running_log.resolve().is_relative_to(folder.resolve())
    assert (folder / ".sordino/logs").stat().st_mode & 0o077 == 0
    assert first_life.controllers_log in contents_of(folder / ".sordino/earlier-logs")


def test_it_listens_on_loopback_alone_and_shares_no_port(server, tiny_model, tmp_path):
    listening, http_port = server.listening(), int(server.http_url.rpartition(":")[2])
    assert http_port in {each.port for each in listening}
    assert len(listening) > 10  # Ray's own, and two for each replica
    assert {each.ip.removeprefix("::ffff:") for each in listening} <= {"127.0.0.1", "::1"}

    config = second_config(tiny_model)
    config["listen"]["http_port"] = http_port
    del config["tenants"]["acme"]  # whose key is in a variable too
    assert "METRICS_TOKEN is not set" in as_a_process.refusal(
        "serve", write_config(tmp_path, config)
    )
    del config["listen"]["metrics_token_env"]
    assert "listen.http_port" in as_a_process.refusal("serve", write_config(tmp_path, config))


def test_two_processes_share_the_budget_and_a_scrape(server):
    def served(timeout_s=PATIENCE_S):
        """Count by process. Each scrape may go to either."""
        reply = http.get(metrics_url, headers={"authorization": "Bearer token"}, timeout=timeout_s)
        series = r'requests_total{outcome="served".*process="(\d)".*tenant="pair"} (\d+)'
        return {process: int(count) for process, count in re.findall(series, reply.text)}

    def served_by_both():
        """A scrape leaves out a process that is slow to answer."""
        return counts if len(counts := served()) == 2 else None

    def served_unless_frozen():
        with contextlib.suppress(httpx.TimeoutException):
            return served(timeout_s=4)

    metrics_url = re.search(r"http\S+/metrics", server.output)[0]
    assert http.get(metrics_url).status_code == 401
    for _ in range(24):
        with Client(server.grpc_address, key_of("pair")) as pair:  # a connection of its own
            assert len(list(pair.generate("Hi", max_tokens=6, ignore_eos=True))) == 2
    over_grpc, headers = eventually(served_by_both), {"authorization": f"Bearer {key_of('pair')}"}
    url, body = f"{server.http_url}/v1/completions", {"prompt": "Hi", "max_tokens": 1}
    statuses = [http.post(url, json=body, headers=headers).status_code for _ in range(25)]
    assert statuses == [200] * 24 + [429]
    for counts in (eventually(served_by_both) for _ in range(4)):
        assert all(0 < over_grpc[process] < counts[process] for process in "01")
        assert sum(counts.values()) == 48

    frozen = titled("sordino:ingress", server.descendants())[0]
    frozen.suspend()
    try:
        assert len(eventually(served_unless_frozen)) == 1
    finally:
        frozen.resume()


def test_a_dead_raylet_ends_the_server_and_loses_no_usage(server, folder):
    started, path = server.descendants(), folder / "sordino.yaml"
    next(p for p in started if p.name() == "raylet").kill()
    assert server.process.wait(PATIENCE_S) == 1
    assert "raylet has died" in server.output
    assert not still_running(started)
    usage = output_of("usage", "--config", path, "--tenant", "pair", "--since", "2h", "--json")
    (row,) = json.loads(usage)["rows"]
    assert (row["requests"], row["completion_tokens"]) == (48, 24 * 6 + 24)


def test_no_process_of_either_life_asked_for_an_outside_host(server, env):
    hosts = Path(env["SORDINO_TEST_HOSTS_LOG"]).read_text()
    assert "agent.py" in hosts  # so Ray's own processes were watched
    assert "dashboard.py" not in hosts  # the process that would ask
    assert "outside" not in hosts
