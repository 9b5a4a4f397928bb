"""A pool's mode: unpaced, shadow or gated. All that differs between them on the request path.

`PoolModes` alone chooses it, from the pool's policy and the tenant's.
"""

import asyncio
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import NamedTuple

from sordino.app.admission.processed_request import ProcessedRequest
from sordino.app.inputs.prefixes import block_digests
from sordino.app.protocol.errors import ledger_unavailable, overloaded
from sordino.app.release.gated import CachedTokens, Gated
from sordino.app.release.release import AnswerTerms, Release
from sordino.app.release.shadow import Shadowed, tally_name
from sordino.app.release.ungated import Ungated
from sordino.app.tenancy.policy import PoolPolicy, TenantPolicy
from sordino.metering.bound.budget import Admission, Amounts, Claim, History, PromptWork
from sordino.metering.bound.call import Call
from sordino.metering.bound.flex import FlexWindow
from sordino.metering.bound.gate import Gate, Tariff
from sordino.metering.bound.hold import FIRST_TOKENS, Hold
from sordino.metering.bound.levels import FIXED, LevelHistory
from sordino.metering.bound.look import EARLY_MICROBITS, Purse
from sordino.metering.bound.pacing import Pacing
from sordino.metering.bound.schedule import LEVELS, TIERS, Pace, Schedule, Tier
from sordino.metering.usage import UsageKey
from sordino.replicas.protocol.request import BLOCK_TOKENS, Route

HISTORY_S = 600
SCORING_WORK = 2  # times a prompt token's, if it needs logprobs
FLEX_RETRY_S = 0.25  # between a waiting flex request's tries

_LEVEL_PATIENCE_S, _LEVEL_POLL_S = 1.8, 0.02
_MOST_HISTORY_BLOCKS = 4096  # beyond a guarantee. Each takes about 100 bytes of Redis
_EARLY_SAVING_PART = 0.5  # of the time for a first token: less is not worth an early look


class FlexTurn(NamedTuple):
    """How a flex request is admitted, now that its turn has come."""

    claim: Claim
    window: FlexWindow | None = None  # that counts it, behind a gate
    scout_chance: float = 0


class Admitted(NamedTuple):
    processed: ProcessedRequest
    mode: "Mode"
    hold: Hold
    flex: FlexTurn | None = None


def usage_key(tenant: TenantPolicy, pool: PoolPolicy, tier: str) -> UsageKey:
    model = tenant.adapter.name if tenant.adapter else pool.model
    return UsageKey(tenant.name, tenant.generation, model, tier)


class PoolModes:
    """A pool's mode, and those of the tenants who have another."""

    def __init__(self, pool: PoolPolicy, levels: LevelHistory) -> None:
        self._pool, self._usual = pool, Mode(pool)
        self._reserved: dict[Pace, Mode] = {}
        if pool.tariff:
            kind = GatedMode if pool.config.is_gated else ShadowMode
            self._usual = kind(pool, pool.tariff, levels if pool.config.adapts else None)

    def of(self, tenant: TenantPolicy) -> "Mode":
        pool = self._pool
        if tenant.seat.skips_pace:
            return Mode(pool.for_tenant(tenant))
        if not tenant.seat.reserved_share:
            return self._usual
        if not (tenant.seat.is_gated and pool.tariff):
            return Mode(pool)
        pace = pool.reserved_pace(tenant) or pool.tariff.pace
        if pace not in self._reserved:
            self._reserved[pace] = ReservedMode(pool, replace(pool.tariff, pace=pace), levels=None)
        return self._reserved[pace]


class Mode:
    """The mode of an unpaced pool, where tokens leave at once and each request pays the same."""

    def __init__(self, pool: PoolPolicy) -> None:
        self.pool = pool

    async def level_at(self, at_s: float) -> int | None:
        """Wait for the pool's level at that time, if it has levels."""
        return None

    def published(self, level: int | None) -> int | None:
        """Return the level if the pool has paid for a tenant to see it."""
        return None

    def check_not_shed(
        self, secret: bytes, tenant: str, tier: Tier, level: int | None, at_s: float
    ) -> None:
        """Refuse a request that came at a level which sheds it."""

    def claim(self, processed: ProcessedRequest, facts: str, trace: str) -> Claim:
        """Build what a request asks of the ledger. `facts` is JSON for its record."""
        tenant, tier = processed.tenant, processed.request.tier
        tokens = len(processed.prompt) + processed.reserve.first_tokens
        return Claim(
            request_id=processed.request_id,
            tenant=tenant.account,
            group=tenant.group,
            hold=Amounts(1, tokens, self._hold_microbits(processed)),
            lease_s=self.pool.lease_s,
            prompt=self._prompt_work(processed),
            facts=facts,
            trace=trace,
            prices_group=tenant.pays_for_group_looks(self.pool),
            tier=tier,
            pool=tenant.pool if len(tenant.seats) > 1 else "",
            usage_key=usage_key(tenant, self.pool, tier),
        )

    def has_room_for_flex(self, tenant: TenantPolicy, window: FlexWindow, at_s: float) -> bool:
        return True

    def flex_turn(self, processed: ProcessedRequest, claim: Claim, window: FlexWindow) -> FlexTurn:
        """Bring a waiting flex request's claim up to date. Nothing slow is done again."""
        return FlexTurn(replace(claim, spared_microbits=self.pool.query_microbits))

    def pacing(
        self, processed: ProcessedRequest, admission: Admission, flex: FlexTurn | None
    ) -> Pacing | None:
        """Return the request's due times, if the pool has a pace."""
        return None

    def release(
        self, admitted: Admitted, pacing: Pacing | None, call: Call, route: Route
    ) -> Release:
        """Make what turns the replica's tokens into the client's frames."""
        return Ungated(_answer_terms(admitted.processed), admitted.hold, self.pool)

    def history(self, processed: ProcessedRequest, released: Sequence[int]) -> History | None:
        """Return the prefix that the tenant may expect to find cached from now on."""
        return None

    def _hold_microbits(self, processed: ProcessedRequest) -> int:
        return self.pool.query_microbits

    def _prompt_work(self, processed: ProcessedRequest) -> PromptWork | None:
        return None


