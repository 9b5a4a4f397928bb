"""The parts of an answer's grammar: markup, text, JSON, and calls in the model's format."""

import json
import re
from collections.abc import Sequence
from itertools import chain, groupby
from typing import Any, NamedTuple

from sordino.app.inputs.answers.arguments import (
    NO_FORCING,
    NOTES,
    Schema,
    branches,
    listed_strings,
    properties_of,
)
from sordino.app.inputs.answers.formats import CallFormat, KeyValues
from sordino.app.inputs.answers.marks import ID, INDEX, NAME, Marks
from sordino.app.inputs.answers.parameter_kinds import ParameterKinds
from sordino.replicas.model.grammar import Grammars

# They replace a schema's own. Free white space lets a small model pad an answer for ever.
_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LENIENT = _OPTIONS | {"lenient": True, "coerce_one_of": True}
_MOST_CHARACTERS = 2**21
# llguidance recurses along references and properties, and a stack that overflows ends the process.
_MOST_PARTS, MOST_PROPERTIES = 1000, 200
_NOTES = NOTES | {"type"}
_LISTS = "required", "prefixItems", "items", "allOf", "anyOf", "oneOf"
_OF_STRINGS = {"enum", "const", "minLength", "maxLength", "pattern"}
_OF_PARAMETERS = {"properties", "required", "additionalProperties", "$defs", "definitions"}
ANY_TEXT, SPACE = "/(?s:.*)/", r"/\s{1,4}/?"


class UnenforceableError(Exception):
    """Its message quotes nothing of a schema but keywords."""


class Signature(NamedTuple):
    name: str
    parameters: Schema
    is_lenient: bool = False  # what cannot be enforced is left out


class Grammar:
    """Each method gives an expression in llguidance's Lark, and adds the rules that it needs."""

    def __init__(self, grammars: Grammars, marks: Marks) -> None:
        self._tokenizer, self._marks = grammars.tokenizer, marks
        self._names: dict[tuple[str, str], str] = {}
        self._characters = 0

    def text(self, start: str) -> str:
        """Return the whole grammar, with every rule that was added."""
        lines = [NO_FORCING, f"start: {start}"]
        for (kind, body), name in self._names.items():
            lines.append(f"{name}[lazy]: {body}" if kind == "lazy" else f"{name}: {body}")
        return "\n".join(lines)

    def rule(self, body: str, kind: str = "rule") -> str:
        if (kind, body) not in self._names:
            if (characters := self._characters + len(body)) > _MOST_CHARACTERS:
                raise UnenforceableError("the schema is too costly to enforce")
            name = f"{kind}_{len(self._names)}"
            self._names[kind, body] = name.upper() if kind == "terminal" else name
            self._characters = characters
        return self._names[kind, body]

    def json(self, schema: Schema, is_lenient: bool = False) -> str:
        return self.rule(_json_rule(schema, is_lenient))

    def literal(self, markup: str, name: str = "") -> str:
        """Return an expression for some markup.

        It goes a character at a time, since the lexer never backs up and pieces often begin alike.
        """
        parts = []
        blanks = {ID: "/[a-zA-Z0-9]{9}/", NAME: json.dumps(name), INDEX: "/[0-9]{1,6}/"}
        for piece in re.split(f"([{ID}{NAME}{INDEX}])", markup):
            if piece in blanks:
                parts.append(blanks[piece])
            else:
                parts += [
                    f"<[{r}]>" if isinstance(r, int) else " ".join(map(_quoted, r))
                    for r in self._runs(piece)
                ]
        return self.rule(" ".join(parts)) if parts else '""'

    def until(self, marker: str, text: str = ANY_TEXT) -> str:
        """Return an expression for text, and then the marker."""
        runs = self._runs(marker)
        first = runs.pop(0) if runs and isinstance(runs[0], str) else ""
        body = f"({text}) {_quoted(str(first))}" if first else text
        rest = (f"<[{run}]>" if isinstance(run, int) else _quoted(run) for run in runs)
        # No text holds a control token, so before one it needs no telling where to stop.
        return " ".join([self.rule(body, "lazy" if str(first).strip() else "terminal"), *rest])

    def calls(
        self, form: CallFormat, signatures: Sequence[Signature], is_single: bool, opened: str = ""
    ) -> str:
        """Return an expression for a turn's calls.

        `opened` is the start of the first call, if the caller has it in the grammar already.
        """

        def one(before: str) -> str:
            options = (
                " ".join((self.literal(before, each.name), _quoted(each.name), middle, arguments))
                for each, arguments in zip(signatures, all_arguments, strict=True)
            )
            return self.rule(" | ".join(options))

        middle = self.literal(form.middle)
        all_arguments = [
            self._pairs(form, form.pairs, each)
            if form.pairs
            else self.json(each.parameters | {"type": "object"}, each.is_lenient)
            for each in signatures
        ]
        end = f"{self.literal(form.last.rstrip())} {SPACE}"
        more = "" if is_single or form.between is None else f"{one(form.between)}*"
        return f"{one(form.first.lstrip().removeprefix(opened))} {more} {end}"

    def _pairs(self, form: CallFormat, pairs: KeyValues, signature: Signature) -> str:
        """Return an expression for a call's pairs, in the schema's order.

        It is built from the last pair back, as what may follow some pair and what may follow none.
        """
        parameters = signature.parameters
        if not signature.is_lenient:
            _refuse_others(parameters, _OF_PARAMETERS)
        if len(properties_of(parameters)) > MOST_PROPERTIES:
            raise UnenforceableError(
                f"this model's calls take {MOST_PROPERTIES} parameters at most"
            )
        required = names if isinstance(names := parameters.get("required"), list) else []
        after_some, after_none = '""', self.literal(pairs.none)
        for key, schema in reversed(properties_of(parameters).items()):
            values = (
                self._value(form, pairs, each, signature)
                for each in branches(schema, parameters) or [{}]
            )
            rest = f"{_quoted(key)} {self.rule(' | '.join(values))} {after_some}"
            as_later = f"{self.literal(pairs.join)} {rest}"
            as_first = f"{self.literal(pairs.first)} {rest}"
            if key not in required:
                as_later, as_first = f"{as_later} | {after_some}", f"{as_first} | {after_none}"
            after_some, after_none = self.rule(as_later), self.rule(as_first)
        return after_none

    def _value(
        self, form: CallFormat, pairs: KeyValues, schema: Schema, signature: Signature
    ) -> str:
        is_listed = bool(choices := listed_strings(schema))
        is_unstated = schema.keys() <= NOTES
        is_string = is_unstated or ParameterKinds(signature.parameters).is_string(schema)
        if form.style == "python" or not is_string:
            shared = {
                n: signature.parameters[n]
                for n in ("$defs", "definitions")
                if n in signature.parameters
            }
            value = self.json(
                schema | shared if "$ref" in json.dumps(schema) else schema, signature.is_lenient
            )
            if schema.get("type") == "boolean" and schema.keys() <= _NOTES and form.style == "tags":
                value = f'({value} | "True" | "False")'  # as some templates write them
            return f"{self.literal(pairs.other[0])} {value} {self.literal(pairs.other[1])}"
        text = " | ".join(map(_quoted, choices)) if is_listed else ANY_TEXT
        if not signature.is_lenient:
            _refuse_others(schema, _OF_STRINGS)
            text = " & ".join([f"({text})", *_string_limits(schema)])
        return f"{self.literal(pairs.string[0])} {self.until(pairs.string[1], text)}"

    def _runs(self, markup: str) -> list[int | str]:
        """Split markup into control tokens' ids and the text between them.

        Only a template's text may come here, since llguidance's tokenizer remembers every word.
        """
        tokens = self._tokenizer.tokenize_str(self._marks.spelled(markup), parse_special=True)
        runs: list[int | str] = []
        for is_special, run in groupby(tokens, self._tokenizer.is_special_token):
            ids = list(run)
            runs += ids if is_special else [self._tokenizer.decode_str(ids)]
        return runs


