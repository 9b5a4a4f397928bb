"""Whether an adapter's template must be learnt follows from public times alone."""

import asyncio
from types import SimpleNamespace

from sordino.app.inputs.tenant_executor import TenantExecutor
from sordino.app.serving import encoders
from tests.app.front import at_once
from tests.virtual_clock import now, run


class Chat:
    templates, template_characters = ("a template",), 10


def test_a_template_is_forgotten_at_a_time_that_the_fronts_lag_does_not_move(monkeypatch):
    async def allowances_s(lag_s, idle_s):
        learner, found = encoders.AdapterEncoders(), []
        for _ in range(2):
            arrival_s = now()
            await asyncio.sleep(lag_s)
            found.append(learner.allowance_s("base", tenant, request, arrival_s))
            await learner.choose("base", tenant, request)
            await asyncio.sleep(arrival_s + idle_s - now())
            lag_s = 0
        return [each > 0 for each in found]

    tenant = SimpleNamespace(name="a", generation="", adapter=SimpleNamespace(chat=Chat()))
    request = SimpleNamespace(messages=["hi"])
    monkeypatch.setattr(TenantExecutor, "run", at_once)
    monkeypatch.setattr(encoders, "_learn", lambda _: "learnt")
    for lag_s in (0, 0.02):
        assert run(allowances_s(lag_s, encoders.IDLE_S - 0.01)) == [True, False]
        assert run(allowances_s(lag_s, encoders.IDLE_S + 0.01)) == [True, True]
