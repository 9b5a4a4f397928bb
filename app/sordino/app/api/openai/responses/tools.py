"""Shows the Responses API's tools to the model as the plain functions that templates know."""

import hashlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field

from sordino.app.api.http.errors import Json
from sordino.app.api.openai.requests import without
from sordino.app.api.openai.responses.parsing import parse_at
from sordino.app.protocol import limits
from sordino.app.protocol.errors import invalid
from sordino.app.protocol.strict import Strict

ToolKind = Literal["function", "custom", "tool_search"]

CUSTOM_ARGUMENT = "input"  # of the function that stands for a custom tool
TOOL_SEARCH = "tool_search"

# Tools that OpenAI would run and that name nothing of the caller's, so a turn can go on without.
# A search for tools finds nothing new, since deferred tools are shown from the start.
_LEFT_OUT = re.compile(r"web_search\w*|image_generation|tool_search")
_HINTS = "defer_loading", "async", "cache_control"  # which change nothing that a model is shown
_USUAL_NAMESPACE = "functions"  # OpenAI's name for having none
_NAME_CHARACTERS, _DIGEST_CHARACTERS = 64, 8


class _Named(Strict):
    type: str
    name: str = Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")  # events have padded room for no more
    description: str = Field(default="", repr=False)


class _Namespace(_Named):
    tools: list[Any]


class _Callable(_Named):
    allowed_callers: list[str] = Field(default=["direct"], fail_fast=True)


class _Function(_Callable):
    parameters: dict[str, Any] | None = Field(default=None, repr=False)
    strict: bool | None = None
    output_schema: dict[str, Any] | None = Field(default=None, repr=False)


class _InputFormat(Strict):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = Field(default="", repr=False)


class _Custom(_Callable):
    format: _InputFormat = _InputFormat(type="text")


@dataclass(frozen=True)
class Target:
    """A tool as its caller knows it."""

    name: str
    namespace: str | None = None
    kind: ToolKind = "function"

    @property
    def key(self) -> tuple[str | None, str]:
        return self.namespace, self.name


@dataclass(frozen=True)
class _Definition:
    target: Target
    function: Json  # as a chat has it, without its name
    where: str  # in the body
    about_namespace: str = ""


class Toolbox:
    """A call's tools, with the name that the model knows each by."""

    def __init__(self, lists: Iterable[tuple[str, Any]] = ()) -> None:
        """Take lists of tools with their paths. A later list may define a tool anew."""
        definitions: dict[tuple[str | None, str], _Definition] = {}
        for where, tools in lists:
            definitions |= _definitions_in(where, tools)
            if len(definitions) > limits.TOOLS:
                problem = f"a call may have at most {limits.TOOLS} tools, with those in namespaces"
                raise invalid(where, problem)
        self._defined = set(definitions)
        self._names: dict[tuple[str | None, str], str] = {}  # of tools in namespaces
        self._targets: dict[str, Target] = {}  # this and the next are by the model's names
        self._offered: dict[str, _Definition] = {}
        for each in definitions.values():
            if each.target.namespace is None:  # it keeps its name, so no other may take that
                self._targets[each.target.name] = each.target
        for each in definitions.values():
            name = self.name_for_model(each.target.namespace, each.target.name)
            self._targets[name], self._offered[name] = each.target, each

    def name_for_model(self, namespace: str | None, name: str) -> str:
        """Return the model's name for a tool, even for a past call's that is no longer offered."""
        if namespace is None:
            return name
        if namespace == _USUAL_NAMESPACE and (namespace, name) not in self._defined:
            return name
        if (namespace, name) not in self._names:
            free = (each for each in _flat_names(namespace, name) if each not in self._targets)
            self._names[namespace, name] = next(free)
        return self._names[namespace, name]

    def target_of(self, name_for_model: str) -> Target:
        """Return the tool that the model called. A name that it made up is passed on as it is."""
        return self._targets.get(name_for_model, Target(name_for_model))

    @property
    def offered(self) -> list[Target]:
        return [each.target for each in self._offered.values()]

    def functions(self) -> list[Json]:
        """Return the tools as a chat has them. A namespace is described with its first tool."""
        functions, described = [], set[str | None]()
        for name, each in self._offered.items():
            function = each.function | {"name": name}
            if each.about_namespace and each.target.namespace not in described:
                described.add(each.target.namespace)
                about = f"About the {each.target.namespace} tools: {each.about_namespace}"
                function["description"] = _paragraphs(function["description"], about)
            functions.append({"function": function})
        return functions

    def wire_names(self) -> dict[str, str]:
        """Return where in the body each of `functions` came from."""
        names = {}
        for index, each in enumerate(self._offered.values()):
            names[f"tools.{index}"] = names[f"tools.{index}.function"] = each.where
        return names

    def choose(self, choice: Any) -> Any:
        """Return `tool_choice` as a chat has it. With allowed_tools, offer no others."""
        if not isinstance(choice, dict):
            return choice
        if choice.get("type") != "allowed_tools":
            return {"function": {"name": self._chosen(choice, "tool_choice")}}
        mode, listed = choice.get("mode", "auto"), choice.get("tools")
        if mode not in ("auto", "required"):
            raise invalid("tool_choice.mode", "must be auto or required")
        if not isinstance(listed, list) or len(listed) > limits.TOOLS:
            raise invalid("tool_choice.tools", f"must be a list of at most {limits.TOOLS} tools")
        allowed: set[str] = set()
        for index, each in enumerate(listed):
            match each:
                case {"type": "namespace", "name": str(space)}:
                    allowed |= self._members(space, f"tool_choice.tools.{index}")
                case {"type": "tool_search"}:
                    allowed.add(TOOL_SEARCH)
                case {"type": str(kind)} if _LEFT_OUT.fullmatch(kind):
                    pass
                case _:
                    allowed.add(self._chosen(each, f"tool_choice.tools.{index}"))
        self._offered = {name: each for name, each in self._offered.items() if name in allowed}
        return mode

    def _members(self, namespace: str, where: str) -> set[str]:
        """Return the model's names for the tools of the namespace that a choice means."""
        names = {name for name, each in self._offered.items() if each.target.namespace == namespace}
        if not names:
            raise invalid(where, "must name one of the tools' namespaces")
        return names

    def _chosen(self, choice: Any, where: str) -> str:
        """Return the model's name for the one tool that a choice means."""
        if not (isinstance(choice, dict) and choice.get("type") in ("function", "custom")):
            raise invalid(
                where, f"cannot ask for {type_in_words(choice, 'tool')}, which Sordino does not run"
            )
        namesakes = {
            name: each.target.namespace
            for name, each in self._offered.items()
            if each.target.name == choice.get("name")
        }
        for name, namespace in namesakes.items():
            if namespace == choice.get("namespace"):
                return name
        if len(namesakes) == 1 and "namespace" not in choice:
            return next(iter(namesakes))
        raise invalid(where, "must name one of the tools, with its namespace if two share a name")


