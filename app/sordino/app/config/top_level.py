"""The top level of a config, and what follows from its sections."""

import re
from pathlib import Path
from typing import Self

from pydantic import Field, field_validator, model_validator

from sordino.app.config.listen import Listen
from sordino.app.config.pools import DEDICATED, Adapters, Pool, is_dedicated
from sordino.app.config.section import Name, Section
from sordino.app.config.tenants import BudgetGroup, Credential, ServiceKey, Template, Tenant
from sordino.app.config.units import Duration, Nodes
from sordino.metering.store import read_url
from sordino.replicas.reservations.terms import Reservation


class Log(Section):
    retain: Duration = 30 * 86_400
    max_records: int = Field(default=200_000, ge=1)


class ConfigSections(Section):
    """The sections of a config, each valid by itself. `Config` checks them against each other."""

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

    def model_of(self, pool: str) -> str:
        return self.pools[pool].model or self.model or ""

    def model_name(self, pool: str) -> str:
        """Return a pool's model as callers name it: without a hub model's revision."""
        return re.sub(r"^([\w.-]+/[\w.-]+)@.+$", r"\1", self.model_of(pool))

    def names_among(self, pools: list[str]) -> dict[str, str]:
        """Return the pool that each name picks.

        An alias wins over a model's name, and otherwise the first pool wins.
        """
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
        """Return every key that the config names, by its place in the config."""
        found: dict[str, Credential] = {f"tenants.{n}": each for n, each in self.tenants.items()}
        found |= {f"service_keys.{name}": each for name, each in self.service_keys.items()}
        return found | ({"admin": self.admin} if self.admin else {})

    @property
    def default_pool(self) -> str:
        shared = [name for name in self.pools if not is_dedicated(name)]
        return shared[0] if len(shared) == 1 else "shared"

    def pools_of(self, settings: Template, name: str = "") -> list[str]:
        """Return a tenant's or a template's pools. The first serves a request with no model."""
        stated = settings.stated_pools or [self.default_pool]
        return [f"{DEDICATED}:{name}" if each == DEDICATED else each for each in stated]

    def adapter_pool(self, tenant: str, adapter: str) -> str:
        stated = self.tenants[tenant].adapters[adapter].pool
        pool = stated or self.pools_of(self.tenants[tenant], tenant)[0]
        return f"{DEDICATED}:{tenant}" if pool == DEDICATED else pool

    @property
    def adapter_terms(self) -> dict[str, Adapters]:
        """The terms of each pool that takes adapters, since it says so or is given one."""
        given = {self.adapter_pool(t, a) for t, each in self.tenants.items() for a in each.adapters}
        taking = ((name, p) for name, p in self.pools.items() if p.adapters or name in given)
        return {name: pool.adapters or Adapters() for name, pool in taking}

    @property
    def members(self) -> dict[str, tuple[Template, list[str]]]:
        """Return tenants and templates with their pools, by their place in the config."""
        sections = ("tenants", self.tenants), ("templates", self.templates)
        return {
            f"{section}.{name}": (settings, self.pools_of(settings, name))
            for section, named in sections
            for name, settings in named.items()
        }

    def residents(self, pool: str) -> dict[str, Template]:
        return {where: each for where, (each, pools) in self.members.items() if pool in pools}

    def unpaced_residents(self, pool: str) -> list[str]:
        """Return the places of the tenants and templates that have `pace: none` in a paced pool."""
        if not self.pools[pool].is_paced:
            return []
        return [where for where, each in self.residents(pool).items() if each.pace == "none"]

    def reserved_party(self, where: str) -> str:
        """Return the party of a tenant or a template, if that has a reservation, or else ""."""
        section, _, name = where.partition(".")
        settings = self.tenants[name] if section == "tenants" else self.templates[name]
        reservation = self.reservation_of(settings, name)
        return reservation.party if reservation else ""

    def has_slice(self, where: str, pool: str) -> bool:
        """Say whether one of its pools holds a resident's reservation. No embedding pool does."""
        return self.pools[pool].task == "generate" and bool(self.reserved_party(where))

    def reservation_of(self, settings: Template, name: str) -> Reservation | None:
        """Return what a tenant or a template has reserved, alone or with its budget group."""
        group = self.budget_groups.get(settings.budget_group or "")
        if group and group.reserved_share:
            return Reservation(f"group:{settings.budget_group}", group.reserved_share)
        if isinstance(settings, Tenant) and settings.reserved_share:
            return Reservation(f"tenant:{name}", settings.reserved_share)
        return None

    def reservations(self, pool: str) -> tuple[Reservation, ...]:
        """Return what each of a pool's replicas holds. An embedding pool holds none."""
        found: dict[str, Reservation] = {}
        if self.pools[pool].task != "generate":
            return ()
        for name, settings in (*self.tenants.items(), *self.templates.items()):
            own = self.reservation_of(settings, name)
            if own and pool in self.pools_of(settings, name):
                has_own_pass = settings.sensitive or found.get(own.party, own).has_own_pass
                found[own.party] = own._replace(has_own_pass=has_own_pass)
        return tuple(sorted(found.values()))

    def passes(self, pool: str) -> int:
        """Count a step's passes: one for each sensitive tenant or template, one for the rest.

        A reserved party's own passes come out of its share, and do not count.
        """
        residents = [e for e in self.residents(pool).items() if not self.has_slice(e[0], pool)]
        return len({name if each.sensitive else None for name, each in residents}) or 1

    def has_sensitive_company(self, pool: str) -> bool:
        """Say whether a sensitive tenant shares this pool. A template's tenants share theirs."""
        residents = self.residents(pool)
        is_alone = len(residents) == 1 and next(iter(residents)).startswith("tenants.")
        return not is_alone and any(each.sensitive for each in residents.values())

    def class_needs(self, pool: str) -> tuple[str, ...]:
        """Name what a pool of vLLM has that only Sordino's scheduler class can give."""
        if self.pools[pool].backend != "vllm" or self.pools[pool].task == "embed":
            return ()
        has = {
            "a reserved_share": self.reservations(pool),
            "a sensitive tenant that shares its pool": self.has_sensitive_company(pool),
            "public_prefixes": self.pools[pool].public_prefixes,
        }
        return tuple(name for name in has if has[name])

    def on_one_machine(self) -> Self:
        pools = {name: pool.model_copy(update={"nodes": None}) for name, pool in self.pools.items()}
        return self.model_copy(update={"pools": pools, "front_nodes": None, "ingress_replicas": 1})
