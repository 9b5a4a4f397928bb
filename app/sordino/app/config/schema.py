"""The config's schema. docs/configuration.md describes each field."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PlainSerializer, field_validator, model_validator

from sordino.app.config.cross_checks import (
    check_adapters,
    check_models,
    check_references,
    check_sensitive,
    check_servers,
)
from sordino.app.config.engines import Engine, Upstream
from sordino.app.config.listen import Listen as Listen
from sordino.app.config.section import Name, Section, Variable
from sordino.metering.bound.levels import LEAST_ADAPT_BITS, level_bits
from sordino.metering.bound.schedule import MOST_FRAME_TOKENS, Tier
from sordino.metering.store import read_url
from sordino.replicas.protocol.request import Task

DEDICATED = "dedicated"
DEFAULT_FRONT_MS = 30

_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_NOTHING = ("none", "off", "no", "false")


def seconds(duration: object) -> float:
    units = r"s|m|h|d|(?:sec|second|min|minute|hour|day)s?"
    match = re.fullmatch(rf"(\d+(?:\.\d+)?) ?({units})", str(duration).lower())
    if not match:
        raise ValueError("needs a number and a unit (s, m, h or d), such as 1h")
    return float(match[1]) * _SECONDS_PER_UNIT[match[2][0]]


def _off_is_none(word: object) -> object:
    return "none" if str(word).lower() in _NOTHING else str(word).lower()


def _off_is_absent(name: object) -> object:
    """Tenants that each wrote `cache_group: none` must not find themselves in one group."""
    return None if str(name).lower() in _NOTHING else name


_WITH_UNIT = PlainSerializer("{}s".format, return_type=str, when_used="json")
Duration = Annotated[float, BeforeValidator(seconds), Field(ge=1, le=366 * 86_400), _WITH_UNIT]
Count = Annotated[int, Field(ge=0, le=10**15)]
Bits = Annotated[float, Field(ge=0, le=10**9)]
Lanes = Annotated[int, Field(ge=1, le=10**6)]
Nodes = Annotated[str, Field(pattern=r"^[A-Za-z0-9]([A-Za-z0-9._-]{0,61}[A-Za-z0-9])?$")]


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
    speculation: Annotated[Literal["none", "ngram"], BeforeValidator(_off_is_none)] = "none"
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
        word = _off_is_none(pace)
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
    def _an_embedder_is_built_in(self) -> Self:
        unsuited = {
            "upstream": self.upstream,
            "engine.backend": self.engine.backend != "builtin",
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
        """What its tenants can learn from its levels at once."""
        return level_bits(self.adapt_bits) if self.is_gated else 0

    @property
    def is_gated(self) -> bool:
        return self.is_paced and not self.shadow

    @property
    def front_s(self) -> float:
        return (DEFAULT_FRONT_MS * self.is_gated if self.front_ms is None else self.front_ms) / 1000

    @property
    def backend(self) -> Literal["builtin", "vllm", "upstream", "embedder"]:
        if self.task == "embed":
            return "embedder"
        return "upstream" if self.upstream else self.engine.backend

    @property
    def is_exclusive(self) -> bool:
        """Whoever reaches an upstream directly is an observer that nobody meters."""
        return self.upstream is None or self.upstream.exclusive

    @property
    def size(self) -> Replicas:
        """An upstream pool has one replica for each URL."""
        if self.upstream is None:
            return self.replicas
        return self.replicas.model_copy(update={"min": len(self.upstream.urls)})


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


class Log(Section):
    retain: Duration = 30 * 86_400
    max_records: int = Field(default=200_000, ge=1)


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
    cache_group: Annotated[Name | None, BeforeValidator(_off_is_absent)] = None
    sensitive: bool = False
    max_tenants: Count = 1000  # once so many stand on it, a service key signs up no more

    @property
    def stated_pools(self) -> list[str]:
        return list(dict.fromkeys(self.pools or ([self.pool] if self.pool else [])))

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


class Config(Section):
    """Once loaded, `pools` has a pool for each dedicated tenant in place of their pattern."""

    format: int = 1
    model: str | None = Field(default=None, min_length=1)  # for pools that name none
    tenants: dict[Name, Tenant]
    listen: Listen = Listen()
    redis: str | None = Field(default=None, repr=False)
    state_dir: Path = Path(".sordino")
    secrets_file: Path | None = None
    pools: dict[Name, Pool] = Field(default={"shared": Pool()}, min_length=1)
    budget_groups: dict[Name, BudgetGroup] = {}
    templates: dict[Name, Template] = {}
    service_keys: dict[Name, ServiceKey] = {}
    admin: Credential | None = None
    log: Log = Log()
    ingress_replicas: int = Field(default=1, ge=1)
    meter_replicas: int = Field(default=1, ge=1)
    front_nodes: Nodes | None = None
    drain_s: float = Field(default=30, ge=0, le=3600)
    lease_s: float = Field(default=30, ge=6, le=300)

    @model_validator(mode="before")
    @classmethod
    def _templates_can_stand_for_tenants(cls, fields: object) -> object:
        if isinstance(fields, dict) and fields.get("templates") and not fields.get("tenants"):
            return fields | {"tenants": {}}
        return fields

    @field_validator("format")
    @classmethod
    def _is_known(cls, number: int) -> int:
        if number != 1:
            raise ValueError(f"this release reads only format 1, not {number}")
        return number

    @field_validator("redis")
    @classmethod
    def _is_a_redis_url(cls, url: str | None) -> str | None:
        try:
            if url is not None:
                read_url(url)
        except ValueError:
            # The library's words may quote a password.
            raise ValueError(
                "must be a redis://, rediss://, unix://, redis+sentinel://HOSTS/SERVICE or "
                "rediss+sentinel:// URL"
            ) from None
        return url

    @model_validator(mode="after")
    def _holds_together(self) -> Self:
        self._make_dedicated_pools()
        check_references(self)
        check_models(self)
        check_adapters(self)
        check_sensitive(self)
        check_servers(self)
        return self

    def _make_dedicated_pools(self) -> None:
        pattern = self.pools.pop(DEDICATED, Pool())
        if taken := [name for name in self.pools if is_dedicated(name)]:
            raise ValueError(f"pools.{taken[0]}: such names are kept for dedicated tenants")
        named = {p for tenant in self.tenants.values() for p in tenant.stated_pools or [""]}
        if named == {DEDICATED} and not (self.templates or "pools" in self.model_fields_set):
            self.pools.clear()
        for name, tenant in self.tenants.items():
            if DEDICATED in tenant.stated_pools:
                own = tenant.dedicated or Pool()
                stated = {f: getattr(p, f) for p in (pattern, own) for f in p.model_fields_set}
                self.pools[f"{DEDICATED}:{name}"] = Pool().model_copy(
                    update={"query_bits": 0} | stated
                )

    def model_of(self, pool: str) -> str:
        return self.pools[pool].model or self.model or ""

    def model_name(self, pool: str) -> str:
        """As callers give it: without a hub model's revision."""
        return re.sub(r"^([\w.-]+/[\w.-]+)@.+$", r"\1", self.model_of(pool))

    def names_among(self, pools: list[str]) -> dict[str, str]:
        """The pool that each name picks. An alias wins over a model's name, and then the first."""
        names: dict[str, str] = {}
        aliases = [(alias, pool) for pool in pools for alias in self.pools[pool].aliases]
        for name, pool in aliases + [(self.model_name(each), each) for each in pools]:
            names.setdefault(name, pool)
        return names

    @property
    def ingress_processes(self) -> int:
        return self.ingress_replicas * self.listen.processes

    @property
    def secrets_path(self) -> Path:
        return self.secrets_file or self.state_dir / "secrets.json"

    @property
    def credentials(self) -> dict[str, Credential]:
        """By their place in the config."""
        found: dict[str, Credential] = {f"tenants.{n}": each for n, each in self.tenants.items()}
        found |= {f"service_keys.{name}": each for name, each in self.service_keys.items()}
        return found | ({"admin": self.admin} if self.admin else {})

    @property
    def default_pool(self) -> str:
        shared = [name for name in self.pools if not is_dedicated(name)]
        return shared[0] if len(shared) == 1 else "shared"

    def pools_of(self, settings: Template, name: str = "") -> list[str]:
        """A tenant's or a template's. The first serves a request that names no model."""
        stated = settings.stated_pools or [self.default_pool]
        return [f"{DEDICATED}:{name}" if each == DEDICATED else each for each in stated]

    def adapter_pool(self, tenant: str, adapter: str) -> str:
        stated = self.tenants[tenant].adapters[adapter].pool
        pool = stated or self.pools_of(self.tenants[tenant], tenant)[0]
        return f"{DEDICATED}:{tenant}" if pool == DEDICATED else pool

    @property
    def adapter_terms(self) -> dict[str, Adapters]:
        """Of the pools that take adapters: those that say so, and those that are given one."""
        given = {self.adapter_pool(t, a) for t, each in self.tenants.items() for a in each.adapters}
        taking = ((name, p) for name, p in self.pools.items() if p.adapters or name in given)
        return {name: pool.adapters or Adapters() for name, pool in taking}

    @property
    def members(self) -> dict[str, tuple[Template, list[str]]]:
        """Tenants and templates with their pools, by their place in the config."""
        sections = ("tenants", self.tenants), ("templates", self.templates)
        return {
            f"{section}.{name}": (settings, self.pools_of(settings, name))
            for section, named in sections
            for name, settings in named.items()
        }

    def residents(self, pool: str) -> dict[str, Template]:
        return {where: each for where, (each, pools) in self.members.items() if pool in pools}

    def passes(self, pool: str) -> int:
        """In a step: one for each sensitive tenant or template, and one for all the others."""
        residents = self.residents(pool).items()
        return len({name if each.sensitive else None for name, each in residents}) or 1

    def on_one_machine(self) -> "Config":
        pools = {name: pool.model_copy(update={"nodes": None}) for name, pool in self.pools.items()}
        return self.model_copy(update={"pools": pools, "front_nodes": None, "ingress_replicas": 1})


def is_dedicated(pool: str) -> bool:
    return pool.startswith(f"{DEDICATED}:")
