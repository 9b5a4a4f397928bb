"""Reads an answer by the `response_template` that its model ships, with transformers' parser."""

import json
import re
from dataclasses import dataclass, field, replace
from typing import Any

from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import load_response_template

from sordino.app.inputs.answers.calls import Offered
from sordino.app.inputs.answers.formats import Thinking
from sordino.app.inputs.answers.literals import UnreadableError
from sordino.app.inputs.answers.marks import Marks
from sordino.app.inputs.answers.pieces import BROKEN_MARK, Ending, Piece, ThoughtTokens
from sordino.app.inputs.answers.shipped_calls import calls_in, tag_pattern

_THOUGHT = re.compile("reason|think")
_STRAY_PAIR_CHARACTERS = 2000  # no more are searched, since a pattern may take quadratic time


class ShippedSyntax:
    def __init__(self, template: dict[str, Any], marks: Marks) -> None:
        loaded, self.marks = load_response_template(template), marks
        self.calls = loaded.fields["tool_calls"]
        # The library only finds each region. So nothing that a model writes can make it fail.
        as_text: dict[str, Any] = {"content": "text", "content_args": {}, "optional": True}
        as_text |= {"transform": None, "transform_each": False}
        fields = {name: replace(each, **as_text) for name, each in loaded.fields.items()}
        self.regions = replace(loaded, fields=fields)
        source = json.dumps(template, ensure_ascii=False).replace("\\", "")
        # Any other control token would show in the content.
        self.unused = dict.fromkeys(
            ord(m) for m in marks.by_id.values() if marks.spelled(m) not in source
        )


def shipped_thinkings(template: dict[str, Any], marks: Marks) -> list[Thinking]:
    """Return the marks round a thought, where a `response_template` gives them as plain text."""
    pairs = (
        (each.get("open"), each.get("close"))
        for name, each in template["fields"].items()
        if _THOUGHT.match(name)
    )
    return [
        Thinking(marks.marked(opening.strip()), marks.marked(close.strip()))
        for opening, close in pairs
        if isinstance(opening, str) and isinstance(close, str) and opening.strip() and close.strip()
    ]


@dataclass
class _Region:
    """One call or more, as the model wrote them, and the text that came next."""

    written: str
    body: str
    captures: dict[str, str]
    is_closed: bool
    after: list[str] = field(default_factory=list)


