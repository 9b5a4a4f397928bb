"""What the operator is told of a request, on the virtual clock."""

import asyncio
import json
import random

import httpx
import pytest
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client.parser import text_string_to_metric_families

from sordino.app.telemetry.detection import Detector
from sordino.app.telemetry.gauges import Gauges
from sordino.app.telemetry.journal import Journal
from sordino.app.telemetry.tracing import configured_exporter
from sordino.client import AsyncClient
from sordino.metering.levels.prices import level_prices
from sordino.metering.log.export import export
from sordino.metering.log.keyring import Keyring
from sordino.metering.log.retention import Retention
from sordino.metering.log.signed_log import Log
from sordino.metering.store import connect
from sordino.replicas.protocol.outputs import EngineOutput, Step
from sordino.replicas.protocol.tokens import Token
from tests.app.front import LOG_KEY, Front, make_plan
from tests.metering.levels import set_level
from tests.virtual_clock import run

TRACE, PARENT = "1" * 32, "2" * 16


class Engine:
    """Its second token is late, if it is told so."""

    def __init__(self, waits_s=(0.5, 0, 0), cached_tokens=0, fails_over=False):
        self.waits_s, self.cached_tokens, self.fails_over = waits_s, cached_tokens, fails_over

    async def generate(self, request):
        request.route.disrupted = self.fails_over
        for n, wait_s in enumerate(self.waits_s):
            await asyncio.sleep(wait_s)
            step = Step(wait_s, 9, 200, waiting=4, other_tenants=n, drafted=n == 2)
            yield EngineOutput(Token(1, "x"), self.cached_tokens, step)


def traced(scenario, engine, plan=None):
    front = Front(plan, engine, exporter=(exporter := InMemorySpanExporter()))
    run(scenario(front))
    front.recorder.tracing.close()
    return exporter.get_finished_spans(), front


def samples(front):
    families = text_string_to_metric_families(front.recorder.metrics.scrape().decode())
    return [sample for family in families for sample in family.samples]


def test_a_span_shows_the_exposure_and_what_the_replica_was_doing_at_a_slip():
    unsampled = {"traceparent": f"00-{TRACE}-{PARENT}-00"}
    (span,), _ = traced(lambda front: front.call(3, headers=unsampled), Engine((0.5, 3, 0)))
    assert (f"{span.context.trace_id:x}", f"{span.parent.span_id:x}") == (TRACE, PARENT)
    assert span.name == "text_completion m"
    assert (
        dict(span.attributes).items()
        >= {
            "gen_ai.usage.input_tokens": 5,
            "gen_ai.usage.output_tokens": 3,
            "gen_ai.response.finish_reasons": ("length",),
            "sordino.tokens.ready_ms": (500, 3500, 3500),
            "sordino.tokens.released_ms": (2000, 4000, 6000),
            "sordino.least_slack_ms": -500,
            "sordino.slips": 1,
            "sordino.bits.charged": 17.000046,
            "sordino.bits.left": 1024 - 17.000046,
            "sordino.batch.other_tenants": 2,
            "sordino.drafts_accepted": 1,
        }.items()
    )
    (slip,) = span.events
    wanted = {
        "token": 1,
        "cause": "overload",
        "bits": 17,
        "step.rows": 9,
        "step.prompt_tokens": 200,
    }
    assert dict(slip.attributes).items() >= wanted.items()


@pytest.mark.parametrize(
    ("engine", "cause"),
    [
        (Engine([2.5], cached_tokens=32), "overload"),
        (Engine([2.5], cached_tokens=16), "cold_cache"),
        (Engine([2.5], fails_over=True), "replica_failure"),
        (Engine([], fails_over=True), "replica_failure"),
    ],
)
def test_a_slips_bits_go_to_their_cause(engine, cause):
    async def repeat(front):
        front.path.pools.replicas = {"shared": Engine([0])}
        await front.call(1, prompt="x" * 40)
        front.path.pools.replicas = {"shared": engine}
        await front.call(1, prompt="x" * 40)

    _, front = traced(repeat, engine)
    bits = {s.labels["cause"]: s.value for s in samples(front) if "cause" in s.labels}
    assert bits.keys() == {"punctual", cause}
    assert sum(bits.values()) == pytest.approx(front.charged()["microbits"] / 1e6)
    assert bits["punctual"] == pytest.approx(0.000023)