class _ScheduledMode(Mode):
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


class ShadowMode(_ScheduledMode):
    """The mode in which tokens leave at once, and the operator is told what a pace would cost."""

    def release(
        self, admitted: Admitted, pacing: Pacing | None, call: Call, route: Route
    ) -> Release:
        processed = admitted.processed
        if pacing is None or processed.request.tier != "default":
            return super().release(admitted, pacing, call, route)

        def gate() -> Gate:
            levels = _going_on(self._levels) if self._levels else FIXED
            return Gate(self._tariff(processed), pacing, processed.sampling.max_tokens, levels)

        name = tally_name(processed.tenant.pool, self.pool)
        return Shadowed(_answer_terms(processed), admitted.hold, self.pool, name, gate)


class GatedMode(_ScheduledMode):
    """The mode in which tokens leave through a gate, and each look is charged."""

    def published(self, level: int | None) -> int | None:
        return level

    def check_not_shed(
        self, secret: bytes, tenant: str, tier: Tier, level: int | None, at_s: float
    ) -> None:
        chance = TIERS[tier].ladder[level or 0].refusal
        if chance and self._levels and self._levels.sheds(chance, secret, tenant, tier, at_s):
            raise overloaded(chance, tier)

    def has_room_for_flex(self, tenant: TenantPolicy, window: FlexWindow, at_s: float) -> bool:
        return window.has_room(tenant.account.slots, at_s)

    def flex_turn(self, processed: ProcessedRequest, claim: Claim, window: FlexWindow) -> FlexTurn:
        schedule, microbits = self._tariff(processed).schedule, claim.hold.microbits
        clock = schedule.prompt_clock(self._lanes(processed.tenant), processed.level or 0)
        # An account that could never hold a scout's look does without.
        bucket = min(each.limits.microbits for each in (claim.tenant, claim.group) if each)
        chance = window.scout_chance if microbits + 2 * EARLY_MICROBITS <= bucket else 0
        if chance:
            microbits += EARLY_MICROBITS
        usual = self._tariffs["default", False]
        claim = replace(
            claim,
            hold=replace(claim.hold, microbits=microbits),
            prompt=claim.prompt and replace(claim.prompt, lanes=clock.speed),
            spared_microbits=usual.hold_microbits(FIRST_TOKENS + len(LEVELS)),
        )
        return FlexTurn(claim, window, chance)

    def gate(self, processed: ProcessedRequest, pacing: Pacing, purse: Purse | None = None) -> Gate:
        """Make a request's gate. Without a purse it has no limit, which is for estimates."""
        levels, max_tokens = self._levels or FIXED, processed.sampling.max_tokens
        return Gate(self._tariff(processed), pacing, max_tokens, levels, purse)

    def release(
        self, admitted: Admitted, pacing: Pacing | None, call: Call, route: Route
    ) -> Release:
        processed, hold = admitted.processed, admitted.hold
        pacing = pacing or self.pacing(processed, hold.admission, admitted.flex)
        return Gated(
            _answer_terms(processed),
            hold,
            call=call,
            gate=self.gate(processed, pacing, hold.purse),
            route=route,
            cached_tokens=_cached_tokens(processed, hold.admission),
            is_bounded=self.pool.is_bounded_for(processed.tenant),
            window=admitted.flex.window if admitted.flex else None,
        )

    def _hold_microbits(self, processed: ProcessedRequest) -> int:
        # A first token may be put off once for each level, at a punctual token's price.
        put_offs = len(LEVELS) if self._levels else 0
        return self._tariff(processed).hold_microbits(processed.reserve.first_tokens + put_offs)

    def _history_blocks(self, tenant: TenantPolicy) -> int:
        """Return how many blocks to remember. Those with no guarantee are for early looks."""
        cache_blocks = self.pool.config.engine.kv_cache_tokens // BLOCK_TOKENS
        return max(tenant.seat.guaranteed_blocks, min(cache_blocks, _MOST_HISTORY_BLOCKS))

    def _early_saving_s(self, schedule: Schedule) -> float:
        if schedule.tier == "flex":
            return 0
        return max(_EARLY_SAVING_PART * schedule.first_s(), 0.001)


class ReservedMode(GatedMode):
    """The mode of a reserved party behind a gate. Its pace is its own, and has no levels."""

    def _lanes(self, tenant: TenantPolicy) -> int:
        return 1  # its pace already gives prompts all the time that its share has for them


def _going_on(levels: LevelHistory) -> LevelHistory:
    """Return a copy in which the latest level lasts for ever, for a replay that outruns it."""
    history = copy(levels)
    history.has_ended = True
    return history


def _answer_terms(processed: ProcessedRequest) -> AnswerTerms:
    return AnswerTerms(
        request_id=processed.request_id,
        prompt_tokens=len(processed.prompt),
        max_tokens=processed.sampling.max_tokens,
        framing=processed.framing,
        tier=processed.request.tier,
        is_silent=processed.request.max_tokens == 0,
    )


def _cached_tokens(processed: ProcessedRequest, admission: Admission) -> CachedTokens:
    expected = admission.expected_cached_tokens
    return CachedTokens(
        expected=processed.public_tokens + expected,
        if_early=processed.public_tokens + (admission.unguaranteed_cached_tokens or expected),
    )
