"""What a replica is told of an admitted request."""

import math

from sordino.app.admission.processed_request import ProcessedRequest
from sordino.app.inputs.prefixes import adapter_id, conversation
from sordino.metering.bound.pacing import Pacing
from sordino.metering.bound.schedule import PROMPT_HEADROOM
from sordino.replicas.protocol.adapters import AdapterRef
from sordino.replicas.protocol.deadlines import Deadlines, EarlyDue
from sordino.replicas.protocol.request import EngineRequest, Route, Spill

# As parts of the time allowed for a first token: how busy a replica may be before a request would
# rather go elsewhere, and what a new stream adds to its replica's load.
_PATIENCE_PART, _NEW_STREAM_PART = 0.4, 0.05


def engine_request(
    processed: ProcessedRequest, pacing: Pacing | None, *, load: int, now_s: float, trace: str
) -> EngineRequest:
    """Build a replica's request. `load` is its tenant's recent peak, in streams."""
    tenant, pool, adapter = processed.tenant, processed.pool, processed.tenant.adapter
    is_reserved = bool(tenant.seat.reserved_share)
    may_spill = pool.spills and not is_reserved  # its work must not count in any replica's load
    adapter_ref = None
    if adapter:
        load_s = pool.load_s(adapter)
        adapter_ref = AdapterRef(adapter_id(tenant), adapter.path, adapter.digest, load_s)
    own_prompt = processed.prompt[processed.public_tokens :]
    return EngineRequest(
        request_id=processed.request_id,
        prompt=processed.prompt,
        sampling=processed.engine_sampling,
        tenant=tenant.name,
        scope=processed.scope,
        party=tenant.party,
        guaranteed_blocks=tenant.seat.cache_share_blocks,
        deadlines=deadlines_of(pacing, now_s, tenant.party_lanes) if pacing else None,
        sensitive=tenant.sensitive,
        cache_group=tenant.cache_group,
        promise=pool.promise,
        wants_load=pool.config.adapts or pool.spills,
        is_gated=pool.config.is_gated,
        paced_share=pool.share_terms,
        tier=processed.request.tier,
        weight=tenant.weight,
        is_reserved=is_reserved,
        trace=trace,
        input_tokens=processed.input_tokens,
        pooling=processed.pooling,
        adapter=adapter_ref,
        framing=processed.framing,
        route=Route(
            conversation=conversation(processed.scope, processed.request, own_prompt),
            load=load,
            target_streams=pool.config.replicas.target_streams,
            spill=spill_of(pacing) if pacing and may_spill else None,
            arrival_s=processed.arrival_s,
            first_due_s=pacing.first_due_s if pacing else 0,
        ),
    )


def deadlines_of(pacing: Pacing, now_s: float, lanes: int) -> Deadlines:
    """Say when the gate will look, counted from `now_s`. `lanes` are those of the party."""
    cached_tokens, early = pacing.public_tokens + _likely_cached_tokens(pacing), None
    if pacing.admission.unguaranteed_cached_tokens:
        early = EarlyDue(pacing.sooner_if_cached_s, cached_tokens, pacing.framing.tokens)
    return Deadlines(
        first_due_s=pacing.first_due_s - now_s,
        schedule=pacing.schedule,
        prompt_lanes=lanes,
        level=pacing.level,
        work_s=pacing.backed_work_s,
        early=early,
        cached_tokens=cached_tokens,
    )


def spill_of(pacing: Pacing) -> Spill | None:
    """Say what routing should weigh before it sends a request away from its own replica."""
    if pacing.schedule.leeway_s:  # it outlasts whatever a replica is busy with now
        return None
    cold_s, warm_s = pacing.work_s(0), pacing.work_s(_likely_cached_tokens(pacing))
    patience_s = _PATIENCE_PART * pacing.schedule.first_s()
    # Its due time counts on what is guaranteed, so elsewhere it would slip however idle.
    guaranteed_s = cold_s - pacing.backed_work_s
    may_move = guaranteed_s / PROMPT_HEADROOM <= patience_s
    return Spill(
        work_s=warm_s / PROMPT_HEADROOM + _NEW_STREAM_PART * pacing.first_s,
        saved_s=(cold_s - warm_s) / PROMPT_HEADROOM,
        patience_s=patience_s if may_move else math.inf,
    )


def _likely_cached_tokens(pacing: Pacing) -> int:
    return pacing.admission.unguaranteed_cached_tokens or pacing.admission.expected_cached_tokens
