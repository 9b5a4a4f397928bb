"""Turns a request into token ids and a claim on the ledger, or refuses it."""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import chain
from typing import Any, Protocol

from sordino.app.admission.checks import (
    check_capabilities,
    check_choices,
    check_options,
    check_tier,
    checked_sampling,
)
from sordino.app.admission.pool_levels import PoolLevels
from sordino.app.admission.processed_request import ProcessedRequest, reserve_of
from sordino.app.admission.tiers import tariff_of
from sordino.app.inputs.embedding_inputs import EncodedInputs
from sordino.app.inputs.prefixes import cache_scope
from sordino.app.inputs.structured_output import StructuredOutput
from sordino.app.protocol import limits
from sordino.app.protocol.request import EmbedRequest, Request
from sordino.app.serving.context import RequestContext
from sordino.app.serving.offload import Offload
from sordino.app.serving.terms import Terms, terms_of
from sordino.app.tenancy.exposure import ceiling_bits
from sordino.app.tenancy.policy import PoolPolicy, TenantPolicy
from sordino.app.tenancy.registry import Registry
from sordino.metering.budget import Claim
from sordino.replicas.model.text import Vocabulary
from sordino.replicas.protocol.framing import Framing
from sordino.replicas.protocol.pooling import Pooling

_TENANTS_REMEMBERED = 1024

_TermsOf = Callable[[TenantPolicy, float | None], Terms]


class Encoder(Protocol):
    longest_token_bytes: int
    vocabulary: Vocabulary

    async def encode(self, request: Request, party: str, context_tokens: int) -> list[int]: ...

    async def encode_inputs(
        self, request: EmbedRequest, party: str, most_tokens: int
    ) -> EncodedInputs: ...

    async def structure(
        self, request: Request, prompt: Sequence[int], party: str, takes_grammars: bool
    ) -> StructuredOutput: ...

    def with_template(self, renderer: Any, end_ids: Collection[int]) -> "Encoder": ...


class Processor:
    def __init__(self, registry: Registry, scope_secret: bytes, offload: Offload) -> None:
        self.levels: defaultdict[str, PoolLevels] = defaultdict(PoolLevels)  # by pool
        self._registry, self._scope_secret, self._offload = registry, scope_secret, offload
        self._terms: dict[str, tuple[PoolPolicy, _TermsOf]] = {}

    async def process(
        self,
        ctx: RequestContext,
        request: Request,
        pool: PoolPolicy,
        encoder: Encoder,
        is_unary: bool,
    ) -> tuple[ProcessedRequest, Claim]:
        def claim() -> Claim:
            ctx.checked(processed, terms(tenant, ceiling))
            return processed.claim(json.dumps(ctx.facts), ctx.traceparent)

        tenant, terms = ctx.tenant, self._terms_in(ctx.tenant.pool, pool)
        ceiling = ceiling_bits(self._registry, tenant.pool)
        ctx.facts["tier"] = tier = request.tier
        check_tier(request, tenant)
        await self._offload.request(ctx, request.check)
        levels, level = self.levels[tenant.pool] if pool.config.adapts else None, None
        if levels:
            level = await levels.at(ctx.came_s)
            if pool.config.is_gated and pool.tariff and not ctx.asked:  # not after it has waited
                chance = tariff_of(tier, pool.tariff, True).pace.ladder[level].refusal
                levels.check_not_shed(self._scope_secret, tenant.name, tier, chance, ctx.came_s)
        context_tokens, structure = pool.context_tokens_of(tenant), StructuredOutput()
        thread, pooling = self.thread_of(ctx), Pooling()
        if isinstance(request, EmbedRequest):
            inputs, pooling = await encoder.encode_inputs(request, thread, context_tokens)
            prompt, lengths = tuple(chain.from_iterable(inputs)), tuple(map(len, inputs))
        else:
            prompt, lengths = tuple(await encoder.encode(request, thread, context_tokens)), ()
        check_capabilities(request, pool.capabilities)
        if request.is_structured or request.messages:
            structure = await encoder.structure(request, prompt, thread, pool.capabilities.grammars)
            prompt += structure.prefill
        sampling = checked_sampling(
            request, len(prompt), context_tokens, structure, pool.sampling_defaults
        )
        check_options(sampling, pool.capabilities)
        if tenant.adapter and tenant.adapter.chat:
            sampling = replace(sampling, end_ids=tenant.adapter.chat.end_ids)
        # With the pool's id, so that no prefix history outlives the caches that it describes.
        scope = cache_scope(self._scope_secret + pool.id.encode(), tenant, request.cache_salt)
        framing = Framing(pool.config.frame_tokens, is_unary)
        processed = ProcessedRequest(
            tenant=tenant,
            pool=pool,
            arrival_s=ctx.timer.from_s,
            prompt=prompt,
            sampling=sampling,
            scope=scope,
            request=request,
            request_id=ctx.request_id,
            structure=structure,
            framing=framing,
            levels=levels,
            level=level,
            input_tokens=lengths,
            pooling=pooling,
        )
        made = await self._offload.request(ctx, claim)
        if "choice_of" not in ctx.facts:  # the first checks all, so that none is charged in vain
            other_tokens = []
            for index in range(request.n, request.choices, request.n):
                size = len(
                    await encoder.encode(other := request.for_choice(index), thread, context_tokens)
                )
                answer = checked_sampling(
                    other, size, context_tokens, structure, pool.sampling_defaults
                )
                reserve = reserve_of(other, tenant, size, answer.max_tokens)
                other_tokens.append(size + reserve.first_tokens)
            check_choices(request, made, other_tokens)
        return processed, made

    def thread_of(self, ctx: RequestContext) -> str:
        """A small request is allowed no time for its party's large ones, so it has another."""
        return "small:" * (ctx.permit.size_bytes <= limits.SMALL_BYTES) + ctx.tenant.party

    def _terms_in(self, name: str, pool: PoolPolicy) -> _TermsOf:
        if name not in self._terms or self._terms[name][0] is not pool:
            self._terms[name] = pool, lru_cache(_TENANTS_REMEMBERED)(partial(terms_of, pool))
        return self._terms[name][1]
