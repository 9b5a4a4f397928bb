"""All that one model's chat template says of its answers, checked by reading its own samples."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, replace
from functools import partial
from typing import Any

from sordino.app.inputs.answers import formats
from sordino.app.inputs.answers.calls import Offered
from sordino.app.inputs.answers.conformance import Conformance, keeps_strict_schema
from sordino.app.inputs.answers.formats import USUAL_THINKING, Thinking, Turns, find_format
from sordino.app.inputs.answers.marks import Marks
from sordino.app.inputs.answers.parser import AnswerParser
from sordino.app.inputs.answers.pieces import PieceReader, PlainReader
from sordino.app.inputs.answers.reader import Reader, Start
from sordino.app.inputs.answers.shipped import ShippedReader, ShippedSyntax, shipped_thinkings
from sordino.app.inputs.answers.syntax import Syntax
from sordino.app.inputs.chat_template import ChatTemplate
from sordino.app.inputs.structured_output import (
    Shape,
    StructuredOutput,
    checked_grammar,
    refuse_uncheckable,
    steering,
)
from sordino.app.protocol.request import Message, Request
from sordino.replicas.model.grammar import Grammars
from sordino.replicas.protocol.thoughts import Thoughts


class ChatFormat:
    def __init__(
        self,
        template: ChatTemplate,
        control_ids: Mapping[str, int],
        ends: Mapping[int, str],
        shipped: dict[str, Any] | None,
    ) -> None:
        """Learn how a template's answers are written.

        `ends` are the end tokens. `shipped` is the tokenizer's `response_template`.
        """
        self.marks = marks = Marks(control_ids, template.source + str(USUAL_THINKING))
        self._by_id = {token: mark for token, mark in marks.by_id.items() if token not in ends}
        self.turns = Turns(
            lambda each: marks.marked(template.sample(each)), [*map(marks.marked, ends.values())]
        )
        usual = [each.marked(marks) for each in USUAL_THINKING if each.close in template.source]
        form = find_format(self.turns, usual)
        more_thinkings = shipped_thinkings(shipped, marks) if shipped else []
        self._syntax = Syntax(form, marks, more_thinkings)
        if form.calls and not self._reads_its_own_samples():
            self._syntax = Syntax(replace(form, calls=None), marks, more_thinkings)
        # It gives calls only whole, and says too little to write a grammar from.
        self._shipped: ShippedSyntax | None = None
        if shipped and "tool_calls" in shipped["fields"] and not self._syntax.calls:
            self._shipped = ShippedSyntax(shipped, marks)
        self.has_calls = bool(self._syntax.calls or self._shipped)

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
        shape = Shape(formats.AnswerFormat(), self.marks)
        if request.messages:
            continued = request.messages[-1] if request.continue_final_message else None
            shape = self.shape(self.marks.marked(spelled_end), continued)
        prefill, conformance = "", None
        if takes_grammars:
            structure = StructuredOutput(grammar=checked_grammar(request, shape, grammars))
        else:
            refuse_uncheckable(request, shape)
            prefill, json_schema = steering(request, shape)
            conformance = Conformance.of(request)
            structure = StructuredOutput(
                json_schema=json_schema,
                prefill=tuple(encode(self.marks.spelled(prefill))) if prefill else (),
                spelled_controls=self._controls(request),
            )
        if not (request.messages or conformance):
            return structure
        reader = partial(self._reader, request, shape, spelled_end, prefill, conformance is None)
        return replace(
            structure,
            parser=partial(self._parser, request, reader, conformance),
            thoughts=None if prefill else self._thoughts(request, shape),
        )

    def shape(self, prompt_end: str, continued: Message | None = None) -> Shape:
        """Return what may follow a chat's prompt. `continued` is the message that it ends in."""
        form = self._syntax.form
        if continued and (continued.content or continued.reasoning):
            return Shape(form, self.marks, self._open_in(continued), is_mid_text=True)
        is_over = form.thinking and prompt_end.rstrip().endswith(form.thinking.close)
        return Shape(form, self.marks, self._syntax.open_at_end(prompt_end), not is_over)

    def _open_in(self, continued: Message) -> Thinking | None:
        """Return the thought that a client's unfinished message ends inside, if any."""
        if not continued.content:
            return self._syntax.thinkings[0]
        content, spelled = continued.content.lstrip(), self.marks.spelled
        begun = (each for each in self._syntax.thinkings if content.startswith(spelled(each.open)))
        return next((each for each in begun if spelled(each.close) not in content), None)

    def _thoughts(self, request: Request, shape: Shape) -> Thoughts | None:
        """Return what a replica must know to apply `stop` to the answer alone."""
        if not (request.messages and request.stop) or shape.is_in_content:
            return None
        return self._syntax.thoughts(shape.open_thinking)

    def _reader(
        self, request: Request, shape: Shape, spelled_end: str, prefill: str, checks_strict: bool
    ) -> PieceReader:
        if not request.messages:
            return PlainReader()
        parameters = {each.name: each.parameters for each in request.may_call}
        offered = Offered(parameters, request.is_single_call)
        if checks_strict:
            strict = frozenset(each.name for each in request.may_call if each.strict)
            offered = replace(offered, accepts=partial(keeps_strict_schema, request), strict=strict)
        if self._shipped and parameters:
            return ShippedReader(self._shipped, offered, spelled_end)
        return Reader(self._syntax, offered, Start(shape.open_thinking, shape.is_mid_text), prefill)

    def _parser(
        self,
        request: Request,
        reader: Callable[[], PieceReader],
        conformance: Conformance | None,
        has_one_size: bool,
    ) -> AnswerParser:
        calls, may_call = self._syntax.form.calls, bool(request.may_call)
        comes_whole = may_call and not (calls and calls.style == "json")
        marks = self._by_id if request.messages else {}
        if request.stop_token_ids:  # which, like end tokens, are no part of the answer
            marks = {token: marks[token] for token in marks.keys() - request.stop_token_ids}
        return AnswerParser(
            reader(),
            marks,
            holds_calls=(has_one_size and comes_whole) or (may_call and conformance is not None),
            pads_last_frame=has_one_size and may_call,
            conformance=conformance,
            has_stops=bool(request.stop or request.stop_token_ids),
            may_compile=comes_whole or any(each.strict for each in request.may_call),
        )

    def _controls(self, request: Request) -> tuple[str, ...]:
        """Return the control tokens by which an answer to this request is parsed."""
        if not request.messages:
            return ()
        markup = json.dumps(
            [astuple(self._syntax.form), self._syntax.thinkings], ensure_ascii=False
        )
        marks = {mark for mark in self._by_id.values() if mark in markup}
        if self._shipped and request.may_call:
            marks |= {
                mark for mark in self._by_id.values() if ord(mark) not in self._shipped.unused
            }
        return tuple(sorted(map(self.marks.spelled, marks)))

    def _reads_its_own_samples(self) -> bool:
        """Check that a call is found alone, and where text has a lead, after text too."""
        tools = {each["function"]["name"]: each["function"]["parameters"] for each in formats.TOOLS}
        start = Start(self._syntax.open_at_end(self.turns.header))
        for words in ("", formats.TEXT) if self._syntax.lead else ("",):
            reader = Reader(self._syntax, Offered(tools), start)
            text = self.turns(formats.sample(words, arguments=[formats.ARGUMENTS]))
            pieces = reader.feed(text) + reader.finish("stop")
            arguments = "".join(text for kind, text in pieces if kind == "arguments")
            is_same = arguments.replace(" ", "") == json.dumps(formats.ARGUMENTS).replace(" ", "")
            if not (is_same and ("name", formats.NAMES[0]) in pieces):
                return False
        return True
