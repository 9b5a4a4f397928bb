"""A stand-in for the ledger's scripts that keep the tenants' prompt clocks and prefix histories.

A plan is there to find the budgets, so they limit nothing but the slots of flex work, and an early
look is always affordable.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace

from sordino.app.planning.prefix_history import PrefixHistory
from sordino.metering.bound.budget import Admission, Claim, History, PromptWork
from sordino.metering.bound.schedule import Pace, PromptClock, Schedule


@dataclass
class _Clocks:
    """The readings of one tenant's two clocks in one tier."""

    prompt_s: float = 0
    cold_s: float = 0  # as if every early look that is still open missed


class SimulatedLedger:
    """What admit.lua and settle.lua do that bears on a request's times."""

    def __init__(self) -> None:
        self._clocks: defaultdict[tuple[str, str], _Clocks] = defaultdict(_Clocks)
        self._histories: defaultdict[str, PrefixHistory] = defaultdict(PrefixHistory)
        self._returned_s: dict[str, float] = {}  # to the cold clock, if that request's look hits
        self._flex_running: Counter[str] = Counter()

    def admit(self, claim: Claim, now_s: float) -> Admission | None:
        """Admit a claim. Return None if it has no slot, or its prompt clock is too far ahead."""
        tenant, is_flex = claim.tenant.name, claim.tier == "flex"
        if is_flex and self._flex_running[tenant] >= claim.tenant.slots:
            return None
        admission = self._admit_prompt(claim, claim.prompt, now_s) if claim.prompt else Admission()
        if admission and is_flex:
            self._flex_running[tenant] += 1
        return admission

    def settle_flex(self, tenant: str) -> None:
        """Free the slot of a flex request that has ended."""
        self._flex_running[tenant] -= 1

    def settle_prefix(
        self, claim: Claim, history: History | None, was_early: bool | None, now_s: float
    ) -> None:
        """Record the blocks of a request that has ended, and the outcome of its early look."""
        own = self._histories[claim.tenant.name]
        if history and claim.prompt:
            own.add(history, claim.prompt.guaranteed_blocks, now_s)
        returned_s = self._returned_s.pop(claim.request_id, 0)
        if was_early is not None:
            own.note_look(was_early)
        if was_early:
            self._clocks[claim.tenant.name, claim.tier].cold_s -= returned_s

    def _admit_prompt(self, claim: Claim, prompt: PromptWork, now_s: float) -> Admission | None:
        clock = PromptClock(prompt.lanes, prompt.burst_s)
        clocks, own = (
            self._clocks[claim.tenant.name, claim.tier],
            self._histories[claim.tenant.name],
        )
        if (delay_s := clock.delay_s(clocks.prompt_s, now_s)) > prompt.max_wait_s:
            return None
        guaranteed, known = own.tokens_of(prompt, now_s)
        admission = Admission(delay_s, expected_cached_tokens=guaranteed)
        schedule = Schedule(Pace(0, prompt.token_us / 1000, 0, prompt_pair_us=prompt.pair_us))
        cold_s, warm_s = (schedule.work_s(prompt.tokens, n) for n in (guaranteed, known))
        if not 0 < prompt.early_saving_s <= cold_s - warm_s:
            clocks.prompt_s = clock.advanced(clocks.prompt_s, now_s, cold_s)
            return admission
        cold_reading_s = max(clocks.prompt_s, clocks.cold_s)
        clocks.prompt_s = clock.advanced(clocks.prompt_s, now_s, warm_s)
        clocks.cold_s = clock.advanced(cold_reading_s, now_s, cold_s)
        self._returned_s[claim.request_id] = (cold_s - warm_s) / clock.speed
        return replace(
            admission,
            unguaranteed_cached_tokens=known,
            miss_chance=own.miss_chance,
            miss_delay_s=min(clock.delay_s(cold_reading_s, now_s), prompt.max_wait_s) - delay_s,
        )
