"""The bytes that a record's digests cover."""

import json

from sordino.app.protocol.request import EmbedRequest, Request


def prompt_form(request: Request) -> bytes:
    if isinstance(request, EmbedRequest):
        return json.dumps(request.inputs).encode()
    if request.messages is None:
        return json.dumps(request.prompt_token_ids or request.prompt).encode()
    chat = [message.model_dump(exclude_defaults=True) for message in request.messages]
    return json.dumps(chat).encode()


def text_form(text: str) -> bytes:
    return json.dumps(text).encode()
