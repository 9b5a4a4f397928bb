"""Decides what is enforced of `response_format` and `tools`, and refuses what cannot be."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from sordino.app.inputs.answers.arguments import properties_of
from sordino.app.inputs.answers.conformance import strict_schemas
from sordino.app.inputs.answers.formats import AnswerFormat, CallFormat, Thinking
from sordino.app.inputs.answers.grammar import (
    ANY_TEXT,
    MOST_PROPERTIES,
    SPACE,
    Grammar,
    Signature,
    UnenforceableError,
    json_grammar,
)
from sordino.app.inputs.answers.marks import ID, INDEX, NAME, Marks, atoms
from sordino.app.inputs.answers.parser import AnswerParser
from sordino.app.inputs.answers.text_constraints import check_whitespace_pattern, checked_rule
from sordino.app.protocol import limits
from sordino.app.protocol.errors import invalid
from sordino.app.protocol.request import Request
from sordino.app.protocol.strict import is_larger
from sordino.replicas.model.grammar import Grammars, byte_matcher
from sordino.replicas.protocol.thoughts import Thoughts

_TOO_LARGE = f"a strict schema may have {limits.SCHEMA_BYTES} bytes at most"
_SPACE_WITHOUT_INDENTATION = r"/\s{0,3}\n| /?"  # since a reply keeps its first line's indentation


@dataclass(frozen=True)
class StructuredOutput:
    grammar: str = ""
    json_schema: str = ""  # for a server that takes no grammar
    prefill: tuple[int, ...] = ()  # added to the prompt, to steer such a server
    spelled_controls: tuple[str, ...] = ()  # that the parser needs such a server to spell out
    # Makes the parser, given whether frames must have one size. It is None for plain text.
    parser: Callable[[bool], AnswerParser] | None = field(default=None, repr=False)
    thoughts: Thoughts | None = None  # that may come before the answer, to which `stop` applies


@dataclass(frozen=True)
class Shape:
    """What an answer to one prompt may look like."""

    form: AnswerFormat
    marks: Marks
    open_thinking: Thinking | None = None  # that the prompt ends inside
    may_think: bool = False
    is_mid_text: bool = False  # the prompt ends in a thought or a text that the client began

    @property
    def is_in_content(self) -> bool:
        return self.is_mid_text and not self.open_thinking

    @property
    def text_start(self) -> str:
        """Return the markup that the model has yet to write before its text."""
        return "" if self.is_in_content else self.form.around_text[0]


def checked_grammar(request: Request, shape: Shape, grammars: Grammars | None) -> str:
    """Return the answer's grammar, or nothing. A tool that is not strict is enforced if it can."""
    check_whitespace_pattern(request)
    _refuse_late_start(request, shape)
    field, calls = "tools" if request.may_call else request.format_field, shape.form.calls
    is_needed = (
        request.schema_wanted is not None
        or request.text_constraint is not None
        or request.must_call
        or any(f.strict for f in request.may_call)
    )
    # Elsewhere models stray too far from their templates for a grammar that nobody asked for.
    is_safe = calls and calls.style == "json" and calls.trigger and not shape.form.reopen
    if not (is_needed or (request.may_call and is_safe and grammars and not request.ignore_eos)):
        return ""
    if grammars is None or (request.may_call and calls is None):
        raise invalid(field, "cannot be enforced with this model's tokenizer and chat template")
    if request.ignore_eos:
        raise invalid("ignore_eos", f"cannot go with {field}, whose answer must end")
    problem = _TOO_LARGE
    for signatures in _attempts(request):
        try:
            grammar = _grammar(Grammar(grammars, shape.marks), request, shape, signatures)
            (matcher := grammars.matcher(grammar)).compute_bitmask()
            if not matcher.is_error():
                return grammar
            problem = _safe_words(matcher.get_error())
        except UnenforceableError as error:
            problem = str(error)
    if is_needed:
        raise invalid(field, problem)
    return ""


def refuse_uncheckable(request: Request, shape: Shape) -> None:
    """Refuse a constraint that, with no grammar, cannot be steered for or checked at the end."""
    _refuse_late_start(request, shape)
    field, schemas = "tools" if request.may_call else request.format_field, strict_schemas(request)
    if request.text_constraint:
        checked_rule(request.text_constraint)
    if request.must_call and shape.form.calls is None:
        raise invalid("tool_choice", "cannot be enforced with this model's chat template")
    if request.ignore_eos and (schemas or request.must_call):
        raise invalid("ignore_eos", f"cannot go with {field}, whose answer must end")
    if request.may_call and is_larger(schemas, limits.SCHEMA_BYTES):
        raise invalid(field, _TOO_LARGE)
    for schema in schemas:
        try:
            (matcher := byte_matcher(json_grammar(schema))).compute_bitmask()
        except UnenforceableError as error:
            raise invalid(field, str(error)) from None
        if matcher.is_error():
            raise invalid(field, _safe_words(matcher.get_error()))


