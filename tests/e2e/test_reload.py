"""One `sordino serve` on an external Redis: a shadow pool, an outage, reloads, and SIGTERM.

The tests share it, and run in order.
"""

import copy
import json
import re
import signal
import ssl
from dataclasses import dataclass, field
from pathlib import Path

import grpc
import httpx
import psutil
import pytest
from redis import Redis

from sordino.app.launch.embedded_redis import embedded_redis
from sordino.client import Client, SordinoError
from tests import server as as_a_process
from tests.certificates import issue
from tests.e2e.helpers import (
    ENGINE,
    config_of,
    contents_of,
    on_other_ports,
    output_of,
    refusal,
    sordino,
)
from tests.server import (
    PATIENCE_S,
    Server,
    eventually,
    key_of,
    repeating,
    serving,
    still_running,
    titled,
    write_config,
)

OTEL_AS_WRITTEN = {"OTEL_TRACES_EXPORTER": "Console", "OTEL_PROPAGATORS": "b3"}
HOPELESS = {"first_ms": 0, "prompt_token_ms": 0, "token_ms": 1}
PACE = {"first_ms": 300, "prompt_token_ms": 0, "token_ms": 20}


@dataclass
class Life:
    server: Server
    folder: Path
    config: dict
    pki: Path
    told: list = field(default_factory=list)  # the usage of each of acme's streams

    @property
    def path(self):
        return self.folder / "sordino.yaml"

    def written(self):
        return write_config(self.folder, self.config)

    def client(self, key):
        trusting = grpc.ssl_channel_credentials((self.pki / "ca.pem").read_bytes())
        return Client(self.server.grpc_address, key, trusting)

    def health(self):
        trusting = ssl.create_default_context(cafile=self.pki / "ca.pem")
        url = f"{self.server.http_url}/health"
        return httpx.get(url, verify=trusting, timeout=PATIENCE_S).status_code

    def limit_of(self, key):
        try:
            with self.client(key) as own:
                return own.budget().queries.limit
        except SordinoError as error:
            return error.code.name


