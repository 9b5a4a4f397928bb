"""The one request path. Both transports call it, so that no route can miss a control."""

import asyncio
import contextlib
import hmac
from collections.abc import AsyncIterator, Callable, Hashable, Iterable, Mapping
from functools import partial
from typing import Protocol, TypeVar

from sordino.app.admission.ledger_calls import LedgerCalls, Turn
from sordino.app.admission.processed_request import ProcessedRequest, usage_key
from sordino.app.admission.rate_limiter import Permit, RateLimiter
from sordino.app.protocol import limits
from sordino.app.protocol.errors import ApiError, ClientGoneError, Kind, reason_of
from sordino.app.protocol.frames import Writer
from sordino.app.protocol.request import Request
from sordino.app.release.carry_over import CarryOver
from sordino.app.release.front_clock import AnswerTimer, FrontClock
from sordino.app.release.padding import Padding
from sordino.app.release.release import Release
from sordino.app.release.timer import SleepUntil
from sordino.app.serving.admitting import Admitter, Processed, opening
from sordino.app.serving.answers import AnswerWriter
from sordino.app.serving.billing import Bill
from sordino.app.serving.context import RequestContext
from sordino.app.serving.encoders import AdapterEncoders
from sordino.app.serving.offload import Offload
from sordino.app.serving.processing import Encoder, Processor
from sordino.app.serving.settling import Settling
from sordino.app.serving.tasks import spawn
from sordino.app.telemetry.recorder import Recorder
from sordino.app.tenancy.access import Access, SuspendedError, credentials_of
from sordino.app.tenancy.policy import PoolPolicy, TenantPolicy
from sordino.metering.budget import Meter
from sordino.metering.usage import UsageKey
from sordino.replicas.protocol.outputs import Outputs
from sordino.replicas.protocol.request import EngineRequest

_T = TypeVar("_T")

_REPLY_BYTE_S = 1e-6  # the time allowed for a reply that is not small
_REPLACING = "The operator is replacing this model"


class Replicas(Protocol):
    def generate(self, request: EngineRequest) -> Outputs: ...


