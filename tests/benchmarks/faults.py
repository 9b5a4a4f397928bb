"""Kills or freezes one process of a loaded `sordino serve`, and checks what follows.

./run bench faults [PROCESS:kill | PROCESS:freeze ...]

Each case has a server of its own, and a Prometheus with the shipped rules and intervals.
"""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
import yaml
from redis import Redis

from sordino.app.launch.embedded_redis import running_url
from sordino.metering.store import KEY_PREFIX
from tests.replicas.models import save_tiny
from tests.server import (
    config_of,
    eventually,
    key_of,
    serving,
    sordino,
    still_running,
    write_config,
)
from tests.valkey import free_port

TITLES = {
    "ingress": "sordino:ingress",
    "meter": "sordino:meter",
    "replica": "sordino:pool-",
    "redis": "valkey-server",
    "raylet": "raylet/raylet",
    "controller": "ServeController",
}
FAULTS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}
POOL = {"pace": {"first_ms": 500, "prompt_token_ms": 1, "token_ms": 50}, "engine": {"threads": 1}}
TENANTS = {f"t{n}": {"budget": {"bits": 10**6}} for n in range(8)}
TOKENS, LEASE_S, PATIENCE_S = 20, 30, 240
ALERTS = Path(__file__).parents[2] / "cluster/alerts.yaml"


@dataclass
class Call:
    sent_s: float
    request_id: str | None = None
    bits: float | None = None  # as it was told, with a whole answer


