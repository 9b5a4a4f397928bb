"""POST /v1/responses, with no stored state."""

from functools import partial

from sordino.app.api.openai.generation import generate
from sordino.app.api.openai.requests import read_body
from sordino.app.api.openai.responses.reply import ResponsesReply
from sordino.app.api.openai.responses.request import as_chat

route = partial(generate, partial(read_body, "input", as_chat), ResponsesReply)
