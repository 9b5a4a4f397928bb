"""Tells the span, the metrics and the log the same of each authenticated request."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator

from opentelemetry.trace import Span

from sordino.app.telemetry.detection import Detector, Flag, SharedSlips
from sordino.app.telemetry.events import RequestEnded
from sordino.app.telemetry.gauges import Neediest
from sordino.app.telemetry.journal import Journal
from sordino.app.telemetry.metrics import Metrics
from sordino.app.telemetry.spans import describe
from sordino.app.telemetry.tracing import Tracing
from sordino.metering.log.keyring import LogKey


class Recorder:
    def __init__(self, log_key: LogKey, tracing: Tracing) -> None:
        self.log_key = log_key
        self.tracing = tracing
        self.metrics = Metrics()
        self.neediest = Neediest()
        self.journal = Journal()
        self._detector = Detector()
        self._shared: defaultdict[str, SharedSlips] = defaultdict(SharedSlips)  # by pool

    def record(self, span: Span, ended: RequestEnded) -> None:
        tenant, now_s = ended.tenant, asyncio.get_running_loop().time()
        self.metrics.count(tenant, ended.record["event"])
        if ended.asked:
            self.journal.keep_isolation(ended.record["isolation"], ended.asked.isolation)
        if span.is_recording():
            describe(span, ended, now_s)
        if tenant and ended.release:  # the ledger has logged it, with its charge
            self.metrics.count_release(tenant, ended.release)
            if "waited_ms" in ended.record:
                self.metrics.count_flex_wait(tenant.pool, ended.record["waited_ms"] / 1000)
            slips = ended.release.slips
            is_shared = self._shared[tenant.pool].note(tenant.party, bool(slips), now_s)
            if is_shared := is_shared or any(each.cause == "replica_failure" for each in slips):
                self.metrics.shared_slips.labels(tenant.pool).inc(len(slips))
            for flag in filter(None, self._flags(ended, is_shared, now_s)):
                self.metrics.count_flag(tenant, flag)
                self.journal.add({"event": "flagged", "flag": flag, "tenant": tenant.name})
                span.add_event("sordino.flagged", {"flag": flag})
        else:
            self.journal.add(ended.record, bool(tenant and tenant.template is not None))
        span.end()

    def _flags(self, ended: RequestEnded, is_shared: bool, now_s: float) -> Iterator[Flag | None]:
        if not (ended.tenant and ended.asked and ended.release):
            return
        name, account, usage = ended.tenant.name, ended.tenant.account, ended.release.usage
        if ended.asked.operation != "embeddings":  # which have no cache to search
            tokens = usage.completion_tokens
            yield self._detector.note_request(name, ended.asked.prompt, tokens, now_s)
        if (unspent := ended.unspent_microbits) is not None and (size := account.limits.microbits):
            before, after = (unspent + usage.microbits) / size, unspent / size
            if is_shared:
                self._detector.discount(name, before - after)
            else:
                yield self._detector.note_balance(name, before, after, account.per_s, now_s)
            if name not in self.metrics.named:
                self.neediest.note(name, after)
