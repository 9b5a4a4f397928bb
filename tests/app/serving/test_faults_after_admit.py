"""Whatever goes wrong once a request has its hold, the hold is settled and the end is on time."""

import asyncio
from dataclasses import replace

import pytest

from sordino.app.admission.modes import GatedMode
from sordino.app.protocol.errors import Kind
from sordino.app.protocol.request import Request
from sordino.app.release.gated import Gated
from sordino.app.serving.path import RequestPath
from tests.app.front import Front, make_plan
from tests.metering.ledger_model import LedgerModel
from tests.virtual_clock import now, run

PLAN = make_plan({"front_ms": 30}, {"a": {"tiers": ["default", "flex"]}})


def with_no_replicas(front, monkeypatch):
    front.path.pools.replicas = {}


def with_a_broken_writer(front, monkeypatch):
    monkeypatch.setattr(RequestPath, "_shaping", lambda *_: {}["parser"])


@pytest.mark.parametrize("fault", [with_no_replicas, with_a_broken_writer])
@pytest.mark.parametrize("tier", ["default", "flex"])
def test_a_request_that_cannot_start_returns_its_hold_at_a_public_time(fault, tier, monkeypatch):
    async def ended_s(admit_s):
        class Slow(LedgerModel):
            async def admit(self, claim):
                await asyncio.sleep(admit_s)
                return await super().admit(claim)

        front = Front(PLAN, ledger_class=Slow)
        fault(front, monkeypatch)
        with pytest.raises(KeyError):
            await front.call(3, request=Request(prompt="hi", max_tokens=3, service_tier=tier))
        assert not front.ledger.holds and not front.path.ledger.settling
        assert not any(front.charged().values()) and not front.engine.requests
        return now()

    assert run(ended_s(0)) == run(ended_s(0.02))


def test_no_stream_runs_with_a_gate_that_has_a_purse_of_its_own(monkeypatch):
    usual = GatedMode.gate
    monkeypatch.setattr(GatedMode, "gate", lambda *args: usual(*args[:3]))
    seen = run(Front(PLAN).call(3))
    assert not seen.frames and seen.error["kind"] is Kind.INTERNAL


def test_the_ledger_is_charged_for_every_look_whatever_the_usage_says(monkeypatch):
    def charged():
        run((front := Front(PLAN)).call(3))
        return front.charged()["microbits"]

    honest, usage = charged(), Gated.usage
    monkeypatch.setattr(Gated, "usage", lambda self: replace(usage(self), microbits=0))
    assert charged() == honest > 0
