"""The mode of a request with no pace. Its methods are all that the request path asks of a mode."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from sordino.app.admission.processed_request import ProcessedRequest
from sordino.app.release.release import AnswerTerms, Release
from sordino.app.release.ungated import Ungated
from sordino.app.tenancy.policy import PoolPolicy, TenantPolicy
from sordino.metering.bound.budget import Admission, Amounts, Claim, History, PromptWork
from sordino.metering.bound.call import Call
from sordino.metering.bound.flex import FlexWindow
from sordino.metering.bound.hold import Hold
from sordino.metering.bound.pacing import Pacing
from sordino.metering.bound.schedule import Tier
from sordino.metering.usage import UsageKey
from sordino.replicas.protocol.request import Route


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

    def release(self, admitted: Admitted, call: Call, route: Route) -> Release:
        """Make what turns the replica's tokens into the client's frames."""
        return Ungated(answer_terms(admitted.processed), admitted.hold, self.pool)

    def history(self, processed: ProcessedRequest, released: Sequence[int]) -> History | None:
        """Return the prefix that the tenant may expect to find cached from now on."""
        return None

    def _hold_microbits(self, processed: ProcessedRequest) -> int:
        return self.pool.query_microbits

    def _prompt_work(self, processed: ProcessedRequest) -> PromptWork | None:
        return None


def answer_terms(processed: ProcessedRequest) -> AnswerTerms:
    return AnswerTerms(
        request_id=processed.request_id,
        prompt_tokens=len(processed.prompt),
        max_tokens=processed.sampling.max_tokens,
        framing=processed.framing,
        tier=processed.request.tier,
        is_silent=processed.request.max_tokens == 0,
    )
