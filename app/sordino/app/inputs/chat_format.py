"""All that one model's chat template says of its answers, checked by reading its own samples."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, replace
from typing import Any

from sordino.app.inputs.answers import formats
from sordino.app.inputs.answers.conformance import Conformance
from sordino.app.inputs.answers.formats import USUAL_THINKING, Thinking, Turns, find_format
from sordino.app.inputs.answers.marks import Marks
from sordino.app.inputs.answers.parser import AnswerParser, PieceReader, PlainReader
from sordino.app.inputs.answers.reader import Reader, Syntax
from sordino.app.inputs.answers.shipped import ShippedReader, ShippedSyntax
from sordino.app.inputs.chat_template import ChatTemplate
from sordino.app.inputs.structured_output import (
    Shape,
    StructuredOutput,
    checked_grammar,
    refuse_uncheckable,
    steering,
)
from sordino.app.protocol.request import Request
from sordino.replicas.model.grammar import Grammars


class ChatFormat:
    def __init__(
        self,
        template: ChatTemplate,
        control_ids: Mapping[str, int],
        ends: Mapping[int, str],
        shipped: dict[str, Any] | None,
    ) -> None:
        """`ends` are the end tokens. `shipped` is the tokenizer's `response_template`."""
        self.marks = marks = Marks(control_ids, template.source + str(USUAL_THINKING))
        self._by_id = {token: mark for token, mark in marks.by_id.items() if token not in ends}
        self.turns = Turns(
            lambda each: marks.marked(template.sample(each)), [*map(marks.marked, ends.values())]
        )
        usual = [
            Thinking(*map(marks.marked, t)) for t in USUAL_THINKING if t.close in template.source
        ]
        self._syntax = Syntax(form := find_format(self.turns, usual), marks)
        if form.calls and not self._reads_its_own_samples():
            self._syntax = Syntax(replace(form, calls=None), marks)
        # It gives calls only whole, and says too little to write a grammar from.
        self._shipped = (
            ShippedSyntax(shipped, marks) if shipped and not self._syntax.form.calls else None
        )
        self.has_calls = bool(
            self._syntax.form.calls or (shipped and "tool_calls" in shipped["fields"])
        )

    def structure(
        self,
        request: Request,
        spelled_end: str,
        *,
        grammars: Grammars | None,
        takes_grammars: bool,
        encode: Callable[[str], Sequence[int]],
    ) -> StructuredOutput:
        """Work out how the answer to a request is constrained, stopped and parsed.

        `spelled_end` is the end of its prompt, with control tokens. `takes_grammars` says whether
        the pool's engine does, and `encode` tokenises markup.
        """
        end = self.marks.marked(spelled_end)
        shape = self.shape(end) if request.messages else self.plain_shape()
        if takes_grammars:
            grammar = checked_grammar(request, shape, grammars)
            return StructuredOutput(grammar, parser=self.parser(request, end))
        refuse_uncheckable(request, shape)
        prefill, json_schema = steering(request, shape)
        return StructuredOutput(
            json_schema=json_schema,
            prefill=tuple(encode(self.marks.spelled(prefill))) if prefill else (),
            spelled_controls=self.controls(request),
            parser=self.parser(request, end, prefill, Conformance.of(request)),
        )

    def plain_shape(self) -> Shape:
        """For a raw prompt."""
        return Shape(formats.AnswerFormat(), self.marks)

    def shape(self, prompt_end: str) -> Shape:
        thinking = self._syntax.form.thinking
        is_over = thinking and prompt_end.rstrip().endswith(thinking.close)
        return Shape(
            self._syntax.form, self.marks, self._syntax.open_at_end(prompt_end), not is_over
        )

    def parser(
        self,
        request: Request,
        prompt_end: str,
        prefill: str = "",
        conformance: Conformance | None = None,
    ) -> Callable[[bool], AnswerParser] | None:
        """Returns what makes the answer's parser, or None for plain text that needs no check."""
        if not (request.messages or conformance):
            return None

        def make(is_padded: bool) -> AnswerParser:
            if not request.messages:
                return AnswerParser(PlainReader(), {}, conformance=conformance)
            reader: PieceReader = Reader(self._syntax, tools, prompt_end, prefill)
            if self._shipped:
                described = [{"name": name, "parameters": tools[name]} for name in tools]
                reader = ShippedReader(self._shipped, described, prompt_end) if tools else reader
            comes_whole = bool(tools) and not (calls and calls.style == "json")
            holds_calls = (is_padded and comes_whole) or bool(tools and conformance)
            return AnswerParser(
                reader, self._by_id, request.is_single_call, holds_calls, conformance
            )

        tools, calls = (
            {each.name: each.parameters for each in request.may_call},
            self._syntax.form.calls,
        )
        return make

    def controls(self, request: Request) -> tuple[str, ...]:
        """Returns the control tokens by which an answer to this request is parsed."""
        if not request.messages:
            return ()
        form = self._syntax.form if request.may_call else replace(self._syntax.form, calls=None)
        markup = json.dumps([astuple(form), self._syntax.thinkings], ensure_ascii=False)
        marks = {mark for mark in self._by_id.values() if mark in markup}
        if self._shipped and request.may_call:
            marks |= {
                mark for mark in self._by_id.values() if ord(mark) not in self._shipped.unused
            }
        return tuple(sorted(map(self.marks.spelled, marks)))

    def _reads_its_own_samples(self) -> bool:
        """A call must be found alone. Where text has a lead, it must be found after text too."""
        tools = {each["function"]["name"]: each["function"]["parameters"] for each in formats.TOOLS}
        for words in ("", formats.TEXT) if self._syntax.lead else ("",):
            text = self.turns(formats.sample(words, arguments=[formats.ARGUMENTS]))
            pieces = list(Reader(self._syntax, tools, self.turns.header).feed(text, is_last=True))
            arguments = "".join(text for kind, text in pieces if kind == "arguments")
            is_same = arguments.replace(" ", "") == json.dumps(formats.ARGUMENTS).replace(" ", "")
            if not (is_same and ("name", formats.NAMES[0]) in pieces):
                return False
        return True
