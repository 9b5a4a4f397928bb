"""The modes in which tokens leave through a gate."""

from dataclasses import replace

from sordino.app.admission.plain_mode import Admitted, FlexTurn, answer_terms
from sordino.app.admission.processed_request import ProcessedRequest
from sordino.app.admission.scheduled_modes import ScheduledMode
from sordino.app.protocol.errors import overloaded
from sordino.app.release.gated import CachedTokens, Gated
from sordino.app.release.release import Release
from sordino.app.tenancy.policy import TenantPolicy
from sordino.metering.bound.budget import Admission, Claim
from sordino.metering.bound.call import Call
from sordino.metering.bound.flex import FlexWindow
from sordino.metering.bound.gate import Gate
from sordino.metering.bound.hold import FIRST_TOKENS
from sordino.metering.bound.levels import FIXED
from sordino.metering.bound.look import EARLY_MICROBITS, Purse
from sordino.metering.bound.pacing import Pacing
from sordino.metering.bound.schedule import LEVELS, TIERS, Schedule, Tier
from sordino.replicas.protocol.request import BLOCK_TOKENS, Route

_MOST_HISTORY_BLOCKS = 4096  # beyond a guarantee. Each takes about 100 bytes of Redis
_EARLY_SAVING_PART = 0.5  # of the time for a first token: less is not worth an early look


class GatedMode(ScheduledMode):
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

    def release(self, admitted: Admitted, call: Call, route: Route) -> Release:
        processed, hold = admitted.processed, admitted.hold
        pacing = self.pacing(processed, hold.admission, admitted.flex)
        return Gated(
            answer_terms(processed),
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


def _cached_tokens(processed: ProcessedRequest, admission: Admission) -> CachedTokens:
    expected = admission.expected_cached_tokens
    return CachedTokens(
        expected=processed.public_tokens + expected,
        if_early=processed.public_tokens + (admission.unguaranteed_cached_tokens or expected),
    )
