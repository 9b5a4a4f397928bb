"""A pool of upstreams has one limit on answers, so that no answer's length shows its server."""

from dataclasses import replace

import pytest

from sordino.replicas.backends.upstream import limits_check
from sordino.replicas.protocol.request import EngineRequest
from sordino.replicas.protocol.sampling_params import SamplingParams
from tests.replicas.backends.modelled import ModelledServer, backend_on
from tests.virtual_clock import run


@pytest.mark.parametrize(
    ("promised", "own", "max_tokens", "produced", "tokens"),
    [
        (8, 8, 30, 0, 8),
        (8, 16, 30, 0, 8),
        (8, None, 30, 0, 8),
        (8, 8, 30, 5, 3),  # a resumed answer does not start its count again
        (16, 8, 30, 0, 0),  # it is declined, and so goes to another server
        (None, 8, 30, 0, 0),
        (16, 8, 6, 0, 6),
    ],
)
def test_every_server_ends_an_answer_at_the_pools_limit_or_leaves_it_to_another(
    tmp_path, monkeypatch, promised, own, max_tokens, produced, tokens
):
    async def its_limit(_calls):
        return own

    async def answer():
        backend = backend_on(ModelledServer(), tmp_path, monkeypatch, context_tokens=1024)
        found = await backend.capabilities()
        assert found.answer_tokens == own
        backend.join(replace(found, answer_tokens=promised))
        request = EngineRequest(
            request_id="r",
            prompt=(70, 71),
            sampling=SamplingParams(max_tokens),
            tenant="a",
            scope=b"a",
            party="a",
            produced=(70,) * produced,
        )
        return [each.token.finish_reason async for each in backend.generate(request)]

    monkeypatch.setattr(limits_check, "most_answer_tokens", its_limit)
    reasons = run(answer())
    assert len(reasons) == tokens
    assert reasons[-1:] in ([], ["length"])
