"""Gets the whole of each tool into the prompt, whatever part of it the template would show."""

import json
from collections.abc import Sequence
from typing import Any

from sordino.app.inputs.answers import formats
from sordino.app.inputs.answers.arguments import branches, properties_of
from sordino.app.inputs.chats.history import Call, Json, Turn
from sordino.app.inputs.chats.tracers import Tracers
from sordino.app.inputs.chats.writer import USER_WORDS, Writer
from sordino.app.protocol.errors import invalid

_QUESTION = Turn("user", USER_WORDS)
_SIMPLE_TYPES = "string", "integer", "number", "boolean"
_NAME_TABLES = "properties", "$defs", "definitions"
_UNIONS = "anyOf", "oneOf", "allOf"
_LABELS = "title", "$schema"  # generators add these, and they say nothing about the arguments
_KEYWORDS = "type", "description", "properties", "required", "nullable", "items", "enum", "title"
_UNUSUAL_PARAMETERS: Json = {
    "properties": {"a": {"description": "It.", "sordino": [{"b": 1}], "type": "string"}},
    "required": ["a"],
    "sordino": True,
    "type": "object",
}


class ToolStyle:
    """Learns how one template shows tools, and makes up for what it leaves out."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._chat = [_QUESTION]
        self.needs_system = False
        if not self._shows_names():
            self._chat = [Turn("system", "Be so."), _QUESTION]
            self.needs_system = self._shows_names()
        self.shows_tools = self._shows_names()
        self._shows_any_schema = _compact(_json(_UNUSUAL_PARAMETERS)) in _compact(
            self._prompt_with(_UNUSUAL_PARAMETERS)
        )
        self._unshown_keywords = self._find_unshown_keywords()
        self._unshown_names = self._find_unshown_names()
        self._call_example = _call_example(writer)

    def completed(self, tools: Sequence[Json], cautious: bool = False) -> list[Json]:
        """Return the tools, with all that the template would leave out added to descriptions.

        A template that shows any schema whole is trusted, unless `cautious` is set.
        """
        if not tools or (self._shows_any_schema and not cautious):
            return list(tools)
        tools = list(map(self._with_unshown_parameters_described, tools))
        completed = self._with_losses_described(tools)
        if completed and self._writer.write(self._chat, completed) is not None:
            return completed
        simplified = list(map(_simplified, tools))
        if self._writer.write(self._chat, simplified) is None:
            raise invalid("tools", "the model's chat template refuses them")
        return simplified

    def as_instruction(self, tools: Sequence[Json]) -> str:
        """Describe the tools in words, for a template that writes calls but lists no tools."""
        lines = ["# Tools", "", "You may call these functions, whose parameters are JSON schemas:"]
        lines += [_json(tool["function"]) for tool in tools]
        if self._call_example:
            lines += ["", "Write a call in exactly this form:", self._call_example]
        return "\n".join(lines)

    def _shows_names(self) -> bool:
        prompt = self._writer.write(self._chat, formats.TOOLS) or ""
        return all(name in prompt for name in formats.NAMES)

    def _prompt_with(self, parameters: Json) -> str:
        tool = _with_function(formats.TOOLS[0], parameters=parameters)
        return self._writer.write(self._chat, [tool]) or ""

    def _find_unshown_keywords(self) -> set[str]:
        """Return which of `required` and `type` change nothing. No tracer can go into those."""
        as_integer = {"a": _UNUSUAL_PARAMETERS["properties"]["a"] | {"type": "integer"}}
        changes: Json = {"required": {"required": []}, "type": {"properties": as_integer}}
        unchanged = self._prompt_with(_UNUSUAL_PARAMETERS)
        return {
            keyword
            for keyword, change in changes.items()
            if self._prompt_with(_UNUSUAL_PARAMETERS | change) == unchanged
        }

    def _find_unshown_names(self) -> set[str]:
        """Return the parameters' names that the template takes for a schema's keywords, and skips.

        A tracer in such a name would hide the loss.
        """
        tracers = Tracers()
        marks = {name: tracers.new() for name in ("a", *_KEYWORDS)}
        properties = {name: {"type": "string", "description": marks[name]} for name in marks}
        prompt = self._prompt_with(_UNUSUAL_PARAMETERS | {"properties": properties})
        if marks["a"] not in prompt:
            return set()
        return {name for name in _KEYWORDS if marks[name] not in prompt}

    def _with_unshown_parameters_described(self, tool: Json) -> Json:
        unshown = _only(properties_of(tool["function"]["parameters"]), self._unshown_names)
        if not unshown:
            return tool
        function = _with_schema_in_description(tool["function"], {"properties": unshown})
        return tool | {"function": function}

    def _with_losses_described(self, tools: Sequence[Json]) -> list[Json] | None:
        """Render the tools alone with a tracer in every value, and describe what did not show."""
        tracers = Tracers()
        schemas = [
            _TracedSchema(tool["function"]["parameters"], tracers, self._unshown_names)
            for tool in tools
        ]
        pairs = list(zip(tools, schemas, strict=True))
        traced = [_with_function(tool, parameters=schema.traced) for tool, schema in pairs]
        rendered = self._writer.write(self._chat, traced)
        if rendered is None:
            return None
        shown = set(tracers.places_in(rendered))
        return [self._described(tool, schema, shown) for tool, schema in pairs]

    def _described(self, tool: Json, schema: "_TracedSchema", shown: set[str]) -> Json:
        parameters = tool["function"]["parameters"]
        properties = {}
        for name, each in properties_of(parameters).items():
            if isinstance(each, dict):
                lost = schema.lost_keywords(name, shown) | (self._unshown_keywords & {"type"})
                each = _with_schema_in_description(each, _only(each, lost))
            properties[name] = each
        lost = schema.lost_keywords(None, shown) | (self._unshown_keywords & {"required"})
        function = _with_schema_in_description(tool["function"], _only(parameters, lost))
        if properties and "properties" not in lost:
            function = function | {"parameters": parameters | {"properties": properties}}
        return tool | {"function": function}


class _TracedSchema:
    """A tool's parameters with tracers, which are kept by parameter and by keyword."""

    def __init__(self, parameters: Json, tracers: Tracers, unshown_names: set[str]) -> None:
        self._tracers = tracers
        self._unshown_names = unshown_names
        # The schema's own keywords are under None.
        self._kept: dict[str | None, dict[str, list[str]]] = {}
        properties = properties_of(parameters)
        if not properties:
            self.traced = self._traced_keywords(None, parameters)
            return
        own = {keyword: value for keyword, value in parameters.items() if keyword != "properties"}
        traced = {name: self._traced_keywords(name, each) for name, each in properties.items()}
        self.traced = self._traced_keywords(None, own) | {"properties": traced}

    def lost_keywords(self, parameter: str | None, shown: set[str]) -> set[str]:
        kept = self._kept.get(parameter, {})
        return {keyword for keyword, tracers in kept.items() if not shown.issuperset(tracers)}

    def _traced_keywords(self, parameter: str | None, schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        kept = self._kept[parameter] = {keyword: [] for keyword in schema}
        return {key: self._traced(key, value, kept[key]) for key, value in schema.items()}

    def _traced(self, keyword: str, value: Any, kept: list[str]) -> Any:
        def tracer() -> str:
            kept.append(self._tracers.new())
            return kept[-1]

        if keyword in ("type", "required", *_LABELS) or value is None:
            return value
        if keyword == "additionalProperties" and isinstance(value, bool):
            return value
        if keyword in _NAME_TABLES and isinstance(value, dict):
            if self._unshown_names & value.keys():
                tracer()  # which goes nowhere, and so counts as lost
            return {name + tracer(): self._traced("", each, kept) for name, each in value.items()}
        if isinstance(value, dict):
            traced = {key: self._traced(key, each, kept) for key, each in value.items()}
            # A branch may hold nothing but a type, which takes no tracer.
            return {"description": tracer()} | traced if _is_bare_branch(keyword, value) else traced
        if isinstance(value, list):
            return [self._traced(keyword, each, kept) for each in value]
        return value + tracer() if isinstance(value, str) else int(tracer())


def _is_bare_branch(keyword: str, schema: Json) -> bool:
    return keyword in (*_UNIONS, "additionalProperties") and "description" not in schema


def _simplified(tool: Json) -> Json:
    """Give each parameter one plain type and its schema as a description."""
    parameters = tool["function"]["parameters"]
    properties = {}
    for name, schema in properties_of(parameters).items():
        kinds = (each.get("type") for each in branches(schema, parameters))
        kind = next((each for each in kinds if each != "null"), None)
        properties[name] = {
            "type": kind if kind in _SIMPLE_TYPES else "string",
            "description": f"Its exact schema: {_json(schema)}",
        }
    required = parameters.get("required")
    names = [each for each in required if isinstance(each, str)] if type(required) is list else []
    rest = _only(parameters, parameters.keys() - {"type", "properties", *_LABELS})
    function = _with_schema_in_description(tool["function"], rest)
    plain = {"type": "object", "properties": properties, "required": names}
    return tool | {"function": function | {"parameters": plain}}


def _with_schema_in_description(described: Json, keywords: Json) -> Json:
    if not keywords:
        return described
    description = f"{described.get('description', '')} Schema: {_json(keywords)}"
    return described | {"description": description.lstrip()}


def _call_example(writer: Writer) -> str:
    """Return a call as the template writes it, without the markup that stands round any answer."""
    before, _, after = writer.sample(formats.sample(formats.TEXT)).partition(formats.TEXT)
    call = formats.sample(arguments=[{"PARAMETER": "VALUE"}])
    example = Call(number=0, id=formats.IDS[0], name=formats.NAMES[0], arguments={})
    call["tool_calls"][0]["id"] = writer.id_of(example)
    written = writer.sample(call)
    if not written.startswith(before):
        return ""
    written = written.removeprefix(before).removesuffix(after)
    return written.replace(formats.NAMES[0], "FUNCTION").replace(formats.IDS[0], "ID")


def _with_function(tool: Json, **fields: Any) -> Json:
    return tool | {"function": tool["function"] | fields}


def _only(schema: Json, keywords: set[str]) -> Json:
    return {keyword: value for keyword, value in schema.items() if keyword in keywords}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _compact(text: str) -> str:
    return "".join(text.split())
