"""What a tenant is told that others can learn of it, and that its other terms are true."""

import json
from dataclasses import asdict, replace

import pytest
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from sordino.app.cli.service.check import check
from sordino.app.config.reservations import least_stall_bits
from sordino.app.config.schema import Config
from sordino.app.serving.terms import terms_of
from sordino.app.tenancy.visibility import STALL_BUCKETS_AT_ONCE
from sordino.metering.bound.look import MICROBITS_PER_BIT
from sordino.metering.bound.reserved.allowances import all_allowances_microbits
from sordino.replicas.protocol.settings import EngineSettings
from sordino.replicas.reservations.terms import ClockTerms
from sordino.replicas.scheduler.costs import StepCosts
from sordino.v1.inference_pb2 import Isolation
from tests.app.front import PACE, Front, make_config, make_plan
from tests.server import write_config
from tests.virtual_clock import run

COSTS = StepCosts(step_s=0.02, token_s=5e-4, sample_s=2e-4, key_s=1e-6, pair_s=1e-7)
PACED, UNPACED = {"pace": PACE, "front_ms": 30}, {"pace": "none", "front_ms": 30}
RESERVED, NO_PACE = {"reserved_share": 0.1}, {"pace": "none"}
OTHER, DEDICATED = {"pool": "other"}, {"pool": "dedicated"}
UPSTREAM = {"urls": ["http://127.0.0.1:1"]}


def reserving_plan(invariant=True, **sections):
    """Make a plan whose pools keep the reservations in its config."""
    plan = make_plan(invariant=invariant, **sections)
    config = Config.model_validate(make_config(**sections))
    for name, pool in plan.pools.items():
        if reservations := config.reservations(name):
            facts = {"context_tokens": 4096, "is_invariant": invariant, "on_gpu": True}
            clock = ClockTerms.of(reservations, COSTS, EngineSettings(""), **facts)
            plan.pools[name] = replace(pool, clock=clock)
    return plan


def report_of(plan, tenant="a"):
    async def ask():
        front = Front(plan)
        front.path.pools.levels["shared"].at = lambda _: 3
        return Isolation(**await front.report("isolation", tenant))

    return run(ask())


def case(verdict, bits, shared=PACED, other=None, a=None, b=None, **sections):
    pools = {"shared": shared} | ({"other": other} if other else {}) | sections.pop("pools", {})
    tenants = {"a": a or {}, "b": b or {}} | sections.pop("tenants", {})
    return {"pools": pools, "tenants": tenants, **sections}, verdict, bits


