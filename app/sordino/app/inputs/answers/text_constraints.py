"""Turns a caller's regex, choice or grammar into a rule of llguidance's Lark, or refuses it."""

import json
import re

from llguidance import regex_to_lark

from sordino.app.inputs.answers.arguments import NO_FORCING
from sordino.app.inputs.answers.grammar import UnenforceableError, json_grammar
from sordino.app.protocol import limits
from sordino.app.protocol.errors import invalid
from sordino.app.protocol.gbnf import lark_string
from sordino.app.protocol.json_input import check_json_limits
from sordino.app.protocol.request import Request
from sordino.app.protocol.structured_outputs import StructuredOutputs
from sordino.replicas.model.grammar import byte_matcher

_NO_OPTIONS = re.compile(r"%llguidance\s*+\{\s*+\}")
_INLINE_SCHEMA = re.compile(r"%json\s*+")
_HEAD = f"{NO_FORCING}\nstart: "
# Words in llguidance's errors, which may also quote the grammar, and what each means.
_CAUSES = {
    "look-around": "has a look-ahead or a look-behind, which cannot be enforced",
    "lookarounds": "has a word boundary, which cannot be enforced",
    "backreferences": "has a back-reference, which cannot be enforced",
    "invalid regex": "has a regular expression that is not valid",
    "unknown name": "uses a rule that it does not define",
    "too deeply nested": "is nested too deeply",
    "too big": "is too costly to enforce",
}


def checked_rule(constraint: StructuredOutputs) -> str:
    """Return the body of a rule that matches the answers that the constraint allows."""
    rule = _rule(constraint)
    (matcher := byte_matcher(_HEAD + rule)).compute_bitmask()
    if matcher.is_error():
        error = matcher.get_error()
        causes = (cause for words, cause in _CAUSES.items() if words in error)
        usual = "is not valid, allows no text, or is too costly to enforce"
        raise invalid(constraint.field, next(causes, usual))
    return rule


def follows_constraint(text: str, request: Request) -> bool:
    """Say whether a finished answer keeps to its request's regex, choice or grammar, if any."""
    if (constraint := request.text_constraint) is None:
        return True
    matcher = byte_matcher(_HEAD + _rule(constraint))
    may_be_cut = bool(request.stop or request.stop_token_ids)
    return matcher.consume_tokens(list(text.encode())) and (may_be_cut or matcher.is_accepting())


def check_whitespace_pattern(request: Request) -> None:
    """Refuse a pattern that forbids the one layout that enforced JSON has."""
    options = request.structured_outputs
    if options is None or options.whitespace_pattern is None or not options.is_json:
        return
    matcher = byte_matcher(_HEAD + _regex(options.whitespace_pattern))
    if not (matcher.is_accepting() and matcher.consume_token(ord(" ")) and matcher.is_accepting()):
        raise invalid(
            "structured_outputs.whitespace_pattern",
            "must allow both no space and one, since JSON has one space after `,` and `:` alone",
        )


def _rule(constraint: StructuredOutputs) -> str:
    if constraint.choice is not None:
        lark = f"start: CHOICE\nCHOICE: {' | '.join(map(lark_string, constraint.choice))}"
    else:
        source = constraint.regex or constraint.grammar or ""
        # The time to compile a row of repeats grows with the square of their number.
        if sum(map(source.count, "?*+{")) > limits.GRAMMAR_REPEATS:
            problem = f"has more than {limits.GRAMMAR_REPEATS} of the signs ? * + and {{"
            raise invalid(constraint.field, problem)
        if constraint.regex is not None:
            if source.replace("\\\\", "").endswith("\\"):  # llguidance alone would take it
                raise invalid(constraint.field, _CAUSES["invalid regex"])
            lark = f"start: {_regex(source)}"
        elif constraint.gbnf:
            lark = constraint.gbnf.as_lark()
        else:
            lark = _checked_lark(source, constraint.field)
    # A grammar of its own, so that its names and its `%ignore` reach nothing around it.
    return f"%lark {{\n{lark}\n}}"


def _regex(pattern: str) -> str:
    """Write a regex in Lark. As in a JSON schema, its digits and word characters are ASCII."""
    return f"/{regex_to_lark(pattern or '(?:)', 'dw')}/"


def _checked_lark(source: str, field: str) -> str:
    """Refuse what could overflow llguidance's stack, which would end the process.

    It looks inside strings and comments too, so it need not agree with llguidance on their ends.
    """
    if sum(map(source.count, ":([")) > limits.GRAMMAR_PARTS:
        raise invalid(
            field, f"in Lark, has more than {limits.GRAMMAR_PARTS} of the signs : ( and ["
        )
    source = _NO_OPTIONS.sub("", source)
    if "%llguidance" in source:
        raise invalid(field, "may not set options with %llguidance")
    schemas = []
    for found in _INLINE_SCHEMA.finditer(source):
        try:
            schema, end = json.JSONDecoder().raw_decode(source, found.end())
        except (ValueError, RecursionError):
            raise invalid(field, "has a %json that no JSON schema follows") from None
        check_json_limits(source[found.end() : end].encode(), field)
        schemas.append(schema)
    try:
        json_grammar({"anyOf": schemas})
    except UnenforceableError as error:
        raise invalid(field, str(error)) from None
    return source
