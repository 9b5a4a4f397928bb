"""The one request path. Both transports call it, so that no route can miss a control."""

import asyncio
import contextlib
from collections.abc import Coroutine, Mapping
from contextvars import Context
from dataclasses import dataclass, field
from typing import Any, Protocol

from sordino.app.errors import ApiError, Kind, exhausted, ledger_unavailable
from sordino.app.frames import Writer
from sordino.app.order import Order, checked_sampling
from sordino.app.padding import Padding
from sordino.app.policy import PoolPolicy, TenantPolicy
from sordino.app.prefixes import cache_scope
from sordino.app.release import Tokens
from sordino.app.request import Request
from sordino.metering.budget import (
    Admission,
    Amounts,
    Claim,
    LedgerUnavailableError,
    Meter,
    Refusal,
    Settlement,
)
from sordino.metering.hold import Hold
from sordino.metering.keys import KeyRing
from sordino.replicas.job import Job

_SETTLE_WAIT_S = 2
_SETTLE_PAUSES_S = (0.25, 1, 2, 4, 8, 12, 0)


class Encoder(Protocol):
    async def encode(self, request: Request, party: str, context_tokens: int) -> list[int]: ...


class Engines(Protocol):
    def generate(self, job: Job) -> Tokens: ...


@dataclass(frozen=True)
class Plan:
    """All that an ingress is told."""

    model: str
    tenants: Mapping[str, TenantPolicy]
    pools: Mapping[str, PoolPolicy]
    # New at each start, so that no prefix history outlives the caches that it describes.
    scope_secret: bytes = field(repr=False)
    longest_token_bytes: int


class RequestPath:
    def __init__(
        self, plan: Plan, encoder: Encoder, meter: Meter, engines: Mapping[str, Engines]
    ) -> None:
        self.plan = plan
        self._encoder = encoder
        self._meter = meter
        self._engines = engines
        self._keys = KeyRing({tenant.key_sha256: name for name, tenant in plan.tenants.items()})
        self._tasks: set[asyncio.Task[None]] = set()

    def authenticate(self, headers: Mapping[str, str]) -> TenantPolicy:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not key.strip():
            message = "No API key was sent. Send `authorization: Bearer KEY`."
            raise ApiError(Kind.UNAUTHENTICATED, "missing_api_key", message)
        name = self._keys.tenant_of(key.strip())
        if name is None:
            raise ApiError(Kind.UNAUTHENTICATED, "invalid_api_key", "The API key is not valid.")
        if "sordino-tenant" in headers:
            message = "A tenant's key names its tenant, and may not be sent with `sordino-tenant`."
            raise ApiError(Kind.FORBIDDEN, "tenant_header_refused", message)
        return self.plan.tenants[name]

    async def generate(self, tenant: TenantPolicy, request: Request, writer: Writer) -> None:
        """Cancelling this cancels the work, charges what was used and frees the rest."""
        now = asyncio.get_running_loop().time
        order = await self._check(tenant, request, arrival_s=now())
        claim = order.claim()
        hold = Hold(self._meter, claim, asked_at_s=now())
        admission = await self._admit(claim)
        order = order.admitted_at(now())
        release = order.release(admission)
        tokens = self._engines[tenant.pool].generate(order.job(admission, now()))
        beside = [self._spawn(release.run(tokens, hold)), self._spawn(hold.keep())]
        try:
            await writer.begin()
            await release.outbox.deliver(writer)
        except ApiError as error:
            error.usage = release.usage()
            raise
        finally:
            for task in beside:
                task.cancel()
            # Waiting lets the caller's next request find its slot free and its history written.
            settling = self._spawn(self._settle(order.settlement(admission, release, now())))
            await asyncio.wait([settling], timeout=_SETTLE_WAIT_S)

    async def remaining(self, tenant: TenantPolicy) -> Amounts:
        try:
            return await self._meter.remaining(tenant.account)
        except LedgerUnavailableError:
            raise ledger_unavailable() from None

    def padding(self, tenant: TenantPolicy, request: Request) -> Padding | None:
        return Padding.of(request, self.plan.longest_token_bytes) if tenant.sensitive else None

    def check_model(self, model: str | None) -> None:
        if model and model != self.plan.model:
            message = f"model: this server has only {self.plan.model}"
            raise ApiError(Kind.NOT_FOUND, "model_not_found", message, field="model")

    async def finish_settling(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SETTLE_WAIT_S):
                while self._tasks:  # a request that is being cancelled has yet to start its Settle
                    await asyncio.wait(self._tasks)

    async def _check(self, tenant: TenantPolicy, request: Request, arrival_s: float) -> Order:
        self.check_model(request.model)
        pool = self.plan.pools[tenant.pool]
        context_tokens = min(pool.context_tokens, tenant.cache_room_tokens)
        prompt = await self._encoder.encode(request, tenant.party, context_tokens)
        sampling = checked_sampling(request, len(prompt), context_tokens, pool)
        scope = cache_scope(self.plan.scope_secret, tenant, request.cache_salt)
        return Order(tenant, pool, arrival_s, tuple(prompt), sampling, scope)

    async def _admit(self, claim: Claim) -> Admission:
        try:
            answer = await self._meter.admit(claim)
        except (LedgerUnavailableError, asyncio.CancelledError) as interruption:
            # The hold may exist, or be about to. Nothing was served, so all of it goes back.
            self._spawn(self._settle(Settlement(claim.request_id, Amounts())))
            if isinstance(interruption, LedgerUnavailableError):
                raise ledger_unavailable() from None
            raise
        if isinstance(answer, Refusal):
            raise exhausted(answer)
        return answer

    async def _settle(self, settlement: Settlement) -> None:
        """Tries for about as long as a lease lasts. After that, the hold is charged in full."""
        for pause_s in _SETTLE_PAUSES_S:
            try:
                await self._meter.settle(settlement)
                return
            except LedgerUnavailableError:
                await asyncio.sleep(pause_s)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        # Serve mixes up concurrent calls that share a request context.
        task = asyncio.create_task(work, context=Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
