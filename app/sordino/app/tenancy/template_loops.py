"""Ends a template's loop as soon as it can do nothing more.

Templates are often written without `break`. They search by setting a flag in a namespace, and then
go on through the rest of the chat, so that their time grows by the square of its length.
"""

from jinja2 import nodes


def add_breaks(tree: nodes.Template) -> nodes.Template:
    """Add a `break` to each loop whose whole body is skipped by a flag, and return the tree.

    A turn that is skipped changes nothing, so every later turn would be skipped too.
    """
    for loop in list(tree.find_all(nodes.For)):
        match loop:
            case nodes.For(test=None, else_=[], body=[nodes.If() as guard]):
                _add_break(guard, loop)
    return tree


def _add_break(guard: nodes.If, loop: nodes.For) -> None:
    match guard:
        case nodes.If(test=nodes.Not(node=flag), elif_=[], else_=[]) if _is_flag(flag, loop):
            guard.else_ = [nodes.Break(lineno=guard.lineno)]
        case nodes.If(test=flag, body=[]) if _is_flag(flag, loop):
            guard.body = [nodes.Break(lineno=guard.lineno)]


def _is_flag(test: nodes.Node, loop: nodes.For) -> bool:
    """Say whether the test only reads a field of something that the loop does not bind."""
    targets = loop.target, *loop.target.find_all(nodes.Name)
    bound = {each.name for each in targets if isinstance(each, nodes.Name)}
    match test:
        case nodes.Getattr(node=nodes.Name(name=name)):
            return name != "loop" and name not in bound
    return False
