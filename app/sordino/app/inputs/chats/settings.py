"""Turns `reasoning_effort` and `chat_template_kwargs` into the variables that a template reads."""

import re
from collections.abc import Callable
from typing import Any

from jinja2 import Environment, TemplateError, nodes

from sordino.app.inputs.chats.history import Json, Turn
from sordino.app.inputs.chats.tags import ends_in_thought
from sordino.app.inputs.chats.writer import USER_WORDS, Writer
from sordino.app.protocol.errors import invalid
from sordino.app.protocol.request import Request

LEVELS = "none", "minimal", "low", "medium", "high", "xhigh", "max"
_USUAL_LEVELS = "low", "medium", "high"
_NO_PREFERENCE = "default", "auto"
_NO_LEVEL = "nosuchlevel"
_USUAL_SWITCHES = "enable_thinking", "thinking"  # clients send these to whatever model there is
_SWITCH_VALUES = (True, False), ("enabled", "disabled"), ("on", "off"), ("thinking", "chat")
_ABOUT_REASONING = re.compile("think|reason|effort")
_NEGATED = re.compile("^(no|disable|skip)_?")
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}")
_MOST_NAME_CHARACTERS = 64
_OWN_VARIABLES = "messages", "conversation", "tools", "documents", "add_generation_prompt"

# Returns the prompt of a one-line chat with these variables, or None if the template refuses them.
_Prompt = Callable[[Json], str | None]


class Settings:
    """Learns the variables of one template, and which of them decide how the model reasons."""

    def __init__(self, writer: Writer) -> None:
        self._reserved = {*_OWN_VARIABLES, *writer.renderer.special_tokens_map}
        sources = writer.renderer.sources.values()
        self._names = {name for each in sources for name in _variables_of(each)} - self._reserved

        def prompt(variables: Json) -> str | None:
            return writer.write([Turn("user", USER_WORDS)], variables=variables)

        usual = "reasoning_effort", *_USUAL_SWITCHES
        names = sorted(filter(_ABOUT_REASONING.search, self._names))
        names.sort(key=lambda name: name not in usual)
        self._on, self._off = _find_switch(prompt, names)
        self._levels = _find_levels(lambda own: prompt(self._on | own), names, "".join(sources))
        self._must_reason = ends_in_thought(prompt({}) or "") and not (self._off or self._levels)

    def variables(self, request: Request) -> Json:
        """Return a request's variables. `chat_template_kwargs` has the last word."""
        given = request.chat_template_kwargs
        self._check_switch(given)
        variables: Json = {}
        if request.reasoning_effort:
            variables = self._for_effort(request.reasoning_effort, "reasoning_effort")
        for name in sorted(given.keys() - self._names):
            variables = variables | self._in_place_of(name, given[name], request)
        return variables | {name: given[name] for name in given if name in self._names}

    def _check_switch(self, given: Json) -> None:
        """Refuse a value such as "false", which a template would take for true."""
        for name, on in self._on.items():
            if isinstance(on, bool) and isinstance(given.get(name), str):
                raise invalid("chat_template_kwargs", f"{name} must be true or false")

    def _in_place_of(self, name: str, value: Any, request: Request) -> Json:
        """Return the template's own variables for a setting that it does not read, or refuse."""
        field = "chat_template_kwargs"
        if name in self._reserved:
            raise invalid(field, f"may not set {name}")
        if value is None:
            return {}
        if name == "reasoning_effort" and isinstance(value, str):
            return self._for_effort(value, field)
        if name in _USUAL_SWITCHES and value is False:
            return self._for_effort("none", field)
        if name in _USUAL_SWITCHES and value is True:
            if not self._off and "none" in self._levels and not request.reasoning_effort:
                return self._for_effort("medium", field)
            return self._on
        problem = f"the model's chat template never reads {name[:_MOST_NAME_CHARACTERS]}"
        raise invalid(field, problem)

    def _for_effort(self, effort: str, field: str) -> Json:
        if effort in _NO_PREFERENCE:
            return {}
        if effort not in LEVELS:
            raise invalid(field, f"the effort must be one of {', '.join(LEVELS)}")
        if effort != "none":
            return self._on | self._nearest_level(effort)
        if self._must_reason:
            raise invalid(
                field, "this model always reasons, and its template has no way to stop it"
            )
        if self._off or "none" in self._levels:
            return self._off | self._levels.get("none", {})
        return self._nearest_level(effort)

    def _nearest_level(self, effort: str) -> Json:
        """Return the nearest level at which the model reasons. A tie goes to the higher."""
        levels = [each for each in reversed(LEVELS[1:]) if each in self._levels]
        if not levels:
            return {}
        nearest = min(levels, key=lambda each: abs(LEVELS.index(each) - LEVELS.index(effort)))
        return self._levels[nearest]


