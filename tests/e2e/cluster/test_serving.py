import re
import secrets
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest

from sordino.client import Client, SordinoError
from tests.e2e.helpers import http
from tests.server import eventually, key_of

ROOT = Path(__file__).parents[3]


def test_replicas_reserve_their_share_of_a_gpu_and_the_front_none(cluster):
    def read(route):
        return cluster.from_dashboard(f"v0/{route}?detail=1")["data"]["result"]["result"]

    eventually(lambda: len(cluster.replicas("paced")) == 1 and cluster.is_whole())
    labels = {node["node_id"]: node["labels"]["sordino/nodes"] for node in read("nodes")}
    places = Counter(
        (
            actor["class_name"].split(":")[2].split("-")[0],
            labels[actor["node_id"]],
            actor["required_resources"].get("GPU", 0),
        )
        for actor in read("actors")
        if actor["class_name"].startswith("ServeReplica") and actor["state"] == "ALIVE"
    )
    assert places == {
        ("pool", "gpu", 0.25): 4,
        ("ingress", "front", 0): 2,
        ("meter", "front", 0): 2,
    }
    with cluster.client("steady") as client:  # the labels differ, but the host does not
        gaps = " ".join(client.isolation().outside_the_bound)
    assert "Another pool on the same machine" in gaps
    assert "the front, with which it may share a machine" in gaps


def test_later_turns_hit_the_cache_on_two_replicas_through_two_ingresses(cluster):
    def chat(_):
        text, hits = secrets.token_hex(24), []
        for turn in range(6):
            usage = clients[turn % 2].complete(text, max_tokens=12, ignore_eos=True).usage
            hits.append(usage.cached_tokens >= len(text) - 48 and usage.cached_tokens > 0)
            text += secrets.token_hex(16)
        return hits[1:]

    with cluster.client("chatty", 0) as one, cluster.client("chatty", 1) as other:
        clients = one, other
        with ThreadPoolExecutor(4) as users:
            hits = [hit for each in users.map(chat, range(24)) for hit in each]
    assert sum(hits) >= 0.9 * len(hits)
    assert len(cluster.status()["tenants"]["chatty"]["replicas"]) == 2
    eventually(lambda: all(r["engine"]["cached_blocks"] for r in cluster.replicas("open").values()))


def test_a_trace_joins_the_callers_and_spans_three_processes(cluster):
    trace, parent = secrets.token_hex(16), secrets.token_hex(8)
    headers = {
        "authorization": f"Bearer {key_of('steady')}",
        "traceparent": f"00-{trace}-{parent}-01",
    }
    url = f"{cluster.ingresses()[0]['http_url']}/v1/completions"
    reply = http.post(url, headers=headers, json={"prompt": "Hi", "max_tokens": 2})

    def spans():
        return {
            s.name.split("/")[0].strip(): (c, s)
            for c, s in cluster.spans
            if s.trace_id.hex() == trace
        }

    eventually(lambda: len(spans()) == 4)
    _, root = spans()["text_completion"]
    assert {name: (part, span.parent_span_id) for name, (part, span) in spans().items()} == {
        "text_completion": ("ingress", bytes.fromhex(parent)),
        "meter admit": ("meter", root.span_id),
        "replica generate": ("replica", root.span_id),
        "meter settle": ("meter", root.span_id),
    }
    attributes = {each.key: each.value for each in root.attributes}
    assert attributes["gen_ai.response.id"].string_value == reply.headers["x-request-id"]
    charged = reply.json()["usage"]["leakage"]["bits_charged"]
    assert attributes["sordino.bits.charged"].double_value == charged


