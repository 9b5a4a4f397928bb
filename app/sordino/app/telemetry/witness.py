"""Follows each authenticated request, and tells the span, the metrics and the log the same."""

import asyncio
import json
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from datetime import UTC, datetime

from sordino.app.doors import Visit
from sordino.app.errors import ApiError, ClientGoneError
from sordino.app.order import Order
from sordino.app.policy import TenantPolicy
from sordino.app.release import Release
from sordino.app.telemetry import spans
from sordino.app.telemetry.detection import Detector, Flag
from sordino.app.telemetry.digests import prompt_form, text_form
from sordino.app.telemetry.gauges import Neediest
from sordino.app.telemetry.journal import Journal
from sordino.app.telemetry.metrics import Metrics
from sordino.app.telemetry.tracing import Tracing, mark_failed, traceparent
from sordino.app.tenancy.access import Caller, SuspendedError
from sordino.metering.budget import MICROBITS_PER_BIT, Admission, Amounts, Claim, Settlement
from sordino.metering.keyring import LogKey
from sordino.metering.records import Record
from sordino.replicas.routing import Route


class Call:
    tenant: TenantPolicy
    order: Order
    route: Route
    visit: Visit

    def __init__(self, witness: "Witness", caller: Caller, headers: Mapping[str, str]) -> None:
        self.headers = headers
        self.request_id = secrets.token_hex(16)
        self.span = witness.tracing.start("request", headers.get("traceparent", ""))
        self.traceparent = traceparent(self.span)
        self.outcome = "cancelled"  # unless something else becomes of it
        self.reason: str | None = None
        self.release: Release | None = None
        self.remaining: Amounts | None = None
        self.facts: Record = {
            "request_id": self.request_id,
            "key_id": caller.key_id,
            "service": caller.holder.name if caller.holder.role == "service" else None,
            "tenant": caller.holder.name if caller.holder.role == "tenant" else None,
            "arrived": datetime.now(UTC).isoformat(timespec="milliseconds"),
        }
        self._key, self._model = witness.log_key, witness.model

    def belongs_to(self, tenant: TenantPolicy) -> None:
        self.tenant = tenant
        self.facts["tenant"] = tenant.name
        self.span.set_attributes({"sordino.tenant": tenant.name, "sordino.pool": tenant.pool})

    def claiming(self, order: Order, claim: Claim) -> Claim:
        self.order, pool = order, order.pool
        self.facts |= {
            "policy": {
                "model": self._model,
                "pool": self.tenant.pool,
                "pace": asdict(pool.pace) if pool.pace and pool.config.is_gated else None,
                "late_bits": pool.config.late_bits,
                "budget_group": self.tenant.group.name if self.tenant.group else None,
                "cache_group": self.tenant.cache_group,
                "sensitive": self.tenant.sensitive,
            },
            "prompt_tokens": len(order.prompt),
            "max_tokens": order.sampling.max_tokens,
            "prompt_digest": self._key.digest(self.request_id, prompt_form(order.request)),
        }
        if self.span.is_recording():
            spans.describe_order(self.span, order, self._model)
        return replace(claim, facts=json.dumps(self.facts), trace=self.traceparent)

    def admitted(self, admission: Admission, release: Release, route: Route) -> None:
        self.remaining, self.release, self.route = admission.remaining, release, route
        self.visit.excuse()

    def settling(self, settlement: Settlement) -> Settlement:
        tokens = self.release.tokens if self.release else []
        returned = text_form("".join(token.text for token in tokens))
        outcome = {
            "event": self.outcome,
            "reason": self.reason,
            "completion_tokens": len(tokens),
            "slips": len(self.release.slips()) if self.release else 0,
            "output_digest": self._key.digest(self.request_id, returned),
        }
        return replace(settlement, outcome=json.dumps(outcome), trace=self.traceparent)


class Witness:
    def __init__(self, model: str, log_key: LogKey, tracing: Tracing) -> None:
        self.model = model
        self.log_key = log_key
        self.tracing = tracing
        self.metrics = Metrics()
        self.neediest = Neediest()
        self.journal = Journal()
        self._detector = Detector()

    @contextmanager
    def watching(self, caller: Caller, headers: Mapping[str, str]) -> Iterator[Call]:
        """An admitted request is recorded with its charge, and ends at `settled`."""
        call = Call(self, caller, headers)
        try:
            yield call
        except Exception as error:
            if call.release is None and not isinstance(error, ClientGoneError):
                call.outcome = "refused"
                if isinstance(error, SuspendedError):
                    call.facts["tenant"] = error.tenant
                call.reason = error.reason if isinstance(error, ApiError) else "internal"
            raise
        finally:
            if call.release is None:
                self.journal.add(call.facts | {"event": call.outcome, "reason": call.reason})
                self._end(call)

    def settled(self, call: Call, unspent_microbits: int | None) -> None:
        if (release := call.release) is None:
            return
        tenant, order, now_s = call.tenant, call.order, asyncio.get_running_loop().time()
        self.metrics.count_release(tenant, release, order.arrival_s)
        if call.span.is_recording():
            spans.describe_release(call.span, release, call.route, order.arrival_s, now_s)
        note = self._detector.note_request
        self._flag(call, note(tenant.name, order.prompt, len(release.tokens), now_s))
        if unspent_microbits is not None:
            call.span.set_attribute("sordino.bits.left", unspent_microbits / MICROBITS_PER_BIT)
            self._note_balance(call, unspent_microbits, release.usage().microbits, now_s)
        self._end(call)

    def _note_balance(self, call: Call, unspent: int, charged: int, now_s: float) -> None:
        name, account = call.tenant.name, call.tenant.account
        if size := account.limits.microbits:
            before, after = (unspent + charged) / size, unspent / size
            self._flag(call, self._detector.note_balance(name, before, after, account.per_s, now_s))
            if name not in self.metrics.named:
                self.neediest.note(name, after)

    def _flag(self, call: Call, flag: Flag | None) -> None:
        if flag:
            self.metrics.count_flag(call.tenant, flag)
            self.journal.add({"event": "flagged", "flag": flag, "tenant": call.tenant.name})
            call.span.add_event("sordino.flagged", {"flag": flag})

    def _end(self, call: Call) -> None:
        self.metrics.count(getattr(call, "tenant", None), call.outcome, call.reason)
        call.span.set_attributes(
            {
                "gen_ai.response.id": call.request_id,
                "sordino.key_id": call.facts["key_id"],
                "sordino.outcome": call.outcome,
            }
        )
        if call.reason:
            mark_failed(call.span, call.reason)
        call.span.end()
