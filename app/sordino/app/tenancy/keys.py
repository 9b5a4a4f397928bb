"""An operator's changes to keys."""

import re
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from typing import Any

from sordino.app.protocol.errors import ApiError, Kind, invalid
from sordino.app.tenancy.credentials import Holder
from sordino.app.tenancy.registry import Registry, pages
from sordino.app.tenancy.tenants import existing, look_up
from sordino.metering.directory.directory import Change
from sordino.metering.directory.entries import KeyEntry, TenantEntry
from sordino.metering.directory.keys import hash_key, key_id, new_key

DEFAULT_GRACE_S = 3600

View = dict[str, Any]  # has the shape of `sordino.v1.Key`


@dataclass(frozen=True)
class KeyAdmin:
    registry: Registry
    actor: str

    async def create(self, tenant: str, service: str, expires_in_s: float | None) -> View:
        async def decide() -> Change:
            holder = Holder("tenant", tenant) if tenant else Holder("service", service)
            return self._change("key_create", await self._issue(key, holder, expires_in_s))

        if bool(tenant) == bool(service):
            raise invalid("tenant", "name either a tenant or a service key")
        key = new_key()
        await self.registry.directory.commit(decide)
        return await self._shown_once(key)

    async def rotate(self, old_id: str, grace_s: float, expires_in_s: float | None) -> View:
        async def decide() -> Change:
            old = await self._find(old_id)
            holder = self.registry.holder(old.sha256, old, await self._tenant_of(old))
            if holder is None or holder.role == "admin":
                raise invalid(
                    "id", "only a tenant's or a service's key that still works can rotate"
                )
            ends_s = min(time.time() + grace_s, old.expires_s or float("inf"))
            new = await self._issue(key, holder, expires_in_s)
            return self._change("key_rotate", replace(old, expires_s=ends_s), new)

        _check_seconds("grace", grace_s)
        key = new_key()
        await self.registry.directory.commit(decide)
        return await self._shown_once(key)

    async def revoke(self, old_id: str) -> View:
        async def decide() -> Change:
            return self._change("key_revoke", replace(await self._find(old_id), revoked=True))

        await self.registry.directory.commit(decide)
        return await self._shown(old_id)

    async def listing(self, tenant: str = "", after: str = "") -> AsyncIterator[View]:
        """Yield the keys of one tenant, or of all, in order of id."""
        if tenant:
            await look_up(self.registry, tenant)
        directory = self.registry.directory
        configured = {n: key for n, key in self._configured().items() if tenant in ("", key.tenant)}
        async for ids in pages(configured, partial(directory.key_ids_after, tenant), after):
            stored = await directory.keys(ids)
            keys = [stored.get(each) or configured[each] for each in ids]
            tenants = await directory.tenants({key.tenant for key in keys if key.tenant})
            for key in keys:
                if tenant in ("", key.tenant):
                    yield self._view(key, tenants.get(key.tenant or ""))

    async def _issue(self, key: str, holder: Holder, expires_in_s: float | None) -> KeyEntry:
        _check_seconds("expires_in", expires_in_s or 0)
        now_s = time.time()
        expires_s = None if expires_in_s is None else now_s + expires_in_s
        entry = KeyEntry(hash_key(key), created_s=now_s, expires_s=expires_s)
        if holder.role == "tenant":
            generation = (await existing(self.registry, holder.name)).generation
            return replace(entry, tenant=holder.name, generation=generation)
        if holder.name not in self.registry.spec.services:
            raise invalid("service", "is not among the config's service_keys")
        await self.registry.enrol(f"service:{holder.name}")
        generation = self.registry.service_generation(holder.name)
        return replace(entry, service=holder.name, generation=generation)

    def _configured(self) -> dict[str, KeyEntry]:
        return {
            key_id(sha256): KeyEntry(
                sha256,
                tenant=holder.name if holder.role == "tenant" else None,
                service=holder.name if holder.role == "service" else None,
            )
            for sha256, holder in self.registry.spec.keys.items()
        }

    async def _find(self, wanted: str) -> KeyEntry:
        if not re.fullmatch("[0-9a-f]{16}", wanted):  # and so not quoted: it may be the key
            raise invalid("id", "must be a key's id, 16 hexadecimal digits, and not the key")
        stored = await self.registry.directory.keys([wanted])
        if key := stored.get(wanted) or self._configured().get(wanted):
            return key
        message = f"No key has the id {wanted}. A key from `key_env` needs its variable set here."
        raise ApiError(Kind.NOT_FOUND, "key_not_found", message)

    def _change(self, action: str, *keys: KeyEntry) -> Change:
        entries = {key_id(key.sha256): key for key in keys}
        details = [{"id": each, "expires": _time(key.expires_s)} for each, key in entries.items()]
        record = {
            "action": action,
            "actor": self.actor,
            "details": {"keys": details, "service": keys[0].service},
        }
        return Change(record, keys[0].tenant, keys=entries, generation=keys[0].generation)

    async def _tenant_of(self, key: KeyEntry) -> TenantEntry | None:
        return await self.registry.directory.tenant(key.tenant) if key.tenant else None

    async def _shown_once(self, key: str) -> View:
        return await self._shown(key_id(hash_key(key))) | {"key": key}

    async def _shown(self, wanted: str) -> View:
        return self._view(key := await self._find(wanted), await self._tenant_of(key))

    def _view(self, key: KeyEntry, tenant: TenantEntry | None) -> View:
        state = "active" if key.is_live(time.time()) else "expired"
        if key.generation is not None and self.registry.issued_to(key, tenant) is None:
            latest = tenant.generation if tenant else key.generation
            if key.service:
                latest = self.registry.service_generation(key.service)
            state = "orphaned" if latest == key.generation else "revoked"
        return {
            "id": key_id(key.sha256),
            "tenant": key.tenant,
            "service": key.service,
            "state": "revoked" if key.revoked else state,
            "source": "config" if key.generation is None else "runtime",
            "created": _time(key.created_s),
            "expires": _time(key.expires_s),
        }


def _check_seconds(field: str, seconds: float) -> None:
    if not 0 <= seconds <= 3660 * 86_400:
        raise invalid(field, "must be from 0 to ten years")


def _time(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")