def test_responses_ledger_metrics_and_log_agree(cluster):
    with cluster.client("counted", 0) as one, cluster.client("counted", 1) as other:
        usages = [c.complete("Hello", max_tokens=n).usage for c in (one, other) for n in (1, 5, 9)]
        stream = one.generate("Hello", max_tokens=16_000, ignore_eos=True)  # to end in its midst
        next(stream)
        stream.close()
        for options in ({"temperature": 9}, {"max_tokens": 10**6}, {"model": "another"}):
            with pytest.raises(SordinoError):
                other.complete("Hello", **options)
        outcomes = Counter(served=6, cancelled=1, refused=3, failed=0)

        def counted(name, label):
            totals = Counter()
            for s in cluster.scraped():
                if s.name == name and s.labels["tenant"] == "counted":
                    totals[s.labels[label]] += s.value
            return totals

        eventually(lambda: counted("sordino_requests_total", "outcome") == outcomes)
        budget = one.budget()
    records = cluster.exported(
        "--tenant", "counted", until=lambda each: len(each) >= outcomes.total()
    )
    assert Counter(record["event"] for record in records) == outcomes
    served = [record["charged"]["tokens"] for record in records if record["event"] == "served"]
    assert served == [usage.total_tokens for usage in usages]
    charged = sum((Counter(record.get("charged")) for record in records), Counter())
    assert charged["tokens"] == counted("sordino_tokens_total", "kind").total()
    assert charged["bits"] == counted("sordino_bits_charged_total", "cause").total() == 7
    assert budget.queries.limit - budget.queries.remaining == charged["queries"] == 7
    assert budget.bits.limit - budget.bits.remaining == pytest.approx(7, abs=0.5)


def test_a_prefix_search_shows_as_a_metric_a_record_and_a_line_in_status(cluster):
    with cluster.client("backend") as backend:
        for guess in range(60):
            backend.for_tenant("snoop").complete(f"The account number is 4{guess}", max_tokens=1)
    eventually(lambda: cluster.status()["tenants"].get("snoop", {}).get("flags"))
    status = cluster.output_of("status")
    assert re.findall("Flagged in the last hour: (\\w+)", status) == ["snoop"]
    records = cluster.exported(until=lambda each: any(r["event"] == "flagged" for r in each))
    assert [r["flag"] for r in records if r["event"] == "flagged"] == ["prefix_search"]
    flags = [s for s in cluster.scraped() if s.name == "sordino_flags_total" and s.value]
    assert [(s.labels["template"], s.labels["flag"]) for s in flags] == [("trial", "prefix_search")]


def test_every_metric_in_the_dashboard_and_the_alerts_is_in_a_live_scrape(cluster):
    text = "".join(
        (ROOT / "cluster" / name).read_text() for name in ("dashboard.json", "alerts.yaml")
    )
    used = set(re.findall(r"sordino_\w+", text))
    assert len(used) > 15
    # No pool here has levels. stack/test_levels.py scrapes these from one that has.
    used -= {"sordino_pool_level", "sordino_pool_bits_left_ratio"}
    # Nor has any a reservation. app/cli/test_reservations.py scrapes these.
    used = {each for each in used if not re.search("stall|slice|caution|paused|late_rep", each)}
    with cluster.client("steady") as client:
        client.complete("Hi", max_tokens=2)
        with pytest.raises(SordinoError):
            client.complete("Hi", temperature=9)
    eventually(lambda: used <= {sample.name for sample in cluster.scraped()})
    assert http.get(f"{cluster.ingresses()[0]['http_url']}/metrics").status_code == 404


def test_a_revoked_key_fails_on_both_ingresses_and_removal_purges_the_cache(cluster):
    def cached_blocks():
        return sum(each["engine"]["cached_blocks"] for each in cluster.replicas("open").values())

    def codes():
        found = []
        for ingress in cluster.ingresses():
            with Client(ingress["grpc_address"], key["key"]) as client:
                try:
                    found.append(client.complete("x" * 161, max_tokens=1).finish_reason and "OK")
                except SordinoError as error:
                    found.append(error.code)
        return found

    cluster.ask("tenant", "add", "leaver")
    cluster.wait_for_new_notices()
    key, before = cluster.ask("key", "create", "leaver"), cached_blocks()
    assert codes() == ["OK", "OK"]
    cluster.ask("key", "revoke", key["id"])
    # The stated time. An ingress that has fallen behind reads Redis before it answers, so a slow
    # machine cannot fail this.
    time.sleep(2)
    assert codes() == [grpc.StatusCode.UNAUTHENTICATED] * 2
    cluster.wait_for_new_notices()
    assert cached_blocks() == before + 10
    cluster.ask("tenant", "remove", "leaver")
    eventually(lambda: cached_blocks() == before)
