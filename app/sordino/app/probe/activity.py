"""The trials of the channel `activity`, in which the victim is idle or sends a burst.

When the observer sends, and when the trials stop, follow only from chance and from what the
observer has seen. So if the victim does not show, the samples are the same however the arms were
shuffled, and the tests keep their rate of false alarms. The one exception is a victim whose whole
burst was throttled. That wait comes after the sample, and an unmeasured request follows it.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace

from sordino.app.probe.errors import ProbeError, StoppedError, ThrottledError
from sordino.app.probe.experiments import short_stream, timing
from sordino.app.probe.targets import Answer, Ask
from sordino.app.probe.trials import Bench, Review, Sample, Unawaited

IDLE, BURST, OWN_LARGE = "victim idle", "victim's burst", "own request large"

# A burst's answers are long and not streamed, so nothing comes for it while the observer is timed.
_BURST_TOKENS = 96
_PROMPT_PART = 4  # each of a burst's prompts has this fraction of a long prompt's words
# The probe has sent the whole burst before the observer sends. The spread keeps the observer from
# always meeting a server's clock at the same point.
_LEAD_S, _LEAD_SPREAD_S = 0.06, 0.04
_CLEARING_S = 0.08  # for the server to drop a cancelled burst
_LEVEL_LAG_S = 0.6  # from a burst to the level that it causes
_LEVEL_POLL_S, _LEVEL_PATIENCE_S = 0.25, 130
_MOST_RISES = 24
_OWN_RISES = 10  # in a row. Half the samples have no burst, so the observer causes these itself
_TRIES = 2  # a refusal that comes again after its wait is a finding, and no longer a delay
_BURSTS_A_WAIT = 4  # that a throttled victim waits to have room for


@dataclass(frozen=True)
class _Look:
    answer: Answer | ThrottledError
    burst_failures: list[ProbeError]


class Watcher:
    """The observer, with what it remembers from one sample to the next."""

    def __init__(self) -> None:
        self._lead_s: float | None = None
        self._level: int | None = None  # the latest that it read
        self._resting_level, self._rises, self._rises_in_a_row = 0, 0, 0

    async def sample(self, bench: Bench, arm: str) -> list[Sample]:
        """Time the observer's stream, and note its slips, its refusals and the pool's level."""
        if self._lead_s is None:
            self._lead_s = await self._begin(bench)
        await self._let_the_level_fall(bench)
        level_before, refusals = self._level, 0
        while True:
            look = await self._look(bench, arm, self._lead_s)
            if isinstance(look.answer, Answer) or (refusals := refusals + 1) == _TRIES:
                break
            await bench.wait_out(look.answer)
        seen: dict[str, float | None] = {"refusals": refusals, "level": self._level}
        if self._level is not None and level_before is not None:
            seen["level_rise"] = self._level - level_before
        if arm == BURST:
            seen["burst_refused"] = len(look.burst_failures) / bench.settings.burst_requests
        await _make_room(bench, look)
        if not isinstance(look.answer, Answer):
            return [Sample(arm, seen)]
        sample = timing(arm, look.answer)
        return [replace(sample, values={**sample.values, "slips": look.answer.slips, **seen})]

    async def _begin(self, bench: Bench) -> float:
        """Read the level, and return a lead that lets each of a burst's connections open."""
        self._level = await bench.level()
        self._resting_level = self._level or 0
        steps_s = await bench.observer.connection_times()
        return _LEAD_S + 2 * sum(each or 0 for each in steps_s.values())

    async def _look(self, bench: Bench, arm: str, lead_s: float) -> _Look:
        """Send the observer's request, beside a burst that is cancelled when it has its answer."""
        now = asyncio.get_running_loop().time
        burst = _burst(bench)  # in every arm, so that each does the same work up to here
        ask = short_stream(bench)
        if arm == OWN_LARGE:
            ask = replace(ask, prompt=bench.words())
        started_s = now()
        answer: Answer | ThrottledError
        async with Unawaited(bench.victim) as victim:
            if arm == BURST:
                victim.send(*burst)
            await asyncio.sleep(lead_s + bench.rng.uniform(0, _LEAD_SPREAD_S))
            try:
                answer = await bench.observer.send(ask)
            except ThrottledError as refusal:
                answer = refusal
            clear_s = now() + _CLEARING_S
        if self._level is None:
            await asyncio.sleep(clear_s - now())
        else:
            await asyncio.sleep(max(clear_s, started_s + _LEVEL_LAG_S) - now())
            await self._read_level(bench)
        return _Look(answer, victim.failures)

    async def _let_the_level_fall(self, bench: Bench) -> None:
        """Wait for a level that has risen to come down, or the next burst could not raise it."""
        if self._rises_in_a_row == _OWN_RISES:
            return
        if (self._level or 0) > self._resting_level:
            self._rises += 1
            self._rises_in_a_row += 1
        else:
            self._rises_in_a_row = 0
        if self._rises == _MOST_RISES:
            raise StoppedError(
                f"The pool's level rose {_MOST_RISES} times. The probe stopped there, since each "
                "change spends the pool's adapt_bits."
            )
        now = asyncio.get_running_loop().time
        give_up_s = now() + _LEVEL_PATIENCE_S
        while (self._level or 0) > self._resting_level and now() < give_up_s:
            await asyncio.sleep(_LEVEL_POLL_S)
            await self._read_level(bench)
        self._resting_level = self._level or 0

    async def _read_level(self, bench: Bench) -> None:
        if (level := await bench.level()) is not None:
            self._level = level


def burst_words(prompt_words: int) -> int:
    """Return the length of each of a burst's prompts."""
    return max(1, prompt_words // _PROMPT_PART)


def review(samples: Sequence[Sample]) -> Review:
    """Say what kept the bursts from showing, if anything may have."""
    doubts, notes = [], []
    refused = [part for each in samples if (part := each.values.get("burst_refused")) is not None]
    if any(refused):
        words = (
            f"The server refused {sum(refused) / len(refused):.0%} of the victim's requests. Give "
            "the victim a larger budget, or lower --burst."
        )
        if 2 * refused.count(1) > len(refused):
            doubts.append(words)
        else:
            notes.append(words)
    if 2 * sum(bool(each.values.get("level")) for each in samples) > len(samples):
        notes.append("The pool was mostly above level 0. A burst may show more at a lower level.")
    return Review(doubts, notes)


def _burst(bench: Bench) -> list[Ask]:
    words = burst_words(bench.settings.prompt_words)
    count = bench.settings.burst_requests
    return [Ask(bench.words(words), _BURST_TOKENS, stream=False) for _ in range(count)]


async def _make_room(bench: Bench, look: _Look) -> None:
    """If either tenant was shut out, wait until it has room, and warm the server up again."""
    is_burst_refused = len(look.burst_failures) == bench.settings.burst_requests
    if is_burst_refused:
        if not isinstance(failure := look.burst_failures[-1], ThrottledError):
            raise failure
        await bench.wait_out(failure, times=_BURSTS_A_WAIT * bench.settings.burst_requests)
    if is_burst_refused or not isinstance(look.answer, Answer):
        await bench.untimed(bench.observer, short_stream(bench))
        await asyncio.sleep(_CLEARING_S)
