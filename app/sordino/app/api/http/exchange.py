"""One HTTP call: reading its request, and writing its reply on the front's clock."""

import asyncio
import math
from collections.abc import Coroutine
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from sordino.app.protocol import limits
from sordino.app.protocol.errors import ApiError, ClientGoneError, Kind, too_slow
from sordino.app.serving.handler import Exchange
from sordino.app.tenancy.access import single_headers
from sordino.metering.bound.call import Call


class HttpExchange(Exchange):
    def __init__(self, call: Call, scope: Scope, receive: Receive, send: Send) -> None:
        super().__init__(call)
        self.request, self.send = Request(scope, receive), call.guard(send)

    @cached_property
    def headers(self) -> dict[str, str]:
        return single_headers(self.request.headers.items())

    async def receive(self) -> bytes:
        """Read the whole body, and refuse one that is too large or too slow."""
        _check_size(int(self.request.headers.get("content-length", 0)))
        body = bytearray()
        try:
            async with asyncio.timeout(limits.SEND_S):
                async for chunk in self.request.stream():
                    body += chunk
                    self.call.size_bytes = len(body)
                    _check_size(len(body))
        except TimeoutError:
            raise too_slow("body") from None
        except ClientDisconnect:
            raise ClientGoneError from None
        return bytes(body)

    async def while_connected(self, work: Coroutine[Any, Any, None]) -> None:
        """Run `work`. If the client leaves first, cancel it and raise `ClientGoneError`."""
        working = asyncio.create_task(work)
        # Once the body has been read, the only message left to receive is the disconnect.
        disconnect = asyncio.ensure_future(self.request.receive())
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

    def kept_waiting(self, most_s: float) -> AbstractContextManager[object]:
        waiting: AbstractContextManager[object] = self.request.scope["sordino.kept_waiting"](most_s)
        return waiting

    def reply_headers(self) -> dict[str, str]:
        """Build the headers with the request's id and the tenant's own rate limits.

        A `reset` header gives the time until its bucket is full again.
        """
        if (ctx := self.ctx) is None:
            return {}
        account, headers = ctx.tenant.account, {"x-request-id": ctx.request_id}
        for name, bucket in (("requests", "queries"), ("tokens", "tokens")):
            limit = getattr(account.limits, bucket)
            headers[f"x-ratelimit-limit-{name}"] = str(limit)
            if ctx.remaining and limit:
                left = getattr(ctx.remaining, bucket)
                reset_s = math.ceil((1 - left / limit) * account.per_s)
                headers[f"x-ratelimit-remaining-{name}"] = str(left)
                headers[f"x-ratelimit-reset-{name}"] = f"{reset_s}s"
        return headers

    async def respond(self, response: Response) -> None:
        await response(self.request.scope, self.request.receive, self.send)

    async def respond_with_json(self, text: str) -> None:
        headers = self.reply_headers()
        await self.respond(Response(text, headers=headers, media_type="application/json"))


def _check_size(size_bytes: int) -> None:
    if size_bytes > limits.REQUEST_BYTES:
        message = f"body: is larger than {limits.REQUEST_BYTES} bytes"
        raise ApiError(Kind.TOO_LARGE, "body_too_large", message, field="body")
