"""An operator's changes to tenants. The command line and the admin service both call these."""

import json
import math
import secrets
import time
import unicodedata
from dataclasses import dataclass, replace
from typing import Any

from pydantic import Field

from sordino.app.config.schema import Bits, Count, Lanes
from sordino.app.protocol.errors import ApiError, Kind, invalid
from sordino.app.protocol.request import Strict
from sordino.app.tenancy.exposure import HOUR_S, exposure_bits, own_bits
from sordino.app.tenancy.policy import DEFAULT_TEMPLATE, TenantPolicy
from sordino.app.tenancy.registry import Registry
from sordino.metering.budget import MICROBITS_PER_BIT
from sordino.metering.directory import Change, State, TenantEntry

_MAX_NAME, _MAX_REASON = 200, 1000


class Overrides(Strict):
    """What a tenant may have of its own. Where it runs, and with whom, is its template's."""

    queries: Count | None = None
    tokens: Count | None = None
    bits: Bits | None = None
    per: float | None = Field(default=None, ge=1, le=366 * 86_400)
    concurrent: Count | None = None
    prompt_lanes: Lanes | None = None
    weight: Lanes | None = None

    def over(self, earlier: str = "{}") -> str:
        return json.dumps(json.loads(earlier) | self.model_dump(exclude_none=True), sort_keys=True)


def check_name(name: str, field: str = "name") -> None:
    has_controls = any(unicodedata.category(c) in ("Cc", "Cs") for c in name)
    if not 1 <= len(name) <= _MAX_NAME or has_controls:
        raise invalid(field, f"must be 1 to {_MAX_NAME} characters, with no control characters")


def existing(registry: Registry, name: str) -> TenantEntry:
    if (entry := registry.entry(name)) is None:
        raise ApiError(Kind.NOT_FOUND, "tenant_not_found", f"No tenant is named {name[:200]!r}.")
    return entry


