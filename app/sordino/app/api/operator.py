"""The operator's port: metrics, which tell of every tenant's load, and health."""

import hmac
from collections.abc import Awaitable, Callable

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from sordino.app.config.listen import Listen
from sordino.metering.directory.keys import hash_key


def operator_api(
    listen: Listen, scrape: Callable[[], Awaitable[bytes]], is_healthy: Callable[[], bool]
) -> Starlette:
    """Build the app that serves /metrics and /health."""

    async def metrics(request: Request) -> Response:
        if listen.metrics_token_env and not _shows_token(request, listen.metrics_token_sha256):
            message = "Send `authorization: Bearer TOKEN`, with listen.metrics_token_env's value.\n"
            return Response(message, 401, {"www-authenticate": "Bearer"}, "text/plain")
        return Response(await scrape(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def health(_: Request) -> Response:
        """Report health here too, for probes that have no token or client certificate."""
        return Response(status_code=200 if is_healthy() else 503)

    return Starlette(routes=[Route("/metrics", metrics), Route("/health", health)])


def _shows_token(request: Request, token_sha256: str) -> bool:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(hash_key(token.strip()), token_sha256)
