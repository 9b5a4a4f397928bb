"""One checked request, and what it asks of the ledger and of a replica."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from sordino.app.admission.flex_window import FlexWindow
from sordino.app.admission.pacing import Pacing, prompt_clock
from sordino.app.admission.pool_levels import PoolLevels
from sordino.app.admission.tiers import tariff_of
from sordino.app.inputs.prefixes import adapter_id, block_digests, conversation, public_blocks
from sordino.app.inputs.structured_output import StructuredOutput
from sordino.app.protocol.request import Request
from sordino.app.release.front_clock import FrontClock
from sordino.app.release.release import CachedTokens, Gated, Release, Ungated
from sordino.app.release.reserve import FIRST_TOKENS, Reserve
from sordino.app.release.shadow import shadow_counts, tally_name
from sordino.app.release.summary import ReleaseSummary
from sordino.app.tenancy.policy import PoolPolicy, TenantPolicy
from sordino.metering.budget import (
    Admission,
    Amounts,
    Claim,
    History,
    PromptWork,
    Settlement,
    Tally,
)
from sordino.metering.gate import Gate
from sordino.metering.levels.history import FIXED, Levels
from sordino.metering.levels.ladder import LEVELS
from sordino.metering.pace import EARLY_MICROBITS, Pace, Tariff
from sordino.metering.usage import UsageKey
from sordino.replicas.protocol.adapters import AdapterRef
from sordino.replicas.protocol.framing import Framing
from sordino.replicas.protocol.pooling import Pooling
from sordino.replicas.protocol.request import BLOCK_TOKENS, EngineRequest, Route
from sordino.replicas.protocol.sampling_params import SamplingParams

HISTORY_S = 600
SCORING_WORK = 2  # times a prompt token's, if it needs logprobs
_MOST_HISTORY_BLOCKS = 4096  # beyond a guarantee. Each takes about 100 bytes of Redis
_EARLY_SAVING = 0.5  # of first_ms: less is not worth an early look


def usage_key(tenant: TenantPolicy, pool: PoolPolicy, tier: str) -> UsageKey:
    model = tenant.adapter.name if tenant.adapter else pool.model
    return UsageKey(tenant.name, tenant.generation, model, tier)


def reserve_of(
    request: Request, tenant: TenantPolicy, prompt_tokens: int, max_tokens: int
) -> Reserve:
    """Decide how one choice's answer is held. `max_tokens` is as long as it may become."""
    if request.max_tokens is not None:
        return Reserve.whole(max_tokens)
    bucket = min(each.limits.tokens for each in (tenant.account, tenant.group) if each)
    return Reserve.growing(max_tokens, bucket // request.choices - prompt_tokens)


@dataclass(frozen=True, repr=False)
class ProcessedRequest:
    """Public facts only: the tenant's own request, and the policy."""

    tenant: TenantPolicy
    pool: PoolPolicy
    arrival_s: float
    prompt: tuple[int, ...]
    sampling: SamplingParams
    scope: bytes
    request: Request
    request_id: str
    structure: StructuredOutput
    framing: Framing
    levels: PoolLevels | None = None  # if the pool has them
    level: int | None = None  # of its arrival
    input_tokens: tuple[int, ...] = ()  # of each input to embed
    pooling: Pooling = Pooling()  # noqa: RUF009
    window: FlexWindow | None = None  # these two for flex, behind a gate
    scout_chance: float = 0

    @cached_property
    def reserve(self) -> Reserve:
        return reserve_of(self.request, self.tenant, len(self.prompt), self.sampling.max_tokens)

    @cached_property
    def _tariff(self) -> Tariff | None:
        if (tariff := self.pool.tariff) and self.sampling.scores_prompt:
            dearer = SCORING_WORK * tariff.pace.prompt_token_ms
            tariff = replace(tariff, pace=replace(tariff.pace, prompt_token_ms=dearer))
        return tariff and tariff_of(self.request.tier, tariff, self.pool.config.adapts)

    @cached_property
    def _public_blocks(self) -> int:
        """They cost no time and take no room in the history, so the ledger never sees them."""
        can_hit = not (self.tenant.adapter or self.sampling.scores_prompt)
        prefixes = self.pool.public_prefixes if can_hit else ()
        return public_blocks(prefixes, self.prompt)

    @property
    def _own_tokens(self) -> int:
        return len(self.prompt) - self._public_blocks * BLOCK_TOKENS

    @property
    def _history_blocks(self) -> int:
        cache_blocks = self.pool.config.engine.kv_cache_tokens // BLOCK_TOKENS
        hoped = min(cache_blocks, _MOST_HISTORY_BLOCKS) if self.pool.config.is_gated else 0
        return max(self.tenant.seat.guaranteed_blocks, hoped)

    def claim(self, facts: str, trace: str) -> Claim:
        microbits, work = self.pool.query_microbits, None
        if tariff := self._tariff:
            if self.pool.config.is_gated:
                # A first token may be put off once for each level, at a punctual token's price.
                put_offs = len(LEVELS) if self.levels else 0
                microbits = tariff.hold_microbits(self.reserve.first_tokens + put_offs)
            work = self._prompt_work(tariff.pace)
        hold = Amounts(1, len(self.prompt) + self.reserve.first_tokens, microbits)
        accounts = self.tenant.account, self.tenant.group
        priced = self.tenant.pays_for_group_looks(self.pool)
        terms = self.request_id, *accounts, hold, self.pool.lease_s, work, facts, trace, priced
        pool = self.tenant.pool if len(self.tenant.seats) > 1 else ""
        key = usage_key(self.tenant, self.pool, self.request.tier)
        return Claim(*terms, tier=self.request.tier, pool=pool, usage_key=key)

    def at_turn(
        self, claim: Claim, arrival_s: float, level: int | None, window: FlexWindow
    ) -> tuple[Self, Claim]:
        """A flex request, as if it came then. Nothing that takes time is done again."""
        own = replace(self, arrival_s=arrival_s, level=level)
        if not (self.pool.config.is_gated and self.pool.tariff and self._tariff and claim.prompt):
            return own, replace(claim, spared_microbits=self.pool.query_microbits)
        clock = prompt_clock(self._tariff.pace, self.tenant.prompt_lanes, level)
        microbits = claim.hold.microbits
        # An account that could never hold a scout's look does without.
        limits = (each.limits.microbits for each in (claim.tenant, claim.group) if each)
        chance = window.scout_chance * (microbits + 2 * EARLY_MICROBITS <= min(limits))
        return replace(own, window=window, scout_chance=chance), replace(
            claim,
            hold=replace(claim.hold, microbits=microbits + EARLY_MICROBITS * bool(chance)),
            prompt=replace(claim.prompt, lanes=clock.speed),
            spared_microbits=self.pool.tariff.hold_microbits(FIRST_TOKENS + len(LEVELS)),
        )

    def engine_request(self, admission: Admission, now_s: float, trace: str) -> EngineRequest:
        deadlines, spill, config, adapter = None, None, self.pool.config, self.tenant.adapter
        if pacing := self._pacing(admission):
            deadlines = pacing.deadlines(now_s, self.tenant.party_lanes)
            spill = pacing.spill() if self.pool.spills else None
        return EngineRequest(
            request_id=self.request_id,
            prompt=self.prompt,
            sampling=self.sampling,
            tenant=self.tenant.name,
            scope=self.scope,
            party=self.tenant.party,
            guaranteed_blocks=self.tenant.seat.cache_share_blocks,
            deadlines=deadlines,
            sensitive=self.tenant.sensitive,
            cache_group=self.tenant.cache_group,
            promise=self.pool.promise,
            wants_load=config.adapts or self.pool.spills,
            is_gated=config.is_gated,
            tier=self.request.tier,
            weight=self.tenant.level_weight,
            trace=trace,
            input_tokens=self.input_tokens,
            pooling=self.pooling,
            adapter=AdapterRef(adapter_id(self.tenant), adapter.path, adapter.digest)
            if adapter
            else None,
            framing=self.framing,
            route=Route(
                conversation(self.scope, self.request, self.prompt[-self._own_tokens :]),
                admission.load,
                config.replicas.target_streams,
                spill=spill,
            ),
        )

    def release(self, admission: Admission, route: Route, clock: FrontClock) -> Release:
        release = self._release(admission, route, clock)
        release.is_silent = self.request.max_tokens == 0
        return release

    def _release(self, admission: Admission, route: Route, clock: FrontClock) -> Release:
        sizes = len(self.prompt), self.sampling.max_tokens, self.framing, self.request.tier
        gate, config = self._gate(admission), self.pool.config
        if gate is None or config.shadow:
            return Ungated(*sizes, self.pool.query_microbits, config.give_up_s)
        if self.window:
            self.window.note_start(self.request_id, gate, clock.dither_s + 2 * clock.front_s)
        expected = admission.expected_cached_tokens
        own = expected, admission.hoped_cached_tokens or expected
        cached = CachedTokens(*(self._public_blocks * BLOCK_TOKENS + each for each in own))
        return Gated(*sizes, cached, gate, clock, route, self.pool.is_bounded)

    def history(self, summary: ReleaseSummary) -> History | None:
        """Only a released token shows that the prompt was computed."""
        if not (self.pool.pace and summary.outputs):
            return None
        digests = self._digests([*self.prompt, *(each.token.id for each in summary.outputs)])
        return History(digests, self._history_blocks, HISTORY_S)

    def settlement(self, admission: Admission, release: Release, now_s: float) -> Settlement:
        """Build the charge to the budgets. The bill and the prefix history are added later."""
        usage, tally = release.usage(), None
        is_tallied = isinstance(release, Ungated) and self.request.tier == "default"
        if is_tallied and (gate := self._gate(admission)):
            clock_was_full = admission.delay_s > self.pool.config.max_wait_s
            waited_until_s = None if release.is_finished else now_s
            counts = shadow_counts(gate, release.ready_times_s, waited_until_s, clock_was_full)
            tally = Tally(tally_name(self.tenant.pool, self.pool), counts)
        used = Amounts(1, usage.total_tokens, usage.microbits)
        causes, was_early = release.causes(), None if self.window else release.was_early()
        return Settlement(self.request_id, used, None, tally, causes=causes, was_early=was_early)

    def note_end(self, now_s: float) -> None:
        if self.window:
            self.window.note_end(self.request_id, now_s + self.pool.config.front_s)

    def _prompt_work(self, pace: Pace) -> PromptWork:
        config, is_flex = self.pool.config, self.request.tier == "flex"
        clock = prompt_clock(pace, self.tenant.prompt_lanes, self.level)
        looks_early = config.is_gated and not is_flex
        return PromptWork(
            tokens=self._own_tokens,
            token_us=round(pace.prompt_token_ms * 1000),
            lanes=clock.speed,
            max_wait_s=0 if is_flex else config.max_wait_s,  # it waits with no hold
            block_tokens=BLOCK_TOKENS,
            block_digests=() if self.sampling.scores_prompt else self._digests(self.prompt),
            enforced=config.is_gated,
            # A calibrated pace lets one lane take up to half of a replica.
            lane_streams=config.replicas.target_streams // 2,
            pair_us=pace.prompt_pair_us,
            public_tokens=len(self.prompt) - self._own_tokens,
            burst_s=clock.burst_s,
            guaranteed_blocks=self.tenant.seat.guaranteed_blocks,
            choices=self.request.choices,
            early_saving_s=max(_EARLY_SAVING * pace.first_s(), 0.001) if looks_early else 0,
        )

    def _pacing(self, admission: Admission) -> Pacing | None:
        if (tariff := self._tariff) is None:
            return None
        public_tokens = len(self.prompt) - self._own_tokens
        own = (
            public_tokens,
            self.level,
            self.framing,
            self.scout_chance,
            self.pool.load_s(self.tenant.adapter),
        )
        return Pacing(tariff.pace, self.arrival_s, len(self.prompt), admission, *own)

    def _gate(self, admission: Admission) -> Gate | None:
        if not ((tariff := self._tariff) and (pacing := self._pacing(admission))):
            return None
        levels: Levels = FIXED
        if self.levels:
            history = self.levels.history
            levels = history if self.pool.config.is_gated else history.going_on()
        return pacing.gate(tariff, self.sampling.max_tokens, levels)

    def _digests(self, tokens: Sequence[int]) -> tuple[str, ...]:
        if not self.pool.capabilities.caches:
            return ()
        return block_digests(self.scope, tokens, self._history_blocks, self._public_blocks)
