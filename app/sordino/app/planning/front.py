"""Takes a trace's requests through the request path's own admission, with no event loop.

Every decision is made by the pool's `Mode`, as in serving/. What is left out is reading a request,
and waiting: the simulation says what time it is.
"""

import sys
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from sordino.app.admission.engine_requests import engine_request
from sordino.app.admission.modes import FlexTurn, GatedMode, Mode, PoolModes
from sordino.app.admission.processed_request import ProcessedRequest
from sordino.app.config.reservations import with_front_clock
from sordino.app.config.schema import Config, Pool, Replicas, Template
from sordino.app.inputs.prefixes import cache_scope
from sordino.app.inputs.structured_output import StructuredOutput
from sordino.app.planning.ledger import SimulatedLedger
from sordino.app.planning.prompts import Prompts
from sordino.app.planning.runs import Arrival, SimulatedPool
from sordino.app.protocol.errors import ApiError
from sordino.app.protocol.request import Message, Request
from sordino.app.tenancy.policy import PoolPolicy, TenantPolicy, resolve_templates
from sordino.metering.bound.budget import Admission, Claim
from sordino.metering.bound.flex import FlexWindow
from sordino.metering.bound.gate import Gate
from sordino.metering.bound.levels import LevelHistory
from sordino.metering.bound.schedule import Framing, Tier
from sordino.replicas.backends.base import Capabilities
from sordino.replicas.protocol.pooling import Pooling
from sordino.replicas.protocol.request import BLOCK_TOKENS, EngineRequest
from sordino.replicas.protocol.sampling_params import SamplingParams
from sordino.replicas.reservations.terms import unreserved_part
from sordino.replicas.scheduler.simulation import TOKEN_ID

TRANSIT_IN_S = 0.015  # from a request's arrival, through admission, to its replica

_NAME = "simulated"  # of the model, the pool and the template


class Started(NamedTuple):
    """An admitted request, as its replica gets it, with its gate if the pool has a pace."""

    request: EngineRequest
    gate: Gate | None
    processed: ProcessedRequest
    claim: Claim
    admission: Admission