class ShippedReader:
    """It gives calls only at the answer's end, when it is known that none was cut or goes on."""

    def __init__(self, syntax: ShippedSyntax, offered: Offered, spelled_end: str) -> None:
        self._syntax, self._offered = syntax, offered
        self._parser = ResponseParser(syntax.regions, spelled_end)
        self._unread: list[str] = []  # what the library was fed, and has not accounted for
        self._place = 0  # of that text's start in the answer
        self._body: list[str] | None = None  # of the region of calls that is open
        self._regions: list[_Region] = []
        self._thought: list[str] | None = []  # None once the answer has anything else
        self._held_tokens = 0
        self.thought_tokens = ThoughtTokens()

    @property
    def unparsed(self) -> int:
        return self._held_tokens

    def feed(self, text: str) -> list[Piece]:
        if self._body is None:
            text = text.translate(self._syntax.unused)
        else:
            self._held_tokens += 1
        self._unread.append(spelled := self._syntax.marks.spelled(text))
        self.thought_tokens.add_token(len(spelled))
        return self._texts(self._parser.feed(spelled))

    def finish(self, ending: Ending) -> list[Piece]:
        pieces = self._texts(self._parser.finalize()[1])
        if self._thought and ending != "cut":
            return pieces + self._calls_that_end("".join(self._thought), ending)
        return pieces + self._calls(ending)

    def _texts(self, events: list[dict[str, Any]]) -> list[Piece]:
        """Return the reasoning and the content among the library's events, and note its calls."""
        pieces = []
        for event in events:
            match event["field"], event["type"]:
                case "tool_calls", "region_open":
                    self._body, self._thought = [], None
                case "tool_calls", "region_chunk" if self._body is not None:
                    self._body.append(event["text"])
                case "tool_calls", "region_close":
                    self._close_region()
                case name, "region_chunk":
                    pieces.append(self._text(event["text"], bool(_THOUGHT.match(name))))
        return pieces

    def _text(self, text: str, is_thought: bool) -> Piece:
        unread = "".join(self._unread)
        self._read(unread, max(0, unread.find(text)) + len(text))
        if self._regions:
            self._regions[-1].after.append(text)
        if is_thought:
            self.thought_tokens.add_thought(self._place - len(text), self._place)
            if self._thought is not None:
                self._thought.append(text)
        elif not text.isspace():
            self._thought = None
        return Piece("reasoning" if is_thought else "content", text)

    def _close_region(self) -> None:
        unread, body, calls = "".join(self._unread), "".join(self._body or ()), self._syntax.calls
        opening = calls.open_re and calls.open_re.search(unread)
        body_end = (opening.end() if opening else 0) + len(body)
        closing = calls.close_re and calls.close_re.match(unread, body_end)
        end = closing.end() if closing else body_end
        groups = (each.groupdict() for each in (opening, closing) if each)
        captures = {name: text for each in groups for name, text in each.items() if text}
        written = unread[opening.start() if opening else 0 : end]
        self._regions.append(_Region(written, body, captures, bool(closing and closing[0])))
        self._read(unread, end)
        self._body = None

    def _read(self, unread: str, end: int) -> None:
        self._unread, self._place = [unread[end:]], self._place + end

    def _calls(self, ending: Ending) -> list[Piece]:
        pieces: list[Piece] = []
        for at, region in enumerate(self._regions):
            if pieces and self._offered.is_single:
                pieces.append(Piece("content", region.written))
                continue
            try:
                calls = self._whole_calls(region, ending)
            except UnreadableError:
                rest = "".join(each.written for each in self._regions[at:])
                name = self._offered.name_in(f"{region.captures.get('name', '')} {rest}")
                return [*pieces, Piece("name", name), Piece("broken", BROKEN_MARK + rest)]
            for name, arguments in calls:
                if pieces and self._offered.is_single:
                    pieces.append(Piece("content", f"{name}({arguments})"))
                else:
                    pieces += [Piece("name", name), Piece("arguments", arguments)]
        return pieces

    def _whole_calls(self, region: _Region, ending: Ending) -> list[tuple[str, str]]:
        calls, after = self._syntax.calls, "".join(region.after)
        closes_itself = calls.content in ("json", "python-call-list")
        ends_with_answer = ending == "stop" and not calls.close_literals and not calls.repeats
        if not (region.is_closed or closes_itself or ends_with_answer):
            raise UnreadableError
        # A mark after the call shows that the one which closed it was part of a value.
        stray_close = calls.close_re and calls.close_re.search(after)
        stray_pair = tag_pattern(calls).search(after, endpos=_STRAY_PAIR_CHARACTERS)
        if stray_pair or (stray_close and stray_close[0].strip()):
            raise UnreadableError
        found = list(calls_in(calls, region.body, region.captures, self._offered))
        if not all(self._offered.accepts(name, arguments) for name, arguments in found):
            raise UnreadableError
        return found

    def _calls_that_end(self, thought: str, ending: Ending) -> list[Piece]:
        """Return the calls at a thought's end. Their markup has already gone out as reasoning."""
        pattern = self._syntax.calls.open_re
        starts = [each.start() for each in pattern.finditer(thought)] if pattern else []
        for start in dict.fromkeys(starts[:1] + starts[-1:]):
            trial = ShippedReader(self._syntax, self._offered, "")
            texts = trial.feed(thought[start:]) + trial._texts(trial._parser.finalize()[1])
            if not any(each.text.strip() for each in texts):
                return trial._calls(ending)
        return []
