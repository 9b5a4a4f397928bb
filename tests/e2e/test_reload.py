"""One `sordino serve`, through reloads under a running stream, to the death of its raylet."""

import copy
import json
import re
import signal
import ssl
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import pytest

from sordino.client import Client, SordinoError
from tests.certificates import issue
from tests.server import (
    PATIENCE_S,
    config_of,
    key_of,
    output_of,
    refusal,
    serving,
    sordino,
    still_running,
    write_config,
)

POOL = {"pace": {"first_ms": 300, "prompt_token_ms": 0, "token_ms": 50}, "max_exposure_bits": 10**7}
ROOMY = {"budget": {"bits": 10**6}}


def test_reloads_drop_no_stream_and_a_dead_raylet_ends_the_server(tiny_model, tmp_path):
    def client(key):
        return Client(
            server.grpc_address, key, grpc.ssl_channel_credentials((pki / "ca.pem").read_bytes())
        )

    def limit_of(key):
        try:
            with client(key) as own:
                return own.budget().queries.limit
        except SordinoError as error:
            return error.code.name

    def keep_streaming(acme):
        told = []
        while not is_done:
            told.append(list(acme.generate("Hi", max_tokens=100, ignore_eos=True))[-1].usage)
        return told

    def refused(edit):
        edit(bad := copy.deepcopy(config))
        bad["tenants"]["acme"]["budget"]["queries"] = 1
        return refusal("reload", write_config(tmp_path, bad))

    pki, is_done = issue(tmp_path / "pki", "server"), False
    config = config_of(
        tiny_model, {"acme": copy.deepcopy(ROOMY), "old": {}}, pools={"shared": dict(POOL)}
    )
    config["listen"]["tls"] = {"cert_file": "pki/server.pem", "key_file": "pki/server.key"}
    path = write_config(tmp_path, config)
    assert "No `sordino serve` is ready" in refusal("reload", path)
    with serving(path) as server, client(key_of("acme")) as acme, ThreadPoolExecutor() as threads:
        streaming, before = (
            threads.submit(keep_streaming, acme),
            still_running(server.descendants()),
        )
        try:
            config["templates"] = {"trial": {}}
            config["tenants"]["acme"]["budget"]["queries"] = 777
            old_settings = config["tenants"].pop("old")
            olds_key = output_of("key", "create", "old", "--config", path).strip()
            assert limit_of(olds_key) == 10_000
            write_config(tmp_path, config)
            add = "tenant", "add", "t", "--template", "trial", "--config", path
            assert "differs from the running config" in refusal(*add)
            server.process.send_signal(signal.SIGHUP)
            server.wait_for("Reloaded. Changed: tenants.acme, tenants.old, templates.trial")
            assert (limit_of(key_of("acme")), limit_of(key_of("old"))) == (777, "UNAUTHENTICATED")
            assert (sordino(*add).returncode, sordino(*add).stderr.count("Warning")) == (0, 0)

            config["tenants"]["old"] = old_settings
            output_of("reload", write_config(tmp_path, config))
            assert (limit_of(key_of("old")), limit_of(olds_key)) == (10_000, "UNAUTHENTICATED")
            export = output_of("log", "export", "--tenant", "old~former-1", "--config", path)
            assert re.findall('"action":"(.*?)"', export) == ["key_create", "tenant_remove"]

            assert "tenants.acme.pool" in refused(lambda c: c["tenants"]["acme"].update(pool="x"))
            said = refused(lambda c: c.update(drain_s=1, listen=c["listen"] | {"http_port": 1}))
            assert "need a restart:\n  drain_s\n  listen.http_port" in said
            said = refused(lambda c: c["pools"]["shared"].update(speculation="ngram"))
            assert "need a restart:\n  pools.shared.speculation" in said
            said = refused(lambda c: c["pools"]["shared"].update(max_exposure_bits=10**6 + 1025))
            assert "made at run time" in said
            assert "still stand on the template trial" in refused(lambda c: c.pop("templates"))
            assert "belongs to" in refused(
                lambda c: c["listen"]["tls"].update(key_file="pki/ca.key")
            )
            dead = {"pace": "none", "upstream": {"urls": ["http://127.0.0.1:1"]}}
            assert "did not start" in refused(lambda c: c["pools"].update(dead=dead))
            assert limit_of(key_of("acme")) == 777

            pki = issue(tmp_path / "renewed", "server")
            config["listen"]["tls"] = {
                "cert_file": "renewed/server.pem",
                "key_file": "renewed/server.key",
            }
            config["tenants"]["new"] = {
                "key_env": "NEW_KEY",
                "pool": "dedicated",
                "dedicated": {"pace": POOL["pace"]},
            }
            assert "NEW_KEY is not set" in refusal("reload", write_config(tmp_path, config))
            done = sordino("reload", "--config", path, NEW_KEY="sk-canary-new")
            assert "the key of new" in done.stdout, done.stderr
            with client("sk-canary-new") as new:
                assert new.complete("Hi", max_tokens=1).finish_reason
            trusting = ssl.create_default_context(cafile=pki / "ca.pem")
            assert httpx.get(f"{server.http_url}/health", verify=trusting).is_success
            assert "no setting" in sordino("reload", path).stdout
        finally:
            is_done = True
        told = streaming.result()
        serves = [p for p in before if "ServeReplica" in " ".join(p.cmdline())]
        assert len(still_running(serves)) == 3
        assert "sk-canary" not in server.output

        started = server.descendants()
        next(p for p in started if p.name() == "raylet").kill()
        assert server.process.wait(PATIENCE_S) == 1
        assert "raylet has died" in server.output
        assert not still_running(started)

    usage = sordino("usage", "--config", path, "--tenant", "acme", "--since", "2h", "--json")
    (row,) = json.loads(usage.stdout)["rows"]
    assert (row["requests"], row["completion_tokens"]) == (len(told), 100 * len(told))
    assert row["bits"] == pytest.approx(sum(each.leakage.bits_charged for each in told), abs=1e-7)

    (tmp_path / ".sordino/secrets.json").unlink()
    assert "secrets.json is missing" in sordino("serve", path, NEW_KEY="k").stderr