def steering(request: Request, shape: Shape) -> tuple[str, str]:
    """Return how an answer with no grammar is made to begin, and the schema of its rest."""
    form, schema, functions = shape.form, request.schema_wanted, request.may_call
    closed = f"{shape.open_thinking.close}{form.reopen}" if shape.open_thinking else ""
    if schema is not None:
        return closed + shape.text_start, json.dumps(schema)
    if request.text_constraint:
        return closed + shape.text_start, ""
    if not (request.must_call and (calls := form.calls)):
        return "", ""
    if len(functions) > 1:
        return closed + re.split(f"[{ID}{NAME}]", calls.first)[0], ""
    (only,) = functions
    past_calls = sum(len(each.tool_calls) for each in request.messages or ())
    blanks = {ord(NAME): only.name, ord(ID): "call00000", ord(INDEX): str(past_calls)}
    head = f"{calls.first}{only.name}{calls.middle}".translate(blanks).rstrip(" ")
    if only.strict and calls.style == "json":
        return closed + head, json.dumps(only.parameters | {"type": "object"})
    return closed + head, ""


def _refuse_late_start(request: Request, shape: Shape) -> None:
    """Refuse what must begin an answer, if the client has already begun that answer's text."""
    if not shape.is_in_content:
        return
    if request.schema_wanted is not None:
        problem = f"cannot go with {request.format_field}, whose JSON must be the whole answer"
        raise invalid("continue_final_message", problem)
    calls = shape.form.calls
    if request.must_call and calls and (calls.is_bare or shape.form.reopen):
        problem = "cannot go with a forced call, since this model makes none in the midst of a text"
        raise invalid("continue_final_message", problem)


def _attempts(request: Request) -> Iterator[list[Signature]]:
    """Yield the tools' signatures to try in a grammar, the fullest first.

    A tool that is not strict has first all that can be enforced, and then only its keys.
    """
    functions = request.may_call
    if not is_larger([each.parameters for each in functions], limits.SCHEMA_BYTES):
        yield [Signature(each.name, each.parameters, not each.strict) for each in functions]
    if not all(each.strict for each in functions):
        yield [
            Signature(f.name, f.parameters if f.strict else _keys_alone(f.parameters), not f.strict)
            for f in functions
        ]


def _keys_alone(parameters: dict[str, object]) -> dict[str, object]:
    return {"properties": {key: {} for key in islice(properties_of(parameters), MOST_PROPERTIES)}}


def _grammar(grammar: Grammar, request: Request, shape: Shape, signatures: list[Signature]) -> str:
    form, schema, options = shape.form, request.schema_wanted, list[str]()
    before, after = grammar.literal(shape.text_start), grammar.literal(form.around_text[1])
    if signatures and form.calls:
        options.append(f"{SPACE} {grammar.calls(form.calls, signatures, request.is_single_call)}")
    if schema is not None and not request.must_call:
        if signatures and form.calls and form.calls.is_bare:
            raise UnenforceableError("with this model, JSON could be taken for a call")
        options.append(f"{before} {grammar.json(schema)} {after}")
    elif request.text_constraint:
        options.append(f"{before} {grammar.rule(checked_rule(request.text_constraint))} {after}")
    elif form.calls and not request.must_call:
        options += _text_and_calls(grammar, shape, form.calls, signatures, request.is_single_call)
    body = grammar.rule(" | ".join(options))
    if not (thinking := shape.open_thinking or (form.thinking if shape.may_think else None)):
        return grammar.text(body)
    space = _SPACE_WITHOUT_INDENTATION if request.text_constraint else SPACE
    rest = f"{grammar.until(thinking.close)} {grammar.literal(form.reopen)} {space} {body}"
    if shape.open_thinking:
        return grammar.text(rest)
    return grammar.text(f"{SPACE} {grammar.literal(thinking.open)} {rest} | {body}")


def _text_and_calls(
    grammar: Grammar,
    shape: Shape,
    calls: CallFormat,
    signatures: list[Signature],
    is_single: bool,
) -> list[str]:
    """Return the alternatives for an answer that may have text.

    Text may not hold a call's start, or a call could escape its schema.
    """
    form = shape.form
    before, after = grammar.literal(shape.text_start), grammar.literal(form.around_text[1])
    if calls.trigger and not form.around_text[0]:
        trigger = calls.trigger
        return [
            f"{grammar.until('')} {after}",
            f"{grammar.until(trigger)} {grammar.calls(calls, signatures, is_single, trigger)}",
        ]
    start = "".join(atoms(calls.first.lstrip())[:1]) if calls.is_bare else ""
    escaped = "".join(f"\\x{{{ord(each):x}}}" for each in start or "\0")
    return [
        f"{before} {grammar.until('', rf'{ANY_TEXT} & ~/[[:space:]]*{escaped}(?s:.*)/')} {after}"
    ]


def _safe_words(error: str) -> str:
    """Reword an error of llguidance, whose own words may quote the schema."""
    if keys := re.search(r"Unimplemented keys: \[([\w\s\",$]*)\]", error):
        return f"these keywords cannot be enforced: {keys[1]}"
    if "Unknown format" in error:
        return "the schema names a format that cannot be enforced"
    return "the schema is not valid, allows no value, or is too costly to enforce"
