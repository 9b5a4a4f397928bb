"""The bytes that a record's digests cover."""

import json

from sordino.app.request import Request


def prompt_form(request: Request) -> bytes:
    if request.messages is None:
        return json.dumps(request.prompt_token_ids or request.prompt).encode()
    return json.dumps(
        [message.model_dump(exclude_defaults=True) for message in request.messages]
    ).encode()


def text_form(text: str) -> bytes:
    return json.dumps(text).encode()
