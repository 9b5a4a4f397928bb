"""GET /v1/models"""

from starlette.requests import Request
from starlette.types import Send

from sordino.app.api.http.errors import Json
from sordino.app.api.http.exchange import headers_of, timer_of
from sordino.app.serving.path import RequestPath


async def route(started: int, path: RequestPath, request: Request, _: Send) -> Json:
    async with path.permit(await path.access.identify(headers_of(request)), timer_of(request)):
        model = {"id": path.model, "object": "model", "owned_by": "sordino", "created": started}
    return {"object": "list", "data": [model]}
