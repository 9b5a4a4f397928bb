"""An operator's changes to tenants. The command line and the admin service both call these."""

import json
import math
import time
import unicodedata
from dataclasses import dataclass, replace
from typing import Any

from pydantic import Field

from sordino.app.config.schema import Bits, Count, Lanes
from sordino.app.protocol.errors import ApiError, Kind, invalid
from sordino.app.protocol.strict import Strict
from sordino.app.tenancy.exposure import HOUR_S, exposure_bits, own_bits
from sordino.app.tenancy.policy import DEFAULT_TEMPLATE, TenantPolicy
from sordino.app.tenancy.registry import Registry
from sordino.metering.bound.look import MICROBITS_PER_BIT
from sordino.metering.directory.directory import Change
from sordino.metering.directory.entries import State, TenantEntry
from sordino.metering.directory.totals import Room
from sordino.metering.names import new_generation, split_former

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
    if split_former(name)[1] is not None:
        raise invalid(field, "ends as the names that Sordino makes up do")


async def existing(registry: Registry, name: str) -> TenantEntry:
    """Find a tenant in order to change it. A name in the config first gets its own holder."""
    if name in registry.spec.tenants:
        await registry.enrol(f"tenant:{name}")
    return await look_up(registry, name)


async def look_up(registry: Registry, name: str) -> TenantEntry:
    """Find a tenant and change nothing, since a command's config may be stale."""
    if (entry := await registry.entry(name)) is None:
        raise ApiError(Kind.NOT_FOUND, "tenant_not_found", f"No tenant is named {name[:200]!r}.")
    return entry


@dataclass(frozen=True)
class TenantAdmin:
    registry: Registry
    actor: str

    async def add(self, name: str, template: str | None, overrides: Overrides) -> None:
        async def decide() -> Change:
            last = await self.registry.directory.tenant(name)
            if self.registry.standing(name, last):
                raise ApiError(Kind.CONFLICT, "tenant_exists", f"Tenant {name!r} exists already.")
            return await self._creation(name, last, self._template(template), overrides)

        check_name(name)
        await self.registry.directory.commit(decide)

    async def ensure(self, name: str, templates: list[str]) -> None:
        """Sign a tenant up at a service key's first use of a name, unless it was another's."""

        async def decide() -> Change | None:
            last = await self.registry.directory.tenant(name)
            is_taken = last and (last.barred or last.template not in templates)
            if is_taken or self.registry.standing(name, last):
                return None
            change = await self._creation(name, last, templates[0], Overrides())
            return await self._within_max_tenants(change, templates[0])

        await self.registry.directory.commit(decide)

    async def set(self, name: str, template: str | None, overrides: Overrides) -> None:
        async def decide() -> Change:
            old = await self._made_at_run_time(name)
            new = replace(old, overrides=overrides.over(old.overrides))
            if template:
                new = replace(old, template=self._template(template), overrides=overrides.over())
            change = await self._change("tenant_set", name, old, new)
            return replace(change, left_template=old.template) if template else change

        await self.registry.directory.commit(decide)

    async def remove(self, name: str) -> None:
        async def decide() -> Change:
            if await self.registry.entry(name) is None:
                # This may repeat a removal that was not safe yet, and must not pass for success.
                await self.registry.directory.wait_for_replicas()
            old = await self._made_at_run_time(name)
            change = await self._change("tenant_remove", name, old, old.vacated())
            return replace(change, forget_history=tuple(self.registry.spec.meeting))

        await self.registry.directory.commit(decide)

    async def switch(self, name: str, state: State) -> None:
        async def decide() -> Change:
            action = "tenant_suspend" if state == "suspended" else "tenant_resume"
            entry = replace(await existing(self.registry, name), state=state)
            return Change(self._record(action), name, {name: entry})

        await self.registry.directory.commit(decide)

    async def grant(self, name: str, bits: float, reason: str) -> None:
        async def decide() -> Change:
            entry = await existing(self.registry, name)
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

    async def _creation(
        self, name: str, last: TenantEntry | None, template: str, overrides: Overrides
    ) -> Change:
        if last is None and await self.registry.directory.has_records(name):
            last = TenantEntry()  # a config had the name
        if last:
            new = last.succeeded(template, created_s=time.time())
        else:
            new = TenantEntry(template, generation=new_generation(0), created_s=time.time())
        new = replace(new, overrides=overrides.over())
        change = await self._change("tenant_add", name, None, new)
        return change.succeeding(last, self.registry.spec.meeting) if last else change

    async def _change(
        self, action: str, name: str, old: TenantEntry | None, new: TenantEntry
    ) -> Change:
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
        more_bits = own_bits(after) - kept if after else 0
        return Change(
            record=self._record(action, **settings),
            tenant=name,
            tenants={name: replace(new, retiring=tuple(retiring))},
            grant=(after.account, None, 0) if after else None,  # running streams get the new limits
            added_bits=dict.fromkeys(after.pools, more_bits) if after and more_bits else {},
            rooms=await self._rooms(after, more_bits) if after and more_bits else (),
        )

    async def _within_max_tenants(self, sign_up: Change, template: str) -> Change:
        """Refuse a sign-up to a full template. Those that race count like bits under a ceiling."""
        tenancy = self.registry.spec
        totals = await self.registry.directory.totals(without=tenancy.tenants)
        standing = sum(n for shape, n in totals.shapes.items() if shape.template == template)
        if standing >= (most := tenancy.templates[template].settings.max_tenants):
            message = f"Template {template} has reached its max_tenants, which is {most}."
            raise ApiError(Kind.EXHAUSTED, "too_many_tenants", message, may_retry=False)
        counter = f"sign-ups to {template}"
        return replace(
            sign_up,
            added_bits={**sign_up.added_bits, counter: 1},
            rooms=[*sign_up.rooms, totals.room([counter], most - standing - 1)],
        )

    async def _rooms(self, tenant: TenantPolicy, more_bits: float) -> list[Room]:
        """Return the room that a budget leaves under each ceiling. Raise if it would pass one."""
        tenancy, own, rooms = self.registry.spec, set(tenant.pools), []
        if not (watched := [pool for pool in tenancy.ceilings if own & {*tenancy.meeting[pool]}]):
            return []
        totals = await self.registry.directory.totals(without=tenancy.tenants)
        for pool in watched:
            ceiling = tenancy.ceilings[pool]
            if (bits := exposure_bits(tenancy, pool, totals) + more_bits) > ceiling:
                # A service key hears this, and a dedicated pool bears its tenant's name.
                which = f"pool {pool}" if pool in own else "a pool on the same machines"
                amount = f" of {ceiling:.12g}" if pool in own else ""
                message = (
                    f"This budget would take {which} over its max_exposure_bits{amount}. "
                    "A budget that was lowered or removed counts for another hour."
                )
                raise ApiError(Kind.EXHAUSTED, "exposure_ceiling", message, may_retry=False)
            rooms.append(totals.room(tenancy.meeting[pool], ceiling - bits))
        return rooms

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

    async def _made_at_run_time(self, name: str) -> TenantEntry:
        if name in self.registry.spec.tenants:
            raise invalid("name", f"the config defines {name!r}, so change or remove it there")
        return await existing(self.registry, name)

    def _record(self, action: str, **details: Any) -> dict[str, Any]:
        return {"action": action, "actor": self.actor, "details": details}
