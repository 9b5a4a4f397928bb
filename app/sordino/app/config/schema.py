"""The config's schema. docs/configuration.md describes each field."""

from typing import Self

from pydantic import model_validator

from sordino.app.config.cross_checks import (
    check_adapters,
    check_models,
    check_references,
    check_sensitive,
    check_servers,
)
from sordino.app.config.pools import DEDICATED, Adapters, PaceConfig, Pool, Replicas, is_dedicated
from sordino.app.config.reservations import check_reservations, with_front_clock
from sordino.app.config.tenants import (
    BudgetGroup,
    Credential,
    Template,
    TenantBudget,
)
from sordino.app.config.top_level import ConfigSections
from sordino.app.config.units import Bits, Count, Lanes, seconds
from sordino.app.config.unpaced import check_unpaced
from sordino.metering.bound.look import MOST_INGRESSES

__all__ = [
    "Adapters",
    "Bits",
    "BudgetGroup",
    "Config",
    "Count",
    "Credential",
    "Lanes",
    "PaceConfig",
    "Pool",
    "Replicas",
    "Template",
    "TenantBudget",
    "seconds",
]


class Config(ConfigSections):
    """A whole config, whose sections have been checked against each other.

    `pools` has a pool for each dedicated tenant in place of their pattern.
    """

    @model_validator(mode="after")
    def _holds_together(self) -> Self:
        self._make_dedicated_pools()
        check_references(self)
        check_models(self)
        check_adapters(self)
        check_sensitive(self)
        check_unpaced(self)
        check_servers(self)
        check_reservations(self)
        self._check_ingresses()
        self.pools.update(
            {
                name: with_front_clock(each)
                for name, each in self.pools.items()
                if self.reservations(name)
            }
        )
        return self

    def _check_ingresses(self) -> None:
        most = MOST_INGRESSES // 2  # a rollout may run each twice
        if self.ingress_processes > most and any(pool.adapts for pool in self.pools.values()):
            raise ValueError(
                f"ingress_replicas: the price of a level allows for {most} ingress processes, "
                f"and with listen.processes this config has {self.ingress_processes}"
            )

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
