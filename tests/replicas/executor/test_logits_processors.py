import asyncio
import threading
from collections import Counter
from dataclasses import replace

import pytest
import torch
from llguidance import LLMatcher

from sordino.replicas.model.grammar import Grammars
from sordino.replicas.scheduler.scheduler import InvalidRequestError
from tests.replicas.models import (
    EOS,
    VOCAB_SIZE,
    collect,
    ids,
    make_request,
    random_prompt,
    reference_model,
    save_tiny,
    start,
    together,
)

DIGITS = LLMatcher.grammar_from_regex("[0-9]{12}")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny"))


async def test_penalties_follow_openais_formula(folder):
    prompt, expected, model = random_prompt(10), [], reference_model(folder)
    for _ in range(40):
        with torch.no_grad():
            logits = model(torch.tensor([[*prompt, *expected]])).logits[0, -1]
        for token, count in Counter(expected).items():
            logits[token] -= 0.4 * count - 0.9
        expected.append(int(logits.argmax()))
    request = make_request(prompt, 40, frequency_penalty=0.4, presence_penalty=-0.9)
    with start(folder, speculation=True) as worker:
        steered, plain = await together(worker, [request, make_request(prompt, 40)])
        resumed = await collect(worker, replace(request, produced=tuple(expected[:25])))
    assert ids(steered) == expected != ids(plain)
    assert ids(resumed) == expected[25:]


async def test_a_slow_grammar_holds_up_only_its_own_party(folder, monkeypatch):
    def matcher(self, grammar):
        if grammar != DIGITS:
            compiled.wait()
        return usual(self, grammar)

    usual, compiled = Grammars.matcher, threading.Event()
    monkeypatch.setattr(Grammars, "matcher", matcher)
    options = {"ignore_eos": False, "temperature": 1}
    slow = make_request([1], 20, "slow", grammar=LLMatcher.grammar_from_regex("ab"), **options)
    quick = make_request([1], 20, "quick", grammar=DIGITS, **options)
    with start(folder) as worker:
        waiting = asyncio.create_task(collect(worker, slow))
        try:
            digits, _ = await asyncio.wait_for(together(worker, [quick, make_request([2])]), 60)
            assert not waiting.done()
        finally:
            compiled.set()
        assert "".join(token.text for token in await waiting) == "ab"
        resumed = await collect(worker, replace(quick, produced=tuple(ids(digits)[:5])))
    assert ("".join(token.text for token in digits).isdigit(), len(digits)) == (True, 13)
    assert ids(resumed) == ids(digits)[5:]


async def test_a_grammar_that_fails_in_the_engine_never_looks_finished(folder):
    with start(folder) as worker:
        (token,) = await collect(
            worker, make_request([1], grammar="start: nonsense", ignore_eos=False)
        )
    assert (token.text, token.finish_reason) == ("", "length")


async def test_a_bias_comes_before_the_penalties_and_shows_in_the_logprobs(folder):
    prompt, expected, logprobs, model = random_prompt(10), [], [], reference_model(folder)
    biases = dict.fromkeys(prompt, 3.0) | {7: -2.5}
    for _ in range(20):
        with torch.no_grad():
            logits = model(torch.tensor([[*prompt, *expected]])).logits[0, -1]
        logits[list(biases)] += torch.tensor(list(biases.values()))
        for token in {*prompt, *expected}:
            logits[token] *= 1 / 3 if logits[token] > 0 else 3
        expected.append(int(logits.argmax()))
        logprobs.append(float(logits.log_softmax(0).max()))
    options = {"logit_bias": tuple(biases.items()), "repetition_penalty": 3, "logprobs": 0}
    with start(folder) as worker:
        tokens = await collect(worker, make_request(prompt, len(expected), **options))
    assert ids(tokens) == expected
    assert [token.logprob.logprob for token in tokens] == pytest.approx(logprobs, abs=1e-3)


@pytest.mark.parametrize(
    ("end", "options"), [(EOS, {}), (7, {"stop_token_ids": (7,)}), (7, {"end_ids": (7,)})]
)
async def test_min_tokens_yields_only_to_a_grammar_that_allows_nothing_else(folder, end, options):
    options = options | {"logit_bias": ((end, 100),), "ignore_eos": False}
    few_digits = LLMatcher.grammar_from_regex("[0-9]{2,4}")
    with start(folder) as worker:
        for grammar, min_tokens, length in [
            ("", 0, 0),
            ("", 5, 5),
            (few_digits, 0, 2),
            (few_digits, 3, 3),
            (few_digits, 9, 4),
        ]:
            request = make_request([1], 20, grammar=grammar, min_tokens=min_tokens, **options)
            *before, last = await collect(worker, request)
            assert (len(before), last.id, last.finish_reason) == (length, end, "stop")
            assert not grammar or "".join(token.text for token in (*before, last)).isdigit()


async def test_an_id_outside_the_vocabulary_never_reaches_the_device(folder):
    with start(folder) as worker:
        for options in ({"logit_bias": ((VOCAB_SIZE, 1),)}, {"stop_token_ids": (VOCAB_SIZE,)}):
            with pytest.raises(InvalidRequestError, match="outside the vocabulary"):
                await collect(worker, make_request([1], min_tokens=1, **options))