class SimulatedFront:
    """One pool's front. `secret` seeds the draws by which requests are shed.

    Without `caches` it keeps no prefix history, which saves time where no prompts share anything.
    """

    def __init__(self, pool: SimulatedPool, secret: bytes, *, caches: bool = False) -> None:
        self.policy, self.ledger = policy_of(pool, caches=caches), SimulatedLedger()
        self.history = LevelHistory(most_steps=sys.maxsize)  # gates are replayed after the run
        self._pool, self._secret = pool, secret
        self._modes = PoolModes(self.policy, self.history)
        pools, templates = {_NAME: self.policy.config}, {_NAME: Template()}
        config = Config(model=_NAME, tenants={}, pools=pools, templates=templates)
        self._template = resolve_templates(config)[_NAME]
        self._tenants = dict(pool.own_terms)
        self._prompts, self._started = Prompts(), 0

    def is_too_long(self, arrival: Arrival) -> bool:
        """Say whether a request exceeds the part of the cache that reservations leave to it."""
        if not (clock := self._pool.clock):
            return False
        tenant, blocks = (
            self._tenant(arrival.tenant),
            self._pool.settings.kv_cache_tokens // BLOCK_TOKENS,
        )
        most_tokens = unreserved_part(clock.reservations, blocks) * BLOCK_TOKENS
        if tenant.seat.reserved_share:
            most_tokens = self.policy.context_tokens_of(tenant)
        return arrival.prompt_tokens + arrival.output_tokens > most_tokens

    def paced_slots(self, name: str) -> int | None:
        """Return how many streams a reserved tenant's own pace allows it, if it has such a pace."""
        tenant = self._tenant(name)
        if tenant.seat.reserved_share and isinstance(self._modes.of(tenant), GatedMode):
            return tenant.account.slots
        return None

    def sheds(self, arrival: Arrival) -> bool:
        """Say whether the level at which a request came refuses it."""
        level = self.history.at(arrival.at_s)
        try:
            self._mode_of(arrival.tenant).check_not_shed(
                self._secret, arrival.tenant, arrival.tier, level, arrival.at_s
            )
        except ApiError:
            return True
        return False

    def admit(self, arrival: Arrival) -> Started | None:
        """Admit a request as it arrives. Return None if the ledger refuses it."""
        processed = self._process(arrival, arrival.at_s)
        return self._start(arrival, processed, self._claim(processed), flex=None)

    def try_flex(self, arrival: Arrival, window: FlexWindow, at_s: float) -> Started | None:
        """Try to admit a waiting flex request. Return None if it must go on waiting."""
        tenant = self._tenant(arrival.tenant)
        if not self._modes.of(tenant).has_room_for_flex(tenant, window, at_s):
            return None
        processed = self._process(arrival, at_s)
        flex = self._modes.of(processed.tenant).flex_turn(processed, self._claim(processed), window)
        return self._start(arrival, processed, flex.claim, flex)

    def settle_prefix(self, started: Started, ended_s: float) -> None:
        """Add a gated request that has ended to its tenant's prefix history."""
        if gate := started.gate:
            mode = self._modes.of(started.processed.tenant)
            history = mode.history(started.processed, [TOKEN_ID] * gate.released_tokens)
            self.ledger.settle_prefix(started.claim, history, gate.was_early, ended_s)

    def _mode_of(self, tenant: str) -> Mode:
        return self._modes.of(self._tenant(tenant))

    def _ignores_levels(self, tenant: TenantPolicy) -> bool:
        return tenant.seat.skips_pace or bool(tenant.seat.reserved_share)

    def _claim(self, processed: ProcessedRequest) -> Claim:
        return self._modes.of(processed.tenant).claim(processed, facts="{}", trace="")

    def _start(
        self, arrival: Arrival, processed: ProcessedRequest, claim: Claim, flex: FlexTurn | None
    ) -> Started | None:
        if (admission := self.ledger.admit(claim, processed.arrival_s)) is None:
            return None
        self._prompts.note_start(arrival, self._started)
        self._started += 1
        mode, replicas = self._modes.of(processed.tenant), self.policy.config.replicas
        pacing = mode.pacing(processed, admission, flex)
        request = engine_request(
            processed,
            pacing,
            load=replicas.min * replicas.target_streams,  # so each tenant uses every replica
            now_s=processed.arrival_s + TRANSIT_IN_S,
            trace="",
        )
        gate = mode.gate(processed, pacing) if pacing and isinstance(mode, GatedMode) else None
        return Started(request, gate, processed, claim, admission)

    def _process(self, arrival: Arrival, at_s: float) -> ProcessedRequest:
        """Make up a request of that size, whose prompt shares only its cached tokens."""
        tenant, request = (
            self._tenant(arrival.tenant),
            _request(arrival.output_tokens, arrival.tier),
        )
        if arrival.session or arrival.cached_tokens:
            # A chat is routed by its first question, and not by the system prompt before that.
            opening = f"session {arrival.session}" if arrival.session else str(self._started)
            messages = [Message(role="user", content=opening)]
            request = request.model_copy(update={"prompt": None, "messages": messages})
        return ProcessedRequest(
            tenant=tenant,
            pool=self.policy.for_tenant(tenant),
            request=request,
            request_id=str(self._started),
            arrival_s=at_s,
            level=None if self._ignores_levels(tenant) else self.history.at(at_s),
            prompt=self._prompts.tokens(arrival, self._started),
            input_tokens=(),
            pooling=Pooling(),
            sampling=SamplingParams(arrival.output_tokens),
            structure=StructuredOutput(),
            scope=cache_scope(self._secret, tenant, cache_salt=""),
            framing=Framing(self.policy.config.frame_tokens),
        )

    def _tenant(self, name: str) -> TenantPolicy:
        if name not in self._tenants:
            overrides = {"prompt_lanes": self._pool.lanes.get(name, 1)}
            if name in self._pool.flex_slots:
                overrides["concurrent"] = self._pool.flex_slots[name]
            tenant = self._template.tenant(name, overrides)
            blocks = self._pool.guaranteed_blocks.get(name, 0)
            seat = tenant.seat._replace(guaranteed_blocks=blocks, cache_share_blocks=blocks)
            self._tenants[name] = replace(tenant.at(seat), sensitive=name in self._pool.sensitive)
        return self._tenants[name]


def policy_of(pool: SimulatedPool, *, caches: bool = False) -> PoolPolicy:
    """Return the terms that an ingress would have for a simulated pool."""
    cache_tokens = pool.stated_cache_tokens or pool.settings.kv_cache_tokens
    settings = {
        "engine": Pool().engine.model_copy(update={"kv_cache_tokens": cache_tokens}),
        "pace": "none",
        "replicas": Replicas(min=pool.replicas),
        "max_wait_s": pool.max_wait_s,
        "flex_wait_s": pool.flex_wait_s,
        "frame_tokens": pool.frame_tokens,
    }
    if tariff := pool.tariff:
        settings |= {
            "pace": "auto",
            "adapt_bits": pool.adapt_bits,
            "late_bits": tariff.late_bits,
            "give_up_s": tariff.give_up_s,
            "front_ms": pool.front_ms,
        }
    config = Pool().model_copy(update=settings)
    if pool.clock:
        config = with_front_clock(config.model_copy(update={"front_ms": pool.front_ms}))
    return PoolPolicy(
        config=config,
        pace=tariff.pace if tariff else None,
        capabilities=Capabilities(invariant=True, prefix_cache="scoped" if caches else "off"),
        context_tokens=pool.context_tokens or pool.settings.kv_cache_tokens,
        clock=pool.clock,
        has_unpaced_tenants=any(each.seat.skips_pace for each in pool.own_terms.values()),
        paced_share=pool.paced_share if tariff else 1,
    )


@lru_cache(maxsize=4096)
def _request(max_tokens: int, tier: Tier) -> Request:
    return Request(prompt=_NAME, max_tokens=max_tokens, service_tier=tier)
