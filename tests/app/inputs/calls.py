"""Templates of ours with unusual calls, and what a client makes of an answer's frames."""

import json
from typing import NamedTuple

from sordino.app.protocol.frames import Frame
from sordino.app.protocol.request import Request
from sordino.replicas.model.text import Detokenizer
from sordino.replicas.protocol.tokens import Token

USER = [{"role": "user", "content": "Hi"}]

# In Kimi K2's convention: a call's id holds its name.
IDS_AS_NAMES = (
    "{% if tools %}<|im_system|>{{ tools | tojson }}<|im_end|>{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}<|im_middle|>"
    "{% if m.role == 'tool' %}Result of {{ m.tool_call_id }}: {% endif %}{{ m.content }}"
    "{% if m.tool_calls %}<|tool_calls_section_begin|>{% for c in m.tool_calls %}"
    "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>{{ c.function.arguments | tojson }}"
    "<|tool_call_end|>{% endfor %}<|tool_calls_section_end|>{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant<|im_middle|>{% endif %}"
)


def _name_last(arguments, **content):
    """Return a template whose calls Sordino cannot learn, and the response template for it."""
    template = (
        "{{ tools | tojson }}{% for m in messages %}{{ m.content }}"
        "{% for c in m.tool_calls or [] %}<use>" + arguments + " on {{ c.function.name }}</use>"
        "{% endfor %}</s>{% endfor %}"
    )
    calls = {"open": "<use>", "close_pattern": r" on (?P<name>\w+)</use>", "repeats": True}
    calls["transform"] = {"function": {"name": "{name}", "arguments": "{content}"}}
    thought = {"open": "<hm>", "close": "</hm>"}
    fields = {"thinking": thought, "tool_calls": calls | content, "content": {}}
    return template, {"start_anchor": "</s>", "fields": fields}


SHIPPED = {
    "shipped json": _name_last("{{ c.function.arguments | tojson }}", content="json"),
    "shipped tags": _name_last(
        "{% for k, v in c.function.arguments.items() %}"
        "<arg={{ k }}>{{ v if v is string else v | tojson }}</arg>{% endfor %}",
        content="xml-inline",
        content_args={"tag_pattern": r"<arg=(?P<key>\w+)>(?P<value>.*?)</arg>"},
    ),
}


class Call(NamedTuple):
    name: str
    arguments: str
    is_broken: bool = False


class Answer(NamedTuple):
    reasoning: str
    content: str
    calls: list[Call]
    finish_reason: str
    reasoning_tokens: int

    @property
    def whole_calls(self):
        return [(c.name, json.loads(c.arguments)) for c in self.calls if not c.is_broken]


def offering(fields=None, **parameters):
    """Return a request with a function for each keyword, whose value is its schema."""
    tools = [{"function": {"name": name, "parameters": each}} for name, each in parameters.items()]
    return Request(**{"messages": USER, "tools": tools} | (fields or {}))


def frames_of(model, parser, text, frame_tokens=1, reason="stop"):
    stream = Detokenizer(model.encoder.vocabulary, (), ())
    tokens = [
        *(Token(each, stream.push(each)) for each in model.ids(text)),
        Token(model.ends[0], ""),
    ]
    starts = range(0, len(tokens), frame_tokens)
    return [
        parser.parsed(
            Frame("", tuple(tokens[at : at + frame_tokens]), reason if at == starts[-1] else None)
        )
        for at in starts
    ]


def joined(frames):
    calls = []
    for piece in (piece for frame in frames for piece in frame.tool_calls):
        if piece.name:
            calls.append(Call(piece.name, ""))
        name, arguments, is_broken = calls[piece.index]
        calls[piece.index] = Call(name, arguments + piece.arguments, is_broken or piece.is_broken)
    return Answer(
        reasoning="".join(frame.reasoning for frame in frames),
        content="".join(frame.text for frame in frames),
        calls=calls,
        finish_reason=frames[-1].finish_reason,
        reasoning_tokens=sum(frame.reasoning_tokens for frame in frames),
    )
