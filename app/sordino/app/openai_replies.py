"""Frames and errors in OpenAI's shapes."""

import json
import math
import secrets
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from sordino.app.errors import ApiError, Kind
from sordino.app.frames import Frame, ToolCall, Usage, by_choice, joined_call
from sordino.app.openai_requests import Body
from sordino.app.padding import Padding
from sordino.metering.budget import Account, Amounts
from sordino.replicas.job import Logprob

Json = dict[str, Any]

# In ASCII, with every kind of line break escaped, so that a model's text cannot end an event.
_COMPACT = json.JSONEncoder(separators=(",", ":"))
_LEAST_LOGPROB = -9999.0  # JSON has no infinity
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


class Reply:
    def __init__(self, asked: Body, model: str, padding: Padding | None = None) -> None:
        self._asked = asked
        self._padding = padding
        kind = "chat.completion.chunk" if asked.stream else "chat.completion"
        self._head = {
            "id": ("chatcmpl-" if asked.chat else "cmpl-") + secrets.token_hex(12),
            "object": kind if asked.chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._frames_sent: Counter[int] = Counter()  # these two by choice
        self._characters_sent: Counter[int] = Counter()

    def whole(self, frames: Sequence[Frame]) -> str:
        # `dumps` would keep the GIL through all of a long answer's logprobs.
        return self._padded("".join(_COMPACT.iterencode(self.body(frames))), len(frames))

    def serialised(self, event: Json) -> str:
        return self._padded(_COMPACT.encode(event), 1)

    def _padded(self, text: str, frames: int) -> str:
        if self._padding is None:
            return text
        filling = self._padding.json_filling(len(text), frames, len(_COMPACT.encode(self._head)))
        return f'{text[:-1]},"obfuscation":"{filling}"}}'

    def body(self, frames: Sequence[Frame]) -> Json:
        """A whole answer, or the next chunk of a stream."""
        body: Json = self._head | {"choices": [self._choice(each) for each in by_choice(frames)]}
        if usage := frames[-1].usage:
            body["usage"] = _usage(usage)
        return body

    def chunks(self, frame: Frame, prompt_tokens: int) -> list[Json]:
        """Unless asked, usage is sent once, since clients add up every chunk's."""
        chunk = self.body([frame])
        last = (
            [self._head | {"choices": [], "usage": chunk.pop("usage")}]
            if frame.usage and self._asked.usage_in_own_chunk
            else []
        )
        if self._asked.counts_in_each_chunk:
            sent, read = self._frames_sent.total(), prompt_tokens * self._asked.request.n
            counts = {"prompt_tokens": read, "completion_tokens": sent, "total_tokens": read + sent}
            chunk.setdefault("usage", counts)
        return [chunk, *last]

    def _choice(self, frames: Sequence[Frame]) -> Json:
        last = frames[-1]
        content = self._chat_choice(frames) if self._asked.chat else self._text_choice(frames)
        self._frames_sent[last.index] += len(frames)
        return {"index": last.index, "finish_reason": last.finish_reason} | content

    def _chat_choice(self, frames: Sequence[Frame]) -> Json:
        message: Json = {} if self._frames_sent[frames[0].index] else {"role": "assistant"}
        message["content"] = "".join(frame.text for frame in frames)
        if call := joined_call(frames):
            message |= {"content": None, "tool_calls": [_tool_call(call, self._asked.stream)]}
        logprobs = [
            _chat_logprob(frame.logprob)
            | {"top_logprobs": [_chat_logprob(other) for other in frame.alternatives]}
            for frame in frames
            if frame.logprob
        ]
        return {
            "delta" if self._asked.stream else "message": message,
            "logprobs": {"content": logprobs} if logprobs else None,
        }

    def _text_choice(self, frames: Sequence[Frame]) -> Json:
        logprobs: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for frame in frames:
            if frame.logprob:
                logprobs["tokens"].append(_text(frame.logprob))
                logprobs["token_logprobs"].append(_value(frame.logprob))
                logprobs["top_logprobs"].append({_text(o): _value(o) for o in frame.alternatives})
                logprobs["text_offset"].append(self._characters_sent[frame.index])
            self._characters_sent[frame.index] += len(frame.text)
        return {
            "text": "".join(frame.text for frame in frames),
            "logprobs": logprobs if logprobs["tokens"] else None,
        }


def rate_limit_headers(account: Account, remaining: Amounts | None) -> dict[str, str]:
    """The tenant's own buckets. A reset is when one would be full again."""
    headers = {}
    for name, bucket in (("requests", "queries"), ("tokens", "tokens")):
        limit = headers[f"x-ratelimit-limit-{name}"] = getattr(account.limits, bucket)
        if remaining and limit:
            left = headers[f"x-ratelimit-remaining-{name}"] = getattr(remaining, bucket)
            headers[f"x-ratelimit-reset-{name}"] = (
                f"{math.ceil((1 - left / limit) * account.per_s)}s"
            )
    return {name: str(value) for name, value in headers.items()}


def error_status(error: ApiError) -> int:
    return _STATUS_AND_TYPE[error.kind][0]


def error_body(error: ApiError) -> Json:
    fields: Json = {
        "message": error.message,
        "type": _STATUS_AND_TYPE[error.kind][1],
        "param": error.field,
        "code": error.reason,
    }
    if error.usage:
        fields["usage"] = _usage(error.usage)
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


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "leakage": {
            "bits_charged": usage.bits_charged,
            "slips": usage.slips,
            "bounded": usage.bounded,
        },
    }


def _tool_call(call: ToolCall, stream: bool) -> Json:
    fields: Json = {"index": 0} if stream else {}
    if call.name:
        function = {"name": call.name, "arguments": call.arguments}
        return fields | {"id": call.id, "type": "function", "function": function}
    return fields | {"function": {"arguments": call.arguments}}


def _chat_logprob(logprob: Logprob) -> Json:
    return {"token": _text(logprob), "logprob": _value(logprob), "bytes": list(logprob.utf8)}


def _text(logprob: Logprob) -> str:
    return logprob.utf8.decode(errors="backslashreplace")


def _value(logprob: Logprob) -> float:
    return max(logprob.logprob, _LEAST_LOGPROB)