@contextlib.contextmanager
def load(url):
    def user(tenant):
        body = {"prompt": "Hello", "max_tokens": TOKENS, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        with httpx.Client(
            headers={"authorization": f"Bearer {key_of(tenant)}"}, timeout=150
        ) as client:
            while not stopping.wait(0.2):
                calls.append(call := Call(time.monotonic()))
                with (
                    contextlib.suppress(httpx.TransportError),
                    client.stream("POST", f"{url}/v1/completions", json=body) as got,
                ):
                    call.request_id = got.headers["x-request-id"] if got.is_success else None
                    for line in got.iter_lines():
                        if f'"completion_tokens":{TOKENS}' in line:
                            call.bits = float(re.search(r'"bits_charged":([^,}]+)', line)[1])

    calls, stopping = [], threading.Event()
    users = [threading.Thread(target=user, args=[tenant]) for tenant in TENANTS]
    for each in users:
        each.start()
    try:
        yield calls
    finally:
        stopping.set()
        for each in users:
            each.join()


@contextlib.contextmanager
def prometheus(folder, target_port):
    def firing():
        with contextlib.suppress(httpx.TransportError, ValueError):
            alerts = httpx.get(f"http://{address}/api/v1/alerts").json()["data"]["alerts"]
            return {each["labels"]["alertname"] for each in alerts if each["state"] == "firing"}
        return set()

    shipped = yaml.safe_load(ALERTS.with_name("prometheus.yaml").read_text())
    job = {"job_name": "sordino", "static_configs": [{"targets": [f"127.0.0.1:{target_port}"]}]}
    config = shipped | {"rule_files": [str(ALERTS)], "scrape_configs": [job]}
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"
    flags = [f"--config.file={folder}/prometheus.yaml", f"--storage.tsdb.path={folder}/tsdb"]
    with subprocess.Popen(
        ["prometheus", *flags, f"--web.listen-address={address}"], stderr=subprocess.DEVNULL
    ) as server:
        try:
            yield firing
        finally:
            server.kill()


def titled(processes, title):
    found = []
    for process in still_running(processes):
        with contextlib.suppress(psutil.Error):
            found += [process] * (title in " ".join(process.cmdline()[:1]))
    return found


def watch(server, title, fault, calls, firing, seen):
    """Until an alert has fired, and the server has exited or serves with a new process."""
    quiet = firing()
    (victim,) = titled(seen, title)
    victim.send_signal(fault)
    at_s, alerts, outcome, replaced_s = time.monotonic(), {}, None, None
    while not (outcome and alerts) and (now_s := time.monotonic()) < at_s + PATIENCE_S:
        time.sleep(0.5)
        alerts = {name: round(now_s - at_s) for name in firing() - quiet} | alerts
        if outcome:
            continue
        if server.process.poll() is not None:
            outcome = f"exit {server.process.returncode}", round(now_s - at_s)
            continue
        with contextlib.suppress(psutil.Error):
            seen.update(server.descendants())
        if not replaced_s and set(titled(seen, title)) - {victim}:
            replaced_s = now_s
        if replaced_s and any(call.bits is not None and call.sent_s > replaced_s for call in calls):
            outcome = "recovered", round(now_s - at_s)
    return {"outcome": outcome, "alerts": alerts, "firing before": sorted(quiet)}


def settled(state_dir):
    """The bits that the ledger has charged, once no hold is open."""
    with Redis.from_url(eventually(lambda: running_url(state_dir))) as redis:
        eventually(lambda: not redis.zcard(f"{KEY_PREFIX}leases"), 2 * LEASE_S)
        accounts = [f"{KEY_PREFIX}tenant:{name}" for name in TENANTS]
        assert not any(int(redis.hget(key, "microbits:held")) for key in accounts)
        causes = [key for account in accounts for key in redis.keys(f"{account}:causes:*")]
        return sum(int(value) for key in causes for value in redis.hvals(key))


def audit(path, calls, ledgers_microbits):
    export, key = path.with_name("log.jsonl"), path.with_name("key.pem")
    export.write_text(sordino("log", "export", "--config", path).stdout)
    key.write_text(sordino("log", "key", "--config", path).stdout)
    charged = [r for r in map(json.loads, export.read_text().splitlines()) if r.get("charged")]
    counts, by_id = Counter(r["request_id"] for r in charged), {r["request_id"]: r for r in charged}
    rows = json.loads(sordino("usage", "--json", "--since", "2h", "--config", path).stdout)["rows"]
    expired = sum(r["event"] == "expired" for r in charged)
    billed = [r for r in charged if "completion_tokens" in r]

    def is_as_told(call):
        record = by_id[call.request_id]
        bits = record["charged"]["bits"]
        return bits >= call.bits if record["event"] == "expired" else abs(bits - call.bits) < 1e-7

    checks = {
        "verifies": sordino("verify", export, "--public-key", key).returncode == 0,
        "one record each": all(counts[c.request_id] == 1 for c in calls if c.request_id)
        and set(counts.values()) == {1},
        "as told": all(is_as_told(call) for call in calls if call.bits is not None),
        "ledger is log": sum(round(r["charged"]["bits"] * 1e6) for r in charged)
        == ledgers_microbits,
        "usage is log": [
            sum(row[n] for row in rows) for n in ("requests", "completion_tokens", "unsettled")
        ]
        == [len(billed), sum(r["completion_tokens"] for r in billed), expired],
    }
    figures = {
        "calls": len(calls),
        "whole": sum(c.bits is not None for c in calls),
        "expired": expired,
    }
    return figures | {"failed checks": [name for name, holds in checks.items() if not holds]}


def case(folder, model, title, fault):
    listen = {name: free_port() for name in ("grpc_port", "http_port", "metrics_port")}
    path = write_config(folder, config_of(model, TENANTS, listen=listen, pools={"shared": POOL}))
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(serving(path))
        seen = set(server.descendants())
        with prometheus(folder, listen["metrics_port"]) as firing, load(server.http_url) as calls:
            time.sleep(35)  # two scrapes
            found = watch(server, title, fault, calls, firing, seen)
        if server.process.poll() is not None:
            found["said"] = server.output.strip().splitlines()[-1][:60]
            found["left after its exit"] = len(still_running(seen))
            server = stack.enter_context(serving(path))
        found["reloads"] = sordino("reload", path).returncode == 0
        microbits = settled(folder / ".sordino")
        seen.update(server.descendants())
    return found | {"left running": len(still_running(seen))} | audit(path, calls, microbits)


def main(*cases):
    is_sound = True
    with tempfile.TemporaryDirectory() as models:
        model = save_tiny(Path(models, "tiny"))
        for name in cases or [f"{process}:{fault}" for fault in FAULTS for process in TITLES]:
            process, fault = name.split(":")
            with tempfile.TemporaryDirectory() as folder:
                found = case(Path(folder), model, TITLES[process], FAULTS[fault])
            print(name, found, f"load average {os.getloadavg()[0]:.1f}", flush=True)
            faults = "failed checks", "left running", "left after its exit"
            is_sound &= all(found[n] for n in ("outcome", "alerts", "reloads")) and not any(
                map(found.get, faults)
            )
    sys.exit(not is_sound)


if __name__ == "__main__":
    main(*sys.argv[1:])