def json_grammar(schema: Schema) -> str:
    """Return a whole grammar for one JSON value."""
    return f"{NO_FORCING}\nstart: {_json_rule(schema, is_lenient=False)}"


def _json_rule(schema: Schema, is_lenient: bool) -> str:
    _check(schema)
    return f"%json {json.dumps(schema | {'x-guidance': _LENIENT if is_lenient else _OPTIONS})}"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _string_limits(schema: Schema) -> list[str]:
    limits, (least, most) = [], (schema.get(name) for name in ("minLength", "maxLength"))
    if not all(each is None or type(each) is int for each in (least, most)):
        raise UnenforceableError("the schema is not valid")
    if least or most is not None:
        limits.append(f"/(?s:.{{{least or 0},{'' if most is None else most}}})/")
    if pattern := str(schema.get("pattern", "")):
        inner = re.sub(
            r"(\\.)|/|\n",
            lambda m: m[1] or rf"\x{ord(m[0]):02x}",
            pattern.removeprefix("^").removesuffix("$"),
        )
        before = "" if pattern.startswith("^") else "(?s:.*)"
        after = "" if pattern.endswith("$") else "(?s:.*)"
        limits.append(f"/{before}(?:{inner}){after}/")
    return limits


def _refuse_others(schema: Schema, known: set[str]) -> None:
    if schema.keys() - _NOTES - known:
        raise UnenforceableError(
            f"in this model's calls, only these can be enforced there: {', '.join(sorted(known))}"
        )


def _check(schema: Schema) -> None:
    waiting: list[Any] = [schema]
    parts = 0
    while waiting:
        if isinstance(each := waiting.pop(), list):
            waiting += each
        elif isinstance(each, dict):
            waiting += each.values()
            parts += 1 + _unwritten_parts(each)
            _refuse_dead_end(each)
    if parts > _MOST_PARTS:
        raise UnenforceableError(f"a schema that is enforced may have {_MOST_PARTS} subschemas")


def _unwritten_parts(schema: Schema) -> int:
    """Count the subschemas that are no objects: `true`, and required names not described."""
    properties = properties_of(schema)
    listed = (each for name in _LISTS if isinstance(each := schema.get(name), list))
    others = [each for each in chain(properties.values(), *listed) if not isinstance(each, dict)]
    return sum(not (isinstance(each, str) and each in properties) for each in others)


def _refuse_dead_end(schema: Schema) -> None:
    """Refuse a schema in which an answer could be left with no key to write.

    llguidance offers another key even where the patterns allow only keys that are used up.
    """
    patterns = found if isinstance(found := schema.get("patternProperties"), dict) else {}
    if schema.get("properties") and any(re.fullmatch(r"\^[^*+]*\$", each) for each in patterns):
        raise UnenforceableError("beside properties, patternProperties must allow endless names")