def type_in_words(given: Any, noun: str) -> str:
    """Describe an object by its type for an error, which must not repeat a client's free text."""
    kind = given.get("type") if isinstance(given, dict) else None
    if isinstance(kind, str) and re.fullmatch(r"[a-z0-9_]{1,40}", kind):
        return f"the {noun} type {kind}"
    return f"an unknown {noun} type"


def _definitions_in(where: str, tools: Any) -> dict[tuple[str | None, str], _Definition]:
    if not isinstance(tools, list):
        raise invalid(where, "must be a list")
    definitions = {}
    for index, tool in enumerate(tools):
        for each in _definitions_of(f"{where}.{index}", tool):
            if each.target.key in definitions:
                raise invalid(where, "two have the same name")
            definitions[each.target.key] = each
    return definitions


def _definitions_of(where: str, tool: Any) -> Iterator[_Definition]:
    match tool:
        case {"type": "namespace"}:
            space = parse_at(where, _Namespace, without(tool, *_HINTS))
            for index, member in enumerate(space.tools):
                yield _definition(f"{where}.tools.{index}", member, space)
        case {"type": "tool_search", "execution": "client"}:
            fields = without(tool, "execution") | {"name": TOOL_SEARCH}
            function = _plain_function(parse_at(where, _Function, fields))
            yield _Definition(Target(TOOL_SEARCH, kind="tool_search"), function, where)
        case {"type": str(kind)} if _LEFT_OUT.fullmatch(kind):
            pass
        case _:
            yield _definition(where, tool, None)


def _definition(where: str, given: Any, space: _Namespace | None) -> _Definition:
    tool: _Function | _Custom
    kind: ToolKind
    match given:
        case {"type": "function"}:
            tool = parse_at(where, _Function, without(given, *_HINTS))
            kind, function = "function", _plain_function(tool)
        case {"type": "custom"}:
            tool = parse_at(where, _Custom, without(given, *_HINTS))
            kind, function = "custom", _custom_as_function(tool)
        case _:
            problem = "is not supported. Remove it, or offer it as a function that your client runs"
            raise invalid(where, f"{type_in_words(given, 'tool')} {problem}")
    if "direct" not in tool.allowed_callers:
        raise invalid(f"{where}.allowed_callers", "must include direct, since no program runs here")
    if space is None:
        return _Definition(Target(tool.name, None, kind), function, where)
    return _Definition(Target(tool.name, space.name, kind), function, where, space.description)


def _plain_function(tool: _Function) -> Json:
    function: Json = {"description": tool.description, "strict": tool.strict}
    if tool.parameters is not None:
        function["parameters"] = tool.parameters
    if tool.output_schema:
        returns = f"Its result follows this JSON schema: {json.dumps(tool.output_schema)}"
        function["description"] = _paragraphs(tool.description, returns)
    return function


def _custom_as_function(tool: _Custom) -> Json:
    """Make a function of one string for a tool that takes free text."""
    about = f"Give the tool's whole raw text as the argument `{CUSTOM_ARGUMENT}`."
    if tool.format.type == "grammar":
        about += f" It must follow this {tool.format.syntax} grammar:\n{tool.format.definition}"
    return {
        "description": _paragraphs(tool.description, about),
        "parameters": {
            "type": "object",
            "properties": {CUSTOM_ARGUMENT: {"type": "string"}},
            "required": [CUSTOM_ARGUMENT],
            "additionalProperties": False,
        },
    }


def _flat_names(namespace: str, name: str) -> Iterator[str]:
    """Yield valid names for a tool in a namespace, the most readable first, without end."""
    joined = name if namespace == _USUAL_NAMESPACE else f"{namespace.rstrip('_')}__{name}"
    joined = joined.replace(".", "_")  # some templates write a dot after a namespace of their own
    if len(joined) <= _NAME_CHARACTERS:
        yield joined
    end = joined[-(_NAME_CHARACTERS - _DIGEST_CHARACTERS - 1) :]  # the tool's own name says most
    for attempt in itertools.count():
        digest = hashlib.sha256(json.dumps([namespace, name, attempt]).encode()).hexdigest()
        yield f"{end}_{digest[:_DIGEST_CHARACTERS]}"


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
