"""Renders a chat template as transformers does, and counts its work.

Some models' templates look through the whole chat again for each message. Rendering comes before
any charge, so each lookup here is quick, and counts towards a limit.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from jinja2 import Template
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from transformers.utils.chat_template_utils import _alias_reasoning_fields, _compile_jinja_template

from sordino.app.tenancy.template_loops import add_breaks
from sordino.app.tenancy.template_steps import MOST_STEPS, allowing, spend

Json = dict[str, Any]

_DICT_MEMBERS = frozenset(dir(dict))


class CountingSandbox(ImmutableSandboxedEnvironment):
    """The environment of transformers, in which reading a field or an item takes steps."""

    steps_a_lookup = 2

    def __init__(self) -> None:
        stock = _compile_jinja_template("").environment
        super().__init__(
            trim_blocks=stock.trim_blocks,
            lstrip_blocks=stock.lstrip_blocks,
            extensions=[type(each) for each in stock.extensions.values()],
            optimized=False,
        )
        self.globals, self.filters = dict(stock.globals), dict(stock.filters)

    def compiled(self, source: str) -> Template:
        tree = add_breaks(self.parse(source))
        tree.set_environment(self)
        return self.from_string(tree)

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Read a field. Plain data skips the sandbox's checks, which are slow."""
        spend(self.steps_a_lookup)
        kind = type(obj)
        try:
            if kind is dict and attribute not in _DICT_MEMBERS:
                return obj[attribute]
            if issubclass(kind, Namespace) and attribute[0] != "_":
                return getattr(obj, attribute)
        except (KeyError, AttributeError):
            return self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        spend(self.steps_a_lookup)
        return super().getitem(obj, argument)


class TemplateRenderer:
    """Stands in for a tokenizer of transformers, in all that a chat template needs of one."""

    def __init__(
        self,
        sources: Mapping[str, str],
        special_tokens: Mapping[str, Any],
        compile_source: Callable[[str], Template],
        response_template: Any = None,
    ) -> None:
        self.sources = dict(sources)  # by name: `default`, and perhaps `tool_use`
        self.special_tokens_map = dict(special_tokens)
        self.response_template = response_template
        self._compiled = functools.cache(compile_source)

    def apply_chat_template(
        self,
        conversation: list[Json],
        tools: list[Json] | None = None,
        add_generation_prompt: bool = False,
        **variables: Any,
    ) -> str:
        """Return the text that transformers would, or raise whatever the template does."""
        name = "tool_use" if tools is not None and "tool_use" in self.sources else "default"
        messages = [
            {field: value for field, value in message.items() if value is not None}
            for message in conversation
        ]
        given = variables | {
            "messages": _alias_reasoning_fields(messages),
            "tools": tools,
            "documents": None,
            "add_generation_prompt": add_generation_prompt,
        }
        return self._render(self._compiled(self.sources[name]), given)

    def _render(self, template: Template, given: Json) -> str:
        with allowing(MOST_STEPS):
            return template.render(self.special_tokens_map | given)


def renderer_of_model(tokenizer: Any) -> TemplateRenderer:
    """Return a renderer for the templates that transformers loaded with a model's tokenizer."""
    sources = tokenizer.chat_template or {}
    return TemplateRenderer(
        sources={"default": sources} if isinstance(sources, str) else sources,
        special_tokens=tokenizer.special_tokens_map,
        compile_source=CountingSandbox().compiled,
        response_template=tokenizer.response_template,
    )