# Each has a config, and the verdict on tenant a with its bits at once and for each hour.
CASES = {
    "paced": case("bounded", (2048, 2048)),
    "levels": case("bounded", (4100, 4100), PACED | {"adapt_bits": 2048}),
    "a ceiling": case("bounded", (9000, 9000), PACED | {"max_exposure_bits": 9000}),
    "a template": case("bounded", (12288, 12288), templates={"t": {"max_tenants": 10}}),
    "sensitive": case("bounded", (2048, 2048), a={"sensitive": True}),
    "an unpaced pool": case("neither", None, UNPACED),
    "a shadow pool": case("neither", None, PACED | {"shadow": True}),
    "an unpaced tenant": case("neither", None, b=NO_PACE),
    "an unpaced template": case("neither", None, templates={"t": NO_PACE}),
    "the only unpaced tenant": case("bounded", (1024, 1024), a=NO_PACE),
    "an unpaced neighbour": case("neither", None, other=UNPACED, b=OTHER),
    "an unpaced pool apart": case(
        "bounded", (1024, 1024), PACED | {"nodes": "x"}, UNPACED | {"nodes": "y"}, b=OTHER
    ),
    "an upstream": case("neither", None, PACED | {"upstream": UPSTREAM}),
    "an exclusive one": case("neither", None, PACED | {"upstream": UPSTREAM | {"exclusive": True}}),
    "dedicated": case("bounded", (2048, 2048), a=DEDICATED, pools={"dedicated": UNPACED}),
    "dedicated and apart": case(
        "hidden",
        (0, 0),
        UNPACED | {"nodes": "x"},
        a=DEDICATED,
        pools={"dedicated": UNPACED | {"nodes": "y"}},
    ),
    "reserved": case("hidden", (2048, 1024), a=RESERVED),
    "reserved and unpaced": case("hidden", (2048, 1024), UNPACED, a=RESERVED),
    "reserved beside no pace": case("hidden", (2048, 1024), a=RESERVED, b=NO_PACE),
    "reserved on four": case("hidden", (8192, 4096), PACED | {"replicas": {"max": 4}}, a=RESERVED),
    "two reserved": case("hidden", (4096, 2048), a=RESERVED, b=RESERVED),
    "another is reserved": case("bounded", (2048, 2048), b=RESERVED),
    "an unpaced one is reserved": case("neither", None, b=RESERVED | NO_PACE),
    "a reserved group": case(
        "hidden", (2048, 1024), a={"budget_group": "g"}, budget_groups={"g": RESERVED}
    ),
    "reserved beside a paced pool": case("bounded", (2048, 2048), other=PACED, a=RESERVED, b=OTHER),
    "reserved, unpaced, beside a paced pool": case(
        "neither", None, UNPACED, PACED, a=RESERVED, b=OTHER
    ),
    "reserved, with a second pool to itself": case(
        "hidden",
        (2048, 1024),
        a=RESERVED | {"pools": ["shared", "dedicated"]},
        pools={"dedicated": UNPACED | {"task": "embed", "model": "e"}},
    ),
    "reserved beside an unpaced pool": case("neither", None, other=UNPACED, a=RESERVED, b=OTHER),
    "reserved beside a model clock": case(
        "neither", None, other=UNPACED, a=RESERVED, b=OTHER | RESERVED
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_report_and_check_give_the_verdict_of_the_worst_observer(name, tmp_path, capsys):
    sections, verdict, bits = CASES[name]
    seen = report_of(reserving_plan(**sections)).visibility
    assert seen.verdict == verdict
    assert ((seen.bits, seen.hourly_bits) if seen.HasField("bits") else None) == bits
    assert bool(seen.remedies) == (verdict != "hidden")
    assert ("does not hide whether you are active" in seen.detail) == (verdict == "bounded")

    check(write_config(tmp_path, make_config(**sections)))
    line = next(each for each in capsys.readouterr().out.splitlines() if "to others" in each)
    assert line.split()[2].strip(",") == verdict
    assert all(remedy in line for remedy in seen.remedies)
    assert not bits or not bits[0] or f"{bits[0]} bits, and {bits[1]} more" in line


def test_outputs_that_follow_the_batch_leave_only_a_reserved_tenant_protected():
    plan = reserving_plan(invariant=False, pool=PACED, tenants={"a": RESERVED, "b": {}})
    own, other = report_of(plan), report_of(plan, "b")
    assert (own.visibility.verdict, own.batch_isolation.mode) == ("hidden", "own_variant")
    assert (other.visibility.verdict, other.batch_isolation.mode) == ("neither", "shared_variant")


def test_a_neighbour_whose_outputs_follow_its_batch_has_no_bound():
    plan = reserving_plan(**case("", None, other=PACED, b=OTHER)[0])
    assert report_of(plan).visibility.verdict == "bounded"
    plan.pools["other"] = make_plan(invariant=False).pools["shared"]
    assert report_of(plan).visibility.verdict == "neither"


def test_nobody_is_called_hidden_until_the_replicas_keep_the_share():
    plan = make_plan(UNPACED, {"a": RESERVED, "b": {}})
    assert report_of(plan).visibility.verdict == "neither"


def test_a_hidden_tenant_is_told_of_its_group_and_its_other_pools():
    def outside(a):
        embedder = {"task": "embed", "model": "e", "nodes": "y"} | UNPACED
        groups = {"g": RESERVED}
        sections, *_ = case("", None, PACED | {"nodes": "x"}, embedder, a, budget_groups=groups)
        seen = report_of(reserving_plan(**sections)).visibility
        assert seen.verdict == "hidden"
        return set(seen.outside)

    more = outside({"budget_group": "g", "pools": ["shared", "other"]}) - outside(RESERVED)
    assert sorted(each.split(".")[0].split(",")[0] for each in more) == [
        "The other members of your budget group",
        "Your calls to other",
    ]


@pytest.mark.parametrize("ingresses", [1, 2, 64])
def test_the_bits_at_once_cover_a_full_bucket_and_full_purses(ingresses):
    bucket = least_stall_bits(ingresses) * MICROBITS_PER_BIT
    assert bucket + all_allowances_microbits(ingresses) <= STALL_BUCKETS_AT_ONCE * bucket


@pytest.mark.parametrize("own", [{}, RESERVED])
def test_a_report_does_not_show_who_else_is_reserved(own):
    plans = [
        reserving_plan(pool=PACED, tenants={"a": own | {"guaranteed_cache_tokens": 64}} | others)
        for others in ({"b": RESERVED, "c": {}}, {"b": {}, "c": RESERVED})
    ]
    assert report_of(plans[0]) == report_of(plans[1])


def test_each_kind_of_tenant_is_told_its_own_terms():
    pool = PACED | {"adapt_bits": 2048, "speculation": "ngram", "adapters": {"slots": 30}}
    tenants = {"a": RESERVED | {"prompt_lanes": 4}, "b": {"prompt_lanes": 4}, "c": NO_PACE}
    plan = reserving_plan(pool=pool, tenants=tenants)
    reserved, paced, unpaced = (report_of(plan, name) for name in "abc")
    policies = [
        terms_of(plan.pools["shared"].for_tenant(t), t, None, None) for t in plan.tenants.values()
    ]

    own_pace = asdict(plan.pools["shared"].reserved_pace(plan.tenants["a"]))
    assert own_pace["token_ms"] != PACE["token_ms"]
    assert reserved.pace == reserved.tiers[0].pace == Isolation.Pace(**own_pace)
    assert [each.policy["pace"] and each.policy["pace"]["token_ms"] for each in policies] == [
        own_pace["token_ms"],
        PACE["token_ms"],
        None,
    ]
    assert [each.policy.get("reserved_share") for each in policies] == [0.1, None, None]
    assert [json.loads(each.isolation)["bounded"] for each in policies] == [True, True, False]

    def of_each(read):
        return [read(each) for each in (reserved, paced, unpaced)]

    assert of_each(lambda r: r.HasField("levels")) == [False, True, False]
    assert of_each(lambda r: "pool's levels" in r.bit_budget.detail) == [False, True, False]
    assert of_each(lambda r: r.speculation.mode) == ["none", "ngram_masked", "ngram_visible"]
    assert of_each(lambda r: "a slice of" in r.cache_scope.detail) == [True, False, False]
    assert of_each(lambda r: "has 3 of a replica's" in r.adapters.detail) == [True, False, False]
    assert of_each(lambda r: "30 ms after your call" in r.pacing.detail) == [True] * 3
    assert ("lanes: 1." in reserved.pacing.detail, "lanes: 4." in paced.pacing.detail) == (
        True,
    ) * 2
    assert "model clock" in unpaced.pacing.detail


def test_a_caller_that_reaches_unpaced_tenants_is_promised_no_bound():
    plan = make_plan(PACED)
    plan.tenants["a"] = replace(plan.tenants["a"], has_unpaced_caller=True)
    seen = report_of(plan)
    assert (seen.bounded, seen.bit_budget.mode) == (False, "unpaced_caller")


def test_a_span_says_whether_its_request_was_reserved():
    async def send():
        front = Front(
            reserving_plan(pool=UNPACED, tenants={"a": RESERVED, "b": {}}), exporter=spans
        )
        for tenant in "ab":
            await front.call(1, tenant)
        front.recorder.tracing.close()

    spans = InMemorySpanExporter()
    run(send())
    assert [each.attributes["sordino.reserved"] for each in spans.get_finished_spans()] == [
        True,
        False,
    ]
