"""One authenticated request, from its headers to its record. It holds nothing from a replica."""

import asyncio
import contextlib
import secrets
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from operator import attrgetter

from sordino.app.admission.processed_request import ProcessedRequest
from sordino.app.protocol.errors import ClientGoneError, reason_of
from sordino.app.protocol.frames import Usage
from sordino.app.release.padding import Padding
from sordino.app.serving.terms import Terms
from sordino.app.telemetry.digests import prompt_form, text_form
from sordino.app.telemetry.events import Asked
from sordino.app.telemetry.recorder import Recorder
from sordino.app.telemetry.tracing import traceparent
from sordino.app.tenancy.access import Caller, SuspendedError
from sordino.app.tenancy.policy import TenantPolicy
from sordino.evidence.records import Record
from sordino.metering.bound.budget import Amounts
from sordino.metering.bound.call import Call
from sordino.replicas.protocol.tokens import Token


class RequestContext:
    def __init__(
        self,
        caller: Caller,
        headers: Mapping[str, str],
        call: Call,
        recorder: Recorder,
        id_prefix: str,
    ) -> None:
        self.headers, self.call = headers, call
        self.known_tenant: TenantPolicy | None = None
        self.transport_terms: object = None  # this and the next are set once it has a pool
        self.padding: Padding | None = None
        self.request_id = id_prefix + secrets.token_hex(16)
        self.span = recorder.tracing.start("request", headers.get("traceparent", ""))
        self.traceparent = traceparent(self.span)
        # Tells its transport that it is only waiting, for at most so many seconds.
        self.kept_waiting: Callable[[float], contextlib.AbstractContextManager[object]]
        self.kept_waiting = contextlib.nullcontext
        self.asked: Asked | None = None
        self.is_refused = False  # it, or another choice of the same call
        self.remaining: Amounts | None = None  # this and the next are set once it is admitted
        self.usage: Callable[[], Usage] | None = None
        self.outcome: Record = {"event": "cancelled", "reason": None}  # unless it ends otherwise
        # Not now, which would show how long Redis took to find the key.
        waited_s = asyncio.get_running_loop().time() - call.from_s
        arrived = datetime.now(UTC) - timedelta(seconds=waited_s)
        self.facts: Record = {
            "request_id": self.request_id,
            "key_id": caller.key_id,
            "service": caller.holder.name if caller.holder.role == "service" else None,
            "tenant": caller.holder.name if caller.holder.role == "tenant" else None,
            "generation": caller.generation,
            "arrived": arrived.isoformat(timespec="milliseconds"),
        }
        self.recorder, self._key = recorder, recorder.log_key

    @property
    def tenant(self) -> TenantPolicy:
        if self.known_tenant is None:
            raise RuntimeError("the request's tenant is not known yet")
        return self.known_tenant

    def belongs_to(self, tenant: TenantPolicy) -> None:
        self.known_tenant = tenant
        self.facts |= {"tenant": tenant.name, "generation": tenant.generation}

    def checked(self, processed: ProcessedRequest, terms: Terms, level: int | None) -> None:
        """Note the facts of a request that has passed its checks."""
        prompt = processed.prompt
        self.facts |= {
            "policy": terms.policy,
            "level": level,
            "isolation": terms.isolation_digest,
            "prompt_tokens": len(prompt),
            "max_tokens": processed.sampling.max_tokens,
            "prompt_digest": self._key.digest(self.request_id, prompt_form(processed.request)),
        }
        if adapter := processed.tenant.adapter:
            self.facts["adapter"] = {"name": adapter.name, "digest": adapter.digest}
        model, operation = terms.policy["model"], processed.request.operation
        self.asked = Asked(model, operation, prompt, processed.sampling, terms.isolation)

    def waited(self, seconds: float, level: int | None) -> None:
        """Note how long a flex request waited for its turn, and the level when that came."""
        self.facts |= {"waited_ms": round(1000 * seconds), "level": level}

    def refused(self, error: Exception) -> None:
        if isinstance(error, SuspendedError):
            self.facts |= {"tenant": error.tenant, "generation": error.generation}
        if not isinstance(error, ClientGoneError):
            self.outcome, self.is_refused = {"event": "refused", "reason": reason_of(error)}, True

    def answered(self, usage: Usage, sent: Sequence[Token]) -> None:
        """Record the part of its answer that was sent."""
        tokens = min(usage.completion_tokens, len(sent))
        self.outcome |= {"completion_tokens": tokens, "slips": usage.slips}
        text = "".join(map(attrgetter("text"), sent))
        self.outcome["output_digest"] = self._key.digest(self.request_id, text_form(text))