@dataclass(frozen=True)
class TenantAdmin:
    registry: Registry
    actor: str

    async def add(self, name: str, template: str | None, overrides: Overrides) -> None:
        def decide() -> Change:
            if self.registry.entry(name):
                raise ApiError(Kind.CONFLICT, "tenant_exists", f"Tenant {name!r} exists already.")
            return self._creation(name, self._template(template), overrides)

        check_name(name)
        await self.registry.directory.commit(decide)

    async def ensure(self, name: str, templates: list[str]) -> None:
        """A service key's first use of a name. It cannot take one that was another's."""

        def decide() -> Change | None:
            last = self.registry.directory.tenants.get(name)
            is_taken = last and (last.barred or last.template not in templates)
            if is_taken or self.registry.entry(name):
                return None
            return self._creation(name, templates[0], Overrides())

        await self.registry.directory.commit(decide)

    async def set(self, name: str, template: str | None, overrides: Overrides) -> None:
        def decide() -> Change:
            old = self._made_at_run_time(name)
            new = replace(old, overrides=overrides.over(old.overrides))
            if template:
                new = replace(old, template=self._template(template), overrides=overrides.over())
            return self._change("tenant_set", name, old, new)

        await self.registry.directory.commit(decide)

    async def remove(self, name: str) -> None:
        def decide() -> Change:
            old = self._made_at_run_time(name)
            # Keys of the old generation stay dead, even if the config comes to name the tenant.
            new = replace(
                old,
                state="removed",
                generation=secrets.token_hex(8),
                barred=old.state == "suspended",
                adapters=(),
            )
            pools = tuple(self.registry.spec.meeting)
            return replace(self._change("tenant_remove", name, old, new), forget_history=pools)

        await self.registry.directory.commit(decide)

    async def switch(self, name: str, state: State) -> None:
        def decide() -> Change:
            action = "tenant_suspend" if state == "suspended" else "tenant_resume"
            entry = replace(existing(self.registry, name), state=state)
            return Change(self._record(action), name, {name: entry})

        await self.registry.directory.commit(decide)

    async def grant(self, name: str, bits: float, reason: str) -> None:
        def decide() -> Change:
            entry = existing(self.registry, name)
            if (tenant := self.registry.policy(name, entry)) is None:
                raise invalid("name", "the config no longer has this tenant's template")
            return Change(
                self._record("grant", bits=bits, reason=reason, pool=tenant.pool),
                name,
                {name: replace(entry, granted_microbits=entry.granted_microbits + microbits)},
                grant=(tenant.account, tenant.group, microbits),
            )

        if not 0 < bits <= 10**6:
            raise invalid("bits", "must be more than 0 and at most 1,000,000")
        if not 0 < len(reason.strip()) <= _MAX_REASON:
            raise invalid("reason", f"is required, and may have {_MAX_REASON} characters")
        microbits = math.floor(round(bits * MICROBITS_PER_BIT, 3))
        await self.registry.directory.commit(decide)

    def _creation(self, name: str, template: str, overrides: Overrides) -> Change:
        last = self.registry.directory.tenants.get(name, TenantEntry())
        new = replace(
            last,  # its grants are still in its bucket
            template=template,
            overrides=overrides.over(),
            state="active",
            barred=False,
            adapters=(),
            generation=secrets.token_hex(8),
            created_s=time.time(),
        )
        return self._change("tenant_add", name, None, new)

    def _change(self, action: str, name: str, old: TenantEntry | None, new: TenantEntry) -> Change:
        before = self.registry.policy(name, old) if old else None
        after = None if new.state == "removed" else self.registry.policy(name, new)
        if after and after.group and "weight" in json.loads(new.overrides):
            raise invalid("weight", "a budget group's members have one share, so set the group's")
        kept = 0.0
        if before and after and before.pools == after.pools:
            kept = min(own_bits(before), own_bits(after))
        retiring = [each for each in new.retiring if each[2] > time.time()]
        if before and own_bits(before) > kept:
            lowered = own_bits(before) - kept, time.time() + HOUR_S
            retiring += [(pool, *lowered) for pool in before.pools]
        settings = {"template": new.template, "settings": json.loads(new.overrides)}
        return Change(
            self._record(action, **settings),
            name,
            {name: replace(new, retiring=tuple(retiring))},
            grant=(after.account, None, 0) if after else None,  # running streams get the new limits
            depends_on_all=after is not None and self._check_ceiling(after, own_bits(after) - kept),
        )

    def _check_ceiling(self, tenant: TenantPolicy, more_bits: float) -> bool:
        """True if there was a sum to check."""
        tenancy = self.registry.spec
        own = set(tenant.pools)
        watched = [p for p in tenancy.ceilings if more_bits and own & {*tenancy.meeting[p]}]
        for pool in watched:
            ceiling = tenancy.ceilings[pool]
            if exposure_bits(tenancy, pool, self.registry.directory) + more_bits > ceiling:
                # A service key hears this, and a dedicated pool bears its tenant's name.
                which = f"pool {pool}" if pool in own else "a pool on the same machines"
                message = (
                    f"This budget would take {which} over its max_exposure_bits"
                    + f" of {ceiling:.12g}" * (pool in own)
                    + ". A budget that was lowered or removed counts for another hour."
                )
                raise ApiError(Kind.EXHAUSTED, "exposure_ceiling", message, may_retry=False)
        return bool(watched)

    def _template(self, name: str | None) -> str:
        templates = self.registry.spec.templates
        named = [each for each in templates if each != DEFAULT_TEMPLATE]
        if not name and len(named) <= 1:
            name = named[0] if named else DEFAULT_TEMPLATE
        elif name not in named:
            name = None
        if name is None or name not in templates:
            raise invalid("template", f"must be one of the config's: {', '.join(named) or 'none'}")
        return name

    def _made_at_run_time(self, name: str) -> TenantEntry:
        if name in self.registry.spec.tenants:
            raise invalid("name", f"the config defines {name!r}, so change or remove it there")
        return existing(self.registry, name)

    def _record(self, action: str, **details: Any) -> dict[str, Any]:
        return {"action": action, "actor": self.actor, "details": details}
