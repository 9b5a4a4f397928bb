"""A generation request, as both transports hand it over."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import Field, ValidationError, field_validator

from sordino.app.protocol import limits
from sordino.app.protocol.errors import invalid, too_many_values
from sordino.app.protocol.json_input import count_values
from sordino.app.protocol.strict import Strict as Strict
from sordino.app.protocol.strict import is_larger as is_larger
from sordino.app.protocol.structured_outputs import StructuredOutputs
from sordino.metering.bound.schedule import Tier
from sordino.replicas.protocol.request import Task
from sordino.replicas.protocol.sampling_params import (
    MOST_BIAS,
    MOST_BIASED_TOKENS,
    MOST_STOP_TOKENS,
    SamplingOptions,
)

_MAX_FIELD_NAME, _MAX_ID_DIGITS = 64, 10
# The present name of each field that vLLM's older releases had.
_RENAMED = {
    f"guided_{kind}": f"structured_outputs.{kind}"
    for kind in ("json", "regex", "choice", "grammar")
}

TokenId = Annotated[int, Field(ge=0)]
TokenIds = Annotated[list[TokenId], Field(min_length=1, fail_fast=True)]
FunctionName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,64}$")]


class Called(Strict):
    name: str = Field(max_length=1024)  # a model may have made it up
    arguments: str = Field(default="", repr=False)


class PastCall(Strict):
    id: str
    type: Literal["function"] = "function"
    function: Called


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = Field(default="", repr=False)
    name: str | None = Field(default=None, repr=False)
    tool_calls: list[PastCall] = Field(default=[], fail_fast=True)
    tool_call_id: str | None = None
    reasoning: str | None = Field(default=None, repr=False)


class Function(Strict):
    name: FunctionName
    description: str = Field(default="", repr=False)
    parameters: dict[str, Any] = Field(
        default={"type": "object", "additionalProperties": False}, repr=False
    )
    strict: bool | None = None


class Tool(Strict):
    type: Literal["function"] = "function"
    function: Function


class NamedSchema(Strict):
    name: str = ""
    description: str | None = Field(default=None, repr=False)
    strict: bool | None = None
    definition: dict[str, Any] = Field(alias="schema", repr=False)


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @property
    def wanted(self) -> dict[str, Any] | None:
        """The JSON schema that the answer must follow, or None for free text."""
        if self.json_schema:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


class Request(Strict, SamplingOptions):  # type: ignore[misc]  # Strict is frozen too
    """A generation request. It has exactly one of `prompt`, `prompt_token_ids` and `messages`."""

    task: ClassVar[Task] = "generate"

    model: str | None = None
    prompt: str | None = Field(default=None, min_length=1, repr=False)
    prompt_token_ids: Annotated[list[TokenId], Field(fail_fast=True)] | None = Field(
        default=None, min_length=1, repr=False
    )
    messages: Annotated[list[Message], Field(fail_fast=True)] | None = Field(
        default=None, min_length=1, max_length=limits.MESSAGES
    )
    cache_salt: str = Field(default="", max_length=1024, repr=False)
    max_tokens: int | None = Field(default=None, ge=0, lt=2**31)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    stop: list[Annotated[str, Field(min_length=1, max_length=256)]] = Field(
        default=[], max_length=16, repr=False, fail_fast=True
    )
    stop_token_ids: list[TokenId] = Field(
        default=[], max_length=MOST_STOP_TOKENS, repr=False, fail_fast=True
    )
    logit_bias: dict[TokenId, float] = Field(default={}, repr=False)
    n: int = Field(default=1, ge=1, le=8)
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    tools: list[Tool] = Field(default=[], max_length=limits.TOOLS, fail_fast=True)
    tool_choice: Literal["auto", "none", "required"] | Tool | None = None
    parallel_tool_calls: bool = True
    service_tier: Literal["auto", Tier] = "auto"
    chat_template_kwargs: dict[str, Any] = Field(default={}, repr=False)
    reasoning_effort: str | None = Field(default=None, pattern=r"^[a-z_]{1,16}$")
    continue_final_message: bool = False  # the answer goes on from the assistant's last message
    add_generation_prompt: bool = Field(
        default_factory=lambda earlier: not earlier.get("continue_final_message")
    )
    add_special_tokens: bool | None = None  # None: unless the prompt begins with its own BOS
    echo: bool = False
    include_obfuscation: bool = True  # pad its frames
    # Further prompts to complete. Their choices follow those of the request's own prompt.
    more_prompts: list[Annotated[str, Field(min_length=1)] | TokenIds] = Field(
        default=[], max_length=limits.PROMPTS - 1, repr=False, fail_fast=True
    )

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _read_biased_ids(cls, biases: object) -> object:
        """Turn JSON's keys, which are strings, into token ids."""
        if not isinstance(biases, dict):
            return biases
        if len(biases) > MOST_BIASED_TOKENS:
            raise ValueError(f"may name {MOST_BIASED_TOKENS} tokens at most")
        keys = list(map(str, biases))
        if not all(key.isdecimal() and len(key) <= _MAX_ID_DIGITS for key in keys):
            raise ValueError("has a key that is not a token id")
        by_id = dict(zip(map(int, keys), biases.values(), strict=True))
        if len(by_id) < len(biases):
            raise ValueError("names a token twice")
        return by_id

    @field_validator("logit_bias")
    @classmethod
    def _clamp_biases(cls, biases: dict[int, float]) -> dict[int, float]:
        """Clamp the biases as vLLM does. The limit already bans or forces a token."""
        return {token: min(max(bias, -MOST_BIAS), MOST_BIAS) for token, bias in biases.items()}

    @property
    def choices(self) -> int:
        """The number of answers: `n` for each prompt."""
        return self.n * (1 + len(self.more_prompts))

    def for_choice(self, index: int) -> Self:
        """Return the request for one choice, with that choice's own prompt and seed."""
        prompt, draw = divmod(index, self.n)
        own: dict[str, Any] = {"seed": None if self.seed is None else (self.seed + draw) % 2**64}
        if prompt:
            is_text = isinstance(given := self.more_prompts[prompt - 1], str)
            own |= {
                "prompt": given if is_text else None,
                "prompt_token_ids": None if is_text else given,
            }
        return self.model_copy(update=own)

    @property
    def scores_prompt(self) -> bool:
        """Whether the reply has the logprobs of the prompt's tokens."""
        return self.echo and self.logprobs is not None

    @property
    def tier(self) -> Tier:
        return "default" if self.service_tier == "auto" else self.service_tier

    @property
    def operation(self) -> Literal["chat", "text_completion", "embeddings"]:
        """The kind of request, as OpenTelemetry names it."""
        if self.task == "embed":
            return "embeddings"
        return "text_completion" if self.messages is None else "chat"

    @property
    def may_call(self) -> list[Function]:
        """The functions that `tool_choice` lets the model call."""
        functions = [tool.function for tool in self.tools]
        if isinstance(self.tool_choice, Tool):
            return [each for each in functions if each.name == self.tool_choice.function.name]
        return [] if self.tool_choice == "none" else functions

    @property
    def is_structured(self) -> bool:
        return bool(self.may_call or self.text_constraint) or self.schema_wanted is not None

    @property
    def schema_wanted(self) -> dict[str, Any] | None:
        if self.structured_outputs:
            return self.structured_outputs.schema_wanted
        return self.response_format.wanted if self.response_format else None

    @property
    def text_constraint(self) -> StructuredOutputs | None:
        """Return the regex, choice or grammar that the answer must match, if it has one."""
        constraint = self.structured_outputs
        return constraint if constraint and not constraint.is_json else None

    @property
    def format_field(self) -> str:
        """Name the field that `schema_wanted` or `text_constraint` came in."""
        return self.structured_outputs.field if self.structured_outputs else "response_format"

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in (None, "auto", "none")

    @property
    def is_single_call(self) -> bool:
        return isinstance(self.tool_choice, Tool) or not self.parallel_tool_calls

    @property
    def texts(self) -> list[str]:
        """The prompt, and the texts in the messages, without those that are empty."""
        texts = [self.prompt]
        for message in self.messages or ():
            texts += [message.content, message.name, message.tool_call_id, message.reasoning]
            texts += [
                text for call in message.tool_calls for text in (call.id, call.function.arguments)
            ]
        return [text for text in texts if text]

    def check(self) -> None:
        """Refuse what no single field shows to be wrong."""
        self._check_arguments()
        self._check_last_message()
        self._check_sizes()
        self._check_chat_settings()
        self._check_format()
        self._check_tools()
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise invalid("min_tokens", "may not be more than max_tokens")

    def _check_sizes(self) -> None:
        functions = [[each.function.description, each.function.parameters] for each in self.tools]
        schema = self.response_format and self.response_format.wanted
        for field, value, most in (
            ("tools", functions, limits.TOOLS_BYTES),
            ("response_format", schema, limits.SCHEMA_BYTES),
            ("chat_template_kwargs", self.chat_template_kwargs, limits.SCHEMA_BYTES),
        ):
            if is_larger(value, most):
                raise invalid(field, f"has more than {most} bytes")

    def _check_chat_settings(self) -> None:
        if self.messages and self.add_special_tokens:
            raise invalid("add_special_tokens", "a chat gets those that its template writes")
        if not self.messages and (self.chat_template_kwargs or self.reasoning_effort):
            raise invalid(
                "reasoning_effort" if self.reasoning_effort else "chat_template_kwargs",
                "needs a chat",
            )
        if self.messages and self.echo and self.logprobs is None:
            raise invalid(
                "echo", "in a chat, gives the prompt's logprobs alone, so ask for logprobs"
            )

    def _check_format(self) -> None:
        wanted = self.response_format
        if wanted and (wanted.type == "json_schema") != (wanted.json_schema is not None):
            raise invalid("response_format.json_schema", "goes with type json_schema, and only so")
        if self.structured_outputs:
            if wanted and wanted.type != "text":
                raise invalid("structured_outputs", "cannot go with response_format; send only one")
            self.structured_outputs.check()
        if self.schema_wanted is not None and self.stop:
            raise invalid(
                "stop", f"cannot go with {self.format_field}, whose answer it would break"
            )
        if self.text_constraint and self.may_call:
            problem = "cannot go with tools, since its text could not be told from a call"
            raise invalid(self.format_field, problem)
        if self.text_constraint and self.ignore_eos:
            raise invalid(
                "ignore_eos", f"cannot go with {self.format_field}, whose answer must end"
            )

    def _check_tools(self) -> None:
        if self.tools and self.messages is None:
            raise invalid("tools", "need a chat")
        if len({tool.function.name for tool in self.tools}) < len(self.tools):
            raise invalid("tools", "two have the same name")
        if self.must_call and not self.may_call:
            raise invalid("tool_choice", "asks for a tool that is not among tools")

    def _check_last_message(self) -> None:
        if self.continue_final_message:
            if not self.messages or self.messages[-1].role != "assistant":
                raise invalid(
                    "continue_final_message", "needs a chat that ends in an assistant's message"
                )
            if self.add_generation_prompt:
                raise invalid(
                    "add_generation_prompt",
                    "begins a new message, so it cannot be true with continue_final_message",
                )
        elif not self.add_generation_prompt and not self.messages:
            raise invalid("add_generation_prompt", "needs a chat")

    def _check_arguments(self) -> None:
        calls = (call for message in self.messages or () for call in message.tool_calls)
        # Together, or each text would get the whole limit.
        if sum(count_values(call.function.arguments.encode()) for call in calls) > limits.VALUES:
            raise too_many_values("messages", limits.VALUES)

    @property
    def text_field(self) -> str:
        """The field that an error about the input should name."""
        return "prompt" if self.messages is None else "messages"


