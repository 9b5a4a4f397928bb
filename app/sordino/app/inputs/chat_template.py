"""Renders a chat as its model's template wants it. Templates differ in what they take."""

import hashlib
import inspect
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from sordino.app.inputs.answers import formats
from sordino.app.inputs.answers.arguments import branches, properties_of
from sordino.app.protocol.errors import ApiError, invalid
from sordino.app.protocol.json_input import read_json
from sordino.app.protocol.request import Message, Request

Json = dict[str, Any]

_USER = {"role": "user", "content": "SordinoUser"}
_REASONING_KEYS = "reasoning_content", "thinking", "reasoning"
_SIMPLE_TYPES = "string", "integer", "number", "boolean"


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.source = str(tokenizer.chat_template or "")
        own = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {*own, *tokenizer.special_tokens_map, "messages", "conversations"}
        self._reasoning_key, self._wants_text_arguments = _REASONING_KEYS[0], False
        call = formats.sample(arguments=[formats.ARGUMENTS])
        self._wants_text_arguments = not self.sample(call)
        for self._reasoning_key in (*_REASONING_KEYS, _REASONING_KEYS[0]):
            if formats.THOUGHT in self.sample(call | {"reasoning": formats.THOUGHT}):
                break
        long_id = {"tool_calls": [call["tool_calls"][0] | {"id": "call_" + "a" * 24}]}
        self._wants_short_ids = bool(self.sample(call)) and not self.sample(call | long_id)
        self.takes_one_call = formats.NAMES[1] not in self.sample(
            formats.sample(arguments=[{}, {}])
        )

        self._takes_no_effort = False
        with suppress(ApiError):
            self._takes_no_effort = bool(
                self._apply([_USER], [], {"reasoning_effort": "none"}, True)
            )

    def sample(self, answer: Json | None) -> str:
        """What follows a user's words: the prompt for an answer, or that answer."""
        chat = [_USER, *map(self._in_its_terms, [answer] if answer else [])]
        with suppress(ApiError):
            return self._apply(chat, formats.TOOLS, {}, answer is None).rpartition(
                _USER["content"]
            )[2]
        return ""

    def render(self, request: Request, escaped: Callable[[Any], Any]) -> str:
        """`escaped` is applied to all that the caller wrote."""
        chat = [self._in_its_terms(self._message(each)) for each in request.messages or ()]
        chat = escaped(list(_one_call_a_turn(chat)) if self.takes_one_call else chat)
        tools = [tool.model_dump(exclude={"function": {"strict"}}) for tool in request.tools]
        variables = escaped(self._variables(request))
        # Some templates trip over reasoning beside text, or a schema that they did not foresee.
        with suppress(ApiError):
            return self._apply(chat, escaped(tools), variables, True)
        plain = [
            {name: each[name] for name in each if name != self._reasoning_key} for each in chat
        ]
        with suppress(ApiError):
            return self._apply(plain, escaped(tools), variables, True)
        return self._apply(plain, escaped(list(map(_simplified, tools))), variables, True)

    def _variables(self, request: Request) -> Json:
        given = request.chat_template_kwargs
        for name in sorted(given.keys() & self._reserved):
            raise invalid("chat_template_kwargs", f"may not set {name}")
        if effort := request.reasoning_effort:
            own = {"reasoning_effort": effort} if effort != "none" or self._takes_no_effort else {}
            return own | {"enable_thinking": effort != "none"} | given
        return given

    def _message(self, message: Message) -> Json:
        fields = message.model_dump(exclude_none=True, exclude={"tool_calls"})
        fields["role"] = "system" if message.role == "developer" else message.role
        if message.tool_call_id:
            fields["tool_call_id"] = self._call_id(message.tool_call_id)
        for call in message.tool_calls:
            function = {
                "name": call.function.name,
                "arguments": _arguments(call.function.arguments),
            }
            described = {"id": self._call_id(call.id), "type": "function", "function": function}
            fields.setdefault("tool_calls", []).append(described)
        return fields

    def _call_id(self, given: str) -> str:
        fits = len(given) == 9 and given.isalnum()
        return (
            hashlib.sha256(given.encode()).hexdigest()[:9]
            if self._wants_short_ids and not fits
            else given
        )

    def _in_its_terms(self, message: Json) -> Json:
        message = {
            self._reasoning_key if name == "reasoning" else name: value
            for name, value in message.items()
        }
        if self._wants_text_arguments and "tool_calls" in message:
            message["tool_calls"] = [
                c
                | {
                    "function": c["function"]
                    | {"arguments": json.dumps(c["function"]["arguments"], ensure_ascii=False)}
                }
                for c in message["tool_calls"]
            ]
        return message

    def _apply(self, chat: list[Json], tools: list[Json], variables: Json, is_prompt: bool) -> str:
        if not self.source:
            raise invalid("messages", "this model has no chat template; send a prompt")
        options = {"add_generation_prompt": is_prompt, "tokenize": False, "tools": tools or None}
        try:
            return str(self._tokenizer.apply_chat_template(chat, **options, **variables))
        except Exception:  # its own words may quote the messages
            what = "these roles or their order" + ", or a setting" * bool(variables)
            raise invalid("messages", f"the model's chat template refuses {what}") from None


def _arguments(text: str) -> Json:
    """A call that was cut short or broken must not end the chat. What can be read of it is kept."""
    with suppress(ApiError, ValueError):
        with suppress(ApiError):
            return found if isinstance(found := read_json(text.encode(), ""), dict) else {}
        found = from_json(text, allow_partial="trailing-strings", cache_strings=False)
        return found if isinstance(found, dict) else {}
    return {}


def _one_call_a_turn(chat: list[Json]) -> Iterator[Json]:
    """Each later call of a turn moves to just before its result."""
    waiting: dict[str, Json] = {}
    for message in chat:
        if call := waiting.pop(message.get("tool_call_id", ""), None):
            yield {"role": "assistant", "content": "", "tool_calls": [call]}
        if len(calls := message.get("tool_calls", ())) > 1:
            waiting |= {each["id"]: each for each in calls[1:]}
            message = message | {"tool_calls": calls[:1]}
        yield message


def _simplified(tool: Json) -> Json:
    """Each parameter gets one plain type, and its schema as its description."""

    def simple(schema: Any) -> Json:
        kinds = (each.get("type") for each in branches(schema, parameters))
        kind = next((each for each in kinds if each != "null"), None)
        return {
            "type": kind if kind in _SIMPLE_TYPES else "string",
            "description": json.dumps(schema),
        }

    parameters = tool["function"]["parameters"]
    properties = {key: simple(each) for key, each in properties_of(parameters).items()}
    own = {"type": "object", "properties": properties, "required": []}
    return tool | {"function": tool["function"] | {"parameters": own}}
