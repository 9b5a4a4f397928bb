"""Checks one object of a body, and names its faults by their whole paths."""

from sordino.app.protocol.errors import ApiError, invalid
from sordino.app.protocol.request import Model, parse


def parse_at(where: str, model: type[Model], fields: object) -> Model:
    """Parse the object that stands at a dotted path in the body."""
    if not isinstance(fields, dict):
        raise invalid(where, "must be an object")
    try:
        return parse(model, fields)
    except ApiError as error:
        problem = error.message.removeprefix(f"{error.field}: ")
        field = where if error.field == "body" else f"{where}.{error.field}"
    raise invalid(field, problem)