class EmbedRequest(Request):  # type: ignore[misc]  # frozen too
    """A request for embeddings. To the gate, its answer is one token."""

    task: ClassVar[Task] = "embed"

    input_texts: list[Annotated[str, Field(min_length=1)]] = Field(
        default=[], max_length=limits.INPUTS, repr=False, fail_fast=True
    )
    input_ids: list[TokenIds] = Field(
        default=[], max_length=limits.INPUTS, repr=False, fail_fast=True
    )
    dimensions: int | None = Field(default=None, ge=1)
    # Names one of the model's own prompts, such as query or document.
    input_type: str | None = Field(default=None, min_length=1, max_length=_MAX_FIELD_NAME)
    truncate_prompt_tokens: int | None = Field(default=None, ge=-1)  # -1: to the model's limit
    max_tokens: int | None = 1

    @property
    def inputs(self) -> Sequence[str | list[int]]:
        return self.input_texts or self.input_ids

    @property
    def text_field(self) -> str:
        return "input"

    def check(self) -> None:
        if not self.inputs:
            raise invalid("input", "is required, and may not be empty")


Model = TypeVar("Model", bound=Strict)


def parse(model: type[Model], fields: Any, wire_names: Mapping[str, str] | None = None) -> Model:
    """Validate `fields` as a `model`, or raise an `ApiError` for the first bad field.

    `wire_names` gives the transport's name for a field, where that differs.
    """
    try:
        return model.model_validate(fields)
    except ValidationError as failure:
        error = failure.errors(include_input=False)[0]
    head, *rest = (str(part)[:_MAX_FIELD_NAME] for part in error["loc"] or ["body"])
    if head == "tool_choice":
        raise invalid(head, "must be auto, none, required or a function")
    if head in _RENAMED:
        raise invalid(head, f"is now {_RENAMED[head]}, as in vLLM")
    problem = {
        "extra_forbidden": "is not a supported field",
        "missing": "is required",
        "model_type": "must be an object",
    }.get(error["type"], error["msg"].removeprefix("Value error, "))
    raise invalid(".".join([(wire_names or {}).get(head, head), *rest]), problem)
