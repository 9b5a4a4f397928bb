"""An operator's changes to tenants' adapters, and the checks that each must pass."""

import asyncio
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from sordino.app.protocol.errors import ApiError, Kind, invalid
from sordino.app.tenancy.policy import AdapterPool
from sordino.app.tenancy.registry import Registry
from sordino.app.tenancy.tenants import check_name, existing, look_up
from sordino.metering.directory.directory import Change
from sordino.metering.directory.entries import AdapterEntry, TenantEntry
from sordino.replicas.model.lora_config import AdapterError

_MOST_ADAPTERS = 200  # of one tenant
_MOST_TEMPLATE_CHARACTERS = 2**19  # of one tenant, since an ingress reads them with its entry


def inspected(adapter: AdapterEntry, pool: AdapterPool) -> AdapterEntry:
    """Check an adapter's files against its pool, and return it with what they say."""
    # These load torch.
    from sordino.app.tenancy.adapter_tokenizer import read_chat
    from sordino.replicas.model.adapter import check_base_model, inspect_adapter

    try:
        facts = inspect_adapter(adapter.path, pool.limits)
        if pool.base_models:
            check_base_model(adapter.path, adapter.model, pool.base_models)
        chat = read_chat(adapter.path, pool.tokenizer) if pool.tokenizer else None
    except AdapterError as error:
        raise invalid("path", f"the adapter cannot be served: {error}", "bad_adapter") from None
    return replace(adapter, **asdict(facts), chat=chat)


@dataclass(frozen=True)
class AdapterAdmin:
    registry: Registry
    actor: str

    async def add(self, tenant: str, name: str, path: str, pool: str = "") -> dict[str, Any]:
        async def decide() -> Change:
            entry = await existing(self.registry, tenant)
            self._pool(tenant, entry, name, adapter.pool)  # again: reading the files took a while
            if entry.generation != generation:
                raise invalid("tenant", "was removed meanwhile")
            _check_room_for_templates(adapters := (*entry.adapters, adapter))
            return self._change("adapter_add", tenant, adapter, entry, adapters)

        if not Path(path).is_absolute() or not path.isprintable():
            raise invalid("path", "must be a folder's whole path, from the root")
        check_name(name)
        found = await existing(self.registry, tenant)
        pool, generation = self._pool(tenant, found, name, pool), found.generation
        taking = self.registry.spec.adapter_pools[pool]
        unread = AdapterEntry(name, pool, taking.model, path)
        adapter = await asyncio.to_thread(inspected, unread, taking)
        await self.registry.directory.commit(decide)
        return _view(tenant, adapter, "active", "runtime")

    async def remove(self, tenant: str, name: str) -> dict[str, Any]:
        async def decide() -> Change:
            entry = await self._entry(tenant)
            if adapter := next((each for each in entry.adapters if each.name == name), None):
                rest = tuple(each for each in entry.adapters if each is not adapter)
                return self._change("adapter_remove", tenant, adapter, entry, rest)
            if any(each.name == name for each in self._configured(tenant)):
                raise invalid("name", f"the config defines {name!r}, so remove it there")
            message = f"The tenant has no adapter named {name[:200]!r}."
            raise ApiError(Kind.NOT_FOUND, "adapter_not_found", message)

        await self.registry.directory.commit(decide)
        return {"tenant": tenant, "name": name, "state": "removed"}

    async def listing(self, tenant: str) -> list[dict[str, Any]]:
        entry = await self._entry(tenant)
        policy = self.registry.policy(tenant, entry)
        served = policy.adapters if policy else ()
        return [_view(tenant, each, "active", "config") for each in self._configured(tenant)] + [
            _view(tenant, each, "active" if each in served else "orphaned", "runtime")
            for each in entry.adapters
        ]

    async def pool_for(self, tenant: str, name: str, stated: str) -> str:
        """Return the pool to which a new adapter would go, or raise if it cannot be added."""
        check_name(name)
        return self._pool(tenant, await existing(self.registry, tenant), name, stated)

    def _pool(self, tenant: str, entry: TenantEntry, name: str, stated: str) -> str:
        if (policy := self.registry.policy(tenant, entry)) is None:
            raise invalid("tenant", "the config no longer has this tenant's template")
        added = entry.adapters
        if name in (*policy.models, *(each.name for each in added)):
            message = f"The tenant has a model or an adapter named {name!r} already."
            raise ApiError(Kind.CONFLICT, "adapter_exists", message)
        if len(added) >= _MOST_ADAPTERS:
            raise invalid("tenant", f"has {_MOST_ADAPTERS} adapters, which is the most")
        pools = [each for each in policy.pools if each in self.registry.spec.adapter_pools]
        if not pools:
            problem = "none of the tenant's takes adapters. Give one `adapters: {}` in the config"
            raise invalid("pool", problem)
        if stated not in pools and (stated or len(pools) > 1):
            raise invalid(
                "pool", f"must be one of the tenant's that take adapters: {', '.join(pools)}"
            )
        return stated or pools[0]

    async def _entry(self, tenant: str) -> TenantEntry:
        """Return a tenant's entry, even if the config has dropped it and it still has adapters."""
        stored = await self.registry.directory.tenant(tenant)
        return stored if stored and stored.adapters else await look_up(self.registry, tenant)

    def _configured(self, tenant: str) -> tuple[AdapterEntry, ...]:
        policy = self.registry.spec.tenants.get(tenant)
        return policy.adapters if policy else ()

    def _change(
        self,
        action: str,
        tenant: str,
        adapter: AdapterEntry,
        entry: TenantEntry,
        adapters: tuple[AdapterEntry, ...],
    ) -> Change:
        """Build a change and its record, which has no path because the tenant may be handed it."""
        details = {"name": adapter.name, "pool": adapter.pool, "digest": adapter.digest}
        record = {"action": action, "actor": self.actor, "details": details}
        return Change(record, tenant, {tenant: replace(entry, adapters=adapters)})


def _check_room_for_templates(adapters: tuple[AdapterEntry, ...]) -> None:
    chats = {each.chat for each in adapters if each.chat}  # equal ones are stored once
    if sum(each.template_characters for each in chats) > _MOST_TEMPLATE_CHARACTERS:
        problem = f"may have {_MOST_TEMPLATE_CHARACTERS:,} characters of different chat templates"
        raise invalid("tenant", f"its adapters {problem} at most")


def _view(tenant: str, adapter: AdapterEntry, state: str, source: str) -> dict[str, Any]:
    """Describe an adapter in the shape of `sordino.v1.Adapter`."""
    fields = {name: value for name, value in asdict(adapter).items() if name != "chat"}
    return {"tenant": tenant, **fields, "state": state, "source": source}