def test_metrics_name_a_hundred_tenants_at_most():
    async def everyone(front):
        front.recorder.metrics.expect(front.plan.tenants.values())
        for tenant in front.plan.tenants:
            await front.call(1, tenant)

    _, front = traced(everyone, Engine([0]), make_plan(tenants={str(n): {} for n in range(150)}))
    counts = [s for s in samples(front) if s.name == "sordino_requests_total"]
    served = [s.value for s in counts if s.labels["outcome"] == "served"]
    assert (len(served), sum(served)) == (101, 150)
    assert len(front.recorder.neediest.left) == 20


def test_nothing_is_exported_unless_a_collector_is_named(monkeypatch):
    assert configured_exporter() is None
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:1")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf")
    assert "proto.http" in type(configured_exporter()).__module__


async def test_a_flood_of_refusals_is_counted_in_few_records_and_survives_a_failed_flush():
    class Log:
        async def note(self, records, batch_id, refusals):
            sent.append((batch_id, records))
            if len(sent) == 1:
                raise ConnectionError

    journal, sent = Journal(), []
    for key in ["flooder"] * 5000 + ["honest"]:
        journal.add({"event": "refused", "reason": "x", "tenant": key, "key_id": key, "ended_s": 0})
    with pytest.raises(ConnectionError):
        await journal.flush(Log(), None, is_last=True)
    await journal.flush(Log(), None)
    assert sent[0] == sent[1]
    assert [record.get("count", 1) for record in sent[0][1]] == [1] * 201 + [4800]


def flags(prompts, answer_tokens=1, gap_s=1):
    detector = Detector()
    raised = (
        detector.note_request("t", p, answer_tokens, n * gap_s) for n, p in enumerate(prompts)
    )
    return [(n, flag) for n, flag in enumerate(raised) if flag]


def test_a_prefix_search_is_flagged_once_and_ordinary_traffic_is_not():
    def tokens(count):
        return rng.choices(range(50_000), k=count)

    rng = random.Random(0)
    prefix, padding = tokens(5000), tokens(15)
    search = [[*prefix, *tokens(1), *padding] for _ in range(200)]
    assert flags(search) == [(48, "prefix_search")]
    assert flags(search, answer_tokens=50) == flags(search, gap_s=60) == []
    assert flags([[*prefix, *tokens(8), *padding] for _ in range(200)]) == []


@pytest.mark.parametrize(("gap_s", "expected"), [(10, ["fast_burn"]), (100, [])])
def test_burning_bits_is_flagged_only_when_it_is_fast(gap_s, expected):
    detector = Detector()
    balances = [(1 - n / 50, 1 - (n + 1) / 50, 3600, n * gap_s) for n in range(45)]
    assert [flag for each in balances if (flag := detector.note_balance("t", *each))] == expected


async def test_gauges_go_with_their_pool_or_group(redis_url):
    plan = make_plan(tenants={"a": {"budget_group": "gone"}}, budget_groups={"gone": {"bits": 9}})
    async with connect(redis_url) as redis:
        front = Front(plan, redis=redis)
        metrics = front.recorder.metrics
        gauges = Gauges(metrics, front.recorder.neediest, front.registry, redis)

        async def labels_after_update(*pools):
            await gauges.update(dict.fromkeys(pools, plan.pools["shared"].config))
            families = (metrics.group_bits_left, metrics.replicas, metrics.streams)
            return [
                [value for sample in each.collect()[0].samples for value in sample.labels.values()]
                for each in families
            ]

        assert await labels_after_update("p", "q") == [["gone"], ["p", "q"], ["p", "q"]]
        front.registry.spec = make_plan().tenancy
        assert await labels_after_update("p") == [[], ["p"], ["p"]]