class RequestPath:
    def __init__(
        self,
        access: Access,
        meter: Meter,
        recorder: Recorder,
        scope_secret: bytes,
        sleep_until: SleepUntil,
    ) -> None:
        self.access, self.rate_limiter, self.offload = access, RateLimiter(), Offload()
        self.ledger, self.settling = LedgerCalls(meter), Settling(recorder, self.offload)
        self._processor = Processor(access.registry, scope_secret, self.offload)
        self.levels, self._admitter = self._processor.levels, Admitter(self.settling)
        self._recorder, self._sleep_until = recorder, sleep_until
        # For text that a tenant is handed to send back later, since none is stored.
        self.sealing_secret = hmac.digest(scope_secret, b"sealing", "sha256")
        # By deployment. A new config adds to these, and replaces `pools`.
        self.encoders: dict[str, Encoder] = {}
        self._adapter_encoders = AdapterEncoders()
        self.replicas: dict[str, Replicas] = {}
        self.gone: set[str] = set()  # deployments that a config not yet in force has removed
        self._running: dict[Release, ProcessedRequest] = {}
        self._served = 0
        self.pools = {}

    @property
    def pools(self) -> Mapping[str, PoolPolicy]:
        return self._pools

    @pools.setter
    def pools(self, pools: Mapping[str, PoolPolicy]) -> None:
        def clock(name: str, front_s: float, dither_ms: float) -> FrontClock:
            late = partial(self._recorder.metrics.count_late, name)
            return FrontClock(name, front_s, dither_ms / 1000, self._sleep_until, late)

        terms = {name: (each.config.front_s, each.config.dither_ms) for name, each in pools.items()}
        self._pools, self.clocks = pools, {name: clock(name, *terms[name]) for name in pools}
        self._strangers_clock = clock("", *max(terms.values(), default=(0, 0)))

    def timer(self) -> AnswerTimer:
        """A transport starts one as each call comes, and waits on it before any answer."""
        return AnswerTimer(self._strangers_clock)

    def clock_of(self, tenant: TenantPolicy) -> FrontClock:
        """For an answer that is about none of its pools, or before its `model` is known."""
        clocks = (self.clocks[seat.pool] for seat in tenant.seats)
        return max(clocks, key=lambda clock: (clock.front_s, clock.dither_s))

    @contextlib.asynccontextmanager
    async def open(
        self,
        headers: Mapping[str, str],
        timer: AnswerTimer,
        id_prefix: str = "",
        beside: RequestContext | None = None,
    ) -> AsyncIterator[RequestContext]:
        """Surrounds a transport's whole handling of a generation, so that each is recorded."""
        caller = await self.access.identify(headers)
        self._served += 1  # a refused one is tokenised too
        ctx = RequestContext(caller, headers, timer, self._recorder, id_prefix)
        if beside:
            ctx.facts["choice_of"] = beside.request_id
        try:
            ctx.belongs_to(await self.access.tenant(caller, headers, self._front_s))
            timer.clock = self.clock_of(ctx.tenant)
            companion = beside.permit.companion() if beside else None
            async with self.permit(ctx.tenant.name, timer, companion) as ctx.permit:
                try:
                    yield ctx
                finally:
                    if hasattr(ctx, "turn"):
                        ctx.turn.leave()
        except Exception as error:
            if ctx.usage is None:
                ctx.refused(error)
            raise
        finally:
            if ctx.usage is None:  # else it is recorded with its charge
                ctx.facts["ended_s"] = self._ended_s(ctx)
                self.settling.record(ctx)
            if beside:
                beside.is_refused |= ctx.is_refused
            elif ctx.is_refused and hasattr(ctx, "tenant"):
                self._count_refusal(ctx)

    @contextlib.asynccontextmanager
    async def permit(
        self, caller: Hashable, timer: AnswerTimer, given: Permit | None = None
    ) -> AsyncIterator[Permit]:
        """It lasts until the answer is due, so that no debt shows when the answer was ready."""
        timer.pause()
        with given or await self.rate_limiter.acquire(caller) as permit:
            try:
                yield permit
            except Exception:
                await timer.wait()
                raise
            await timer.wait()

    async def before_refusing(
        self, error: ApiError, headers: Iterable[tuple[str, str]], timer: AnswerTimer
    ) -> None:
        self.count_error(error.reason, timer)
        await timer.wait()
        await self.rate_limiter.hold_back(error, credentials_of(headers))

    def count_error(self, reason: str, timer: AnswerTimer | None = None) -> None:
        """Count an error that a transport gives its caller, under the pool whose time it keeps."""
        self._recorder.metrics.count_error(timer.clock.pool if timer else "", reason)

    async def read(self, ctx: RequestContext, parse: Callable[[int], _T]) -> _T:
        """Once the body has come. `parse` is given the most values that the request may hold."""
        self.arrive(ctx)
        work = partial(parse, limits.VALUES + self._most_tokens(ctx.tenant))
        if ctx.permit.size_bytes <= limits.SMALL_BYTES:
            return work()
        return await opening(ctx, self.offload.request(ctx, work))

    def arrive(self, ctx: RequestContext) -> None:
        """Behind a gate, a request's arrival is when its body counts as read."""
        ctx.timer.resume()
        ctx.came_s = ctx.timer.from_s
        if any(seat.is_gated for seat in ctx.tenant.seats):
            ctx.timer.from_s = ctx.permit.read_by(ctx.came_s, self._most_tokens(ctx.tenant))
        ctx.turn = self.ledger_turn(ctx.tenant, ctx.timer.from_s)

    def route(self, ctx: RequestContext, request: Request) -> Padding | None:
        """Picks its pool, whose clock it keeps from here on. Returns how its frames are padded."""
        ctx.belongs_to(tenant := ctx.tenant.asking_for(request.model, request.task))
        ctx.timer.clock = self.clocks[tenant.pool]
        if len(tenant.seats) > 1 and not tenant.seat.is_gated:
            ctx.turn.leave()
            ctx.turn, ctx.timer.from_s = self.ledger.turn(tenant, None), ctx.came_s
        if tenant.adapter:
            self._allow_for_learning(ctx, request)
        ctx.transport_terms = self._transport_terms(tenant, request)
        ctx.padding = self._padding(tenant, request)
        return ctx.padding

    async def tokenize(self, ctx: RequestContext, request: Request) -> tuple[list[int], int]:
        """Its prompt, and the longest that it could have. No replica and no ledger is asked."""
        ctx.turn.leave()
        pool, thread = self.pools[ctx.tenant.pool], self._processor.thread_of(ctx)
        context_tokens = pool.context_tokens_of(ctx.tenant)
        await self.offload.request(ctx, request.check)
        encoder = await self._encoder(ctx.tenant, request)
        tokens = await encoder.encode(request, thread, context_tokens)
        ctx.outcome = {"event": "tokenized", "reason": None}
        return tokens, context_tokens

    async def reply(self, ctx: RequestContext, size_bytes: int, write: Callable[[], _T]) -> _T:
        """Of a unary call that has ended. A large one gets time of its own."""
        if size_bytes > limits.SMALL_BYTES:
            ctx.timer.restart(ctx.timer.due_s, size_bytes * _REPLY_BYTE_S)
        reply = await self.offload.answer(ctx, size_bytes, write)
        await ctx.timer.wait()
        return reply

    async def generate(
        self, ctx: RequestContext, request: Request, writer: Writer, bill: Bill
    ) -> None:
        """Cancelling this cancels the work, charges what was used and frees the rest."""
        admit = self._admitter.in_turn if request.tier == "flex" else self._admitter.at_once
        processed, admission, hold = await admit(
            ctx, partial(self._process, ctx, request, bill.is_unary)
        )
        now = asyncio.get_running_loop().time
        engine_request = processed.engine_request(admission, now(), ctx.traceparent)
        route, pool, tenant = engine_request.route, processed.pool, processed.tenant
        route.current_promise = lambda: pool.promise_after(self.pools[tenant.pool])
        release = processed.release(admission, route, ctx.timer.clock)
        outputs = self.replicas[pool.deployment].generate(engine_request)
        releasing = spawn(self.settling.tasks, release.run(outputs, hold))
        ctx.remaining, ctx.usage = admission.remaining, release.usage
        writer = self._shaping(writer, ctx, processed)
        self._running[release] = processed
        if not self.access.is_current(tenant):
            release.outbox.put(SuspendedError(tenant.name))
        try:
            hold.open()
            await ctx.timer.wait()
            ctx.permit.excuse()
            await writer.begin()
            await release.outbox.deliver(writer)
            ctx.outcome["event"] = "served"
        except asyncio.CancelledError:
            await ctx.timer.wait()
            raise
        except Exception as error:
            if not isinstance(error, ClientGoneError):
                ctx.outcome = {"event": "failed", "reason": reason_of(error)}
                bill.has_failed = True
            raise
        finally:
            releasing.cancel()
            hold.close()
            del self._running[release]
            if isinstance(writer, AnswerWriter):
                release.outbox.count_as_unsent(writer.withheld_tokens)
            ctx.permit.excuse()
            await self.settling.end(ctx, processed, admission, release, route, bill)

    def ledger_turn(self, tenant: TenantPolicy, at_s: float) -> Turn:
        """Without a gate, times are not hidden, so no call need wait for another."""
        is_gated = any(seat.is_gated for seat in tenant.seats)
        return self.ledger.turn(tenant, at_s if is_gated else None)

    def traffic(self) -> dict[str, int]:
        return {"streams": len(self._running), "served": self._served}

    def end_streams(self, tenant: str) -> None:
        for release, processed in self._running.items():
            if processed.tenant.name == tenant:
                release.outbox.put(SuspendedError(tenant))

    def end_streams_in(self, deployments: set[str]) -> None:
        for release, processed in self._running.items():
            if processed.pool.deployment in deployments:
                release.outbox.put(_pool_changed(_REPLACING))

    async def tenant(self, headers: Mapping[str, str]) -> TenantPolicy:
        return await self.access.tenant(await self.access.identify(headers), headers, self._front_s)

    async def _encoder(self, tenant: TenantPolicy, request: Request) -> Encoder:
        base = self.encoders[self.pools[tenant.pool].deployment]
        return await self._adapter_encoders.choose(base, tenant, request)

    def _allow_for_learning(self, ctx: RequestContext, request: Request) -> None:
        """Behind a gate, a chat arrives only once its adapter's template counts as learnt."""
        tenant, timer = ctx.tenant, ctx.timer
        base = self.encoders[self.pools[tenant.pool].deployment]
        later_s = self._adapter_encoders.allowance_s(base, tenant, request, timer.from_s)
        if later_s and tenant.seat.is_gated:
            ctx.turn.leave()
            timer.from_s += later_s
            ctx.turn = self.ledger_turn(tenant, timer.from_s)

    def _front_s(self, tenant: TenantPolicy) -> float:
        """The shortest, so that a first call is in time for whichever pool it picks."""
        return min(
            filter(None, (self.clocks[seat.pool].front_s for seat in tenant.seats)), default=0
        )

    def _count_refusal(self, ctx: RequestContext) -> None:
        key = UsageKey(ctx.tenant.name, ctx.tenant.generation)
        if tier := ctx.facts.get("tier"):
            key = usage_key(ctx.tenant, self.pools[ctx.tenant.pool], tier)
        self._recorder.journal.count_refusal(key, self._ended_s(ctx))

    def _ended_s(self, ctx: RequestContext) -> float:
        """When a call that was never admitted counts as ended, on the ledger's clock."""
        # One that the rate limiter kept waiting has not been on the clock yet.
        waited_s = ctx.timer.clock.whole_steps(asyncio.get_running_loop().time() - ctx.timer.due_s)
        return self.ledger.time_at(ctx.timer.due_s + waited_s)

    def _most_tokens(self, tenant: TenantPolicy) -> int:
        return max(
            min(self.pools[s.pool].context_tokens, s.cache_room_tokens) for s in tenant.seats
        )

    def _shaping(self, writer: Writer, ctx: RequestContext, processed: ProcessedRequest) -> Writer:
        """Wrap a transport's writer in those that parse the answer and fit it to its padding."""
        padding = ctx.padding
        if padding and not padding.is_worst_case and not processed.framing.is_unary:
            writer = CarryOver(writer, padding.text_bytes)
        if processed.structure.parser or processed.request.echo:
            vocabulary = self.encoders[processed.pool.deployment].vocabulary
            writer = AnswerWriter(writer, ctx, processed, vocabulary, self.offload)
        return writer

    def _padding(self, tenant: TenantPolicy, request: Request) -> Padding | None:
        if request.task == "embed":  # whose size is fixed
            return None
        pool = self.pools[tenant.pool]
        if tenant.sensitive:  # its records vouch for the padding, so no call can turn it off
            longest_bytes = self.encoders[pool.deployment].longest_token_bytes
            return Padding.worst_case(request, pool.config.frame_tokens, longest_bytes)
        if request.include_obfuscation:
            return Padding.usual(request, pool.config.frame_tokens)
        return None

    def _transport_terms(self, tenant: TenantPolicy, request: Request) -> object:
        """What a transport has fixed by the time that its request is processed."""
        config = self.pools[tenant.pool].config
        return config.is_gated, config.front_s, self._padding(tenant, request)

    async def _process(
        self, ctx: RequestContext, request: Request, is_unary: bool, earlier: Processed | None
    ) -> Processed:
        if earlier and not self.access.is_current(ctx.tenant):  # a service key would make it anew
            raise SuspendedError(ctx.tenant.name, ctx.tenant.generation)
        # Again, since a client can hold its body back, or wait, until after its key is revoked.
        ctx.belongs_to((await self.tenant(ctx.headers)).asking_for(request.model, request.task))
        pool = self.pools[ctx.tenant.pool]
        if pool.deployment in self.gone:
            raise _pool_changed(_REPLACING)
        if earlier and earlier[0].tenant == ctx.tenant and earlier[0].pool is pool:
            return earlier
        if self._transport_terms(ctx.tenant, request) != ctx.transport_terms:
            raise _pool_changed("The pool's pacing or padding changed while this request waited")
        encoder = await self._encoder(ctx.tenant, request)
        return await self._processor.process(ctx, request, pool, encoder, is_unary)


def _pool_changed(what: str) -> ApiError:
    return ApiError(Kind.UNAVAILABLE, "pool_changed", f"{what}. Send the request again.")
