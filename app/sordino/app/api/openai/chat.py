"""POST /v1/chat/completions"""

from functools import partial
from typing import Any

from sordino.app.api.http.errors import Json
from sordino.app.api.openai.generation import generate
from sordino.app.api.openai.replies import Reply, logprob_text, logprob_value
from sordino.app.api.openai.requests import read_body, take, without_nulls
from sordino.app.protocol.errors import invalid
from sordino.app.protocol.frames import Frame, ToolCall
from sordino.app.protocol.request import Strict, parse
from sordino.replicas.protocol.tokens import Logprob


class _ChatLogprobs(Strict):
    logprobs: bool = False
    top_logprobs: int = 0


def _read_chat(fields: dict[str, Any]) -> dict[str, str]:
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
    if isinstance(fields["messages"], list):
        fields["messages"] = [_plain_message(message) for message in fields["messages"]]
    return wire_names


def _plain_message(message: Any) -> Any:
    if not isinstance(message, dict):
        return message
    message = without_nulls(message)
    if message.get("annotations") == []:  # clients send an answer back as they got it
        del message["annotations"]
    if isinstance(parts := message.get("content"), list):
        message["content"] = "\n".join(map(_text_of, parts))
    return message


def _text_of(part: Any) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
    raise invalid("messages", "only content parts of type text are supported")


class ChatReply(Reply):
    id_prefix, whole_kind, chunk_kind = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def content(self, frame: Frame) -> Json:
        message: Json = {} if self._tokens_sent[frame.index] else {"role": "assistant"}
        message["content"] = frame.text
        if call := frame.tool_call:
            message |= {"content": None, "tool_calls": [_tool_call(call, self._asked.stream)]}
        logprobs = [
            _chat_logprob(token.logprob)
            | {"top_logprobs": [_chat_logprob(other) for other in token.alternatives]}
            for token in frame.tokens
            if token.logprob
        ]
        return {
            "delta" if self._asked.stream else "message": message,
            "logprobs": {"content": logprobs} if logprobs else None,
        }


def _tool_call(call: ToolCall, stream: bool) -> Json:
    fields: Json = {"index": 0} if stream else {}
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


read_chat = partial(read_body, "messages", _read_chat)
route = partial(generate, read_chat, ChatReply)