async def test_whether_a_tenants_refusals_share_a_record_follows_its_own_alone():
    def own_records(others):
        journal, refusal = Journal(), {"event": "refused", "reason": "x", "key_id": "one service"}
        refusal["ended_s"] = 0
        for tenant in [*(f"n{n % 50}" for n in range(others)), *["own"] * 12]:
            journal.add(refusal | {"tenant": tenant}, is_sign_up=True)
        return [each.get("count", 1) for each in journal._take(True) if each["tenant"] == "own"]

    assert own_records(5000) == own_records(0) == [1] * 10 + [2]


async def test_the_id_in_a_replys_body_finds_its_records_and_its_spans(redis_url):
    exporter, chat = InMemorySpanExporter(), {"messages": [{"role": "user", "content": "Hi"}]}
    async with connect(redis_url) as redis:
        front = Front(make_plan({"pace": "none"}), redis=redis, exporter=exporter)
        async with (
            front.listening() as at,
            httpx.AsyncClient(base_url=at.http_url, headers={"authorization": "Bearer a"}) as http,
            AsyncClient(at.grpc_address, "a") as client,
        ):
            unary = await http.post("/v1/chat/completions", json=chat | {"max_tokens": 2, "n": 2})
            body = {"prompt": "Hi", "max_tokens": 2, "stream": True}
            event = (await http.post("/v1/completions", json=body)).text.split("\n")[0]
            ids = [unary.json()["id"], json.loads(event.removeprefix("data: "))["id"]]
            ids.append((await client.complete("Hi", max_tokens=2)).id)
        await (log := Log(redis)).seal(LOG_KEY, Retention(10**9, 10**9))
        records = [json.loads(e) async for e in export(log, Keyring(b"", (LOG_KEY,)), "a")][:-1]
    front.recorder.tracing.close()
    spans = [span.attributes for span in exporter.get_finished_spans()]
    assert [each.rpartition("-")[0] for each in ids] == ["chatcmpl", "cmpl", ""]
    assert ids[0] == unary.headers["x-request-id"]
    for found in (
        [r.get("choice_of", r["request_id"]) for r in records],
        [s.get("sordino.choice_of", s["gen_ai.response.id"]) for s in spans],
    ):
        assert found == [ids[0], *ids]


@pytest.mark.parametrize(("slipping", "flagged", "shared"), [("abcd", 0, 11), ("a", 1, 0)])
def test_slips_that_a_pool_shares_count_against_it_and_flag_nobody(slipping, flagged, shared):
    class Late:
        def generate(self, request):
            return Engine([2.5 if request.tenant in slipping else 0]).generate(request)

    async def rounds(front):
        for tenant in "abcd" * 3:
            await front.call(1, tenant)

    plan = make_plan(tenants={name: {"budget": {"bits": 128}} for name in "abcd"})
    _, front = traced(rounds, Late(), plan)
    totals = [
        sum(s.value for s in samples(front) if s.name == f"sordino_{name}_total")
        for name in ("flags", "shared_slips")
    ]
    assert totals == [flagged, shared]


async def test_a_pools_level_and_bits_are_gauges(redis_url):
    plan, prices = make_plan({"adapt_bits": 64}), level_prices(64)
    async with connect(redis_url) as redis:
        state = await set_level(redis, "shared", prices, 5)
        front = Front(plan, redis=redis)
        gauges = Gauges(front.recorder.metrics, front.recorder.neediest, front.registry, redis)
        await gauges.update({"shared": plan.pools["shared"].config})
    values = {sample.name: sample.value for sample in samples(front)}
    assert values["sordino_pool_level"] == 5
    assert state.balance / prices.size <= values["sordino_pool_bits_left_ratio"] < 0.9
