"""Reads an answer by the `response_template` that its model ships, with transformers' parser."""

import json
import re
from collections.abc import Iterator
from typing import Any

from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import load_response_template

from sordino.app.inputs.answers.marks import Marks, visible
from sordino.app.inputs.answers.reader import Piece


class ShippedSyntax:
    def __init__(self, template: dict[str, Any], marks: Marks) -> None:
        self.template, self.marks = load_response_template(template), marks
        source = json.dumps(template, ensure_ascii=False).replace("\\", "")
        # Any other control token would show in the content.
        self.unused = dict.fromkeys(
            ord(m) for m in marks.by_id.values() if marks.spelled(m) not in source
        )


class ShippedReader:
    def __init__(self, syntax: ShippedSyntax, tools: list[Any], prompt_end: str) -> None:
        self._syntax, self._unparsed = syntax, list[str]()
        prefix = syntax.marks.spelled(prompt_end)
        self._parser: ResponseParser | None = ResponseParser(syntax.template, prefix, tools=tools)

    @property
    def unparsed(self) -> int:
        return len(self._unparsed)

    def feed(self, text: str, is_last: bool = False) -> Iterator[Piece]:
        self._unparsed.append(visible(text))
        try:
            yield from self._parsed(text, is_last)
        except (ValueError, LookupError, TypeError):  # a broken call. The rest is text
            self._parser = None
        if self._parser is None:
            yield Piece("content", "".join(self._unparsed))
            self._unparsed.clear()

    def _parsed(self, text: str, is_last: bool) -> Iterator[Piece]:
        if self._parser is None:
            return
        events = self._parser.feed(self._syntax.marks.spelled(text.translate(self._syntax.unused)))
        for event in events + (self._parser.finalize()[1] if is_last else []):
            if event["field"] != "tool_calls" and event["type"] == "region_chunk":
                is_thought = re.match("reason|think", event["field"])
                yield Piece("reasoning" if is_thought else "content", event["text"])
                self._unparsed.clear()
            elif event["field"] == "tool_calls" and event["type"] == "region_close":
                for call in value if isinstance(value := event["value"], list) else [value]:
                    name, arguments = call["function"]["name"], call["function"]["arguments"]
                    yield Piece("name", str(name))
                    yield Piece("arguments", json.dumps(arguments, ensure_ascii=False))
                self._unparsed.clear()
