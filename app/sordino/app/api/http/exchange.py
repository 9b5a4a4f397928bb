"""Reading a request, and the headers of its reply."""

import asyncio
import math
from collections.abc import Coroutine
from typing import Any

from starlette.requests import ClientDisconnect, Request

from sordino.app.admission.rate_limiter import Permit
from sordino.app.protocol import limits
from sordino.app.protocol.errors import ApiError, ClientGoneError, Kind, too_slow
from sordino.app.release.front_clock import AnswerTimer
from sordino.app.serving.context import RequestContext
from sordino.app.tenancy.access import single_headers


def reply_headers(ctx: RequestContext) -> dict[str, str]:
    """With the tenant's own buckets. A reset is when one would be full again."""
    account, headers = ctx.tenant.account, {"x-request-id": ctx.request_id}
    for name, bucket in (("requests", "queries"), ("tokens", "tokens")):
        headers[f"x-ratelimit-limit-{name}"] = str(limit := getattr(account.limits, bucket))
        if ctx.remaining and limit:
            headers[f"x-ratelimit-remaining-{name}"] = str(left := getattr(ctx.remaining, bucket))
            reset_s = math.ceil((1 - left / limit) * account.per_s)
            headers[f"x-ratelimit-reset-{name}"] = f"{reset_s}s"
    return headers


def headers_of(request: Request) -> dict[str, str]:
    return single_headers(request.headers.items())


def timer_of(request: Request) -> AnswerTimer:
    timer: AnswerTimer = request.scope["sordino.timer"]
    return timer


async def receive_body(request: Request, permit: Permit) -> bytes:
    _check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async with asyncio.timeout(limits.SEND_S):
            async for chunk in request.stream():
                body += chunk
                permit.size_bytes = len(body)
                _check_size(len(body))
    except TimeoutError:
        raise too_slow("body") from None
    except ClientDisconnect:
        raise ClientGoneError from None
    return bytes(body)


def _check_size(size_bytes: int) -> None:
    if size_bytes > limits.REQUEST_BYTES:
        message = f"body: is larger than {limits.REQUEST_BYTES} bytes"
        raise ApiError(Kind.TOO_LARGE, "body_too_large", message, field="body")


async def while_connected(request: Request, work: Coroutine[Any, Any, None]) -> None:
    """Once the body has been read, the only message left to receive is the disconnect."""
    working = asyncio.create_task(work)
    disconnect = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, disconnect], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            working.cancel()
            await asyncio.wait([working])  # so that the call ends after its work does
            raise ClientGoneError
        working.result()
    finally:
        working.cancel()
        disconnect.cancel()
