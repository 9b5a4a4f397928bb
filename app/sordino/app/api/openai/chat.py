"""POST /v1/chat/completions"""

from functools import partial
from typing import Any

from sordino.app.api.http.errors import Json
from sordino.app.api.openai.generation import Dialect
from sordino.app.api.openai.messages import plain_message, plain_tool
from sordino.app.api.openai.replies import ChoicesReply, Reply, logprob_text, logprob_value
from sordino.app.api.openai.requests import Body, read_body, take
from sordino.app.protocol.errors import invalid
from sordino.app.protocol.frames import Frame, ToolCall
from sordino.app.protocol.request import parse
from sordino.app.protocol.strict import Strict
from sordino.app.release.padding import Layout, Padding
from sordino.replicas.protocol.tokens import Logprob, Token


class _ChatLogprobs(Strict):
    logprobs: bool = False
    top_logprobs: int = 0


def _read_chat(fields: dict[str, Any]) -> dict[str, str]:
    """Rewrite a chat's own fields in place as a `Request`'s, and return their wire names."""
    wire_names = {"logprobs": "top_logprobs"}
    if "max_completion_tokens" in fields:
        limit = fields.pop("max_completion_tokens")
        if fields.setdefault("max_tokens", limit) != limit:
            raise invalid("max_completion_tokens", "differs from max_tokens; send only one")
        wire_names["max_tokens"] = "max_completion_tokens"
    asked = parse(_ChatLogprobs, take(fields, _ChatLogprobs))
    if asked.logprobs:
        fields["logprobs"] = asked.top_logprobs
    elif asked.top_logprobs:
        raise invalid("top_logprobs", "needs `logprobs: true`")
    if fields.get("max_tokens") == 0:  # it asks for the prompt's logprobs alone
        fields |= {"echo": True, "logprobs": asked.top_logprobs}
    for name, plain in (("messages", plain_message), ("tools", plain_tool)):
        if isinstance(fields.get(name), list):
            fields[name] = list(map(plain, fields[name]))
    return wire_names


class ChatReply(ChoicesReply):
    whole_kind, chunk_kind = "chat.completion", "chat.completion.chunk"
    layout = Layout(frame_bytes=136, landmark_bytes=512, text_copies=2)  # reasoning has two names

    def content(self, frame: Frame) -> Json:
        message: Json = {} if self._tokens_sent[frame.index] else {"role": "assistant"}
        message["content"] = frame.text
        if frame.reasoning:  # clients look for one name or the other
            message |= {"reasoning_content": frame.reasoning, "reasoning": frame.reasoning}
        if frame.tool_calls:
            calls = [_tool_call(each, self._asked.stream) for each in frame.tool_calls]
            message |= {"content": frame.text or None, "tool_calls": calls}
        logprobs = _logprobs(frame.tokens)
        return {
            "delta" if self._asked.stream else "message": message,
            "logprobs": {"content": logprobs} if logprobs else None,
        } | ({"prompt_logprobs": _logprobs(frame.prompt)} if frame.prompt else {})


def _logprobs(tokens: tuple[Token, ...]) -> list[Json]:
    return [
        _chat_logprob(token.logprob)
        | {"top_logprobs": list(map(_chat_logprob, token.alternatives))}
        for token in tokens
        if token.logprob
    ]


def _tool_call(call: ToolCall, stream: bool) -> Json:
    fields: Json = {"index": call.index} if stream else {}
    if call.name:
        function = {"name": call.name, "arguments": call.arguments}
        return fields | {"id": call.id, "type": "function", "function": function}
    return fields | {"function": {"arguments": call.arguments}}


def _chat_logprob(logprob: Logprob) -> Json:
    return {
        "token": logprob_text(logprob),
        "logprob": logprob_value(logprob),
        "bytes": list(logprob.utf8),
    }


class ChatRoute(Dialect):
    id_prefix = "chatcmpl-"

    def read(self, body: bytes, most_values: int) -> Body:
        return read_body("messages", self._translate, body, most_values)

    def reply(self, asked: Body, request_id: str, model: str, padding: Padding | None) -> Reply:
        return ChatReply(asked, request_id, model, padding)

    def _translate(self, fields: dict[str, Any]) -> dict[str, str]:
        """Rewrite the fields, and keep their wire names for errors that come later."""
        names = _read_chat(fields)
        limit = names.get("max_tokens", "max_tokens")
        self.wire_names = {"max_tokens": limit}
        if fields.get("max_tokens") == 0:  # which stands for `echo`
            self.wire_names = {"max_tokens": limit, "echo": limit}
        return names


read_chat = partial(read_body, "messages", _read_chat)
