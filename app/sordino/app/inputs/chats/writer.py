"""Hands turns to a chat template, in the shapes that this template takes."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from sordino.app.inputs.answers import formats
from sordino.app.inputs.chats.history import Call, Json, Turn
from sordino.app.tenancy.template_renderer import TemplateRenderer
from sordino.app.tenancy.template_steps import TooMuchWorkError

USER_WORDS = "SordinoUser"
_REASONING_KEYS = "reasoning_content", "thinking", "reasoning"
_SHORT_ID_LENGTH = 9


@dataclass(frozen=True)
class Writer:
    """Renders turns with one template. Its fields are the shapes that this template takes."""

    renderer: TemplateRenderer
    wants_parts: bool = False  # content is a list of parts, and not a string
    wants_text_arguments: bool = False
    wants_tool_list: bool = False  # even an empty one
    # It finds the last user's turn by comparing messages, so no two may be equal.
    wants_distinct_messages: bool = False
    reasoning_key: str = _REASONING_KEYS[0]
    # "named": the template writes no name for a call, and the model reads it from the id.
    id_style: Literal["any", "short", "named"] = "any"

    def write(
        self,
        turns: Sequence[Turn],
        tools: Sequence[Json] = (),
        variables: Json | None = None,
        opens_answer: bool = True,
    ) -> str | None:
        """Return the prompt, or None if the template refuses."""
        calls = {call.number: call for turn in turns for call in turn.calls}
        messages = [_message(turn, calls) for turn in turns]
        if self.wants_distinct_messages:
            messages = [each | {"position": at} for at, each in enumerate(messages)]
        return self._apply(messages, tools, variables or {}, opens_answer)

    def sample(self, answer: Json | None) -> str:
        """Return what follows a user's words: the prompt for an answer, or that answer."""
        messages: list[Json] = [{"role": "user", "content": USER_WORDS}]
        if answer:
            messages.append(answer)
        rendered = self._apply(messages, formats.TOOLS, {}, opens_answer=answer is None)
        return (rendered or "").rpartition(USER_WORDS)[2]

    def id_of(self, call: Call) -> str:
        """Return the id that the call gets in the prompt."""
        if self.id_style == "named":
            return formats.naming_id(call.name, call.number)
        is_short = len(call.id) == _SHORT_ID_LENGTH and call.id.isalnum()
        if self.id_style == "short" and not is_short:
            return hashlib.sha256(call.id.encode()).hexdigest()[:_SHORT_ID_LENGTH]
        return call.id

    def _apply(
        self, messages: list[Json], tools: Sequence[Json], variables: Json, opens_answer: bool
    ) -> str | None:
        try:
            return self.renderer.apply_chat_template(
                [self._in_its_terms(each) for each in messages],
                tools=list(tools) if tools or self.wants_tool_list else None,
                add_generation_prompt=opens_answer,
                **variables,
            )
        except TooMuchWorkError:
            raise
        except Exception:  # its own words may quote the messages
            return None

    def _in_its_terms(self, message: Json) -> Json:
        own = dict(message)
        if "reasoning" in own:
            own[self.reasoning_key] = own.pop("reasoning")
        if self.wants_parts:
            own["content"] = [{"type": "text", "text": own["content"]}]
        if self.wants_text_arguments and "tool_calls" in own:
            own["tool_calls"] = list(map(_with_text_arguments, own["tool_calls"]))
        return own


def learn_writer(renderer: TemplateRenderer) -> Writer:
    """Find the shapes that the template takes, by having it write samples."""
    return _with_shapes_of_calls(_with_shapes_of_text(Writer(renderer)))


def _with_shapes_of_text(plain: Writer) -> Writer:
    question = Turn("user", USER_WORDS)
    candidates = plain, replace(plain, wants_parts=True), replace(plain, wants_tool_list=True)
    writer = next((w for w in candidates if USER_WORDS in (w.write([question]) or "")), plain)

    def count_tools(last: Turn) -> int:
        chat = [question, Turn("assistant", formats.TEXT), last]
        return (writer.write(chat, formats.TOOLS) or "").count(formats.NAMES[0])

    repeats_tools = count_tools(question) > count_tools(Turn("user", "More."))
    return replace(writer, wants_distinct_messages=repeats_tools)


def _with_shapes_of_calls(writer: Writer) -> Writer:
    call = formats.sample(arguments=[formats.ARGUMENTS])
    written = writer.sample(call)
    if not written or repr(formats.ARGUMENTS) in written:
        writer = replace(writer, wants_text_arguments=True)
        written = writer.sample(call)

    for key in _REASONING_KEYS:
        with_key = replace(writer, reasoning_key=key)
        if formats.THOUGHT in with_key.sample(call | {"reasoning": formats.THOUGHT}):
            writer = with_key
            break

    if formats.IDS[0] in written and formats.NAMES[0] not in written:
        return replace(writer, id_style="named")
    for odd_id in ("a", "call_" + "a" * 24):
        with_odd_id = call | {"tool_calls": [call["tool_calls"][0] | {"id": odd_id}]}
        if written and not writer.sample(with_odd_id):
            return replace(writer, id_style="short")
    return writer


def _message(turn: Turn, calls: dict[int, Call]) -> Json:
    message: Json = {"role": turn.role, "content": turn.text}
    if turn.name:
        message["name"] = turn.name
    if turn.reasoning:
        message["reasoning"] = turn.reasoning
    if turn.calls:
        message["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments},
            }
            for call in turn.calls
        ]
    if turn.answers is not None:
        message["tool_call_id"] = calls[turn.answers].id
        message["name"] = calls[turn.answers].name
    return message


def _with_text_arguments(call: Json) -> Json:
    text = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": text}}
