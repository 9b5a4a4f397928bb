"""One request that has passed its checks."""

from dataclasses import dataclass, replace
from functools import cached_property

from sordino.app.inputs.prefixes import public_blocks
from sordino.app.inputs.structured_output import StructuredOutput
from sordino.app.protocol.request import Request
from sordino.app.tenancy.policy import PoolPolicy, TenantPolicy
from sordino.metering.bound.hold import Reserve
from sordino.metering.bound.schedule import Framing
from sordino.replicas.protocol.pooling import Pooling
from sordino.replicas.protocol.request import BLOCK_TOKENS
from sordino.replicas.protocol.sampling_params import SamplingParams


@dataclass(frozen=True, kw_only=True, repr=False)
class ProcessedRequest:
    """A tenant's own request, with its terms and its pool's. Nothing here is another tenant's."""

    tenant: TenantPolicy
    pool: PoolPolicy
    request: Request
    request_id: str
    arrival_s: float
    level: int | None  # of its arrival, if the pool has levels
    prompt: tuple[int, ...]
    input_tokens: tuple[int, ...]  # of each input to embed
    pooling: Pooling
    sampling: SamplingParams
    structure: StructuredOutput
    scope: bytes
    framing: Framing

    @cached_property
    def reserve(self) -> Reserve:
        return reserve_of(self.request, self.tenant, len(self.prompt), self.sampling.max_tokens)

    @property
    def engine_sampling(self) -> SamplingParams:
        """What a replica is asked for. It runs ahead of the gate, so a full bucket is its limit.

        A hold never exceeds its bucket, so no more of an answer could be released.
        """
        affordable = _bucket_tokens(self.tenant) - len(self.prompt)
        if self.request.max_tokens is not None or self.sampling.max_tokens <= affordable:
            return self.sampling
        return replace(self.sampling, max_tokens=max(1, affordable, self.sampling.min_tokens))

    @cached_property
    def public_blocks(self) -> int:
        """How many of its blocks are in a public prefix. They cost no time, and no history."""
        if self.tenant.adapter or self.sampling.scores_prompt:
            return 0
        return public_blocks(self.pool.public_prefixes, self.prompt)

    @property
    def public_tokens(self) -> int:
        return self.public_blocks * BLOCK_TOKENS


def reserve_of(
    request: Request, tenant: TenantPolicy, prompt_tokens: int, max_tokens: int
) -> Reserve:
    """Decide how one choice's answer is held. `max_tokens` is as long as it may become."""
    if request.max_tokens is not None:
        return Reserve.whole(max_tokens)
    return Reserve.growing(max_tokens, _bucket_tokens(tenant) // request.choices - prompt_tokens)


def _bucket_tokens(tenant: TenantPolicy) -> int:
    """Return the size of the tenant's bucket of tokens, or of its group's if that is smaller."""
    return min(each.limits.tokens for each in (tenant.account, tenant.group) if each)
