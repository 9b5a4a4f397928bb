"""GET /v1/models, and GET /v1/models/{id}"""

from sordino.app.api.http.errors import Json
from sordino.app.api.http.exchange import HttpExchange
from sordino.app.serving.path import RequestPath
from sordino.app.tenancy.policy import unknown_model

PATH = "/v1/models"


async def route(started: int, path: RequestPath, exchange: HttpExchange) -> Json:
    """List the models that the caller may use, or describe the one that the path names."""
    caller = await path.access.identify(exchange.headers)
    async with exchange.call.permitted(caller):
        names = await path.access.models(caller, exchange.headers)
    models = {
        n: {"id": n, "object": "model", "owned_by": "sordino", "created": started} for n in names
    }
    if not (wanted := exchange.request.scope["path"].removeprefix(PATH).removeprefix("/")):
        return {"object": "list", "data": list(models.values())}
    if wanted not in models:
        raise unknown_model(names)
    return models[wanted]
