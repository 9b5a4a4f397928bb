"""Every tenant and key: the config's, joined with those made at run time.

The config wins on the settings of a tenant that it names. The directory wins on suspension,
revocation and expiry.
"""

import asyncio
import json
import time
from bisect import bisect_right
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from sordino.app.tenancy import roster
from sordino.app.tenancy.credentials import Holder
from sordino.app.tenancy.policy import TenancySpec, TenantPolicy
from sordino.metering.directory.directory import PAGE, Directory
from sordino.metering.directory.entries import AdapterEntry, KeyEntry, TenantEntry, row_names
from sordino.metering.directory.keys import key_id
from sordino.metering.directory.totals import Totals
from sordino.metering.directory.working_set import Cell
from sordino.metering.names import alias, public_name

_NO_ENTRY = TenantEntry()


class KnownSum(NamedTuple):
    """A pool's sum of bits, which holds for as long as the config and `state` stay the same."""

    spec: TenancySpec
    state: object
    bits: float


@dataclass
class _Prepared:
    """What an ingress keeps at hand for one config."""

    spec: TenancySpec
    cells: Mapping[str, Cell]  # of its tenants and keys
    totals: Totals | None  # if it has a ceiling
    losses: int  # of the directory, when the roster was last brought up to date


@dataclass
class Registry:
    spec: TenancySpec
    directory: Directory
    cluster: str = ""  # names the Ray cluster of an ingress
    sums: dict[str, KnownSum] = field(default_factory=dict)  # by pool
    # A config, its pools' policies, and the `Observers` that visibility.py made from those.
    observers: tuple[TenancySpec, object, Any] | None = None
    _prepared: list[_Prepared] = field(default_factory=list)
    _preparing: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def prepare(self, spec: TenancySpec) -> None:
        """Read a config's entries before it takes effect, so that no caller does it for others."""
        async with self._preparing:
            if not self._prepared_for(spec):
                names = row_names(spec.tenants, map(key_id, spec.keys))
                losses = await self._take_on(spec)
                cells, totals = await self.directory.follow(names), await self._totals(spec)
                new = _Prepared(spec, cells, totals, losses)
                self._prepared = [*(each for each in self._prepared if each.spec is self.spec), new]

    async def ready(self) -> None:
        while not self._prepared_for(self.spec):
            await self.prepare(self.spec)

    async def refresh(self) -> None:
        await self.directory.refresh()
        await self.ready()
        own = self._prepared_for(self.spec)
        if own and own.totals and own.totals.revision != self.directory.revision:
            own.totals = await self._totals(own.spec)
        if own and own.losses != self.directory.losses:
            async with self._preparing:
                if own is self._prepared[-1]:  # else a newer config is about to take effect
                    own.losses = await self._take_on(own.spec)

    async def enrol(self, member: str) -> None:
        """See that a name in the config has its own holder, before a command acts on it."""
        if not self._prepared:  # an ingress has taken on its whole config
            await roster.enrol(self.directory, self.spec, member)
            await self.directory.refresh()

    def service_generation(self, name: str) -> str:
        return self.directory.generations.get(f"service:{name}", "")

    @property
    def configured_cells(self) -> Mapping[str, Cell]:
        return own.cells if (own := self._prepared_for(self.spec)) else {}

    @property
    def recent_totals(self) -> Totals | None:
        return own.totals if (own := self._prepared_for(self.spec)) else None

    async def entry(self, name: str) -> TenantEntry | None:
        """Read a tenant's entry from Redis. Return None if there is no such tenant."""
        return self.standing(name, await self.directory.tenant(name))

    async def entries(self, names: Iterable[str]) -> dict[str, TenantEntry]:
        """Read the entries of those names that are tenants, in the same order."""
        stored = await self.directory.tenants(names := list(names))
        return {name: entry for name in names if (entry := self.standing(name, stored.get(name)))}

    async def listing(self, after: str = "") -> AsyncIterator[tuple[str, TenantEntry]]:
        """Yield every tenant, in order of name."""
        async for names in pages(self.spec.tenants, self.directory.names_after, after):
            for each in (await self.entries(names)).items():
                yield each

    async def namesakes(self, tenant: str) -> list[str]:
        """List the others, even removed ones, who know themselves by the same name."""
        name = public_name(tenant)
        found = {*self.spec.tenants, *await self.directory.tenants([name])}
        async for aliases in pages((), lambda after: self.directory.aliases_after(name, after), ""):
            found.update(aliases)
        return sorted(each for each in found - {tenant} if public_name(each) == name)

    def followed(self, name: str) -> TenantEntry | None:
        """Return a tenant's entry from memory. Raise unless somebody follows it."""
        return self.standing(name, self.directory.followed.tenant(name))

    def standing(self, name: str, stored: TenantEntry | None) -> TenantEntry | None:
        entry = stored or _NO_ENTRY
        if name in self.spec.tenants:
            is_removed = entry.state == "removed"
            return replace(entry, state="active", template=None) if is_removed else entry
        return entry if entry.stands_on_template else None

    def policy(self, name: str, entry: TenantEntry) -> TenantPolicy | None:
        """Work out a tenant's policy. Return None if the config no longer has its template."""
        if (policy := self.spec.tenants.get(name)) is None:
            if entry.template is None or entry.template not in self.spec.templates:
                return None
            made = self.spec.templates[entry.template].tenant(name, json.loads(entry.overrides))
            policy = replace(made, template=entry.template)
        if generation := self.directory.generations.get(f"cache_group:{policy.cache_group or ''}"):
            policy = replace(policy, cache_group=alias(policy.cache_group or "", generation))
        if not (entry.generation or entry.granted_microbits or entry.adapters):
            return policy
        added = tuple(each for each in entry.adapters if self.can_serve(policy, each))
        return replace(
            policy,
            generation=entry.generation,
            granted_microbits=entry.granted_microbits,
            adapters=policy.adapters + added,
        )

    def can_serve(self, tenant: TenantPolicy, added: AdapterEntry) -> bool:
        """Say whether an adapter that was added at run time can be served.

        A later config may have changed its pool, or have taken its name.
        """
        pool = self.spec.adapter_pools.get(added.pool)
        fits = pool and pool.model == added.model and added.rank <= pool.limits.max_rank
        is_named = any(each.name == added.name for each in tenant.adapters)
        return bool(fits) and added.pool in tenant.pools and not is_named

    def holder(
        self, key_sha256: str, key: KeyEntry | None, tenant: TenantEntry | None
    ) -> Holder | None:
        """Return a key's holder, if it may be used now. `key` and `tenant` are their entries."""
        if key and not (key.sha256 == key_sha256 and key.is_live(time.time())):
            return None
        return self.spec.keys.get(key_sha256) or (self.issued_to(key, tenant) if key else None)

    def issued_to(self, key: KeyEntry, stored: TenantEntry | None) -> Holder | None:
        """Return the holder of a key that was made at run time, unless that holder is gone."""
        if key.generation is None:
            return None
        if key.service is not None:
            is_same = key.generation == self.service_generation(key.service)
            is_there = is_same and key.service in self.spec.services
            return Holder("service", key.service) if is_there else None
        tenant = self.standing(key.tenant or "", stored)
        is_same = tenant is not None and tenant.generation == key.generation
        return Holder("tenant", key.tenant or "") if is_same else None

    def _prepared_for(self, spec: TenancySpec) -> _Prepared | None:
        return next((each for each in self._prepared if each.spec is spec), None)

    async def _take_on(self, spec: TenancySpec) -> int:
        """Update the roster, and return how many losses the directory had seen before."""
        losses = self.directory.losses
        await roster.take_on(self.directory, spec, self.cluster)
        await self.directory.refresh()
        return losses

    async def _totals(self, spec: TenancySpec) -> Totals | None:
        return await self.directory.totals(spec.tenants) if spec.ceilings else None


async def pages(
    configured: Iterable[str], stored_after: Callable[[str], Awaitable[list[str]]], after: str
) -> AsyncIterator[list[str]]:
    """Yield pages of the config's names, merged with those of an index."""
    own = sorted(configured)
    while True:
        start = bisect_right(own, after)
        if not (names := sorted({*own[start : start + PAGE], *await stored_after(after)})[:PAGE]):
            return
        yield names
        after = names[-1]
