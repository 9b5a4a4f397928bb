"""A generation request, as both transports hand it over."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from sordino.app.errors import invalid

MAX_REQUEST_BYTES = 4 * 1024 * 1024
_MAX_FIELD_NAME = 64


class Strict(BaseModel):
    model_config = ConfigDict(
        extra="forbid", strict=True, frozen=True, allow_inf_nan=False, hide_input_in_errors=True
    )


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: str = Field(repr=False)


class Request(Strict):
    """Has exactly one of `prompt` and `messages`."""

    model: str | None = None
    prompt: str | None = Field(default=None, min_length=1, repr=False)
    messages: list[Message] | None = Field(default=None, min_length=1, max_length=4096)
    cache_salt: str = Field(default="", max_length=1024, repr=False)
    max_tokens: int | None = Field(default=None, ge=1, lt=2**31)
    temperature: float = Field(default=1.0, ge=0, le=2)
    top_p: float = Field(default=1.0, gt=0, le=1)
    top_k: int = Field(default=0, ge=-1, lt=2**31)  # -1 is other servers' word for "off"
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    stop: list[Annotated[str, Field(min_length=1, max_length=256)]] = Field(
        default=[], max_length=16, repr=False
    )
    ignore_eos: bool = False
    logprobs: int | None = Field(default=None, ge=0, le=20)

    @property
    def text_field(self) -> str:
        return "prompt" if self.messages is None else "messages"


Model = TypeVar("Model", bound=Strict)


def parse(model: type[Model], fields: Any, wire_names: Mapping[str, str] | None = None) -> Model:
    """`wire_names` gives the transport's name for a field, where that differs."""
    try:
        return model.model_validate(fields)
    except ValidationError as failure:
        error = failure.errors(include_input=False)[0]
    head, *rest = (str(part)[:_MAX_FIELD_NAME] for part in error["loc"])
    problem = {
        "extra_forbidden": "is not a supported field",
        "missing": "is required",
        "model_type": "must be an object",
    }.get(error["type"], error["msg"])
    raise invalid(".".join([(wire_names or {}).get(head, head), *rest]), problem)