def _find_switch(prompt: _Prompt, names: list[str]) -> tuple[Json, Json]:
    """Return the variables that turn reasoning on, and those that turn it off."""
    for name in names:
        if _level_flag(name) or _takes_levels(prompt, name):
            continue
        if "budget" in name:
            if prompt({name: 0}) not in (None, prompt({})):
                return {}, {name: 0}
            continue
        for on, off in _SWITCH_VALUES:
            prompts = prompt({name: on}), prompt({name: off})
            if None not in prompts and prompts[0] != prompts[1]:
                if _NEGATED.match(name):
                    return {name: off}, {name: on}
                return {name: on}, {name: off}
    return {}, {}


def _find_levels(prompt: _Prompt, names: list[str], source: str) -> dict[str, Json]:
    """Return the variables for each level that the template takes."""
    for name in names:
        if _takes_levels(prompt, name):
            return {level: {name: level} for level in _levels_of(prompt, name, source)}
    flags = {
        level: {name: True}
        for name in names
        if (level := _level_flag(name)) and prompt({name: True}) not in (None, prompt({}))
    }
    return {"high": {}} | flags if flags else {}


def _level_flag(name: str) -> str | None:
    """Return the level that a variable such as `low_effort` turns on."""
    level, _, rest = name.partition("_")
    return level if level in LEVELS and rest == "effort" else None


def _takes_levels(prompt: _Prompt, name: str) -> bool:
    if name in _USUAL_SWITCHES or "budget" in name:
        return False
    return len({prompt({name: level}) for level in LEVELS} - {None}) > 1


def _levels_of(prompt: _Prompt, name: str, source: str) -> list[str]:
    prompts = {level: prompt({name: level}) for level in LEVELS}
    taken = [level for level in LEVELS if prompts[level] is not None]
    for_nonsense = prompt({name: _NO_LEVEL})
    if for_nonsense is None:  # the template checks the level itself
        return taken
    quoted = {level for level in LEVELS if re.search(f"['\"]{level}['\"]", source)}
    if _NO_LEVEL in for_nonsense.lower():  # it writes whatever it is given
        return [level for level in taken if level in quoted or level in _USUAL_LEVELS]
    # It takes all that it does not know for one level, which its source names.
    default = quoted - {"none"}
    return [level for level in taken if prompts[level] != for_nonsense or level in default]


def _variables_of(source: str) -> set[str]:
    """Return the names that a template takes from outside.

    Those are the ones that it reads before it sets them, and those that it has a default for.
    """
    environment = Environment(extensions=["jinja2.ext.loopcontrols"])  # only parses
    try:
        tree = environment.parse(_GENERATION_TAG.sub("", source))
    except (TemplateError, RecursionError):
        return set()
    inputs: set[str] = set()
    assigned: set[str] = set()
    # With each node go the names that the loops and macros round it bind.
    waiting: list[tuple[nodes.Node, frozenset[str]]] = [(tree, frozenset())]
    while waiting:
        node, bound = waiting.pop()
        children = list(node.iter_child_nodes())
        match node:
            case nodes.Name(name=name) if name in bound:
                pass
            case nodes.Name(name=name, ctx="store"):
                assigned.add(name)
            case nodes.Name(name=name) if name not in assigned:
                inputs.add(name)
            case nodes.Test(node=nodes.Name(name=name)) | nodes.Filter(node=nodes.Name(name=name)):
                if node.name in ("defined", "undefined", "default") and name not in bound:
                    inputs.add(name)
            case nodes.Assign():
                children.reverse()  # its value is read before its name is set
            case nodes.Macro():
                bound |= {each.name for each in node.args}
            case nodes.For(target=nodes.Name(name=name)):
                bound |= {name}
        waiting += [(child, bound) for child in reversed(children)]
    return inputs - {*environment.globals, "loop", "raise_exception", "strftime_now"}
