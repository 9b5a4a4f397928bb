"""One checked request, and what it asks of the ledger and of a replica."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from sordino.app.inputs.prefixes import block_digests, conversation, public_blocks
from sordino.app.inputs.structured_output import StructuredOutput
from sordino.app.protocol.request import Request
from sordino.app.release.release import Gated, Release, Ungated
from sordino.app.release.shadow import shadow_counts, tally_name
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
from sordino.metering.pace import Pace
from sordino.replicas.protocol.request import BLOCK_TOKENS, Deadlines, EngineRequest, Route
from sordino.replicas.protocol.sampling_params import SamplingParams

HISTORY_S = 600
_FRONTS_SHARE_OF_FIRST_MS = 0.25


def deadlines_at(pace: Pace, first_due_s: float, prompt_lanes: int) -> Deadlines:
    return Deadlines(
        first_due_s=first_due_s,
        token_s=pace.token_ms / 1000,
        first_s=pace.first_ms / 1000,
        prompt_token_s=pace.prompt_token_ms / 1000,
        prompt_lanes=prompt_lanes,
    )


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

    @cached_property
    def _public_blocks(self) -> int:
        """They cost no time and take no room in the history, so the ledger never sees them."""
        return public_blocks(self.pool.public_prefixes, self.prompt)

    @property
    def _own_tokens(self) -> int:
        return len(self.prompt) - self._public_blocks * BLOCK_TOKENS

    def claim(self) -> Claim:
        microbits, work = self.pool.query_microbits, None
        if tariff := self.pool.tariff:
            if self.pool.config.is_gated:
                microbits = tariff.hold_microbits(self.sampling.max_tokens)
            work = PromptWork(
                tokens=self._own_tokens,
                token_us=round(tariff.pace.prompt_token_ms * 1000),
                lanes=self.tenant.prompt_lanes,
                max_wait_s=self.pool.config.max_wait_s,
                block_tokens=BLOCK_TOKENS,
                block_digests=self._digests(self.prompt),
                enforced=self.pool.config.is_gated,
                # A calibrated pace lets one lane take half of a replica.
                lane_streams=self.pool.config.replicas.target_streams // 2,
            )
        hold = Amounts(1, len(self.prompt) + self.sampling.max_tokens, microbits)
        accounts = self.tenant.account, self.tenant.group
        priced = self.tenant.pays_for_group_looks(self.pool)
        return Claim(self.request_id, *accounts, hold, self.pool.lease_s, work, prices_group=priced)

    def admitted_at(self, now_s: float) -> "ProcessedRequest":
        """A slow front must not cost the tenant bits, so it moves the schedule instead."""
        if self.pool.pace is None:
            return self
        allowed_s = _FRONTS_SHARE_OF_FIRST_MS * self.pool.pace.first_ms / 1000
        return replace(self, arrival_s=max(self.arrival_s, now_s - allowed_s))

    def engine_request(self, admission: Admission, now_s: float, trace: str) -> EngineRequest:
        deadlines = None
        if pace := self.pool.pace:
            first_due_s = self._first_due_s(pace, admission)
            deadlines = deadlines_at(pace, first_due_s - now_s, self.tenant.party_lanes)
        return EngineRequest(
            request_id=self.request_id,
            prompt=self.prompt,
            sampling=self.sampling,
            tenant=self.tenant.name,
            scope=self.scope,
            party=self.tenant.party,
            guaranteed_blocks=self.tenant.cache_share_blocks,
            deadlines=deadlines,
            sensitive=self.tenant.sensitive,
            cache_group=self.tenant.cache_group,
            promise=self.pool.promise,
            trace=trace,
            route=Route(
                conversation(self.scope, self.request, self.prompt[-self._own_tokens :]),
                admission.load,
                self.pool.config.replicas.target_streams,
            ),
        )

    def release(self, admission: Admission, route: Route) -> Release:
        sizes, config = (len(self.prompt), self.sampling.max_tokens), self.pool.config
        gate = self._gate(admission)
        if gate is None or config.shadow:
            return Ungated(*sizes, self.pool.query_microbits, config.give_up_s)
        expected_cached = self._public_blocks * BLOCK_TOKENS + admission.expected_cached_tokens
        return Gated(
            *sizes, expected_cached, gate, config.dither_ms / 1000, route, config.is_bounded
        )

    def settlement(self, admission: Admission, release: Release, now_s: float) -> Settlement:
        usage = release.usage()
        history = tally = None
        # Only a released token shows that the prompt was computed.
        if self.pool.pace and release.outputs:
            digests = self._digests([*self.prompt, *(each.token.id for each in release.outputs)])
            history = History(digests, self.tenant.guaranteed_blocks, HISTORY_S)
        if isinstance(release, Ungated) and (gate := self._gate(admission)):
            clock_was_full = admission.delay_s > self.pool.config.max_wait_s
            waited_until_s = None if release.is_finished else now_s
            counts = shadow_counts(gate, release.ready_times_s, waited_until_s, clock_was_full)
            tally = Tally(tally_name(self.tenant.pool, self.pool), counts)
        used = Amounts(1, usage.total_tokens, usage.microbits)
        return Settlement(self.request_id, used, history, tally, causes=release.causes())

    def _gate(self, admission: Admission) -> Gate | None:
        if (tariff := self.pool.tariff) is None:
            return None
        first_due_s = self._first_due_s(tariff.pace, admission)
        return Gate(tariff, first_due_s, self.sampling.max_tokens)

    def _first_due_s(self, pace: Pace, admission: Admission) -> float:
        return pace.first_due_s(self.arrival_s, self._own_tokens, admission)

    def _digests(self, tokens: Sequence[int]) -> tuple[str, ...]:
        if self.pool.capabilities.prefix_cache == "off":
            return ()
        return block_digests(self.scope, tokens, self.tenant.guaranteed_blocks, self._public_blocks)
