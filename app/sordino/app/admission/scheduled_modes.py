"""What all modes with a pace share, and the one that only tries a pace out."""

import asyncio
from collections.abc import Sequence
from copy import copy
from dataclasses import replace

from sordino.app.admission.plain_mode import Admitted, FlexTurn, Mode, answer_terms
from sordino.app.admission.processed_request import ProcessedRequest
from sordino.app.inputs.prefixes import block_digests
from sordino.app.protocol.errors import ledger_unavailable
from sordino.app.release.release import Release
from sordino.app.release.shadow import Shadowed, tally_name
from sordino.app.tenancy.policy import PoolPolicy, TenantPolicy
from sordino.metering.bound.budget import Admission, History, PromptWork
from sordino.metering.bound.call import Call
from sordino.metering.bound.gate import Gate, Tariff
from sordino.metering.bound.levels import FIXED, LevelHistory
from sordino.metering.bound.pacing import Pacing
from sordino.metering.bound.schedule import TIERS, Schedule
from sordino.replicas.protocol.request import BLOCK_TOKENS, Route

HISTORY_S = 600
SCORING_WORK = 2  # times a prompt token's, if it needs logprobs

_LEVEL_PATIENCE_S, _LEVEL_POLL_S = 1.8, 0.02


class ScheduledMode(Mode):
    """The part that all pools with a pace share: due times, prompt clock and prefix history."""

    def __init__(self, pool: PoolPolicy, tariff: Tariff, levels: LevelHistory | None) -> None:
        super().__init__(pool)
        self._levels = levels
        scoring = replace(tariff.pace, prompt_token_ms=SCORING_WORK * tariff.pace.prompt_token_ms)
        self._tariffs = {
            (tier, scores_prompt): replace(tariff, pace=pace, tier=tier, adapts=bool(levels))
            for tier in TIERS
            for scores_prompt, pace in ((False, tariff.pace), (True, scoring))
        }

    async def level_at(self, at_s: float) -> int | None:
        """Wait for the level of that very tick. An older one would show the ingress's lag."""
        if self._levels is None:
            return None
        if (early_s := at_s - asyncio.get_running_loop().time()) > _LEVEL_POLL_S:
            await asyncio.sleep(early_s)  # or a guess at a tick to come could spend the cover
        for _ in range(round(_LEVEL_PATIENCE_S / _LEVEL_POLL_S)):
            if (level := self._levels.at(at_s)) is not None:
                return level
            await asyncio.sleep(_LEVEL_POLL_S)
        raise ledger_unavailable()

    def pacing(
        self, processed: ProcessedRequest, admission: Admission, flex: FlexTurn | None
    ) -> Pacing:
        return Pacing(
            schedule=self._tariff(processed).schedule,
            arrival_s=processed.arrival_s,
            prompt_tokens=len(processed.prompt),
            admission=admission,
            public_tokens=processed.public_tokens,
            level=processed.level or 0,
            framing=processed.framing,
            load_s=self.pool.load_s(processed.tenant.adapter),
            scout_chance=flex.scout_chance if flex else 0,
        )

    def history(self, processed: ProcessedRequest, released: Sequence[int]) -> History | None:
        if not released:  # only a released token shows that the prompt was computed
            return None
        digests = self._digests(processed, [*processed.prompt, *released])
        return History(digests, self._history_blocks(processed.tenant), HISTORY_S)

    def _tariff(self, processed: ProcessedRequest) -> Tariff:
        return self._tariffs[processed.request.tier, processed.sampling.scores_prompt]

    def _lanes(self, tenant: TenantPolicy) -> int:
        return tenant.prompt_lanes

    def _history_blocks(self, tenant: TenantPolicy) -> int:
        return tenant.seat.guaranteed_blocks

    def _early_saving_s(self, schedule: Schedule) -> float:
        """Return the least time that an early look must save, or 0 if none is taken."""
        return 0

    def _prompt_work(self, processed: ProcessedRequest) -> PromptWork:
        schedule, config = self._tariff(processed).schedule, self.pool.config
        clock = schedule.prompt_clock(self._lanes(processed.tenant), processed.level or 0)
        can_hit = not processed.sampling.scores_prompt
        return PromptWork(
            tokens=len(processed.prompt) - processed.public_tokens,
            public_tokens=processed.public_tokens,
            token_us=round(schedule.pace.prompt_token_ms * 1000),
            pair_us=schedule.pace.prompt_pair_us,
            lanes=clock.speed,
            burst_s=clock.burst_s,
            max_wait_s=0 if schedule.tier == "flex" else config.max_wait_s,  # it waits with no hold
            enforced=config.is_gated,
            early_saving_s=self._early_saving_s(schedule),
            block_tokens=BLOCK_TOKENS,
            block_digests=self._digests(processed, processed.prompt) if can_hit else (),
            guaranteed_blocks=processed.tenant.seat.guaranteed_blocks,
            # A calibrated pace lets one lane take up to half of a replica.
            lane_streams=config.replicas.target_streams // 2,
            choices=processed.request.choices,
        )

    def _digests(self, processed: ProcessedRequest, tokens: Sequence[int]) -> tuple[str, ...]:
        if not self.pool.capabilities.caches:
            return ()
        most_blocks = self._history_blocks(processed.tenant)
        return block_digests(processed.scope, tokens, most_blocks, processed.public_blocks)


class ShadowMode(ScheduledMode):
    """The mode in which tokens leave at once, and the operator is told what a pace would cost."""

    def release(self, admitted: Admitted, call: Call, route: Route) -> Release:
        processed = admitted.processed
        if processed.request.tier != "default":
            return super().release(admitted, call, route)
        pacing = self.pacing(processed, admitted.hold.admission, admitted.flex)

        def gate() -> Gate:
            levels = _going_on(self._levels) if self._levels else FIXED
            return Gate(self._tariff(processed), pacing, processed.sampling.max_tokens, levels)

        name = tally_name(processed.tenant.pool, self.pool)
        return Shadowed(answer_terms(processed), admitted.hold, self.pool, name, gate)


def _going_on(levels: LevelHistory) -> LevelHistory:
    """Return a copy in which the latest level lasts for ever, for a replay that outruns it."""
    history = copy(levels)
    history.has_ended = True
    return history
