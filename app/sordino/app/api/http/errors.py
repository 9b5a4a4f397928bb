"""Errors in OpenAI's shape, which every route uses."""

from typing import Any

from sordino.app.protocol.errors import ApiError, Kind
from sordino.app.protocol.frames import Usage

Json = dict[str, Any]

NO_WEBSOCKETS = "websockets_unsupported"

_STATUS_AND_TYPE = {
    Kind.INVALID: (400, "invalid_request_error"),
    Kind.TOO_LARGE: (413, "invalid_request_error"),
    Kind.NOT_FOUND: (404, "invalid_request_error"),
    Kind.UNAUTHENTICATED: (401, "authentication_error"),
    Kind.FORBIDDEN: (403, "permission_error"),
    Kind.CONFLICT: (409, "invalid_request_error"),
    Kind.EXHAUSTED: (429, "rate_limit_error"),
    Kind.UNAVAILABLE: (503, "server_error"),
    Kind.INTERNAL: (500, "server_error"),
}


def error_status(error: ApiError) -> int:
    if error.reason == NO_WEBSOCKETS:
        return 426  # at which Codex falls back to HTTP at once, where it would retry any other
    return _STATUS_AND_TYPE[error.kind][0]


def error_body(error: ApiError) -> Json:
    fields: Json = {
        "message": error.message,
        "type": _STATUS_AND_TYPE[error.kind][1],
        "param": error.field,
        "code": error.reason,
    }
    if error.usage:
        fields["usage"] = usage_body(error.usage)
    return {"error": fields}


def error_headers(error: ApiError) -> dict[str, str]:
    headers = {}
    if error.retry_after_s is not None:
        headers["retry-after"] = str(error.retry_after_s)
    if not error.may_retry:
        headers["x-should-retry"] = "false"
    if error.kind is Kind.UNAUTHENTICATED:
        headers["www-authenticate"] = "Bearer"
    return headers


def usage_body(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "service_tier": usage.tier,
        "leakage": {
            "bits_charged": usage.bits_charged,
            "slips": usage.slips,
            "bounded": usage.bounded,
        },
    }
