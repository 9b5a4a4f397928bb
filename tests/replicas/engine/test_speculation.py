"""Guessing saves passes and changes nothing else."""

from dataclasses import replace
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from sordino.replicas.engine.worker import EngineWorker
from sordino.replicas.scheduler.ngram_proposer import NgramProposer
from tests.replicas.models import SMOLLM, collect, download, make_request, start, together
from tests.replicas.scheduler import traffic
from tests.replicas.scheduler.test_scheduler import Driver

VERSE = "The tide comes in, the tide goes out, and the gulls sleep on the harbour wall. "


def lookup(tokens):
    made = NgramProposer(tokens[:-1])
    made.append(tokens[-1])
    return made


@pytest.mark.parametrize(
    ("tokens", "guesses"),
    [
        ([1, 2, 3, 4, 5, 9, 1, 2], (3, 4, 5)),
        ([1, 2, 3, 4, 1, 2, 5, 6, 1, 2], (5, 6, 1)),
        ([7, 1, 2, 3, 8, 1, 2, 4, 7, 1, 2], (3, 8, 1)),
        ([5, 6, 5, 6], (5, 6, 5)),
        ([0xD800, 250_000, 0, 0xD800, 250_000], (0, 0xD800, 250_000)),
        ([1, 2, 3, 2], ()),
        ([1, 1], ()),
    ],
    ids=["copy", "latest", "longest", "loop", "any id", "one token is too few", "short"],
)
def test_what_is_guessed(tokens, guesses):
    assert lookup(tokens).propose(3) == guesses


def guessed(driver, outputs):
    """How many tokens each step guesses for a stream whose model says `outputs`."""
    request, counts = driver.scheduler.add(traffic.request("a", 1, len(outputs)), 0), []
    while request.generated < len(outputs):
        (span,) = plan = driver.scheduler.plan(0)
        counts.append(len(span.drafts))
        driver.scheduler.apply(plan, {request: [outputs[request.generated]]}, 0, 0)
    return counts


def test_guessing_grows_while_it_is_right_and_stops_while_it_is_wrong():
    right = guessed(Driver(64, speculation=True), [1, 2, 3] * 20)
    wrong = guessed(Driver(64, speculation=True), [t for n in range(30) for t in (1, 2, n + 3)])
    assert right[6] < right[30] and right[-1] == 0
    assert max(wrong[:10]) > 0 and max(wrong[-30:]) == 0


def test_a_full_batch_drafts_less_than_a_lone_stream():
    def most_guesses(streams):
        driver = Driver(1024, speculation=True)
        for _ in range(streams):
            driver.add(replace(traffic.request("a", 1), prompt=(0, 0, 0)))
        driver.step()
        return max(len(span.drafts) for span in driver.step())

    assert most_guesses(1) > most_guesses(32) == 0


@pytest.fixture(scope="module")
def requests():
    encode = Tokenizer.from_file(str(Path(download(SMOLLM), "tokenizer.json"))).encode
    return [
        make_request(encode(text).ids, max_tokens, str(n), logprobs=2, **options)
        for n, (text, max_tokens, options) in enumerate(
            [
                (VERSE * 3, 50, {}),
                (VERSE * 3, 50, {"temperature": 0.9, "seed": 3}),
                (VERSE * 4 + "The", 50, {"stop": ("gulls sl",)}),
                ("1 2 3 4 A 1 2 3 4 B 1 2 3 4 C 1 2 3 4 D 1 2", 40, {}),
                ("Why is the sky blue?", 30, {"ignore_eos": False}),
            ]
        )
    ]


async def run_all(worker: EngineWorker, requests):
    return [await collect(worker, request) for request in requests] + await together(
        worker, requests
    )


@pytest.mark.slow
async def test_speculation_changes_no_token_text_or_logprob(requests):
    with start(download(SMOLLM)) as worker:
        expected = await run_all(worker, requests)
        assert worker.stats().guesses == 0
    with start(download(SMOLLM), speculation=True, kv_cache_tokens=384) as worker:
        await collect(worker, replace(requests[0], sensitive=True))
        assert worker.stats().guesses == 0
        assert await run_all(worker, requests) == expected
        stats = worker.stats()
        assert 50 < stats.right_guesses < stats.guesses
        assert (stats.used_blocks, stats.free_blocks + stats.cached_blocks) == (0, 24)

        # The next turn reads blocks that were filled while guessing.
        turn = replace(requests[3], prompt=(*requests[3].prompt, *(t.id for t in expected[3][:30])))
        await collect(worker, requests[3])
        answer = await collect(worker, turn)
        assert answer.cached_tokens > len(requests[3].prompt)
        assert answer[0].logprob == expected[3][30].logprob
