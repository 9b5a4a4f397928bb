"""The HTTP routes, as an ASGI adapter over the request path."""

import time
from collections.abc import Awaitable, Callable
from functools import partial

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from sordino.app.api import usage
from sordino.app.api.http.errors import NO_WEBSOCKETS, Json, error_body, error_headers, error_status
from sordino.app.api.http.exchange import HttpExchange
from sordino.app.api.openai import models
from sordino.app.api.openai.chat import ChatRoute
from sordino.app.api.openai.completions import CompletionRoute
from sordino.app.api.openai.embeddings import EmbeddingsRoute
from sordino.app.api.openai.responses import ResponsesRoute
from sordino.app.api.openai.tokenize import TokenizeRoute
from sordino.app.protocol import errors
from sordino.app.protocol.errors import ApiError, ClientGoneError, Kind
from sordino.app.release.outbox import ReaderBlockedError
from sordino.app.serving.enquiries import enquiry
from sordino.app.serving.handler import handle
from sordino.app.serving.path import RequestPath

# It returns what to send, or None if it has answered already.
Handler = Callable[[RequestPath, HttpExchange], Awaitable[Json | Response | None]]


class HttpApi:
    def __init__(self, path: RequestPath, is_healthy: Callable[[], bool]) -> None:
        self._path = path
        self._is_healthy = is_healthy
        self._routes: dict[str, Handler] = {
            "POST /v1/completions": partial(handle, CompletionRoute),
            "POST /v1/chat/completions": partial(handle, ChatRoute),
            "POST /v1/responses": partial(handle, ResponsesRoute),
            "POST /tokenize": partial(handle, TokenizeRoute),
            "POST /v1/embeddings": partial(handle, EmbeddingsRoute),
            "GET /v1/models": partial(models.route, int(time.time())),
            "GET /v1/budget": self._budget,
            "GET /v1/usage": usage.route,
            "GET /v1/isolation": self._isolation,
            "GET /health": self._health,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        intake = self._path.intake
        exchange = HttpExchange(intake.new_call(), scope, receive, send)
        # A model's id may have slashes.
        where = models.PATH if scope["path"].startswith(f"{models.PATH}/") else scope["path"]
        handler = self._routes.get(f"{scope['method']} {where.rstrip('/')}", self._no_route)
        try:
            if (body := await handler(self._path, exchange)) is None:
                return
            response = body if isinstance(body, Response) else JSONResponse(body)
        except ClientGoneError:
            return
        except ReaderBlockedError as blocked:
            intake.count_error(blocked.reason, exchange.call)
            return
        except Exception as failure:
            error = errors.as_api_error(failure)
            headers = error_headers(error) | exchange.reply_headers()
            response = JSONResponse(error_body(error), error_status(error), headers)
            await intake.refuse(exchange.call, error, exchange.request.headers.items())
        await exchange.respond(response)

    async def _budget(self, path: RequestPath, exchange: HttpExchange) -> Json:
        async with enquiry(path, exchange.headers, exchange.call) as asked:
            return await asked.budget()

    async def _isolation(self, path: RequestPath, exchange: HttpExchange) -> Json:
        async with enquiry(path, exchange.headers, exchange.call) as asked:
            return await asked.isolation(exchange.request.query_params.get("model"))

    async def _health(self, *_: object) -> Json:
        if not self._is_healthy():
            raise errors.ledger_unavailable()
        return {"status": "ok"}

    async def _no_route(self, _path: RequestPath, exchange: HttpExchange) -> Json:
        if exchange.request.headers.get("upgrade", "").lower() == "websocket":
            raise ApiError(Kind.INVALID, NO_WEBSOCKETS, "There are no WebSockets here. Use POST.")
        message = f"No such route. The routes are {', '.join(self._routes)}."
        raise ApiError(Kind.NOT_FOUND, "unknown_route", message)
