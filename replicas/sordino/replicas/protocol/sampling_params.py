"""How a request's tokens are chosen."""

from dataclasses import dataclass, field, fields
from typing import Annotated, Any

from pydantic import Field

from sordino.replicas.protocol.thoughts import Thoughts

MOST_LOGPROBS = 20
MOST_BIAS = 100.0
# On a GPU, vLLM has room for 1,024 biases, and for 128 stop tokens with the model's own.
MOST_BIASED_TOKENS, MOST_STOP_TOKENS = 1024, 64


@dataclass(frozen=True, kw_only=True)
class SamplingOptions:
    """Declared here alone: both transports take each by its name, and every backend gets it."""

    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0  # 0 is greedy
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0  # 0 is greedy
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] = 0  # 0 and -1 keep every token
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0  # as a part of the likeliest token's chance
    ignore_eos: bool = False
    min_tokens: Annotated[int, Field(ge=0, lt=2**31)] = 0  # that come before any stop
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
    thoughts: Thoughts | None = None  # that may come before the answer, to which `stop` applies
    end_ids: tuple[int, ...] = ()  # an adapter's own end tokens, beside the model's
    stop_token_ids: tuple[int, ...] = field(default=(), repr=False)
    logit_bias: tuple[tuple[int, float], ...] = field(default=(), repr=False)  # by token id
    grammar: str = field(default="", repr=False)  # in llguidance's Lark
    # For a backend that takes no such grammar, one of these may stand in its place.
    json_schema: str = field(default="", repr=False)
    gbnf: str = field(default="", repr=False)
    regex: str = field(default="", repr=False)
    # Control tokens that the answer's parser needs, from a server that sends only text.
    spelled_controls: tuple[str, ...] = ()
    scores_prompt: bool = False  # the first token comes with `logprobs` for the prompt's

    @property
    def needs_logits_processor(self) -> bool:
        has_penalty = (
            self.frequency_penalty or self.presence_penalty or self.repetition_penalty != 1
        )
        return bool(has_penalty or self.grammar or self.logit_bias or self.min_tokens)
