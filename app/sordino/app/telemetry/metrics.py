"""One ingress's metrics."""

import math
from collections.abc import Callable, Iterable
from functools import cache
from typing import get_args

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Metric,
    disable_created_metrics,
    generate_latest,
)

from sordino.app.release.summary import ReleaseSummary
from sordino.app.telemetry.spans import engine_attributes
from sordino.app.tenancy.policy import TenantPolicy
from sordino.metering.bound.clock import Lateness
from sordino.metering.bound.look import MICROBITS_PER_BIT

MOST_NAMED_TENANTS = 100

_WHO = ("pool", "tenant", "template")
_SERVERS_FAULTS = ("internal", "ledger_unavailable", "engine_unavailable", "gave_up")
_COUNTS = (0, 1, 2, 4, 8, 16, 64)
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_LONG_SECONDS = (1, 10, 30, 60, 120, 300, 600, 1200, 3600)


class Metrics:
    """One ingress's series.

    Only the config's first tenants are named. Those made at run time count under their template.
    """

    def __init__(self) -> None:
        disable_created_metrics()
        self._registry = registry = CollectorRegistry()
        self.named: frozenset[str] = frozenset()

        def counter(name: str, about: str, *labels: str) -> Counter:
            return Counter(name, about, labels, "sordino", registry=registry)

        def gauge(name: str, about: str, *labels: str) -> Gauge:
            return Gauge(name, about, labels, "sordino", registry=registry)

        def histogram(name: str, about: str, buckets: Iterable[float], *labels: str) -> Histogram:
            return Histogram(name, about, labels, "sordino", registry=registry, buckets=[*buckets])

        self._series = cache(lambda metric, *labels: metric.labels(*labels))  # `labels` is slow
        self._requests = counter("requests", "Authenticated requests.", *_WHO, "outcome")
        self._errors = counter("errors", "Errors given to callers.", "pool", "reason")
        self._tokens = counter("tokens", "Tokens charged.", *_WHO, "kind")
        self._bits = counter("bits_charged", "Bits charged.", *_WHO, "cause")
        self._slips = counter("slips", "Tokens that missed their due time.", *_WHO)
        self.shared_slips = counter("shared_slips", "Slips that others had too.", "pool")
        self._late = counter("late", "Times that the front missed its clock.", "pool", "kind")
        self._late_reports = counter("late_reports", "Steps' reports that came late.", "pool")
        self._late_reports_counted: dict[str, int] = {}  # by pool
        self._flags = counter("flags", "Times that a tenant was flagged.", *_WHO, "flag")
        self._cached = counter("cached_tokens", "Prompt tokens cached.", "pool", "kind")
        self._drafts = counter("drafts_accepted", "Tokens from right guesses.", "pool")
        self._slack = histogram(
            "least_slack_seconds", "A request's least time to spare.", (0, *_SECONDS), "pool"
        )
        self._first_token = histogram(
            "first_token_seconds", "From arrival to the first token.", _SECONDS, "pool", "stage"
        )
        self._flex_wait = histogram(
            "flex_wait_seconds", "From arrival to a flex request's turn.", _LONG_SECONDS, "pool"
        )
        self._mates = histogram(
            "batch_other_tenants", "The most in a request's passes.", _COUNTS, "pool"
        )
        self.bits_left = gauge("bits_left_ratio", "Unspent bits, of the bucket.", "pool", "tenant")
        self.group_bits_left = gauge("group_bits_left_ratio", "The same, for a group.", "group")
        self.level = gauge("pool_level", "The pace level.", "pool")
        self.pool_bits_left = gauge("pool_bits_left_ratio", "Unspent adapt_bits.", "pool")
        self.replicas = gauge("pool_replicas", "Replicas that report.", "pool")
        self.replicas_min = gauge("pool_replicas_min", "The least that it should have.", "pool")
        self.replicas_down = gauge("pool_replicas_down", "Those whose engine is down.", "pool")
        self.streams = gauge("pool_streams", "The demand on them.", "pool")
        self._add_reservations(gauge)
        self.unsealed = gauge("log_unsealed_records", "Records that wait for a signature.")
        self.records = gauge("log_records", "All that the log has ever taken.")
        self.records.set(math.nan)  # until it has been read
        self.lost = gauge("processes_lost", "Killed or hung in the last ten minutes.", "component")
        self.ledger_up = gauge("ledger_up", "1 while the ledger answers.")

    def _add_reservations(self, gauge: Callable[..., Gauge]) -> None:
        of_slice = "pool", "replica", "party"
        self.reserved_share = gauge("reserved_share", "A party's, of a replica.", "pool", "party")
        self.slice_given = gauge("slice_given_seconds", "Engine time given to it.", *of_slice)
        self.slice_used = gauge("slice_used_seconds", "The part that it used.", *of_slice)
        self.stalls = gauge("stalls", "Since a replica's start.", "pool", "replica", "kind")
        self.caution = gauge("pool_caution", "The highest of its model clocks'.", "pool")
        self.clocks_paused = gauge("pool_clocks_paused", "Those that lack stall_bits.", "pool")
        self.stall_bits_left = gauge(
            "stall_bits_left_ratio", "Unspent stall_bits.", "pool", "party"
        )

    def expect(self, tenants: Iterable[TenantPolicy]) -> None:
        """Start these tenants' series at zero, or Prometheus would miss their first increase."""
        tenants = list(tenants)
        configured = [tenant.name for tenant in tenants if tenant.template is None]
        self.named = frozenset(configured[:MOST_NAMED_TENANTS])
        for reason in _SERVERS_FAULTS:
            self._errors.labels("", reason)
        for who in {self._who(tenant.at(seat)) for tenant in tenants for seat in tenant.seats}:
            self._slips.labels(*who)
            for outcome in ("served", "failed"):
                self._requests.labels(*who, outcome)
            for reason in _SERVERS_FAULTS:
                self._errors.labels(who[0], reason)
            self.shared_slips.labels(who[0])
            for kind in get_args(Lateness):
                self._late.labels(who[0], kind)
            for flag in ("prefix_search", "fast_burn"):
                self._flags.labels(*who, flag)

    def count(self, tenant: TenantPolicy | None, outcome: str) -> None:
        self._series(self._requests, *self._who(tenant), outcome).inc()

    def count_error(self, pool: str, reason: str) -> None:
        self._series(self._errors, pool, reason).inc()

    def count_late(self, pool: str, kind: Lateness) -> None:
        self._series(self._late, pool, kind).inc()

    def note_late_reports(self, pool: str, so_far: int) -> None:
        """Bring a pool's counter up to the number of late reports that this ingress has had."""
        counted = self._late_reports_counted.get(pool, 0)
        self._series(self._late_reports, pool).inc(max(0, so_far - counted))
        self._late_reports_counted[pool] = so_far

    def count_flex_wait(self, pool: str, seconds: float) -> None:
        self._series(self._flex_wait, pool).observe(seconds)

    def count_flag(self, tenant: TenantPolicy, flag: str) -> None:
        self._series(self._flags, *self._who(tenant), flag).inc()

    def count_release(self, tenant: TenantPolicy, release: ReleaseSummary) -> None:
        who, pool, usage = self._who(tenant), tenant.pool, release.usage
        self._series(self._tokens, *who, "prompt").inc(usage.prompt_tokens)
        self._series(self._tokens, *who, "completion").inc(usage.completion_tokens)
        self._series(self._slips, *who).inc(usage.slips)
        for cause, microbits in release.causes.items():
            self._series(self._bits, *who, cause).inc(microbits / MICROBITS_PER_BIT)
        if not release.outputs:
            return
        engine = engine_attributes(release.outputs)
        self._series(self._cached, pool, "true").inc(engine["sordino.cache.true_tokens"])
        self._series(self._cached, pool, "reported").inc(usage.cached_tokens)
        self._series(self._drafts, pool).inc(engine["sordino.drafts_accepted"])
        self._series(self._mates, pool).observe(engine["sordino.batch.other_tenants"])
        if usage.tier == "flex":  # its times would drown the others'
            return
        for stage, times_s in (("ready", release.ready_s), ("released", release.released_s)):
            self._series(self._first_token, pool, stage).observe(times_s[0] - release.arrival_s)
        if release.slacks_s:
            self._series(self._slack, pool).observe(min(release.slacks_s))

    def scrape(self) -> bytes:
        return generate_latest(self._registry)

    def families(self) -> list[Metric]:
        return list(self._registry.collect())

    def _who(self, tenant: TenantPolicy | None) -> tuple[str, str, str]:
        if tenant is None:
            return "", "", ""
        return tenant.pool, tenant.name if tenant.name in self.named else "", tenant.template or ""
