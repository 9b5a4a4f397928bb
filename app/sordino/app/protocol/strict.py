"""The base of every model that a caller's fields are read into."""

from pydantic import BaseModel, ConfigDict, model_validator

_MAX_FIELDS = 64


class Strict(BaseModel):
    model_config = ConfigDict(
        extra="forbid", strict=True, frozen=True, allow_inf_nan=False, hide_input_in_errors=True
    )

    @model_validator(mode="before")
    @classmethod
    def _has_few_fields(cls, fields: object) -> object:
        """Refuse an object with too many fields, before pydantic looks at them.

        Pydantic keeps the GIL while it makes an error for each unknown field. Lists fail fast for
        the same reason.
        """
        if isinstance(fields, dict) and len(fields) > _MAX_FIELDS:
            raise ValueError(f"has more than {_MAX_FIELDS} fields")
        return fields


def is_larger(value: object, most_bytes: int) -> bool:
    """Say whether `value` would take more than about `most_bytes` as JSON.

    It stops counting at the limit, since it runs beside the gate.
    """
    waiting = [value]
    while waiting and most_bytes >= 0:
        each = waiting.pop()
        most_bytes -= 2 + len(each if isinstance(each, str | list | dict) else str(each))
        if most_bytes >= 0 and isinstance(each, list | dict):
            waiting += [*each, *each.values()] if isinstance(each, dict) else each
    return most_bytes < 0
