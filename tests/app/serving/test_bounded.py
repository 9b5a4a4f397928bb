"""All that says whether a request is under the bound says the same."""

import json
from dataclasses import replace

import pytest
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from sordino.app.cli.service.check import check
from sordino.app.config.placement import exposed_neighbours
from sordino.app.config.schema import Config
from sordino.app.serving.reports import recorded_isolation
from sordino.evidence.report import Period
from tests.app.front import PACE, Front, ScriptedEngine, make_config, make_plan
from tests.server import write_config
from tests.virtual_clock import run

PACED, UNPACED = {"pace": PACE}, {"pace": "none"}
UPSTREAM = {"urls": ["http://127.0.0.1:1"]}
# Each has the pools, of which the first is the tenant's, and whether that one is bounded.
CASES = {
    "paced": ([PACED], True),
    "beside a paced pool": ([PACED, PACED], True),
    "apart from an unpaced pool": ([PACED | {"nodes": "x"}, UNPACED | {"nodes": "y"}], True),
    "beside an unpaced pool": ([PACED, UNPACED], False),
    "unpaced": ([UNPACED], False),
    "shadow": ([PACED | {"shadow": True}], False),
    "an upstream": ([PACED | {"upstream": UPSTREAM}], False),
    "an exclusive upstream": ([PACED | {"upstream": UPSTREAM | {"exclusive": True}}], False),
}


def sections_of(pools):
    return {"pools": dict(zip(("shared", "other"), pools, strict=False))}


def verdicts(pools, invariant=True):
    async def ask():
        front = Front(plan, ScriptedEngine(lambda token: 0 if token < 1 else 999), exporter=spans)
        reply, failure = await front.call(1), await front.call(2)
        front.recorder.tracing.close()
        return reply, failure, await front.report("isolation")

    plan, spans = make_plan(invariant=invariant, **sections_of(pools)), InMemorySpanExporter()
    config = Config.model_validate(make_config(**sections_of(pools)))
    neighbours = exposed_neighbours(config, {}, "shared")
    pool = plan.pools["shared"] = replace(plan.pools["shared"], shares_machine_with=neighbours)
    reply, failure, report = run(ask())
    recorded = json.loads(recorded_isolation(plan.tenants["a"], pool, None))
    return {
        "reply": reply.usage.bounded,
        "error": failure.error["usage"].bounded,
        "report": report["bounded"],
        "its bit budget": report["bit_budget"]["mode"] == "bound",
        "span": spans.get_finished_spans()[0].attributes["sordino.bounded"],
        "verify": Period("", "", 1, {}, recorded).is_bounded,
    }


@pytest.mark.parametrize("case", CASES)
def test_replies_errors_reports_spans_verify_and_check_agree(case, tmp_path, capsys):
    pools, is_bounded = CASES[case]
    found = verdicts(pools)
    check(write_config(tmp_path, make_config(**sections_of(pools))))
    found["check"] = "not bounded" not in capsys.readouterr().out
    assert found == dict.fromkeys(found, is_bounded)


def test_none_claims_a_bound_for_an_engine_that_failed_its_check_of_invariance():
    found = verdicts([PACED], invariant=False)
    assert found == dict.fromkeys(found, False)
