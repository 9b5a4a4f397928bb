"""Turns `response_format` and `tools` into a grammar, and refuses one that cannot be followed."""

import json
import re
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from sordino.app.inputs.tool_calls import CallFormat, CallSyntax
from sordino.app.protocol.errors import invalid
from sordino.app.protocol.request import Request
from sordino.replicas.model.grammar import Grammars

# They replace a schema's own. Free white space lets a small model pad an answer for ever.
_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Else text that a grammar forces is tokenised ahead, and a short pattern can force gigabytes.
_NO_FORCING = '%llguidance {"no_forcing": true}'


@dataclass(frozen=True)
class StructuredOutput:
    grammar: str = ""
    json_schema: str = ""
    calls: CallSyntax | None = None


def structured_output(
    request: Request, grammars: Grammars | None, call_format: CallFormat | None
) -> StructuredOutput:
    field = "tools" if request.may_call else "response_format"
    if grammars is None:
        raise invalid(field, "cannot be enforced with this model's tokenizer")
    if request.ignore_eos:
        raise invalid("ignore_eos", f"cannot go with {field}, whose answer must end")
    schema = request.response_format.wanted if request.response_format else None
    rules = {"answer": f"%json {_schema(schema)}"} if schema is not None else {}
    calls = None
    if request.may_call and call_format:
        calls = call_format.syntax([function.name for function in request.may_call])
        rules = _with_calls(rules, request, grammars, call_format, calls)
    grammar = "\n".join(f"{name}: {rule}" for name, rule in ({"start": "answer"} | rules).items())
    grammar = f"{_NO_FORCING}\n{grammar}"
    (matcher := grammars.matcher(grammar)).compute_bitmask()
    if matcher.is_error():
        raise invalid(field, _safe_words(matcher.get_error()))
    return StructuredOutput(grammar, "" if schema is None else json.dumps(schema), calls)


def _with_calls(
    rules: dict[str, str], request: Request, grammars: Grammars, form: CallFormat, calls: CallSyntax
) -> dict[str, str]:
    rules, names = dict(rules), [f"call_{n}" for n in range(len(request.may_call))]
    # Only the template's text is tokenised: llguidance's tokenizer remembers every tenant's words.
    parts = form.before_name, form.before_arguments, form.after_arguments
    before, between, after = (_literal(part, grammars) for part in parts)
    for name, function in zip(names, request.may_call, strict=True):
        head = f"{before} {json.dumps(function.name)} {between}"
        rules[name] = f"{head} {name}_arguments {after}"
        rules[f"{name}_arguments"] = f"%json {_schema(function.parameters | {'type': 'object'})}"
    if request.tool_choice in (None, "auto"):
        if "answer" in rules and calls.opening.startswith(("{", "[")):
            raise invalid("response_format", "with this model, its JSON could be taken for a call")
        # Free text may not begin as a call does, or a call could escape its schema.
        opening = "".join(f"\\x{{{ord(c):x}}}" for c in calls.opening) or "\\x00"
        rules.setdefault("answer", "TEXT")
        rules["TEXT"] = f"/(?s:.*)/ & ~/\\s*{opening}(?s:.*)/"
        names.append("answer")
    return rules | {"start": " | ".join(names)}


def _schema(schema: dict[str, Any]) -> str:
    return json.dumps(schema | {"x-guidance": _OPTIONS})


def _literal(text: str, grammars: Grammars) -> str:
    """A control token has no text in a grammar, and goes by its id."""
    tokenizer, parts = grammars.tokenizer, []
    tokens = tokenizer.tokenize_str(text, parse_special=True)
    for is_special, run in groupby(tokens, tokenizer.is_special_token):
        ids = list(run)
        by_id = " ".join(f"<[{each}]>" for each in ids)
        parts.append(by_id if is_special else json.dumps(tokenizer.decode_str(ids)))
    return " ".join(parts)


def _safe_words(error: str) -> str:
    """The library's own may quote the schema."""
    if keys := re.search(r"Unimplemented keys: \[([\w\s\",$]*)\]", error):
        return f"these keywords cannot be enforced: {keys[1]}"
    if "Unknown format" in error:
        return "the schema names a format that cannot be enforced"
    return "the schema is not valid, allows no value, or is too costly to enforce"
