import contextlib
import time

import pytest
from redis import Redis

from sordino.client import SordinoError
from tests.e2e.helpers import http
from tests.server import eventually, key_of

CANARY = "canary-prompt-7f3a"


def rays_logs(cluster):
    files = (path for path in cluster.ray_folder.glob("session_2*/logs/**/*") if path.is_file())
    return b"".join(path.read_bytes() for path in files)


def stored(cluster):
    with Redis.from_url(cluster.config["redis"]) as redis:
        redis.config_set("rdbcompression", "no")
        return b"".join(key + (redis.dump(key) or b"") for key in redis.scan_iter())


def spans(cluster):
    return b"".join(span.SerializeToString() for _, span in cluster.spans)


def metrics(cluster):
    return str(cluster.scraped()).encode()


def drop_a_call_before_its_replica_accepts_it(cluster):
    with cluster.client("steady") as client, contextlib.ExitStack() as thaw:
        for replica in cluster.processes("ServeReplica:sordino:pool-paced"):
            replica.suspend()
            thaw.callback(replica.resume)
        with pytest.raises(SordinoError, match="DEADLINE"):
            client.complete(CANARY, max_tokens=3, timeout_s=0.3)


def test_no_prompt_or_key_reaches_a_log_a_span_a_metric_or_redis(cluster):
    url = f"{cluster.ingresses()[0]['http_url']}/v1/completions"
    for key, body in [
        (key_of("steady"), {"prompt": CANARY, "max_tokens": 3, "stop": CANARY, "user": CANARY}),
        (key_of("chatty"), {"prompt": CANARY, "max_tokens": 3, "cache_salt": CANARY}),
        (key_of("chatty"), {"prompt": CANARY, "model": CANARY}),
        (key_of("chatty"), {"prompt": [[CANARY]], CANARY: CANARY}),
        (key_of("chatty"), {"prompt": CANARY * 9999}),
        (key_of("broke"), {"prompt": CANARY}),
        (key_of("backend"), {"prompt": CANARY}),
        (key_of("nobody"), {"prompt": CANARY}),
    ]:
        headers = {
            "authorization": f"Bearer {key}",
            "traceparent": CANARY,
            "tracestate": f"a={CANARY}",
        }
        assert http.post(url, headers=headers, json=body).status_code < 500
    with cluster.client("steady") as client, pytest.raises(SordinoError, match="DEADLINE"):
        client.complete(CANARY, max_tokens=500, ignore_eos=True, timeout_s=0.5)
    drop_a_call_before_its_replica_accepts_it(cluster)
    time.sleep(2)  # the longer, the more can go wrong
    for name, read, control in [
        ("Redis", stored, b"prompt_digest"),
        ("spans", spans, b"steady"),
        ("metrics", metrics, b"steady"),
        ("Ray's logs", rays_logs, b"Finished initializing replica"),
    ]:
        eventually(lambda: control in read(cluster))  # noqa: B023
        assert b"canary" not in read(cluster), name


def test_a_dropped_call_writes_no_line_to_any_log(cluster):
    drop_a_call_before_its_replica_accepts_it(cluster)
    time.sleep(1)  # the longer, the more can go wrong
    logs = rays_logs(cluster)
    assert b"Finished initializing replica" in logs and b"Cancelling request" not in logs
