"""The config's sections for tenants, templates, budget groups and keys."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from sordino.app.config.pools import DEDICATED, Pool
from sordino.app.config.section import Name, Section, Variable
from sordino.app.config.units import Bits, Count, Duration, Lanes, Share, off_is_absent, off_is_none
from sordino.metering.bound.schedule import Tier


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
    weight: Lanes | None = None
    member_share: float | None = Field(default=None, gt=0, le=1)
    reserved_share: Share | None = None


class Credential(Section):
    key_env: Variable | None = None
    key_sha256: str | None = Field(default=None, pattern=r"^[0-9a-fA-F]{64}$")

    @model_validator(mode="after")
    def _one_key(self) -> Self:
        if (self.key_env is None) == (self.key_sha256 is None):
            raise ValueError("needs exactly one of key_env and key_sha256")
        return self


class ServiceKey(Credential):
    templates: list[Name] = Field(min_length=1)


class Template(Section):
    pool: Name | None = None
    pools: list[Name] | None = Field(default=None, min_length=1)
    budget: TenantBudget = TenantBudget()
    budget_group: Name | None = None
    prompt_lanes: Lanes = 1
    weight: Lanes | None = None
    tiers: list[Tier] = Field(default=["default", "flex"], min_length=1)
    cache_group: Annotated[Name | None, BeforeValidator(off_is_absent)] = None
    sensitive: bool = False
    pace: Literal["none"] | None = None  # None: that of each of its pools
    max_tenants: Count = 1000  # once so many stand on it, a service key signs up no more

    @property
    def stated_pools(self) -> list[str]:
        return list(dict.fromkeys(self.pools or ([self.pool] if self.pool else [])))

    @field_validator("pace", mode="before")
    @classmethod
    def _can_only_turn_the_pace_off(cls, pace: object) -> object:
        if pace is not None and off_is_none(pace) != "none":
            raise ValueError("can only be none here. Leave it out for the pool's pace")
        return None if pace is None else "none"

    @model_validator(mode="after")
    def _names_its_pools_once(self) -> Self:
        if self.pool and self.pools:
            raise ValueError("give `pool` or `pools`, not both")
        return self

    @model_validator(mode="after")
    def _sensitive_shares_no_cache(self) -> Self:
        if self.sensitive and self.cache_group:
            raise ValueError("a sensitive tenant cannot be in a cache_group")
        return self

    @model_validator(mode="after")
    def _a_group_has_one_weight(self) -> Self:
        if self.weight and self.budget_group:
            raise ValueError("weight: a budget group's members have one share, so set the group's")
        return self


class Adapter(Section):
    pool: Name | None = None  # needed if the tenant has several
    path: Path


class Tenant(Template, Credential):
    adapters: dict[Name, Adapter] = {}
    guaranteed_cache_tokens: Count | None = None
    reserved_share: Share | None = None
    dedicated: Pool | None = None

    @field_validator("max_tenants")
    @classmethod
    def _is_one_tenant(cls, _count: int) -> int:
        raise ValueError("belongs to a template")

    @model_validator(mode="after")
    def _dedicated_settings_need_the_pool(self) -> Self:
        if self.dedicated and DEDICATED not in self.stated_pools:
            raise ValueError(
                "`dedicated` holds the settings of `pool: dedicated`, which is not set"
            )
        return self
