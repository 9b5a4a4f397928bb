"""One cluster of three nodes, shared by this folder's tests, which may run in any order.

A test that counts a tenant's spending has a tenant of its own, and each starts on a whole cluster.
In the order that they are written, none has to wait for the usual config to be put back.
"""

import pytest

from sordino.metering.directory.keys import hash_key
from tests.e2e.cluster.nodes import collector, has_only_loopback, ray_cluster
from tests.e2e.helpers import unused_port
from tests.server import PATIENCE_S, config_of, eventually, key_of
from tests.valkey import valkey

ROOMY = {"queries": 10**6, "tokens": 10**9, "bits": 10**6, "concurrent": 100, "per": "366d"}
ELASTIC = {"min": 1, "max": 3, "target_streams": 2, "grow_after": "1s", "shrink_after": "4s"}
ENGINE = {"gpus": 0.25, "threads": 1, "kv_cache_tokens": 8192, "low_priority": False}
OPEN = ("chatty", "doomed")
# Budgets refill, so these are no larger than their tests need.
COUNTED = {"counted": {"queries": 100, "bits": 1000}, "metered": {"queries": 10**4}}
WITH_TWO_QUERIES = ("two", "raised", "spent")
NEVER_FULL = ENGINE | {"kv_cache_tokens": 65_536}
GPU_PACE = {"first_ms": 60, "prompt_token_ms": 0.1, "token_ms": 20}


def cluster_config(model, redis):
    own = {"pace": "none", "replicas": ELASTIC, "engine": ENGINE, "nodes": "gpu"}
    own["give_up_s"] = PATIENCE_S
    tenants = {
        **{name: {"pool": "open", "budget": ROOMY} for name in OPEN},
        **{name: {"pool": "open", "budget": ROOMY | less} for name, less in COUNTED.items()},
        **{name: {"pool": "paced", "budget": ROOMY} for name in ("steady", "narrow", "stranded")},
        "alone": {"pool": "dedicated", "dedicated": own, "budget": ROOMY},
        **{name: {"pool": "open", "budget": ROOMY | {"queries": 2}} for name in WITH_TWO_QUERIES},
        "broke": {"pool": "open", "budget": ROOMY | {"queries": 0}},
    }
    return config_of(
        model,
        tenants,
        redis=redis,
        listen={"grpc_port": 0, "http_port": 0, "metrics_port": 0},
        pools={
            "open": own | {"replicas": {"min": 2, "target_streams": 2}, "engine": NEVER_FULL},
            "paced": own | {"pace": GPU_PACE, "dither_ms": 2},
        },
        budget_groups={"trials": {"bits": 10**5}},
        templates={"trial": {"pool": "open", "budget_group": "trials"}},
        service_keys={
            "backend": {"key_sha256": hash_key(key_of("backend")), "templates": ["trial"]}
        },
        front_nodes="front",
        ingress_replicas=2,
        meter_replicas=2,
        lease_s=8,
        drain_s=5,
    )


@pytest.fixture(scope="package")
def any_cluster(tiny_model, tmp_path_factory):
    if not has_only_loopback():
        pytest.skip("needs a network namespace with loopback alone: see CONTRIBUTING.md")
    folder, port = tmp_path_factory.mktemp("cluster"), unused_port()
    with (
        valkey(folder, port, "requirepass sk-canary-redis"),
        collector() as (endpoint, spans),
        ray_cluster(
            folder,
            [("gpu", 2), ("front", 0), ("front", 1)],
            OTEL_EXPORTER_OTLP_ENDPOINT=endpoint,
            OTEL_BSP_SCHEDULE_DELAY="300",
        ) as cluster,
    ):
        cluster.spans = spans
        redis = f"redis://:sk-canary-redis@127.0.0.1:{port}/0"
        cluster.usual_config = cluster_config(tiny_model, redis)
        cluster.deploy(cluster.usual_config)
        yield cluster


@pytest.fixture
def cluster(any_cluster):
    """With the usual config."""
    if any_cluster.config != any_cluster.usual_config:
        any_cluster.deploy(any_cluster.usual_config)
    eventually(any_cluster.is_whole)
    return any_cluster


@pytest.fixture
def cluster_as_left(any_cluster, request):
    """With any config that has the usual pools, `open` and `paced`."""
    if not any_cluster.config["pools"].keys() >= {"open", "paced"}:
        return request.getfixturevalue("cluster")
    eventually(any_cluster.is_whole)
    return any_cluster
