import contextlib
import copy
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import pytest
import yaml
from redis import Redis

from sordino.client import SordinoError
from tests.e2e.cluster.test_1_serving import scraped
from tests.replicas.models import save_tiny
from tests.server import eventually, key_of, write_config

CANARY = "canary-prompt-7f3a"
LONG = {"max_tokens": 1500, "ignore_eos": True, "temperature": 0}


def pids(cluster, title):
    return {process.pid for process in cluster.processes(f"ServeReplica:sordino:{title}")}


def test_no_prompt_or_key_reaches_a_log_a_span_a_metric_or_redis(cluster):
    url = f"{cluster.ingresses()[0]['http_url']}/v1/completions"
    for key, body in [
        (key_of("steady"), {"prompt": CANARY, "max_tokens": 3, "stop": CANARY, "user": CANARY}),
        (key_of("chatty"), {"prompt": CANARY, "max_tokens": 3, "cache_salt": CANARY}),
        (key_of("chatty"), {"prompt": CANARY, "model": CANARY}),
        (key_of("chatty"), {"prompt": [[CANARY]], CANARY: CANARY}),
        (key_of("chatty"), {"prompt": CANARY * 9999}),
        (key_of("two"), {"prompt": CANARY}),
        (key_of("backend"), {"prompt": CANARY}),
        (key_of("nobody"), {"prompt": CANARY}),
    ]:
        headers = {
            "authorization": f"Bearer {key}",
            "traceparent": CANARY,
            "tracestate": f"a={CANARY}",
        }
        assert httpx.post(url, headers=headers, json=body, timeout=60).status_code < 500
    with cluster.client("steady") as client, pytest.raises(SordinoError, match="DEADLINE"):
        client.complete(CANARY, max_tokens=500, ignore_eos=True, timeout_s=0.5)
    # Serve has a log line for a call that is dropped before its replica has accepted it.
    with cluster.client("steady") as client, contextlib.ExitStack() as thaw:
        for replica in cluster.processes("ServeReplica:sordino:pool-paced"):
            replica.suspend()
            thaw.callback(replica.resume)
        with pytest.raises(SordinoError, match="DEADLINE"):
            client.complete(CANARY, max_tokens=3, timeout_s=0.3)
    time.sleep(2)
    with Redis.from_url(cluster.config["redis"]) as redis:
        redis.config_set("rdbcompression", "no")
        stored = b"".join(key + (redis.dump(key) or b"") for key in redis.scan_iter())
    files = (path for path in cluster.ray_folder.glob("session_2*/logs/**/*") if path.is_file())
    logs = b"".join(path.read_bytes() for path in files)
    places = {
        "Redis": (stored, b"prompt_digest"),
        "spans": (b"".join(span.SerializeToString() for _, span in cluster.spans), b"steady"),
        "metrics": (str(scraped(cluster)).encode(), b"steady"),
        "Ray's logs": (logs, b"Finished initializing replica"),
    }
    for name, (content, control) in places.items():
        assert (name, control in content, b"canary" in content) == (name, True, False)
    assert logs.count(b"Cancelling request") == 0


def test_a_changed_config_restarts_only_what_changed(cluster):
    eventually(lambda: (len(cluster.ingresses()), len(cluster.replicas("open"))) == (2, 2))
    kept = {title: pids(cluster, title) for title in ("ingress", "meter", "pool-open")}
    replaced, config = pids(cluster, "pool-paced"), copy.deepcopy(cluster.config)
    config["tenants"]["two"]["budget"] = {"queries": 3, "per": "366d"}
    sleepy = config["tenants"]["sleepy"] = config["tenants"].pop("alone")
    sleepy["dedicated"]["replicas"] = sleepy["dedicated"]["replicas"] | {"min": 0}
    config["pools"]["open"]["query_bits"] = 0.5
    config["pools"]["paced"]["speculation"] = "ngram"
    with cluster.client("steady") as client:
        stream = client.generate("Hi", max_tokens=300, ignore_eos=True)
        next(stream)
        cluster.deploy(config)
        assert len(list(stream)) == 299
    assert {title: pids(cluster, title) for title in kept} == kept
    eventually(lambda: not (pids(cluster, "pool-paced") & replaced or pids(cluster, "pool-dedi")))
    with cluster.client("two") as client:
        assert client.complete("Hi", max_tokens=1).usage.leakage.bits_charged == 0.5


def test_a_dedicated_pool_wakes_from_zero_and_goes_back(cluster):
    with cluster.client("alone") as client:  # its key is now the new tenant's
        assert not cluster.replicas("dedicated:sleepy")
        assert client.isolation().batch_isolation.mode == "shared_variant"
        assert client.complete("Hi", max_tokens=1).finish_reason
        eventually(lambda: client.isolation().batch_isolation.mode == "shared_invariant")
    eventually(lambda: not pids(cluster, "pool-dedi"))


def test_another_model_by_serve_deploy_and_a_rollback_refill_nothing_and_mix_nothing(cluster):
    def stream(client):
        """Its text, and the code that it ended with."""
        text = ""
        with client:
            try:
                for response in client.generate("Hi", **LONG):
                    text += response.text
            except SordinoError as error:
                return text, error.code
        return text, grpc.StatusCode.OK

    def opening_and_queries_left():
        with cluster.client("steady") as steady, cluster.client("two") as two:
            opening = steady.complete("Hi", **LONG | {"max_tokens": 20}).text
            return opening, two.budget().queries.remaining

    with cluster.client("chatty") as client:
        whole = client.complete("Hi", **LONG).text
    first = copy.deepcopy(cluster.config) | {
        "ingress_replicas": 1,
        "meter_replicas": 1,
        "drain_s": 1,
    }
    first["pools"] = {"paced": first["pools"]["paced"] | {"replicas": {"min": 1}}}
    first["tenants"] = {
        name: first["tenants"][name] | {"pool": "paced"} for name in ("steady", "two")
    }
    del first["templates"], first["service_keys"]
    second = first | {
        "model": save_tiny(cluster.folder / "other", hidden_size=48, max_position_embeddings=2048)
    }
    application = {"name": "sordino", "import_path": "sordino.app.cluster:build"}
    application["args"] = {"config": str(write_config(cluster.folder, second))}
    serve_config = {"proxy_location": "Disabled", "applications": [application]}
    (path := cluster.folder / "serve.yaml").write_text(yaml.safe_dump(serve_config))
    old = {each["pid"] for each in cluster.ingresses()}
    with ThreadPoolExecutor(1) as threads:
        running = threads.submit(stream, cluster.client("steady"))
        cluster.run("serve", "deploy", path, "--address", cluster.dashboard)
        eventually(lambda: (now := {each["pid"] for each in cluster.ingresses()}) and not now & old)
        text, code = running.result()
        assert (whole.startswith(text), code) == (True, grpc.StatusCode.UNAVAILABLE)
        opening, queries = opening_and_queries_left()
        assert (whole.startswith(opening[:8]), queries) == (False, 0)

        running = threads.submit(stream, cluster.client("steady"))
        cluster.deploy(first)
        text, code = running.result()
        assert (text[:8], code) == (opening[:8], grpc.StatusCode.UNAVAILABLE)
    opening, queries = opening_and_queries_left()
    assert (opening[:8], queries) == (whole[:8], 0)
