"""How a request's tokens are chosen."""

from dataclasses import dataclass, field, fields
from typing import Annotated, Any

from pydantic import Field

MOST_LOGPROBS = 20


@dataclass(frozen=True, kw_only=True)
class SamplingOptions:
    """Declared here alone: both transports take each by its name, and every backend gets it."""

    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0  # 0 is greedy
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] = 0  # 0 and -1 keep every token
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0  # as a part of the likeliest token's chance
    ignore_eos: bool = False
    logprobs: Annotated[int | None, Field(ge=0, le=MOST_LOGPROBS)] = None  # other tokens listed
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0  # counts the prompt too

    def options(self) -> dict[str, Any]:
        values = ((each.name, getattr(self, each.name)) for each in fields(SamplingOptions))
        return {name: value for name, value in values if value is not None}


@dataclass(frozen=True)
class SamplingParams(SamplingOptions):
    """With what the front works out for the request."""

    max_tokens: int
    seed: int = 0  # any 64-bit integer, signed or not
    stop: tuple[str, ...] = field(default=(), repr=False)
    grammar: str = field(default="", repr=False)  # in llguidance's Lark
    json_schema: str = field(default="", repr=False)  # for a backend that takes no grammar
    # Control tokens that the answer's parser needs, from a server that sends only text.
    spelled_controls: tuple[str, ...] = ()
    scores_prompt: bool = False  # the first token comes with `logprobs` for the prompt's

    @property
    def needs_logits_processor(self) -> bool:
        has_penalty = (
            self.frequency_penalty or self.presence_penalty or self.repetition_penalty != 1
        )
        return bool(has_penalty or self.grammar)
