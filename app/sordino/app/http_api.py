"""The HTTP routes, as an ASGI adapter over the request path."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from sordino.app import limits
from sordino.app.choices import generate_choices
from sordino.app.doors import Visit
from sordino.app.errors import (
    ApiError,
    ClientGoneError,
    Kind,
    as_api_error,
    ledger_unavailable,
    too_slow,
)
from sordino.app.frames import Collector, Frame, answer_bytes
from sordino.app.openai_replies import (
    Json,
    Reply,
    error_body,
    error_headers,
    error_status,
    rate_limit_headers,
)
from sordino.app.openai_requests import read_body
from sordino.app.outbox import ReaderBlockedError
from sordino.app.path import RequestPath
from sordino.app.request import Request as Generation
from sordino.app.telemetry.witness import Call
from sordino.app.tenancy.access import single_headers

# Returns the JSON to send, or None if it has answered already.
Route = Callable[[Request, Send], Awaitable[Json | None]]


class HttpApi:
    def __init__(self, path: RequestPath, is_healthy: Callable[[], bool]) -> None:
        self._path = path
        self._is_healthy = is_healthy
        self._started = int(time.time())
        self._routes: dict[str, Route] = {
            "POST /v1/completions": partial(self._generate, chat=False),
            "POST /v1/chat/completions": partial(self._generate, chat=True),
            "GET /v1/models": self._models,
            "GET /v1/budget": self._budget,
            "GET /v1/isolation": self._isolation,
            "GET /health": self._health,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        route = self._routes.get(f"{request.method} {scope['path'].rstrip('/')}", self._no_route)
        try:
            body = await route(request, send)
            if body is None:
                return
            response = JSONResponse(body)
        except (ClientGoneError, ReaderBlockedError):
            return
        except Exception as failure:
            await self._path.doors.hold_back(error := as_api_error(failure))
            call = scope.get("sordino.call")
            headers = error_headers(error) | (_reply_headers(call) if call else {})
            response = JSONResponse(error_body(error), error_status(error), headers)
        await response(scope, receive, send)

    async def _generate(self, request: Request, send: Send, chat: bool) -> None:
        async with self._path.call(_headers(request)) as call:
            request.scope["sordino.call"] = call
            data = await _read_body(request, call.visit)
            body = await self._path.read(call, partial(read_body, data, chat))
            reply = Reply(body, self._path.plan.model, self._path.padding(call, body.request))
            if body.stream:
                await self._stream(request, call, body.request, _EventStream(send, reply, call))
                return
            collector = Collector()
            await _while_connected(
                request, generate_choices(self._path, call, body.request, collector)
            )
        frames = collector.frames
        text = await self._path.aside(call, answer_bytes(frames), partial(reply.whole, frames))
        response = Response(text, headers=_reply_headers(call), media_type="application/json")
        await response(request.scope, request.receive, send)

    async def _stream(
        self, request: Request, call: Call, parsed: Generation, events: "_EventStream"
    ) -> None:
        try:
            await _while_connected(request, generate_choices(self._path, call, parsed, events))
        except (ClientGoneError, ReaderBlockedError):
            raise
        except Exception as failure:
            if not events.has_begun:
                raise
            await events.send_events([error_body(as_api_error(failure))])
        await events.end()

    async def _models(self, request: Request, _: Send) -> Json:
        with await self._path.doors.visit(await self._path.access.identify(_headers(request))):
            model = {"id": self._path.plan.model, "object": "model", "owned_by": "sordino"}
        return {"object": "list", "data": [model | {"created": self._started}]}

    async def _budget(self, request: Request, _: Send) -> Json:
        async with self._path.enquiry(_headers(request)) as (tenant, _visit):
            return await self._path.budget(tenant)

    async def _isolation(self, request: Request, _: Send) -> Json:
        async with self._path.enquiry(_headers(request)) as (tenant, _visit):
            return self._path.isolation(tenant)

    async def _health(self, _request: Request, _: Send) -> Json:
        if not self._is_healthy():
            raise ledger_unavailable()
        return {"status": "ok"}

    async def _no_route(self, _request: Request, _: Send) -> Json:
        message = f"No such route. The routes are {', '.join(self._routes)}."
        raise ApiError(Kind.NOT_FOUND, "unknown_route", message)


class _EventStream:
    def __init__(self, send: Send, reply: Reply, call: Call) -> None:
        self.has_begun = False
        self._call = call
        self._send = send
        self._reply = reply

    async def begin(self) -> None:
        self.has_begun = True
        headers = [
            (b"content-type", b"text/event-stream"),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),
            *(
                (name.encode(), value.encode())
                for name, value in _reply_headers(self._call).items()
            ),
        ]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def write(self, frame: Frame) -> None:
        await self.send_events(self._reply.chunks(frame, len(self._call.order.prompt)))

    async def send_events(self, events: list[Json]) -> None:
        body = "".join(f"data: {self._reply.serialised(event)}\n\n" for event in events)
        await self._send({"type": "http.response.body", "body": body.encode(), "more_body": True})

    async def end(self) -> None:
        await self._send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})


def _reply_headers(call: Call) -> dict[str, str]:
    limits = rate_limit_headers(call.tenant.account, call.remaining)
    return {"x-request-id": call.request_id} | limits


def _headers(request: Request) -> dict[str, str]:
    return single_headers(request.headers.items())


async def _read_body(request: Request, visit: Visit) -> bytes:
    _check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async with asyncio.timeout(limits.SEND_S):
            async for chunk in request.stream():
                body += chunk
                visit.size_bytes = len(body)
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


async def _while_connected(request: Request, work: Coroutine[Any, Any, None]) -> None:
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
