"""POST /v1/responses, with no stored state."""

from sordino.app.api.http.errors import Json
from sordino.app.api.http.exchange import HttpExchange
from sordino.app.api.openai.generation import Dialect
from sordino.app.api.openai.replies import Reply
from sordino.app.api.openai.requests import Body, read_body
from sordino.app.api.openai.responses.items import OutputOptions
from sordino.app.api.openai.responses.reply import ResponsesReply
from sordino.app.api.openai.responses.request import as_chat
from sordino.app.api.openai.responses.sealing import Seal
from sordino.app.release.padding import Padding
from sordino.app.serving.context import RequestContext
from sordino.app.serving.path import RequestPath


class ResponsesRoute(Dialect):
    id_prefix = "resp_"

    def __init__(self, path: RequestPath, ctx: RequestContext, exchange: HttpExchange) -> None:
        super().__init__(path, ctx, exchange)
        self._seal = Seal(path.sealing_secret, ctx.tenant.name, ctx.tenant.generation)
        self._user_agent = ctx.headers.get("user-agent", "")
        self._options = OutputOptions()

    def read(self, body: bytes, most_values: int) -> Body:
        return read_body("input", self._translate, body, most_values)

    def reply(self, asked: Body, request_id: str, model: str, padding: Padding | None) -> Reply:
        return ResponsesReply(asked, request_id, model, padding, self._options)

    def _translate(self, fields: Json) -> dict[str, str]:
        self._options, self.wire_names = as_chat(fields, self._seal, self._user_agent)
        return {}  # since `wire_names` renames every later error, indexes included
