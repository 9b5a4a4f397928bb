"""The HTTP routes, as an ASGI adapter over the request path."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from sordino.app.errors import ApiError, Kind, as_api_error, ledger_unavailable
from sordino.app.frames import Collector, Frame
from sordino.app.openai_replies import Json, Reply, error_body, error_headers, error_status
from sordino.app.openai_requests import read_call
from sordino.app.outbox import ReaderBlockedError
from sordino.app.path import RequestPath
from sordino.app.reports import budget_report, isolation_report
from sordino.app.request import MAX_REQUEST_BYTES

# Returns the JSON to send, or None if it has answered already.
Route = Callable[[Request, Send], Awaitable[Json | None]]


class HttpApi:
    def __init__(self, path: RequestPath, is_healthy: Callable[[], bool]) -> None:
        self._path = path
        self._is_healthy = is_healthy
        self._model = {
            "id": path.plan.model,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "sordino",
        }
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
        except (ClientDisconnect, ReaderBlockedError):
            return
        except Exception as failure:
            error = as_api_error(failure)
            response = JSONResponse(error_body(error), error_status(error), error_headers(error))
        await response(scope, receive, send)

    async def _generate(self, request: Request, send: Send, chat: bool) -> None:
        tenant = self._path.authenticate(request.headers)
        call = read_call(await _read_body(request), chat)
        reply = Reply(call, self._path.plan.model, self._path.padding(tenant, call.request))
        if not call.stream:
            collector = Collector()
            await _while_connected(request, self._path.generate(tenant, call.request, collector))
            text = reply.serialised(reply.body(collector.frames), len(collector.frames))
            await Response(text, media_type="application/json")(
                request.scope, request.receive, send
            )
            return
        events = _EventStream(send, reply)
        try:
            await _while_connected(request, self._path.generate(tenant, call.request, events))
        except (ClientDisconnect, ReaderBlockedError):
            raise
        except Exception as failure:
            if not events.has_begun:
                raise
            await events.send_events([error_body(as_api_error(failure))])
        await events.end()

    async def _models(self, request: Request, _: Send) -> Json:
        self._path.authenticate(request.headers)
        return {"object": "list", "data": [self._model]}

    async def _budget(self, request: Request, _: Send) -> Json:
        tenant = self._path.authenticate(request.headers)
        return budget_report(tenant, await self._path.remaining(tenant))

    async def _isolation(self, request: Request, _: Send) -> Json:
        tenant = self._path.authenticate(request.headers)
        return isolation_report(tenant, self._path.plan.pools[tenant.pool])

    async def _health(self, _request: Request, _: Send) -> Json:
        if not self._is_healthy():
            raise ledger_unavailable()
        return {"status": "ok"}

    async def _no_route(self, _request: Request, _: Send) -> Json:
        message = f"No such route. The routes are {', '.join(self._routes)}."
        raise ApiError(Kind.NOT_FOUND, "unknown_route", message)


class _EventStream:
    def __init__(self, send: Send, reply: Reply) -> None:
        self.has_begun = False
        self._send = send
        self._reply = reply

    async def begin(self) -> None:
        self.has_begun = True
        headers = [
            (b"content-type", b"text/event-stream"),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),
        ]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def write(self, frame: Frame) -> None:
        await self.send_events(self._reply.chunks(frame))

    async def send_events(self, events: list[Json]) -> None:
        body = "".join(f"data: {self._reply.serialised(event)}\n\n" for event in events)
        await self._send({"type": "http.response.body", "body": body.encode(), "more_body": True})

    async def end(self) -> None:
        await self._send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_REQUEST_BYTES:
            message = f"body: is larger than {MAX_REQUEST_BYTES} bytes"
            raise ApiError(Kind.TOO_LARGE, "body_too_large", message, field="body")
    return bytes(body)


async def _while_connected(request: Request, work: Coroutine[Any, Any, None]) -> None:
    """Once the body has been read, the only message left to receive is the disconnect."""
    working = asyncio.create_task(work)
    disconnect = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, disconnect], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        working.result()
    finally:
        working.cancel()
        disconnect.cancel()
