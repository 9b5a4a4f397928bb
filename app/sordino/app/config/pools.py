"""The config's section `pools`."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from sordino.app.config.engines import Engine, Upstream
from sordino.app.config.section import Name, Section
from sordino.app.config.units import Bits, Duration, Nodes, off_is_none
from sordino.metering.bound.levels import level_bits
from sordino.metering.bound.schedule import MOST_FRAME_TOKENS
from sordino.metering.levels.prices import LEAST_ADAPT_BITS
from sordino.replicas.protocol.request import Task

DEDICATED = "dedicated"
DEFAULT_FRONT_MS = 30


class PaceConfig(Section):
    first_ms: float = Field(ge=0, le=600_000)
    prompt_token_ms: float = Field(ge=0, le=10_000)
    token_ms: float = Field(ge=1, le=60_000)
    prompt_pair_us: float = Field(default=0, ge=0, le=10_000)
    context_token_us: float = Field(default=0, ge=0, le=100_000)


class Replicas(Section):
    min: int = Field(default=1, ge=0)
    max: int | None = Field(default=None, ge=1)
    target_streams: int = Field(default=8, ge=1)
    grow_after: Duration = 5
    shrink_after: Duration = 300

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.max is not None and self.max < self.min:
            raise ValueError("max is less than min")
        return self

    @property
    def most(self) -> int:
        return self.max or self.min or 1


class Adapters(Section):
    slots: int = Field(default=16, ge=1, le=4096)  # on each replica
    max_rank: int = Field(default=16, ge=1, le=512)
    load_ms_per_mb: float = Field(default=10, ge=0, le=10_000)
    base_models: list[str] = []  # other names that adapters may give the pool's model


class Pool(Section):
    model: str | None = Field(default=None, min_length=1)
    aliases: list[Name] = []
    task: Task = "generate"
    pace: PaceConfig | Literal["auto", "none"] = "auto"
    adapt_bits: Bits = 0  # an hour
    stall_bits: Bits = 1024  # an hour, for each replica, if it holds a reservation
    shadow: bool = False
    late_bits: int = Field(default=16, ge=1, le=64)
    dither_ms: float = Field(default=10, ge=0, le=10_000)
    front_ms: float | None = Field(default=None, ge=0, le=1000)
    frame_tokens: int = Field(default=1, ge=1, le=MOST_FRAME_TOKENS)
    give_up_s: float = Field(default=120, gt=0, le=3600)
    max_wait_s: float = Field(default=60, ge=0, le=3600)
    flex_wait_s: float = Field(default=900, ge=1, le=86_400)
    query_bits: Bits = 1
    replicas: Replicas = Replicas()
    nodes: Nodes | None = None
    max_exposure_bits: Bits | None = None
    engine: Engine = Engine()
    upstream: Upstream | None = None
    speculation: Annotated[Literal["none", "ngram"], BeforeValidator(off_is_none)] = "none"
    public_prefixes: list[Annotated[str, Field(min_length=1)]] = []
    adapters: Adapters | None = None
    sampling_defaults: Literal["openai", "model"] = "openai"

    @field_validator("adapters", mode="before")
    @classmethod
    def _an_empty_section_takes_defaults(cls, fields: object) -> object:
        return {} if fields is None else fields

    @field_validator("pace", mode="wrap")
    @classmethod
    def _one_error_for_a_pace(cls, pace: Any, _handler: object) -> Any:
        if isinstance(pace, dict | PaceConfig):
            return PaceConfig.model_validate(pace)
        word = off_is_none(pace)
        if pace is None or word not in ("auto", "none"):
            raise ValueError("must be auto, none, or {first_ms, prompt_token_ms, token_ms}")
        return word

    @model_validator(mode="after")
    def _levels_can_be_paid_for(self) -> Self:
        if 0 < self.adapt_bits < LEAST_ADAPT_BITS:
            raise ValueError(
                f"adapt_bits: under {LEAST_ADAPT_BITS} an hour cannot pay for staying at a level "
                "and for a few changes. Give more, or 0 for a fixed pace"
            )
        if self.adapt_bits and self.pace == "none":
            raise ValueError("adapt_bits: needs a pace to adapt, and this pool has `pace: none`")
        return self

    @model_validator(mode="after")
    def _suits_an_embedder(self) -> Self:
        unsuited = {
            "upstream.prefix_cache": self.upstream and not self.upstream.prefix_cache,
            "engine.quantization": self.engine.quantization != "none",
            "speculation": self.speculation != "none",
            "public_prefixes": self.public_prefixes,
        }
        if self.task == "embed" and (stated := [name for name in unsuited if unsuited[name]]):
            raise ValueError(f"{stated[0]}: does not go with `task: embed`")
        return self

    @property
    def is_paced(self) -> bool:
        return type(self.pace) is PaceConfig or self.pace == "auto"  # pydantic compares slowly

    @property
    def adapts(self) -> bool:
        # A dedicated tenant may turn off the pace of a pattern that has levels.
        return self.adapt_bits > 0 and self.is_paced

    @property
    def level_bits(self) -> int:
        """The bits that its tenants can learn from its levels at once."""
        return level_bits(self.adapt_bits) if self.is_gated else 0

    @property
    def all_stall_bits(self) -> float:
        """The size of the one bucket that all its replicas' stalls are paid from."""
        return self.stall_bits * self.replicas.most

    @property
    def is_gated(self) -> bool:
        return self.is_paced and not self.shadow

    @property
    def mode(self) -> Literal["unpaced", "shadow", "gated"]:
        if not self.is_paced:
            return "unpaced"
        return "shadow" if self.shadow else "gated"

    @property
    def front_s(self) -> float:
        if self.front_ms is not None:
            return self.front_ms / 1000
        return DEFAULT_FRONT_MS / 1000 if self.is_gated else 0.0

    @property
    def backend(self) -> Literal["builtin", "vllm", "upstream", "embedder"]:
        """What runs its model. "embedder" is the built-in engine for `task: embed`."""
        if self.upstream:
            return "upstream"
        is_embedder = self.task == "embed" and self.engine.backend == "builtin"
        return "embedder" if is_embedder else self.engine.backend

    @property
    def is_queued(self) -> bool:
        """Whether another program makes its batches, so that Sordino can only queue requests."""
        if self.backend == "vllm":
            return self.task == "embed" or bool(self.engine.queue_flag)
        return self.backend == "upstream"

    @property
    def stated_context_tokens(self) -> int | None:
        """The context that the config gives its server, if it gives one."""
        return self.upstream.context_tokens if self.upstream else self.engine.context_tokens

    @property
    def is_exclusive(self) -> bool:
        """Whether only Sordino reaches its engine. Nobody meters anyone else who does."""
        return self.upstream is None or self.upstream.exclusive

    @property
    def size(self) -> Replicas:
        """How many replicas it has. An upstream pool has one replica for each URL."""
        if self.upstream is None:
            return self.replicas
        return self.replicas.model_copy(update={"min": len(self.upstream.urls)})


def is_dedicated(pool: str) -> bool:
    return pool.startswith(f"{DEDICATED}:")
