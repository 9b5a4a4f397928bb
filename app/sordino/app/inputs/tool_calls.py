"""How a model writes a call to a tool, and reading one back from its released text."""

import json
import os
import secrets
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

from sordino.app.protocol.frames import Frame, ToolCall, Writer
from sordino.app.protocol.json_input import is_json_object

_NAME, _ARGUMENTS = "sordino_sample", {"sordino_argument": 1}


@dataclass(frozen=True)
class CallSyntax:
    """A call as it shows in an answer's text, which has no control tokens."""

    opening: str
    heads: dict[str, str]  # the text before each function's arguments, and its name


@dataclass(frozen=True)
class CallFormat:
    before_name: str
    before_arguments: str
    after_arguments: str
    visible: Callable[[str], str]

    def syntax(self, names: Iterable[str]) -> CallSyntax:
        before, between = self.visible(self.before_name), self.visible(self.before_arguments)
        heads = {before + name + between: name for name in names}
        return CallSyntax(before.lstrip().partition("\n")[0], heads)


def find_call_format(
    render: Callable[..., str], ends: Collection[str], visible: Callable[[str], str]
) -> CallFormat | None:
    """Asks the chat template to write a call. None if it cannot, or not with JSON arguments."""
    parameters = {"type": "object", "properties": {"sordino_argument": {"type": "integer"}}}
    function = {"name": _NAME, "description": "", "parameters": parameters}
    tools = [{"type": "function", "function": function}]
    called = {"name": _NAME, "arguments": _ARGUMENTS}
    call = {"id": "sordino01", "type": "function", "function": called}
    chat: list[dict[str, Any]] = [{"role": "user", "content": "?"}]
    prompt = render(chat, tools, add_generation_prompt=True)
    chat.append({"role": "assistant", "content": "", "tool_calls": [call]})
    whole = render(chat, tools, add_generation_prompt=False)
    answer = whole[len(os.path.commonprefix([prompt, whole])) :]  # noqa: RUF071
    before_name, name, rest = answer.partition(_NAME)
    between, arguments, after = rest.partition(json.dumps(_ARGUMENTS))
    if not (_NAME in prompt and name and arguments):
        return None
    for end in ends:
        after = after.partition(end)[0]
    return CallFormat(before_name, between, after, visible)


class CallReader:
    """A writer that turns text into a call. It keeps every frame, as stop strings do."""

    def __init__(self, writer: Writer, syntax: CallSyntax) -> None:
        self._writer, self._syntax = writer, syntax
        self._held = ""
        self._sent: list[str] = []
        self._is_call: bool | None = None  # None while the text could still be either
        self._depth = 0
        self._in_string = self._escaped = self._closed = False

    async def begin(self) -> None:
        await self._writer.begin()

    async def write(self, frame: Frame) -> None:
        self._held += frame.text
        heads, call = self._syntax.heads, ToolCall()
        if self._is_call is None:
            if head := next((each for each in heads if self._held.startswith(each)), None):
                self._is_call, self._held = True, self._held.removeprefix(head)
                # Some templates take only ids of nine letters and digits.
                call = ToolCall(secrets.token_hex(5)[:9], heads[head])
            elif frame.finish_reason or not any(each.startswith(self._held) for each in heads):
                self._is_call = False
        if self._is_call:
            reason = frame.finish_reason
            call = replace(call, arguments=self._arguments())
            self._sent.append(call.arguments)
            if reason == "stop":  # a stop string, or an upstream, may have left them broken
                reason = "tool_calls" if is_json_object("".join(self._sent)) else "length"
            frame = replace(frame, text="", tool_call=call, finish_reason=reason)
        elif self._is_call is None:
            frame = replace(frame, text="")
        else:
            frame, self._held = replace(frame, text=self._held), ""
        await self._writer.write(frame)

    def _arguments(self) -> str:
        """Up to the end of their object. What follows is the template's, or another call."""
        text, self._held = self._held, ""
        for at, character in enumerate(text):
            if self._closed:
                return text[:at]
            if self._escaped:
                self._escaped = False
            elif self._in_string:
                self._in_string, self._escaped = character != '"', character == "\\"
            else:
                self._in_string = character == '"'
                self._depth += (character == "{") - (character == "}")
                self._closed = character == "}" and not self._depth
        return text
