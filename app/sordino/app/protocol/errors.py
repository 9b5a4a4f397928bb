"""What can go wrong, in words that are safe to show."""

import logging
import math
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto

from sordino.app.protocol import limits
from sordino.app.protocol.frames import Usage
from sordino.metering.bound import permits
from sordino.metering.bound.budget import LedgerUnavailableError, Refusal
from sordino.metering.bound.permits import CallError

logger = logging.getLogger("ray.serve")


class SetupError(Exception):
    """A problem that the operator can fix. The command line prints it without a traceback."""


class Kind(Enum):
    INVALID = auto()
    TOO_LARGE = auto()
    NOT_FOUND = auto()
    UNAUTHENTICATED = auto()
    FORBIDDEN = auto()
    CONFLICT = auto()
    EXHAUSTED = auto()
    UNAVAILABLE = auto()
    INTERNAL = auto()


class ApiError(CallError):
    """An error for a tenant. It never holds a prompt, a key, a host name or a replica's words."""

    def __init__(
        self,
        kind: Kind,
        reason: str,
        message: str,
        *,
        field: str | None = None,
        resource: str | None = None,
        retry_after_s: int | None = None,
        may_retry: bool = True,
        by_group: bool = False,
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.reason = reason  # a fixed word, for programs
        self.message = message
        self.field = field
        self.resource = resource
        self.retry_after_s = retry_after_s
        self.may_retry = may_retry
        self.by_group = by_group
        self.usage: Usage | None = None  # set once the request has been admitted

    @property
    def is_callers_fault(self) -> bool:
        return self.kind is not Kind.UNAVAILABLE


class ClientGoneError(Exception):
    """The client left before its reply was complete."""


def invalid(field: str, problem: str, reason: str = "invalid_field") -> ApiError:
    """Make the error for a bad field. `problem` follows the field's name in the message."""
    return ApiError(Kind.INVALID, reason, f"{field}: {problem}", field=field)


def context_exceeded(field: str, problem: str, context_tokens: int) -> ApiError:
    """Make the error for any text that does not fit.

    Agents shorten their history when they see it. Some know it by its code, and LiteLLM by the
    words of its last sentence, which are OpenAI's.
    """
    limit = f"This model's maximum context length is {context_tokens} tokens."
    return invalid(field, f"{problem}. {limit}", "context_length_exceeded")


def too_many_values(field: str, most: int) -> ApiError:
    message = f"{field}: holds more than {most} values"
    return ApiError(Kind.TOO_LARGE, "too_many_values", message, field=field)


def too_slow(field: str) -> ApiError:
    return invalid(field, f"did not arrive within {limits.SEND_S} s", "too_slow")


def ledger_unavailable() -> ApiError:
    message = "The budget ledger cannot be reached, and nothing is served without it."
    return ApiError(Kind.UNAVAILABLE, "ledger_unavailable", message)


@contextmanager
def ledger_errors() -> Iterator[None]:
    """Turn the ledger's failure into a tenant's error. Its own words may name a host."""
    try:
        yield
    except LedgerUnavailableError:
        raise ledger_unavailable() from None


def exhausted(refusal: Refusal) -> ApiError:
    """Make the error for a request that the ledger refused, with advice on what to do."""
    whose = "budget group's" if refusal.by_group else "tenant's"
    retry_after_s = None
    if refusal.retry_after_s is None:
        advice = {
            "tokens": "Lower max_tokens, or ask",
            "bits": "A paced request holds the price of one late token. Ask",
        }.get(refusal.resource, "Ask")
        message = (
            f"This request needs more than the {whose} whole budget of {refusal.resource}. "
            f"{advice} for a larger budget."
        )
    else:
        retry_after_s = math.ceil(refusal.retry_after_s)
        cause = {
            "slots": f"All of the {whose} slots for concurrent requests are in use",
            "prompt_clock": "The tenant's prompt clock is too far ahead: its prompt lanes are full",
        }.get(refusal.resource, f"The {whose} budget of {refusal.resource} is spent")
        message = f"{cause}. Retry in {retry_after_s} s."
    return ApiError(
        Kind.EXHAUSTED,
        f"{refusal.resource}_exhausted",
        message,
        resource=refusal.resource,
        retry_after_s=retry_after_s,
        may_retry=retry_after_s is not None,
        by_group=refusal.by_group,
    )


def overloaded(chance: float, tier: str) -> ApiError:
    """Make the error for a request that an overloaded pool shed, as it does with this `chance`."""
    return ApiError(
        Kind.EXHAUSTED,
        "pool_overloaded",
        f"The pool is overloaded, and refuses {chance:.0%} of {tier}-tier requests, at no charge. "
        f"Retry in {limits.OVERLOADED_RETRY_S} s.",
        resource="pool",
        retry_after_s=limits.OVERLOADED_RETRY_S,
    )


def flex_refusal(cause: str) -> ApiError:
    return ApiError(
        Kind.EXHAUSTED,
        "flex_queue_exhausted",
        f"{cause}. Retry in {limits.OVERLOADED_RETRY_S} s.",
        resource="flex_queue",
        retry_after_s=limits.OVERLOADED_RETRY_S,
    )


def crowded() -> ApiError:
    """Make the error for a tenant with too many calls that were refused or are being read."""
    return ApiError(
        Kind.EXHAUSTED,
        "calls_exhausted",
        "Too many of the tenant's calls were refused, or are still being read. "
        f"Retry in {permits.PATIENCE_S} s.",
        resource="calls",
        retry_after_s=permits.PATIENCE_S,
    )


def pool_changed(what: str) -> ApiError:
    return ApiError(Kind.UNAVAILABLE, "pool_changed", f"{what}. Send the request again.")


def pool_replaced() -> ApiError:
    return pool_changed("The operator is replacing this model")


def pace_added() -> ApiError:
    return pool_changed("The operator has given this tenant a pace")


def log_failure(what: str, error: BaseException) -> None:
    """Log an error's type and stack, but not its text, which may quote a prompt."""
    stack = "".join(traceback.format_tb(error.__traceback__))
    logger.error("%s: %s\n%s", what, type(error).__name__, stack)


def reason_of(error: Exception) -> str:
    return error.reason if isinstance(error, ApiError) else "internal"


def as_api_error(error: Exception) -> ApiError:
    """Return an error that is safe to show. An unexpected one is logged and replaced."""
    if isinstance(error, ApiError):
        # Their stack frames would otherwise hold the whole request until the collector ran.
        error.__traceback__ = error.__context__ = None
        return error
    log_failure("A request failed unexpectedly", error)
    return ApiError(Kind.INTERNAL, "internal", "The server failed to handle this request.")
