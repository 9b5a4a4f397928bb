"""The bytes that a record's digests cover."""

import json

from sordino.app.request import Request


def prompt_form(request: Request) -> bytes:
    if request.messages is None:
        return text_form(request.prompt or "")
    return json.dumps([[message.role, message.content] for message in request.messages]).encode()


def text_form(text: str) -> bytes:
    return json.dumps(text).encode()