@pytest.fixture(scope="module")
def life(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reload")
    tenants = {"acme": {"budget": {"bits": 10**6}}, "old": {}, "broke": {"budget": {"bits": 0}}}
    pools = {"shared": {"pace": HOPELESS, "shadow": True, "engine": ENGINE}}
    with embedded_redis(folder / "external") as url:
        config, pki = config_of(tiny_model, tenants, pools=pools), issue(folder / "pki", "server")
        config["redis"] = url
        config["listen"]["tls"] = {"cert_file": "pki/server.pem", "key_file": "pki/server.key"}
        with serving(write_config(folder, config), **OTEL_AS_WRITTEN) as server:
            yield Life(server, folder, config, pki)


def test_a_reload_needs_a_server(tiny_model, tmp_path):
    path = write_config(tmp_path, config_of(tiny_model, {"acme": {}}))
    assert "No `sordino serve` is ready" in refusal("reload", path)


def test_a_second_server_is_refused_and_a_setting_that_is_ignored_is_named(life):
    assert "another Sordino is using" in as_a_process.refusal("serve", on_other_ports(life.path))
    assert "OTEL_PROPAGATORS=b3 is not supported" in life.server.output


def test_a_shadow_pool_charges_nothing_and_reports_its_slips(life):
    with life.client(key_of("broke")) as client:
        leakage = client.complete("Hello", max_tokens=5, ignore_eos=True).usage.leakage
    assert (leakage.bits_charged, leakage.bounded) == (0, False)
    life.server.wait_for("Shadow of pool shared: over 1 requests")
    assert "caused 0 slips" not in life.server.output


def test_a_redis_that_hangs_or_could_forget_stops_the_service_until_it_is_mended(life):
    def code_of_a_call():
        with pytest.raises(SordinoError) as refused:
            client.complete("Hello", max_tokens=1)
        return refused.value.code

    with Redis.from_url(life.config["redis"]) as redis, life.client(key_of("broke")) as client:
        ledger = psutil.Process(redis.info()["process_id"])
        ledger.suspend()
        try:
            assert code_of_a_call() == grpc.StatusCode.UNAVAILABLE
            eventually(lambda: life.health() == 503)
        finally:
            ledger.resume()
        eventually(lambda: life.health() == 200)
        assert client.complete("Hello", max_tokens=1).finish_reason

        redis.config_set("appendfsync", "everysec")
        try:
            eventually(lambda: life.health() == 503)
            assert code_of_a_call() == grpc.StatusCode.UNAVAILABLE
            assert "`CONFIG SET appendfsync always`" in sordino("status", life.path).stderr
        finally:
            redis.config_set("appendfsync", "always")
        eventually(lambda: life.health() == 200)


def change_tenants_and_templates(life):
    config, path = life.config, life.path
    config["templates"] = {"trial": {}}
    config["tenants"]["acme"]["budget"]["queries"] = 777
    old_settings = config["tenants"].pop("old")
    olds_key = output_of("key", "create", "old", "--config", path).strip()
    eventually(lambda: life.limit_of(olds_key) == 10_000)
    add = "tenant", "add", "t", "--template", "trial", "--config", life.written()
    assert "differs from the running config" in refusal(*add)
    life.server.process.send_signal(signal.SIGHUP)
    life.server.wait_for("Reloaded. Changed: tenants.acme, tenants.old, templates.trial")
    assert life.limit_of(key_of("acme")) == 777
    assert life.limit_of(key_of("old")) == "UNAUTHENTICATED"
    assert (sordino(*add).returncode, sordino(*add).stderr.count("Warning")) == (0, 0)

    config["tenants"]["old"] = old_settings
    output_of("reload", life.written())
    assert (life.limit_of(key_of("old")), life.limit_of(olds_key)) == (10_000, "UNAUTHENTICATED")
    export = output_of("log", "export", "--tenant", "old~former-1", "--config", path)
    assert re.findall('"action":"(.*?)"', export) == ["key_create", "tenant_remove"]


def try_bad_configs(life):
    def refused(edit):
        edit(bad := copy.deepcopy(life.config))
        bad["tenants"]["acme"]["budget"]["queries"] = 1
        return refusal("reload", write_config(life.folder, bad))

    assert "tenants.acme.pool" in refused(lambda c: c["tenants"]["acme"].update(pool="x"))
    said = refused(lambda c: c.update(drain_s=1, listen=c["listen"] | {"http_port": 1}))
    assert "need a restart:\n  drain_s\n  listen.http_port" in said
    said = refused(lambda c: c["pools"]["shared"].update(speculation="ngram"))
    assert "need a restart:\n  pools.shared.speculation" in said
    said = refused(lambda c: c["pools"]["shared"].update(max_exposure_bits=10**6 + 1025))
    assert "made at run time" in said
    assert "still stand on the template trial" in refused(lambda c: c.pop("templates"))
    assert "belongs to" in refused(lambda c: c["listen"]["tls"].update(key_file="pki/ca.key"))
    dead = {"pace": "none", "upstream": {"urls": ["http://127.0.0.1:1"]}}
    assert "did not start" in refused(lambda c: c["pools"].update(dead=dead))
    assert life.limit_of(key_of("acme")) == 777


def renew_the_certificate_and_add_a_pool(life):
    life.pki, config = issue(life.folder / "renewed", "server"), life.config
    config["listen"]["tls"] = {"cert_file": "renewed/server.pem", "key_file": "renewed/server.key"}
    own = {"pace": PACE, "engine": ENGINE}
    config["tenants"]["new"] = {"key_env": "NEW_KEY", "pool": "dedicated", "dedicated": own}
    assert "NEW_KEY is not set" in refusal("reload", life.written())
    done = sordino("reload", "--config", life.path, NEW_KEY="sk-canary-new")
    assert "the key of new" in done.stdout, done.stderr
    with life.client("sk-canary-new") as new:
        assert new.complete("Hi", max_tokens=1).finish_reason
    assert life.health() == 200
    assert "no setting" in sordino("reload", life.path).stdout


def test_reloads_drop_no_stream_and_restart_no_replica(life):
    def stream():
        *_, last = acme.generate("Hi", max_tokens=100, ignore_eos=True)
        life.told.append(last.usage)

    before = still_running(life.server.descendants())
    life.config["pools"]["shared"] = {"pace": PACE, "max_exposure_bits": 10**7, "engine": ENGINE}
    del life.config["tenants"]["broke"]
    output_of("reload", life.written())
    with life.client(key_of("acme")) as acme, repeating(stream):
        change_tenants_and_templates(life)
        try_bad_configs(life)
        renew_the_certificate_and_add_a_pool(life)
    serves = titled("ServeReplica", before)
    assert len(still_running(serves)) == 3
    assert "sk-canary" not in life.server.output


def test_sigterm_leaves_no_process_and_the_logs_and_the_usage_whole(life):
    started, told = life.server.descendants(), life.told
    life.server.process.terminate()
    assert life.server.process.wait(PATIENCE_S) == 0
    assert not still_running(started)
    logs = contents_of(life.folder / ".sordino/logs")
    assert b"CONFIG SET appendfsync always" in logs
    assert b'"name": "meter admit"' in logs  # from the console exporter

    usage = sordino("usage", "--config", life.path, "--tenant", "acme", "--since", "2h", "--json")
    (row,) = json.loads(usage.stdout)["rows"]
    assert (row["requests"], row["completion_tokens"]) == (len(told), 100 * len(told))
    assert row["bits"] == pytest.approx(sum(each.leakage.bits_charged for each in told), abs=1e-7)


def test_a_start_without_the_ledgers_secrets_is_refused(life):
    (life.folder / ".sordino/secrets.json").unlink()
    assert "secrets.json is missing" in as_a_process.sordino("serve", life.path, NEW_KEY="k").stderr
