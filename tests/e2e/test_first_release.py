"""The state, configs, exports and client of version 0.1, taken from git, work with this code."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from sordino.app.config.loading import load_config
from sordino.app.protocol.errors import SetupError
from sordino.metering.directory.keys import hash_key
from tests import server as as_a_process
from tests.benchmarks.harness import FIRST_RELEASE, first_release
from tests.e2e.helpers import ENGINE, config_of, output_of
from tests.server import PATIENCE_S, key_of, serving, write_config

# These run with 0.1's client and stubs. Each leaves its findings in `seen`.
PREAMBLE = """
import json, os, sys
import grpc
from sordino.client import Client, SordinoError, clients
from sordino.v1 import admin_pb2 as pb, admin_pb2_grpc

assert clients.__file__.startswith(tuple(os.environ["PYTHONPATH"].split(":")))
address, keys, seen = sys.argv[1], json.loads(sys.argv[2]), {}
stub = admin_pb2_grpc.AdminServiceStub(grpc.insecure_channel(address))

def admin(method, request):
    return getattr(stub, method)(request, metadata=[("authorization", "Bearer " + keys["admin"])])
"""
SET_UP = """
for name in "made", "suspended":
    admin("AddTenant", pb.AddTenantRequest(name=name, settings={"queries": 20}))
    seen[name] = admin("CreateKey", pb.CreateKeyRequest(tenant=name)).key
admin("SuspendTenant", pb.TenantName(name="suspended"))
revoked = admin("CreateKey", pb.CreateKeyRequest(tenant="made"))
admin("RevokeKey", pb.KeyId(id=revoked.id))
seen["revoked"] = revoked.key
"""
USE = """
ask = {"max_tokens": 3, "ignore_eos": True, "temperature": 0}
for name in keys.keys() - {"admin"}:
    with Client(address, keys[name]) as client:
        client = client.for_tenant(name) if name == "signed-up" else client
        try:
            streamed = "".join(frame.text for frame in client.generate("Hi", **ask))
            assert client.complete("Hi", **ask).text == streamed
            assert client.isolation().batch_isolation.mode == "shared_invariant"
            seen[name] = client.budget().queries.remaining
        except SordinoError as error:
            seen[name] = error.code.name
grant = pb.GrantBitsRequest(name="made", bits=7, reason="Slips")
seen["granted"] = admin("GrantBits", grant).granted_bits
seen["tenants"] = [each.name for each in admin("ListTenants", pb.ListTenantsRequest()).tenants]
"""


def test_the_first_releases_state_exports_and_client_work_with_this_one(tiny_model, tmp_path):
    def old_client(server, script):
        code = f"{PREAMBLE}{script}print(json.dumps(seen))"
        command = [sys.executable, "-c", code, server.grpc_address, json.dumps(keys)]
        return json.loads(
            subprocess.check_output(command, env=os.environ | old, timeout=PATIENCE_S)
        )

    def verified(lines):
        (export := tmp_path / "export.jsonl").write_text(lines)
        output_of("log", "verify", export, "--public-key", public_key)
        return lines.splitlines()[:-1]

    budget = {"budget": {"queries": 10, "per": "366d"}}
    pace = {"first_ms": 300, "prompt_token_ms": 1, "token_ms": 50}
    keys = {name: key_of(name) for name in ("named", "signed-up", "admin")}
    config = config_of(
        tiny_model,
        {"named": budget},
        pools={"shared": {"pace": pace, "engine": ENGINE}},
        templates={"trial": budget},
        service_keys={"b": {"key_sha256": hash_key(keys["signed-up"]), "templates": ["trial"]}},
        admin={"key_sha256": hash_key(keys["admin"])},
    )
    path, public_key = write_config(tmp_path, config), tmp_path / "key.pem"
    same = {"suspended": "PERMISSION_DENIED", "revoked": "UNAUTHENTICATED"}
    same["tenants"] = ["made", "named", "signed-up", "suspended"]
    with first_release() as old:
        old["PYTHONPATH"] += f":{Path(__file__).with_name('startup')}"
        old["NUMBA_OPT"] = "0"  # its kernels are compiled anew each time
        with serving(path, **old) as server:
            keys |= old_client(server, SET_UP)
            before = old_client(server, USE)
        public_key.write_text(as_a_process.output_of("log", "key", "--config", path, **old))
        old_export = as_a_process.output_of("log", "export", "--config", path, **old)
        output_of("migrate", "--config", path)
        with serving(path) as server:
            after = old_client(server, USE)

    assert before == same | {"named": 8, "signed-up": 8, "made": 18, "granted": 7}
    assert after == same | {"named": 6, "signed-up": 6, "made": 16, "granted": 14}
    # Under the old public key, so the secrets were kept too.
    old_lines, lines = verified(old_export), verified(output_of("log", "export", "--config", path))
    assert lines[: len(old_lines)] == old_lines
    assert [sum('"event":"served"' in line for line in each) for each in (old_lines, lines)] == [
        6,
        12,
    ]


def test_every_example_config_of_the_first_release_loads_or_is_told_what_to_write(tmp_path):
    def read(name):
        return subprocess.check_output(["git", "show", f"{FIRST_RELEASE}:{name}"], text=True)

    pages = ["README.md", *(f"docs/{name}" for name in re.findall(r"\S+\.md", read("docs")))]
    examples = re.findall(r"```yaml\n(.*?)```", "".join(map(read, pages)), re.DOTALL)
    service = next(yaml.safe_load_all(read("cluster/rayservice.yaml")))
    [application] = yaml.safe_load(service["spec"]["serveConfigV2"])["applications"]
    examples.append(yaml.safe_dump(application["args"]["config"]))
    examples += map(read, ["cluster/sordino.yaml", "cluster/cluster.yaml"])
    assert len(examples) == 7
    for example in examples:
        (path := tmp_path / "example.yaml").write_text(example)
        if "0.0.0.0" in example:
            with pytest.raises(SetupError, match="Write `"):
                load_config(path)
            fields = yaml.safe_load(example)
            fields["listen"] |= {"metrics_token_env": "METRICS_TOKEN"}
            fields["listen"]["plaintext"] = "tls" not in fields["listen"]
            path.write_text(yaml.safe_dump(fields))
        assert load_config(path).pools
