"""vLLM's `structured_outputs`: a schema, a regex, a choice or a grammar for the answer."""

import re
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from sordino.app.protocol import limits
from sordino.app.protocol.errors import invalid
from sordino.app.protocol.gbnf import Gbnf, GbnfError, gbnf_string
from sordino.app.protocol.json_input import read_json
from sordino.app.protocol.strict import Strict, is_larger

_KINDS = "json", "json_object", "regex", "choice", "grammar"
_LARK_START = re.compile(r"^[ \t]*+[?!]?start[ \t]*+:(?!:)", re.MULTILINE)
# The keywords whose values are schemas or lists of them, and those that hold schemas by name.
_SUBSCHEMAS = "items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"
_NAMED_SUBSCHEMAS = "properties", "patternProperties", "$defs", "definitions"


class StructuredOutputs(Strict):
    """Has exactly one kind of constraint."""

    definition: dict[str, Any] | None = Field(default=None, alias="json", repr=False)
    json_object: Literal[True] | None = None
    regex: str | None = Field(default=None, repr=False)
    choice: Annotated[list[str], Field(fail_fast=True)] | None = Field(
        default=None, min_length=1, repr=False
    )
    grammar: str | None = Field(default=None, min_length=1, repr=False)  # GBNF, or Lark
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = Field(default=None, max_length=256, repr=False)

    @field_validator("definition", mode="before")
    @classmethod
    def _read_text(cls, schema: object) -> object:
        if isinstance(schema, str):
            return read_json(schema.encode(), "structured_outputs.json")
        return schema

    @model_validator(mode="after")
    def _has_one_kind(self) -> Self:
        if len(self._given) != 1:
            raise ValueError(f"must have exactly one of {', '.join(_KINDS)}")
        return self

    @property
    def _given(self) -> dict[str, object]:
        values = self.definition, self.json_object, self.regex, self.choice, self.grammar
        return {kind: each for kind, each in zip(_KINDS, values, strict=True) if each is not None}

    @property
    def field(self) -> str:
        """Return the name by which an error points to the constraint."""
        (kind,) = self._given
        return f"structured_outputs.{kind}"

    @property
    def is_json(self) -> bool:
        return self.definition is not None or bool(self.json_object)

    @cached_property
    def schema_wanted(self) -> dict[str, Any] | None:
        if self.definition is None:
            return {"type": "object"} if self.json_object else None
        return _closed(self.definition) if self.disable_additional_properties else self.definition

    @cached_property
    def gbnf(self) -> Gbnf | None:
        """Read the grammar, unless there is none or it is in Lark."""
        if self.grammar is None or _LARK_START.search(self.grammar):
            return None
        try:
            return Gbnf(self.grammar)
        except GbnfError as error:
            raise invalid(self.field, str(error)) from None

    @cached_property
    def portable_gbnf(self) -> str | None:
        """Write the constraint for a server that takes GBNF, if such a server can follow it."""
        if self.choice is not None:
            return f"root ::= {' | '.join(map(gbnf_string, self.choice))}"
        return self.gbnf.as_portable() if self.gbnf else None

    def check(self) -> None:
        """Check its size, and then work out here, off the event loop, what the loop will read."""
        if is_larger(self._given, limits.SCHEMA_BYTES):
            raise invalid(self.field, f"has more than {limits.SCHEMA_BYTES} bytes")
        _ = self.schema_wanted, self.portable_gbnf


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    """Copy a schema, and forbid other properties wherever it lists some and is silent on others."""

    def closed(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(closed, value))
        return _closed(value) if isinstance(value, dict) else value

    copy = dict(schema)
    for keyword, value in schema.items():
        if keyword in _SUBSCHEMAS:
            copy[keyword] = closed(value)
        elif keyword in _NAMED_SUBSCHEMAS and isinstance(value, dict):
            copy[keyword] = {name: closed(each) for name, each in value.items()}
    if "properties" in schema or "patternProperties" in schema:
        copy.setdefault("additionalProperties", False)
    return copy
