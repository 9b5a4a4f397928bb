"""The HTTP routes, as an ASGI adapter over the request path."""

import time
from collections.abc import Awaitable, Callable
from functools import partial

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from sordino.app.api import usage
from sordino.app.api.http.errors import NO_WEBSOCKETS, Json, error_body, error_headers, error_status
from sordino.app.api.http.exchange import headers_of, reply_headers, timer_of
from sordino.app.api.openai import chat, completions, embeddings, models, responses, tokenize
from sordino.app.protocol import errors
from sordino.app.protocol.errors import ApiError, ClientGoneError, Kind
from sordino.app.release.outbox import ReaderBlockedError
from sordino.app.serving.enquiries import enquiry
from sordino.app.serving.path import RequestPath

# Returns what to send, or None if it has answered already.
Route = Callable[[RequestPath, Request, Send], Awaitable[Json | Response | None]]


class HttpApi:
    def __init__(self, path: RequestPath, is_healthy: Callable[[], bool]) -> None:
        self._path = path
        self._is_healthy = is_healthy
        self._routes: dict[str, Route] = {
            "POST /v1/completions": completions.route,
            "POST /v1/chat/completions": chat.route,
            "POST /v1/responses": responses.route,
            "POST /tokenize": tokenize.route,
            "POST /v1/embeddings": embeddings.route,
            "GET /v1/models": partial(models.route, int(time.time())),
            "GET /v1/budget": self._budget,
            "GET /v1/usage": usage.route,
            "GET /v1/isolation": self._isolation,
            "GET /health": self._health,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["sordino.timer"] = timer = self._path.timer()
        request = Request(scope, receive)
        # A model's id may have slashes.
        where = models.PATH if scope["path"].startswith(f"{models.PATH}/") else scope["path"]
        route = self._routes.get(f"{request.method} {where.rstrip('/')}", self._no_route)
        try:
            body = await route(self._path, request, send)
            if body is None:
                return
            response = body if isinstance(body, Response) else JSONResponse(body)
            await timer.wait()
        except ClientGoneError:
            return
        except ReaderBlockedError as blocked:
            self._path.count_error(blocked.reason, timer)
            return
        except Exception as failure:
            error, ctx = errors.as_api_error(failure), scope.get("sordino.ctx")
            headers = error_headers(error) | (reply_headers(ctx) if ctx else {})
            response = JSONResponse(error_body(error), error_status(error), headers)
            await self._path.before_refusing(error, request.headers.items(), timer)
        await response(scope, receive, send)

    async def _budget(self, path: RequestPath, request: Request, _: Send) -> Json:
        async with enquiry(path, headers_of(request), timer_of(request)) as asked:
            return await asked.budget()

    async def _isolation(self, path: RequestPath, request: Request, _: Send) -> Json:
        async with enquiry(path, headers_of(request), timer_of(request)) as asked:
            return await asked.isolation(request.query_params.get("model"))

    async def _health(self, *_: object) -> Json:
        if not self._is_healthy():
            raise errors.ledger_unavailable()
        return {"status": "ok"}

    async def _no_route(self, _path: RequestPath, request: Request, _: Send) -> Json:
        if request.headers.get("upgrade", "").lower() == "websocket":
            raise ApiError(Kind.INVALID, NO_WEBSOCKETS, "There are no WebSockets here. Use POST.")
        message = f"No such route. The routes are {', '.join(self._routes)}."
        raise ApiError(Kind.NOT_FOUND, "unknown_route", message)
