"""GET /v1/models, and GET /v1/models/{id}"""

from starlette.requests import Request
from starlette.types import Send

from sordino.app.api.http.errors import Json
from sordino.app.api.http.exchange import headers_of, timer_of
from sordino.app.serving.path import RequestPath
from sordino.app.tenancy.policy import unknown_model

PATH = "/v1/models"


async def route(started: int, path: RequestPath, request: Request, _: Send) -> Json:
    caller = await path.access.identify(headers := headers_of(request))
    async with path.permit(caller, timer_of(request)):
        names = await path.access.models(caller, headers)
    models = {
        n: {"id": n, "object": "model", "owned_by": "sordino", "created": started} for n in names
    }
    if not (wanted := request.scope["path"].removeprefix(PATH).removeprefix("/")):
        return {"object": "list", "data": list(models.values())}
    if wanted not in models:
        raise unknown_model(names)
    return models[wanted]
