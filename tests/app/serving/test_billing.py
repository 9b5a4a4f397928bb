"""A call is billed for the tokens that it was sent. Its budgets count all that passed the gate."""

import asyncio
import json
from collections import Counter

import httpx
import pytest

from sordino.app.protocol.errors import ApiError, Kind
from sordino.client import AsyncClient, SordinoError
from tests.app.front import Front, ScriptedEngine, Transcript, UnaryTranscript, make_plan
from tests.metering.ledger_model import LedgerModel
from tests.virtual_clock import run

PROMPT_TOKENS = len("hello")
PUNCTUAL_MICROBITS = 23


class Books(LedgerModel):
    """Adds up what the usage rows would hold, and keeps the outcomes for the log."""

    def __init__(self, clock):
        super().__init__(clock)
        self.billed, self.outcomes = Counter(), []

    async def settle(self, settlement):
        if settlement.billed:
            self.billed.update(settlement.billed._asdict())
            self.outcomes.append(json.loads(settlement.outcome))
        return await super().settle(settlement)

    @property
    def billed_tokens(self):
        return self.billed["prompt_tokens"], self.billed["completion_tokens"]


class Failing:
    """Answers its first `answers` requests in full, and each later one up to its 32nd token."""

    def __init__(self, answers=0):
        self._answers = answers

    def generate(self, request):
        def ready_s(token):
            if fails and token == 32:
                raise ConnectionError
            return 0.001 * token * fails

        self._answers -= 1
        fails = self._answers < 0
        return ScriptedEngine(ready_s).generate(request)


def play(work, engine=None, pool=None, **tenant):
    async def played():
        front = Front(make_plan(pool, {"a": tenant}), engine, Books)
        return await work(front), front

    return run(played())


@pytest.mark.parametrize("pool", [{}, {"pace": "none"}])
def test_a_whole_reply_that_fails_is_billed_no_tokens(pool):
    seen, front = play(lambda front: front.call(40, into=UnaryTranscript()), Failing(), pool)
    assert seen.error["kind"] is Kind.UNAVAILABLE
    assert front.ledger.billed_tokens == (0, 0)
    assert (seen.usage.prompt_tokens, seen.usage.completion_tokens) == (0, 0)
    assert [each["completion_tokens"] for each in front.ledger.outcomes] == [0]

    charged = front.charged()
    assert charged["tokens"] == PROMPT_TOKENS + 32
    assert charged["microbits"] == seen.usage.microbits == front.ledger.billed["microbits"] > 0


def test_a_stream_that_fails_is_billed_for_what_it_was_sent():
    seen, front = play(lambda front: front.call(40), Failing())
    assert len(seen.frames) == seen.usage.completion_tokens == 32
    assert front.ledger.billed_tokens == (PROMPT_TOKENS, 32)


@pytest.mark.parametrize("tier", ["default", "flex"])
@pytest.mark.parametrize("is_unary", [True, False])
def test_a_choice_that_has_ended_is_billed_only_if_it_was_sent(is_unary, tier):
    into = UnaryTranscript() if is_unary else Transcript()
    seen, front = play(
        lambda front: front.call(40, n=2, into=into, service_tier=tier),
        Failing(answers=1),
        tiers=["default", "flex"],
    )
    billed = (0, 0) if is_unary else (2 * PROMPT_TOKENS, 40 + 32)
    assert front.ledger.billed_tokens == billed
    assert (seen.usage.prompt_tokens, seen.usage.completion_tokens) == billed
    assert front.charged()["tokens"] == 2 * PROMPT_TOKENS + 40 + 32
    assert front.charged()["microbits"] == seen.usage.microbits == front.ledger.billed["microbits"]


@pytest.mark.parametrize("tier", ["default", "flex"])
def test_every_choice_of_a_whole_reply_is_billed_once(tier):
    seen, front = play(
        lambda front: front.call(4, n=3, into=UnaryTranscript(), service_tier=tier),
        tiers=["default", "flex"],
    )
    told = seen.usage.prompt_tokens, seen.usage.completion_tokens
    assert front.ledger.billed_tokens == told == (3 * PROMPT_TOKENS, 12)
    assert front.ledger.billed["microbits"] == seen.usage.microbits == front.charged()["microbits"]


def test_choices_that_a_refusal_cancels_are_billed_no_tokens():
    seen, front = play(lambda front: front.call(4, n=3), budget={"concurrent": 3})
    assert front.ledger.billed_tokens == (3 * PROMPT_TOKENS, 12)

    async def beside_a_stream(front):
        stream = asyncio.create_task(front.call(4))
        await asyncio.sleep(0.5)
        refused = await front.call(4, n=3)
        await stream
        return refused

    seen, front = play(beside_a_stream, budget={"concurrent": 3})
    assert (seen.error["reason"], seen.usage.total_tokens) == ("slots_exhausted", 0)
    assert front.ledger.billed_tokens == (PROMPT_TOKENS, 4)


def test_a_cancelled_whole_reply_is_billed_its_prompt_and_still_spends_the_budget():
    async def cancelling(front):
        seen = []
        for _ in range(10):
            call = asyncio.create_task(front.call(40, into=(transcript := UnaryTranscript())))
            await asyncio.wait([call], timeout=11.5)
            call.cancel()
            await asyncio.wait([call])
            seen.append(transcript.error and transcript.error["reason"])
        return seen

    seen, front = play(cancelling, budget={"tokens": 100, "per": "366d"})
    assert seen == [None] * 4 + ["tokens_exhausted"] * 6
    assert front.ledger.billed_tokens == (4 * PROMPT_TOKENS, 0)
    assert front.charged()["tokens"] == 4 * (PROMPT_TOKENS + 10)
    assert front.charged()["microbits"] == 40 * PUNCTUAL_MICROBITS


def test_frames_that_wait_behind_a_blocked_reader_are_not_billed():
    class Blocked(Transcript):
        async def write(self, frame):
            await super().write(frame)
            if len(self.frames) == 3:
                await asyncio.Event().wait()

    seen, front = play(lambda front: front.call(100, into=Blocked()))
    assert seen.error["reason"] == "reader_blocked"
    assert front.ledger.billed_tokens == (PROMPT_TOKENS, 3)
    assert front.charged()["tokens"] > 30


@pytest.mark.parametrize("error", [ApiError(Kind.UNAVAILABLE, "broken", ""), ValueError()])
def test_a_whole_reply_that_fails_after_its_last_token_is_billed_no_tokens(error):
    class Broken(UnaryTranscript):
        async def write(self, frame):
            raise error

    _, front = play(
        lambda front: asyncio.gather(front.call(4, into=Broken()), return_exceptions=True)
    )
    assert front.ledger.billed_tokens == (0, 0)
    assert [each["event"] for each in front.ledger.outcomes] == ["failed"]


async def test_both_transports_report_what_was_billed():
    front = Front(make_plan({"pace": "none"}), Failing(), Books)
    async with (
        front.listening() as at,
        AsyncClient(at.grpc_address, "a") as grpc,
        httpx.AsyncClient(base_url=at.http_url, headers={"authorization": "Bearer a"}) as http,
    ):
        reply = await http.post("/v1/completions", json={"prompt": "hello", "max_tokens": 40})
        with pytest.raises(SordinoError) as failure:
            await grpc.complete("hello", max_tokens=40)
    assert (reply.status_code, reply.json()["error"]["usage"]["total_tokens"]) == (503, 0)
    assert failure.value.usage.total_tokens == 0
    assert (front.ledger.billed["requests"], front.ledger.billed_tokens) == (2, (0, 0))
