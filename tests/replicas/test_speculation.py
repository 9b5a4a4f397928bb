"""Guessing saves passes and changes nothing else."""

from dataclasses import replace
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from sordino.replicas.speculation import Lookup
from sordino.replicas.worker import EngineWorker
from tests.replicas import traffic
from tests.replicas.models import SMOLLM, collect, download, make_job, start, together
from tests.replicas.test_scheduler import Driver

VERSE = "The tide comes in, the tide goes out, and the gulls sleep on the harbour wall. "


def lookup(tokens):
    made = Lookup(tokens[:-1])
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
    assert lookup(tokens).guesses(3) == guesses


def guessed(driver, outputs):
    """How many tokens each step guesses for a stream whose model says `outputs`."""
    request, counts = driver.scheduler.add(traffic.job("a", 1, len(outputs)), 0), []
    while request.generated < len(outputs):
        (span,) = plan = driver.scheduler.plan(0)
        counts.append(len(span.guesses))
        driver.scheduler.apply(plan, {request: [outputs[request.generated]]}, 0, 0)
    return counts


def test_guessing_grows_while_it_is_right_and_stops_while_it_is_wrong():
    right = guessed(Driver(64, speculation=True), [1, 2, 3] * 20)
    wrong = guessed(Driver(64, speculation=True), [t for n in range(30) for t in (1, 2, n + 3)])
    assert right[6] < right[30] and right[-1] == 0
    assert max(wrong[:10]) > 0 and max(wrong[-30:]) == 0


def test_a_full_batch_guesses_less_than_a_lone_stream():
    def most_guesses(streams):
        driver = Driver(1024, speculation=True)
        for _ in range(streams):
            driver.add(replace(traffic.job("a", 1), prompt=(0, 0, 0)))
        driver.step()
        return max(len(span.guesses) for span in driver.step())

    assert most_guesses(1) > most_guesses(32) == 0


@pytest.fixture(scope="module")
def jobs():
    encode = Tokenizer.from_file(str(Path(download(SMOLLM), "tokenizer.json"))).encode
    return [
        make_job(encode(text).ids, max_tokens, str(n), logprobs=2, **options)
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


async def run_all(worker: EngineWorker, jobs):
    answers = [await collect(worker, job) for job in jobs] + await together(worker, jobs)
    return [[replace(token, cached_tokens=0) for token in tokens] for tokens in answers]


async def test_speculation_changes_no_token_text_or_logprob(jobs):
    with start(download(SMOLLM)) as worker:
        expected = await run_all(worker, jobs)
        assert worker.stats().guesses == 0
    with start(download(SMOLLM), speculation=True, kv_cache_tokens=384) as worker:
        await collect(worker, replace(jobs[0], sensitive=True))
        assert worker.stats().guesses == 0
        assert await run_all(worker, jobs) == expected
        stats = worker.stats()
        assert 50 < stats.right_guesses < stats.guesses
        assert (stats.used_blocks, stats.free_blocks + stats.cached_blocks) == (0, 24)

        # The next turn reads blocks that were filled while guessing.
        turn = replace(jobs[3], prompt=(*jobs[3].prompt, *(t.id for t in expected[3][:30])))
        await collect(worker, jobs[3])
        first = (await collect(worker, turn))[0]
        assert first.cached_tokens > len(jobs[3].prompt)
        assert first.logprob == expected[3][30].logprob
