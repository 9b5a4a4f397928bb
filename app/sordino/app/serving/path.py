"""The one request path. Both transports call it, so that no route can miss a control."""

import asyncio
import hmac

from sordino.app.admission.engine_requests import engine_request
from sordino.app.admission.modes import Admitted
from sordino.app.admission.processed_request import ProcessedRequest
from sordino.app.protocol.errors import ClientGoneError, reason_of
from sordino.app.protocol.frames import Writer
from sordino.app.protocol.request import Request
from sordino.app.release.carry_over import CarryOver
from sordino.app.release.release import Release
from sordino.app.serving.admitting import Admitter
from sordino.app.serving.answers import AnswerWriter
from sordino.app.serving.billing import Bill
from sordino.app.serving.context import RequestContext
from sordino.app.serving.encoders import AdapterEncoders
from sordino.app.serving.intake import Intake
from sordino.app.serving.offload import Offload
from sordino.app.serving.pools import ServedPools
from sordino.app.serving.processing import Processor
from sordino.app.serving.settling import settle, settle_unstarted
from sordino.app.serving.streams import RunningStreams
from sordino.app.telemetry.recorder import Recorder
from sordino.app.tenancy.access import Access
from sordino.metering.bound.clock import SleepUntil
from sordino.metering.bound.tasks import spawn
from sordino.metering.bound.turns import LedgerCalls
from sordino.metering.client import Meter
from sordino.replicas.protocol.request import Route


class RequestPath:
    def __init__(
        self,
        *,
        access: Access,
        meter: Meter,
        recorder: Recorder,
        scope_secret: bytes,
        sleep_until: SleepUntil,
    ) -> None:
        self.access, self.meter, self.ledger = access, meter, LedgerCalls(meter)
        self.pools = ServedPools(sleep_until, recorder.metrics.count_late)
        self.streams, self.offload = RunningStreams(access), Offload()
        # For text that a tenant is handed to send back later, since none is stored.
        self.sealing_secret = hmac.digest(scope_secret, b"sealing", "sha256")
        adapter_encoders = AdapterEncoders()
        self.intake = Intake(
            access=access,
            pools=self.pools,
            ledger=self.ledger,
            recorder=recorder,
            offload=self.offload,
            adapter_encoders=adapter_encoders,
        )
        self.processor = Processor(
            access=access,
            intake=self.intake,
            pools=self.pools,
            offload=self.offload,
            adapter_encoders=adapter_encoders,
            scope_secret=scope_secret,
        )
        self._admitter = Admitter(self.processor)

    async def generate(
        self, ctx: RequestContext, request: Request, writer: Writer, bill: Bill
    ) -> None:
        """Serve one choice of a request that has been read.

        Cancelling this cancels the work, charges what was used and frees the rest.
        """

        async def deliver() -> None:
            await writer.begin()
            await release.outbox.deliver(writer)

        admitted = await self._admitter.admit(ctx, request, bill.is_unary)
        try:
            writer = self._shaping(writer, ctx, admitted.processed)
            release, route, releasing = self._start(ctx, admitted)
        except Exception as error:
            bill.has_failed = True
            await settle_unstarted(ctx, admitted, error)
            raise
        try:
            with self.streams.running(release, admitted.processed):
                admitted.hold.open()
                await ctx.call.stream(deliver)
            ctx.outcome["event"] = "served"
        except Exception as error:
            if not isinstance(error, ClientGoneError):
                ctx.outcome = {"event": "failed", "reason": reason_of(error)}
                bill.has_failed = True
            raise
        finally:
            releasing.cancel()
            admitted.hold.close()
            if isinstance(writer, AnswerWriter):
                release.outbox.count_as_unsent(writer.withheld_tokens)
            await settle(ctx, admitted, release, route=route, bill=bill, offload=self.offload)

    def traffic(self) -> dict[str, int]:
        return {"streams": self.streams.count_unreserved(), "served": self.intake.opened}

    def _start(
        self, ctx: RequestContext, admitted: Admitted
    ) -> tuple[Release, Route, asyncio.Task[None]]:
        """Send an admitted request to a replica, and start to release its tokens."""
        processed, admission = admitted.processed, admitted.hold.admission
        pool, pool_name = processed.pool, processed.tenant.pool
        pacing = admitted.mode.pacing(processed, admission, admitted.flex)
        request = engine_request(
            processed,
            pacing,
            load=admission.load,
            now_s=asyncio.get_running_loop().time(),
            trace=ctx.traceparent,
        )
        request.route.current_promise = lambda: pool.promise_after(self.pools.policies[pool_name])
        outputs = self.pools.replicas[pool.deployment].generate(request)
        release = admitted.mode.release(admitted, ctx.call, request.route)
        ctx.remaining, ctx.usage = admission.remaining, release.usage
        return release, request.route, spawn(self.ledger.settling, release.run(outputs))

    def _shaping(self, writer: Writer, ctx: RequestContext, processed: ProcessedRequest) -> Writer:
        """Wrap a transport's writer in those that parse the answer and fit it to its padding."""
        padding = ctx.padding
        if padding and not padding.is_worst_case and not processed.framing.is_unary:
            writer = CarryOver(writer, padding.text_bytes)
        if processed.structure.parser or processed.request.echo:
            vocabulary = self.pools.encoders[processed.pool.deployment].vocabulary
            writer = AnswerWriter(writer, ctx, processed, vocabulary, self.offload)
        return writer
