"""GET /v1/models"""

from starlette.requests import Request
from starlette.types import Send

from sordino.app.api.http.errors import Json
from sordino.app.api.http.exchange import headers_of, timer_of
from sordino.app.serving.path import RequestPath


async def route(started: int, path: RequestPath, request: Request, _: Send) -> Json:
    caller = await path.access.identify(headers := headers_of(request))
    async with path.permit(caller, timer_of(request)):
        names = path.access.models(caller, headers)
    models = (
        {"id": n, "object": "model", "owned_by": "sordino", "created": started} for n in names
    )
    return {"object": "list", "data": list(models)}
