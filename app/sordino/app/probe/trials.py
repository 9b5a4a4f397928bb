"""Runs an experiment's trials in a shuffled order, and waits when the server says to."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Self, TypeVar

from sordino.app.probe.canaries import words
from sordino.app.probe.errors import ProbeError, ThrottledError
from sordino.app.probe.targets import Answer, Ask, Target

_T = TypeVar("_T")

REST_S = 0.03  # between requests, so that one's clean-up is not timed as part of the next
_MOST_ATTEMPTS = 12
LEAST_CONTROL_SAMPLES = 20


@dataclass(frozen=True)
class Settings:
    samples: int = 100
    prompt_words: int = 200
    flood_prompts: int = 8
    burst_requests: int = 8
    recover_requests: int = 0
    max_wait_s: float = 600
    observer_adapter: str | None = None
    victim_adapters: tuple[str, ...] = ()

    @property
    def control_samples(self) -> int:
        return min(self.samples, max(LEAST_CONTROL_SAMPLES, self.samples // 4))


@dataclass(frozen=True)
class Sample:
    """The features that one trial measured for one arm."""

    arm: str
    values: Mapping[str, float | None]  # None where the server did not give it
    token_times_s: tuple[float, ...] = ()


class Review(NamedTuple):
    """What a channel says of its own samples, if they show no leak."""

    doubts: list[str]  # any of which leaves it with no conclusion
    notes: list[str]


@dataclass
class Bench:
    """What a trial works with."""

    victim: Target
    observer: Target
    settings: Settings
    announce_wait: Callable[[float], None] = lambda _: None
    rng: random.Random = field(default_factory=random.SystemRandom)
    frame_tokens: int = 1  # a stream that is watched needs several frames
    flood_s: float = 0  # how long the victim's last flood took

    def words(self, count: int | None = None) -> str:
        return words(self.settings.prompt_words if count is None else count, self.rng)

    async def timed(self, who: Target, ask: Ask) -> Answer:
        """Rest, then send a request whose timing matters.

        If this is throttled, the whole trial starts again with new text.
        """
        await asyncio.sleep(REST_S)
        return await who.send(ask)

    async def untimed(self, who: Target, ask: Ask) -> Answer:
        """Send a request whose timing does not matter, and retry it if it is throttled."""
        return await self.patiently(lambda: who.send(ask))

    async def patiently(self, attempt: Callable[[], Awaitable[_T]]) -> _T:
        """Run `attempt`, and wait and retry while it is throttled.

        Waits grow, since `retry-after` makes room for one request and a trial has several.
        """
        count = 0
        while True:
            count += 1
            try:
                return await attempt()
            except ThrottledError as refusal:
                if count == _MOST_ATTEMPTS:
                    raise ProbeError(
                        f"{refusal} Waiting did not help. Each key needs room for two requests "
                        "at once."
                    ) from None
                await self.wait_out(refusal, times=count)

    async def wait_out(self, refusal: ThrottledError, times: int = 1) -> None:
        """Wait so many `times` as long as a refusal asks, up to the longest wait allowed."""
        if refusal.retry_after_s > self.settings.max_wait_s:
            raise ProbeError(f"{refusal} That wait is over --max-wait.") from None
        wait_s = min(max(refusal.retry_after_s, 0.1) * times, self.settings.max_wait_s)
        self.announce_wait(wait_s)
        await asyncio.sleep(wait_s)

    async def level(self) -> int | None:
        """Read the pool's level as the observer. Return None if the server gives none."""
        standing = await self.patiently(self.observer.standing)
        return standing.level if standing else None


class Unawaited:
    """One tenant's requests, which nothing waits for. Leaving cancels what is left of them."""

    def __init__(self, sender: Target) -> None:
        self.failures: list[ProbeError] = []
        self._sender = sender
        self._tasks: list[asyncio.Task[None]] = []

    def send(self, *asks: Ask, after_s: float = 0) -> None:
        self._tasks += [asyncio.create_task(self._send(ask, after_s)) for ask in asks]

    async def _send(self, ask: Ask, after_s: float) -> None:
        await asyncio.sleep(after_s)
        try:
            await self._sender.send(ask)
        except ProbeError as failure:
            self.failures.append(failure)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        for task in self._tasks:
            task.cancel()
        for outcome in await asyncio.gather(*self._tasks, return_exceptions=True):
            if isinstance(outcome, Exception):
                raise outcome


@dataclass(frozen=True)
class Trial:
    """One kind of trial, and how often to run it."""

    run: Callable[[Bench], Awaitable[list[Sample]]]
    count: int
    requests: int  # in one run


async def run_trials(
    bench: Bench, trials: list[Trial], into: list[Sample], advance: Callable[[int], None]
) -> None:
    """Run the trials in a shuffled order. Samples go `into` a list, which outlasts a failure."""
    order = [trial for trial in trials for _ in range(trial.count)]
    bench.rng.shuffle(order)
    for trial in order:
        into += await bench.patiently(partial(trial.run, bench))
        advance(trial.requests)


async def together(*work: Awaitable[_T]) -> list[_T]:
    """Await all of `work` at once, and return its results.

    A failure is raised only when all has ended, so that no request runs on into the next trial.
    """
    outcomes = await asyncio.gather(*work, return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    return outcomes  # type: ignore[return-value]
