"""Renders an adapter's chat template in transformers' sandbox, with a limit on its work.

That sandbox keeps a template from the process, but not from its time or memory, which every
tenant's gate needs. transformers also keeps compiled templates in one cache for all, where a
tenant could time whether another has used the same one. So each is compiled here, by itself.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from jinja2 import Template, nodes
from jinja2.runtime import Context
from jinja2.visitor import NodeTransformer

from sordino.app.tenancy import template_operations as operations
from sordino.app.tenancy.template_loops import add_breaks
from sordino.app.tenancy.template_renderer import CountingSandbox, Json, TemplateRenderer
from sordino.app.tenancy.template_steps import (
    CHARACTERS_A_STEP,
    MOST_STEPS,
    TooMuchWorkError,
    allowing,
    spend,
    steps_of,
)
from sordino.metering.directory.entries import AdapterChat
from sordino.replicas.model.lora_config import AdapterError, shown

# A template gets the first, and the second for each step that printing its chat once would take.
_BASE_STEPS, _STEPS_A_STEP = 30_000, 300
# What it writes may be as long as itself, the first, and the second times its chat.
_BASE_CHARACTERS, _MOST_GROWTH = 8192, 8
_NODES_A_STEP = 4
_BODIES = "body", "else_"
# No template can spell these names.
_SPEND, _WEIGHED, _COPIED = "spend!", "weighed!", "copied!"


class ChatRenderer(TemplateRenderer):
    """Renders an adapter's templates, whose work and text may grow only with the chat.

    It has no `response_template`, since an adapter's own would be a tenant's regular expressions.
    """

    def __init__(self, chat: AdapterChat) -> None:
        super().__init__(dict(chat.templates), dict(chat.special_tokens), _Sandbox().compiled)
        self._base_characters = _BASE_CHARACTERS + chat.template_characters
        for source in self.sources.values():
            self._compiled(source)  # so that one which cannot run is refused now

    def _render(self, template: Template, given: Json) -> str:
        chat_steps = steps_of(given)
        with allowing(min(_BASE_STEPS + _STEPS_A_STEP * chat_steps, MOST_STEPS)):
            text = super()._render(template, given)
        if len(text) > self._base_characters + _MOST_GROWTH * CHARACTERS_A_STEP * chat_steps:
            raise TooMuchWorkError
        return text


class _Sandbox(CountingSandbox):
    """The environment of transformers, in which every operation pays its steps."""

    intercepted_binops = frozenset(["+", "-", "*", "/", "//", "%", "**"])
    steps_a_lookup = 0  # the body that holds a lookup has paid for it

    def __init__(self) -> None:
        super().__init__()
        stock = self.filters
        self._refused_filters = stock.keys() - operations.FILTERS - operations.FREE_FILTERS
        filters: dict[str, Callable[..., Any]] = {
            _SPEND: spend,
            _WEIGHED: operations.weighed,
            _COPIED: operations.copied,
        }
        filters |= {name: stock[name] for name in operations.FREE_FILTERS}
        for name in operations.FILTERS:
            filters[name] = operations.metered_filter(name, stock[name])
        self.filters = filters
        tests: dict[str, Any] = self.tests
        for name in tests.keys() - operations.FREE_TESTS:
            tests[name] = operations.metered_test(tests[name])

    def compiled(self, source: str) -> Template:
        """Compile a template so that it pays for all that it does, or refuse it."""
        try:
            tree = add_breaks(self.parse(source))
            self._refuse_what_has_no_price(tree)
            return self.from_string(_Metering().visit(tree).set_environment(self))
        except AdapterError:
            raise
        except Exception as error:
            raise AdapterError(f"its chat template cannot be compiled: {shown(error)}") from None

    def call(self, context: Context, callee: Any, /, *given: Any, **named: Any) -> Any:
        return operations.metered_call(partial(super().call, context), callee, given, named)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        operations.spend_on_operator(operator, left, right)
        return super().call_binop(context, operator, left, right)

    def _refuse_what_has_no_price(self, tree: nodes.Template) -> None:
        """Say now what would otherwise fail only in the chats that reach it."""
        used = {each.name for each in tree.find_all(nodes.Filter)} & self._refused_filters
        for call in tree.find_all(nodes.Call):
            if isinstance(call.node, nodes.Getattr) and hasattr(str, call.node.attr):
                used |= {call.node.attr} - operations.METHODS
        if used:
            raise AdapterError(f"its chat template uses {min(used)}, which an adapter's may not")


class _Metering(NodeTransformer):
    """Adds payments for what Jinja does without calling its environment."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        visited: Any = super().generic_visit(node)
        for name in set(_BODIES) & set(visited.fields):
            body = getattr(visited, name)
            steps = _own_steps([visited, *body])
            if body or name == "body":  # a loop with an empty one still turns
                body.insert(0, nodes.ExprStmt(_filtered(nodes.Const(steps), _SPEND)))
        match visited:
            case nodes.For(test=nodes.Node() as test):
                payment = _filtered(nodes.Const(_own_steps([test])), _SPEND)
                visited.test = nodes.And(payment, test)
            case nodes.Output() | nodes.Concat():
                visited.nodes = list(map(_weighed, visited.nodes))
            case nodes.Compare() | nodes.Operand():
                visited.expr = _weighed(visited.expr)
            case nodes.Pair():
                visited.key = _weighed(visited.key)
            case nodes.Getitem(arg=nodes.Slice()):
                return _filtered(visited, _COPIED)
            case nodes.Getitem():
                visited.arg = _weighed(visited.arg)
        return node


def _own_steps(statements: list[nodes.Node]) -> int:
    """Return the steps for running these once, without the bodies, which pay for themselves."""
    count, characters, waiting = 0, 0, list(statements)
    while waiting:
        node = waiting.pop()
        count += 1
        if isinstance(node, nodes.TemplateData):
            characters += len(node.data)
        elif isinstance(node, nodes.Const):
            characters += len(str(node.value))
        waiting += node.iter_child_nodes(exclude=_BODIES)
    return 1 + count // _NODES_A_STEP + characters // CHARACTERS_A_STEP


def _weighed(node: nodes.Expr) -> nodes.Expr:
    """Make a value count towards the limit. The body that holds a constant has paid for that."""
    return node if isinstance(node, nodes.Const | nodes.TemplateData) else _filtered(node, _WEIGHED)


def _filtered(node: nodes.Expr, name: str) -> nodes.Expr:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)
