"""The config's schema. docs/configuration.md describes each field."""

import re
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)
from redis.connection import parse_url

from sordino.replicas.job import BLOCK_TOKENS

_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


def _seconds(duration: object) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhd])", str(duration))
    if not match:
        raise ValueError("needs a number and a unit (s, m, h or d), such as 1h")
    return float(match[1]) * _SECONDS_PER_UNIT[match[2]]


Duration = Annotated[float, BeforeValidator(_seconds), Field(ge=1, le=366 * 86_400)]
Count = Annotated[int, Field(ge=0, le=10**15)]
Bits = Annotated[float, Field(ge=0, le=10**9)]
Lanes = Annotated[int, Field(ge=1, le=10**6)]
Name = Annotated[str, Field(min_length=1, max_length=200)]
Port = Annotated[int, Field(ge=0, le=65_535)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _empty_section_takes_defaults(cls, fields: object) -> object:
        return {} if fields is None else fields


class Listen(Section):
    host: Name = "127.0.0.1"
    grpc_port: Port = 9000
    http_port: Port = 8000

    @model_validator(mode="after")
    def _ports_differ(self) -> Self:
        if self.grpc_port == self.http_port != 0:
            raise ValueError("grpc_port and http_port must differ")
        return self


class PaceConfig(Section):
    first_ms: float = Field(ge=0, le=600_000)
    prompt_token_ms: float = Field(ge=0, le=10_000)
    token_ms: float = Field(ge=1, le=60_000)


class Replicas(Section):
    min: int = Field(default=1, ge=1)
    max: int | None = None

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.max is not None and self.max < self.min:
            raise ValueError("max is less than min")
        return self

    @property
    def most(self) -> int:
        return self.max or self.min


class Engine(Section):
    device: Literal["auto", "cpu", "cuda"] = "auto"
    kv_cache_tokens: int = Field(default=32_768, ge=8 * BLOCK_TOKENS)
    max_rows: int = Field(default=64, ge=1)
    max_step_tokens: int = Field(default=256, ge=BLOCK_TOKENS)
    gpus: float | None = Field(default=None, ge=0.01, le=1)  # for each replica
    threads: int | None = Field(default=None, ge=1)
    low_priority: bool = True


class Pool(Section):
    pace: PaceConfig | Literal["auto", "none"] = "auto"
    shadow: bool = False
    late_bits: int = Field(default=16, ge=1, le=64)
    dither_ms: float = Field(default=10, ge=0, le=10_000)
    give_up_s: float = Field(default=120, gt=0, le=3600)
    max_wait_s: float = Field(default=60, ge=0, le=3600)
    query_bits: Bits = 1
    replicas: Replicas = Replicas()
    engine: Engine = Engine()
    speculation: Literal["none", "ngram"] = "none"
    public_prefixes: list[Annotated[str, Field(min_length=1)]] = []

    @field_validator("speculation", mode="before")
    @classmethod
    def _off_is_none(cls, word: object) -> object:
        return {"off": "none"}.get(str(word).lower(), str(word).lower())

    @field_validator("pace", mode="wrap")
    @classmethod
    def _one_error_for_a_pace(cls, pace: Any, _: ValidatorFunctionWrapHandler) -> Any:
        if isinstance(pace, dict | PaceConfig):
            return PaceConfig.model_validate(pace)
        word = {"auto": "auto", "none": "none", "off": "none"}.get(str(pace).lower())
        if pace is None or word is None:
            raise ValueError("must be auto, none, or {first_ms, prompt_token_ms, token_ms}")
        return word

    @model_validator(mode="after")
    def _shadow_needs_a_pace(self) -> Self:
        if self.shadow and self.pace == "none":
            raise ValueError("shadow tries out a pace, so pace cannot be none")
        return self

    @property
    def is_gated(self) -> bool:
        return self.pace != "none" and not self.shadow


class TenantBudget(Section):
    queries: Count = 10_000
    tokens: Count = 5_000_000
    bits: Bits = 1024
    per: Duration = 3600
    concurrent: Count = 16


class BudgetGroup(Section):
    queries: Count | None = None
    tokens: Count | None = None
    bits: Bits | None = None
    per: Duration = 3600
    concurrent: Count | None = None
    prompt_lanes: Lanes = 1


class Tenant(Section):
    key_env: str | None = Field(default=None, pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")
    key_sha256: str | None = Field(default=None, pattern=r"^[0-9a-fA-F]{64}$")
    pool: Name | None = None
    budget: TenantBudget = TenantBudget()
    budget_group: Name | None = None
    prompt_lanes: Lanes = 1
    guaranteed_cache_tokens: Count | None = None
    cache_group: Name | None = None
    sensitive: bool = False

    @model_validator(mode="after")
    def _sensitive_shares_no_cache(self) -> Self:
        if self.sensitive and self.cache_group:
            raise ValueError("a sensitive tenant cannot be in a cache_group")
        return self

    @model_validator(mode="after")
    def _one_key(self) -> Self:
        if (self.key_env is None) == (self.key_sha256 is None):
            raise ValueError("needs exactly one of key_env and key_sha256")
        return self


class Config(Section):
    model: str = Field(min_length=1)
    tenants: dict[Name, Tenant] = Field(min_length=1)
    listen: Listen = Listen()
    redis: str | None = Field(default=None, repr=False)
    state_dir: Path = Path(".sordino")
    pools: dict[Name, Pool] = Field(default={"shared": Pool()}, min_length=1)
    budget_groups: dict[Name, BudgetGroup] = {}
    meter_replicas: int = Field(default=1, ge=1)
    drain_s: float = Field(default=30, ge=0, le=3600)

    @field_validator("redis")
    @classmethod
    def _is_a_redis_url(cls, url: str | None) -> str | None:
        try:
            if url is not None:
                parse_url(url)
        except ValueError:
            # The library's words may quote a password.
            raise ValueError("must be a redis://, rediss:// or unix:// URL") from None
        return url

    @model_validator(mode="after")
    def _references_resolve(self) -> Self:
        for name, tenant in self.tenants.items():
            if (pool := self.pool_of(name)) not in self.pools:
                raise ValueError(
                    f"tenants.{name}.pool: no pool is named {pool!r}; "
                    f"the pools are {', '.join(self.pools)}"
                )
            if (group := tenant.budget_group) and group not in self.budget_groups:
                raise ValueError(f"tenants.{name}.budget_group: no budget group is named {group!r}")
        return self

    @model_validator(mode="after")
    def _sensitive_tenants_have_no_unmetered_neighbour(self) -> Self:
        sizes = Counter(map(self.pool_of, self.tenants))
        for name, tenant in self.tenants.items():
            pool = self.pool_of(name)
            if tenant.sensitive and not self.pools[pool].is_gated and sizes[pool] > 1:
                raise ValueError(
                    f"tenants.{name}.sensitive: needs a paced pool, or one of its own; "
                    f"{pool!r} has other tenants and no enforced pace"
                )
        return self

    def pool_of(self, tenant: str) -> str:
        default = next(iter(self.pools)) if len(self.pools) == 1 else "shared"
        return self.tenants[tenant].pool or default

    def passes(self, pool: str) -> int:
        """In a step: one for each sensitive tenant, and one for all the others."""
        tenants = {name: t for name, t in self.tenants.items() if self.pool_of(name) == pool}
        return len({name if tenant.sensitive else None for name, tenant in tenants.items()}) or 1
