"""One `sordino serve` with a reservation: a reload, a killed replica, and SIGTERM.

The tests share it, and run in order. A busy machine stalls often, so the bucket is large.
"""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from sordino.client import Client
from tests.e2e.helpers import ENGINE, config_of, output_of
from tests.server import (
    PATIENCE_S,
    eventually,
    key_of,
    repeating,
    serving,
    still_running,
    titled,
    write_config,
)

OPTIONS = {"max_tokens": 24, "ignore_eos": True, "seed": 1}
ROOMY = {"budget": {"bits": 10**6}}


@pytest.fixture(scope="module")
def config(tiny_model):
    pool = {"pace": "none", "engine": ENGINE, "stall_bits": 10**6, "give_up_s": PATIENCE_S}
    tenants = {"bank": ROOMY, "other": ROOMY, "fund": ROOMY | {"reserved_share": 0.1}}
    return config_of(tiny_model, tenants, pools={"shared": pool})


@pytest.fixture(scope="module")
def path(config, tmp_path_factory):
    return write_config(tmp_path_factory.mktemp("reservations"), config)


@pytest.fixture(scope="module")
def server(path):
    with serving(path) as server:
        yield server


def text_of(server, tenant, **options):
    with Client(server.grpc_address, key_of(tenant)) as client:
        return client.complete("Hi", **OPTIONS | options).text


def replicas(path):
    return json.loads(output_of("status", path, "--json"))["pools"]["shared"]["replicas"]


def test_a_reload_adds_a_reservation_and_no_request_fails_or_changes(server, config, path):
    expected, texts = text_of(server, "other"), set()
    config["tenants"]["bank"]["reserved_share"] = 0.25
    asking = [lambda name=name: texts.add(text_of(server, name)) for name in ("bank", "other")]
    with repeating(*asking):
        output_of("reload", write_config(path.parent, config))
    eventually(lambda: len(replicas(path)) == 1)
    assert texts == {expected}


def test_a_reserved_tenant_runs_in_its_slice_and_counts_in_no_demand(server, path):
    def served():
        (replica,) = replicas(path).values()
        return replica["clock"]["slices"]["tenant:bank"]["served"], replica["served"]

    text_of(server, "other")
    text_of(server, "bank")
    before = eventually(lambda: (first := served()) == served() and all(first) and first)
    schema = {"type": "string", "pattern": "^[a-f]{6}$"}
    with ThreadPoolExecutor() as threads:
        texts = threads.map(lambda _: text_of(server, "bank"), range(4))
        constrained = text_of(server, "bank", json_schema=schema, ignore_eos=False)
    assert len(set(texts)) == 1
    assert len(json.loads(constrained)) == 6
    eventually(lambda: served()[0] >= before[0] + 5)
    assert served()[1] - before[1] <= 1  # the notice may have been behind


def test_streams_go_on_when_the_replica_is_replaced(server):
    options = OPTIONS | {"max_tokens": 300}
    expected = text_of(server, "other", **options)
    with (
        Client(server.grpc_address, key_of("bank")) as bank,
        Client(server.grpc_address, key_of("other")) as other,
    ):
        streams = [each.generate("Hi", **options) for each in (bank, other)]
        firsts = [next(each) for each in streams]
        (replica,) = titled("pool-shared", server.descendants())
        replica.kill()
        for first, rest in zip(firsts, streams, strict=True):
            assert "".join(each.text for each in (first, *rest)) == expected


def test_the_tenant_and_the_operator_are_told_of_the_reservation(server, path):
    with Client(server.grpc_address, key_of("bank")) as bank:
        assert bank.isolation().reserved_share == 0.25
    assert json.loads(output_of("status", path, "--json"))["pools"]["shared"]["reservations"]
    eventually(lambda: ',"reserved",' in output_of("usage", "--config", path, "--csv"))


def test_nothing_outlives_sigterm(server):
    started = server.descendants()
    server.process.terminate()
    assert server.process.wait(PATIENCE_S) == 0
    assert not still_running(started)
