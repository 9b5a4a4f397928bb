"""A pre-empted answer that has a penalty goes on, whatever the server returns."""

import asyncio
from contextlib import aclosing
from dataclasses import replace

import pytest

from sordino.replicas.backends.upstream.server import UpstreamError
from tests.replicas.backends.modelled import ModelledServer, backend_on
from tests.replicas.models import collect, make_request, random_prompt
from tests.virtual_clock import run

PROMPT_TOKENS, ANSWER_TOKENS = 4000, 90
ANSWER = "".join(str(place % 10) for place in range(ANSWER_TOKENS))


class TextServer(ModelledServer):
    """It sends no ids. Each token is the last digit of its place, plus `drift` for each call."""

    drift = 0

    async def events(self, prompt, sampling, salt, adapter):
        place = len(prompt) + self.drift * len(self.prompts)
        async with aclosing(super().events(prompt, sampling, salt, adapter)) as events:
            async for event in events:
                for choice in event["choices"]:
                    del choice["token_ids"]
                    choice["text"] = str(place % 10)
                    if sampling.repetition_penalty >= 1:  # or else it repeats itself
                        place += 1
                yield event


@pytest.fixture
def preempted(tmp_path, monkeypatch):
    async def preempted(drift=0, **penalty):
        backend = backend_on(server := TextServer(cache_tokens=4096), tmp_path, monkeypatch)
        assert not (await backend.capabilities()).logprobs
        server.prompts, server.drift = [], drift
        large = make_request(random_prompt(PROMPT_TOKENS), ANSWER_TOKENS, "large", **penalty)
        answer = asyncio.create_task(collect(backend, replace(large, tier="flex")))
        await asyncio.sleep(1)
        await collect(backend, make_request(random_prompt(200, 1), 1, "small"))
        text = "".join(token.text for token in await answer)
        _, _, resumed_prompt = server.prompts
        return text, len(resumed_prompt)

    return preempted


def test_a_repetition_penalty_goes_on_from_the_text_so_far(preempted):
    text, resumed_tokens = run(preempted(repetition_penalty=1.1))
    assert text == ANSWER
    assert resumed_tokens > PROMPT_TOKENS


def test_another_penalty_is_computed_again_and_no_text_comes_twice(preempted):
    assert run(preempted(presence_penalty=0.5)) == (ANSWER, PROMPT_TOKENS)


def test_an_answer_that_is_not_repeated_fails_and_is_never_spliced(preempted):
    with pytest.raises(UpstreamError, match="did not repeat"):
        run(preempted(drift=1, presence_penalty=0.5))
