"""Turns a request into token ids and a claim on the ledger, or refuses it."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from itertools import chain
from typing import NamedTuple

from sordino.app.admission.checks import (
    check_capabilities,
    check_choices,
    check_options,
    check_tier,
    checked_sampling,
)
from sordino.app.admission.modes import Mode
from sordino.app.admission.processed_request import ProcessedRequest, reserve_of
from sordino.app.inputs.prefixes import cache_scope
from sordino.app.inputs.structured_output import StructuredOutput
from sordino.app.protocol import limits
from sordino.app.protocol.errors import pool_changed, pool_replaced
from sordino.app.protocol.request import EmbedRequest, Request
from sordino.app.serving.context import RequestContext
from sordino.app.serving.encoders import AdapterEncoders
from sordino.app.serving.intake import Intake
from sordino.app.serving.offload import Offload
from sordino.app.serving.pools import Encoder, ServedPools
from sordino.app.serving.terms import Terms, terms_of
from sordino.app.tenancy.access import Access, SuspendedError
from sordino.app.tenancy.exposure import ceiling_bits
from sordino.app.tenancy.policy import PoolAccess, PoolPolicy, TenantPolicy
from sordino.app.tenancy.visibility import Visibility, visibility_now
from sordino.metering.bound.budget import Claim
from sordino.metering.bound.schedule import Framing
from sordino.replicas.protocol.pooling import Pooling

_TENANTS_REMEMBERED = 1024

_TermsOf = Callable[[TenantPolicy, float | None, Visibility], Terms]


class Claimed(NamedTuple):
    """A request that is ready for the ledger."""

    processed: ProcessedRequest
    mode: Mode  # of its pool
    claim: Claim


class Processor:
    def __init__(
        self,
        *,
        access: Access,
        intake: Intake,
        pools: ServedPools,
        offload: Offload,
        adapter_encoders: AdapterEncoders,
        scope_secret: bytes,
    ) -> None:
        self._access, self._intake, self._pools, self._offload = access, intake, pools, offload
        self._adapter_encoders, self._scope_secret = adapter_encoders, scope_secret
        self._terms: dict[tuple[str, bool], tuple[PoolPolicy, _TermsOf]] = {}

    async def process(
        self, ctx: RequestContext, request: Request, is_unary: bool, earlier: Claimed | None = None
    ) -> Claimed:
        """Check and encode a request. What was made `earlier` stands if no terms have changed."""
        if earlier and not self._access.is_current(ctx.tenant):  # a service key would make it anew
            raise SuspendedError(ctx.tenant.name, ctx.tenant.generation)
        # Again, since a client can hold its body back, or wait, until after its key is revoked.
        tenant = (await self._intake.tenant(ctx.headers)).asking_for(request.model, request.task)
        ctx.belongs_to(tenant)
        mode = self._pools.mode_of(tenant)
        if mode.pool.deployment in self._pools.gone:
            raise pool_replaced()
        if earlier and earlier.processed.tenant == tenant and earlier.processed.pool is mode.pool:
            return earlier
        if self._pools.transport_terms(tenant, request) != ctx.transport_terms:
            raise pool_changed("The pool's pacing or padding changed while this request waited")
        return await self._claim(ctx, request, mode, is_unary)

    async def tokenize(self, ctx: RequestContext, request: Request) -> tuple[list[int], int]:
        """Return a request's prompt, and the longest that it could have. No ledger is asked."""
        ctx.call.give_up_turn()
        context_tokens = self._pools.policies[ctx.tenant.pool].context_tokens_of(ctx.tenant)
        await self._offload.request(ctx, request.check)
        encoder = await self._encoder(ctx, request)
        tokens = await encoder.encode(request, _thread_of(ctx), context_tokens)
        ctx.outcome = {"event": "tokenized", "reason": None}
        return tokens, context_tokens

    async def _claim(
        self, ctx: RequestContext, request: Request, mode: Mode, is_unary: bool
    ) -> Claimed:
        def make_claim() -> Claim:
            ctx.checked(processed, terms(tenant, ceiling, visibility), mode.published(level))
            return mode.claim(processed, json.dumps(ctx.facts), ctx.traceparent)

        encoder = await self._encoder(ctx, request)
        tenant, terms = ctx.tenant, self._terms_in(ctx.tenant.seat, mode.pool)
        ceiling = ceiling_bits(self._access.registry, tenant.pool)
        visibility = visibility_now(self._access.registry, self._pools.policies, tenant, ceiling)
        ctx.facts["tier"] = request.tier
        check_tier(request, tenant)
        await self._offload.request(ctx, request.check)
        came_s = ctx.call.came_s
        level = await mode.level_at(came_s)
        if not ctx.asked:  # a request is never shed once it has waited
            mode.check_not_shed(self._scope_secret, tenant.name, request.tier, level, came_s)
        framing = Framing(mode.pool.config.frame_tokens, is_unary)
        processed = await self._encode(ctx, request, mode.pool, encoder, level, framing)
        claim = await self._offload.request(ctx, make_claim)
        if "choice_of" not in ctx.facts:  # the first checks all, so that none is charged in vain
            check_choices(request, claim, await _others_tokens(ctx, processed, encoder))
        return Claimed(processed, mode, claim)

    async def _encode(
        self,
        ctx: RequestContext,
        request: Request,
        pool: PoolPolicy,
        encoder: Encoder,
        level: int | None,
        framing: Framing,
    ) -> ProcessedRequest:
        tenant, thread = ctx.tenant, _thread_of(ctx)
        context_tokens = pool.context_tokens_of(tenant)
        structure, pooling = StructuredOutput(), Pooling()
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
        return ProcessedRequest(
            tenant=tenant,
            pool=pool,
            request=request,
            request_id=ctx.request_id,
            arrival_s=ctx.call.from_s,
            level=level,
            prompt=prompt,
            input_tokens=lengths,
            pooling=pooling,
            sampling=sampling,
            structure=structure,
            # With the pool's id, so that no prefix history outlives the caches that it describes.
            scope=cache_scope(self._scope_secret + pool.id.encode(), tenant, request.cache_salt),
            framing=framing,
        )

    async def _encoder(self, ctx: RequestContext, request: Request) -> Encoder:
        base = self._pools.encoder_of(ctx.tenant)
        return await self._adapter_encoders.choose(base, ctx.tenant, request)

    def _terms_in(self, seat: PoolAccess, pool: PoolPolicy) -> _TermsOf:
        key = seat.pool, seat.skips_pace
        if key not in self._terms or self._terms[key][0] is not pool:
            self._terms[key] = pool, lru_cache(_TENANTS_REMEMBERED)(partial(terms_of, pool))
        return self._terms[key][1]


async def _others_tokens(
    ctx: RequestContext, first: ProcessedRequest, encoder: Encoder
) -> list[int]:
    """Check a request's further prompts, and return the tokens that each would hold."""
    request, pool, held = first.request, first.pool, []
    context_tokens = pool.context_tokens_of(first.tenant)
    for index in range(request.n, request.choices, request.n):
        other = request.for_choice(index)
        size = len(await encoder.encode(other, _thread_of(ctx), context_tokens))
        answer = checked_sampling(
            other, size, context_tokens, first.structure, pool.sampling_defaults
        )
        held.append(size + reserve_of(other, first.tenant, size, answer.max_tokens).first_tokens)
    return held


def _thread_of(ctx: RequestContext) -> str:
    """Name the thread that tokenises a request. A small one never waits for a large one."""
    is_small = ctx.call.size_bytes <= limits.SMALL_BYTES
    return f"small:{ctx.tenant.party}" if is_small else ctx.tenant.party
