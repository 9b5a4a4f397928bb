"""From a call's headers to the tenant that it may act as."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import unquote_to_bytes
from weakref import WeakValueDictionary

from sordino.app.protocol.errors import ApiError, Kind, invalid, ledger_errors
from sordino.app.tenancy.caller_memory import BRIEFLY_S, KEPT_S, CallerMemory
from sordino.app.tenancy.credentials import Holder
from sordino.app.tenancy.policy import TenantPolicy
from sordino.app.tenancy.registry import Registry
from sordino.app.tenancy.tenants import TenantAdmin, check_name
from sordino.metering.directory.entries import row_names
from sordino.metering.directory.keys import ISSUED_PREFIX, hash_key, key_id
from sordino.metering.directory.working_set import NotFollowedError
from sordino.metering.names import alias, public_name

TENANT_HEADER = "sordino-tenant"

_STALE_S = 1.5  # so that no change is ignored for 2 s, even while Redis is away


@dataclass(frozen=True)
class Caller:
    key_id: str
    holder: Holder
    memory: CallerMemory = field(
        compare=False, repr=False
    )  # so its entries are followed during the call
    generation: str = ""  # of its tenant, if it is a tenant's key


class SuspendedError(ApiError):
    def __init__(self, tenant: str, generation: str = "") -> None:
        message = "The tenant has been suspended or removed."
        super().__init__(Kind.FORBIDDEN, "tenant_suspended", message)
        self.tenant, self.generation = tenant, generation


def single_headers(headers: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Collect the headers, and refuse a repeated credential: a proxy might believe the other."""
    found: dict[str, str] = {}
    for name, value in headers:
        if name in found and name in ("authorization", TENANT_HEADER):
            raise invalid(name, "was sent twice")
        found[name] = value
    return found


def credentials_of(headers: Iterable[tuple[str, str]]) -> str:
    """Name a caller by the credentials that it showed, good or not. Empty if it showed none."""
    shown = [value for name, value in headers if name in ("authorization", TENANT_HEADER)]
    return hash_key(repr(shown)) if shown else ""


class Access:
    def __init__(self, registry: Registry) -> None:
        self.registry, self._followed = registry, registry.directory.followed
        self._memories: WeakValueDictionary[tuple[str, str], CallerMemory] = WeakValueDictionary()

    async def identify(self, headers: Mapping[str, str]) -> Caller:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not (key := key.strip()):
            message = "No API key was sent. Send `authorization: Bearer KEY`."
            raise ApiError(Kind.UNAUTHENTICATED, "missing_api_key", message)
        # A look-up's timing can tell of a hash at most, which does not help to find a key.
        sha256, directory = hash_key(key), self.registry.directory
        with ledger_errors():
            if asyncio.get_running_loop().time() - directory.read_at_s > _STALE_S:
                await directory.refresh()
            if not (key.startswith(ISSUED_PREFIX) or sha256 in self.registry.spec.keys):
                raise _bad_key()
            async with (memory := self._memory(sha256, headers)):
                memory.begin_call()
                holder = await self._look_up(memory)
                memory.keep(BRIEFLY_S)
        generation = self._generation(holder.name) if holder.role == "tenant" else ""
        return Caller(key_id(sha256), holder, memory, generation)

    async def tenant(
        self, caller: Caller, headers: Mapping[str, str], front_s: Callable[[TenantPolicy], float]
    ) -> TenantPolicy:
        with ledger_errors():
            async with caller.memory:
                name = await self._name(caller, headers)
                caller.memory.keep(KEPT_S)
                policy = self._policy(name)
                has_waited = await caller.memory.wait_out_miss(front_s(policy))
        return self._policy(name) if has_waited else policy

    async def models(self, caller: Caller, headers: Mapping[str, str]) -> list[str]:
        """List the models that a caller may ask for.

        A key that acts for nobody gets those of all the tenants that it reaches.
        """
        with ledger_errors():
            async with caller.memory:
                holder = await self._look_up(caller.memory)
        spec, name = self.registry.spec, holder.name
        templates = list(spec.templates) if holder.role == "admin" else spec.services.get(name, [])
        reached = list(spec.tenants.values()) if holder.role == "admin" else []
        if holder.role == "service" and TENANT_HEADER in headers:
            name = self._own_name(_tenant_named(headers), templates) or ""
            entry = self.registry.followed(name) if name else None
            is_own = entry and entry.template in templates
            policy = self.registry.policy(name, entry) if entry and is_own else None
            reached, templates = ([policy], []) if policy else ([], templates[:1])
        elif holder.role == "tenant":
            entry, templates = self.registry.followed(name), []
            policy = self.registry.policy(name, entry) if entry else None
            reached = [policy] if policy else []
        reached += [spec.templates[each].tenant("") for each in templates]
        return list(dict.fromkeys(model for tenant in reached for model in tenant.models))

    def is_current(self, tenant: TenantPolicy) -> bool:
        """Say whether a tenant is still active. Its call must still hold its `Caller`."""
        entry = self.registry.followed(tenant.name)
        return bool(entry and entry.state == "active" and entry.generation == tenant.generation)

    def has_moved(self, tenant: TenantPolicy) -> bool:
        """Say whether a tenant has left its template. Its call must still hold its `Caller`."""
        entry = self.registry.followed(tenant.name)
        return bool(entry and tenant.template not in (None, entry.template))

    def has_gained_a_pace(self, tenant: TenantPolicy) -> bool:
        """Say whether a tenant skipped its pool's pace, and the config in force forbids that."""
        spec = self.registry.spec
        terms = spec.tenants.get(tenant.name) or spec.templates.get(tenant.template or "")
        seats = terms.seats if terms and tenant.seat.skips_pace else ()
        return any(seat.pool == tenant.pool and seat.is_gated for seat in seats)

    def key_of(self, authorization: str) -> str | None:
        """Return the id of a key that is known to be good, without asking Redis."""
        sha256 = hash_key(authorization.partition(" ")[2].strip())
        with suppress(NotFollowedError):
            return key_id(sha256) if self._holder(sha256) else None
        return None

    def _memory(self, sha256: str, headers: Mapping[str, str]) -> CallerMemory:
        acts_for = ""
        if TENANT_HEADER in headers:
            with suppress(ApiError):  # it is refused once the key has been checked
                acts_for = _tenant_named(headers)
        caller = sha256, acts_for
        return self._memories.get(caller) or self._memories.setdefault(
            caller, CallerMemory(sha256, acts_for)
        )

    async def _look_up(self, memory: CallerMemory) -> Holder:
        """Read all that a caller needs under the config in force, and return its key's holder."""
        registry, sha256 = self.registry, memory.key_sha256
        while memory.whole_for is not registry.spec:
            await registry.ready()
            if not (
                await memory.read(registry, row_names(keys=[key_id(sha256)]))
                or await memory.read(registry, row_names(self._tenants_needed(memory)))
            ):
                memory.whole_for = registry.spec
        if (holder := self._holder(sha256)) is None:
            raise _bad_key()
        return holder

    def _tenants_needed(self, memory: CallerMemory) -> list[str]:
        """List the entries to read: for a service key, every name that its tenant could have."""
        spec, key = self.registry.spec, self._followed.key(key_id(memory.key_sha256))
        names = [key.tenant] if key and key.tenant else []
        service = key.service if key else None
        if holder := spec.keys.get(memory.key_sha256):
            names += [holder.name] if holder.role == "tenant" else []
            service = holder.name if holder.role == "service" else None
        if (name := memory.acts_for) and service in spec.services:
            names += [name, *(alias(name, each) for each in spec.services[service or ""])]
        return names

    def _holder(self, sha256: str) -> Holder | None:
        key = self._followed.key(key_id(sha256))
        tenant = self._followed.tenant(key.tenant) if key and key.tenant else None
        return self.registry.holder(sha256, key, tenant)

    async def _name(self, caller: Caller, headers: Mapping[str, str]) -> str:
        holder = await self._look_up(caller.memory)  # again: it may have waited behind other calls
        if holder.role == "admin":
            raise _forbidden("admin_key", "The admin key opens only the admin service.")
        if holder.role == "service":
            return await self._acted_for(caller, self.registry.spec.services[holder.name], headers)
        if TENANT_HEADER in headers:
            message = "A tenant's key names its tenant, and may not be sent with `sordino-tenant`."
            raise _forbidden("tenant_header_refused", message)
        return holder.name

    def _policy(self, name: str) -> TenantPolicy:
        entry = self.registry.followed(name)
        policy = self.registry.policy(name, entry) if entry else None
        if not (entry and policy and entry.state == "active"):
            raise SuspendedError(name, self._generation(name))
        return policy

    def _generation(self, name: str) -> str:
        entry = self._followed.tenant(name)
        return entry.generation if entry else ""

    async def _acted_for(
        self, caller: Caller, templates: list[str], headers: Mapping[str, str]
    ) -> str:
        if TENANT_HEADER not in headers:
            raise invalid(TENANT_HEADER, "is required with a service key")
        name = _tenant_named(headers)
        for _ in range(2):  # another key may take the name first
            stored = self._own_name(name, templates)
            if stored is None or self.registry.followed(stored) is None:
                stored = stored or await self._new_name(name, templates)
                await TenantAdmin(self.registry, f"key {caller.key_id}").ensure(stored, templates)
            entry = self.registry.followed(stored)
            if entry and entry.template in templates and stored not in self.registry.spec.tenants:
                return stored
        raise _forbidden("tenant_not_allowed", "This key may not act for that tenant.")

    def _own_name(self, name: str, templates: list[str]) -> str | None:
        """Return the name that a service key's tenant is stored under, if it has one.

        It is the oldest that the key reaches, so that a later sign-up takes over nobody's place.
        """
        aliases = [alias(name, each) for each in templates]
        own = {each: found for each in aliases if (found := self._followed.tenant(each))}
        entry = self._followed.tenant(name)
        if entry and entry.template in templates and name not in self.registry.spec.tenants:
            own[name] = entry
        standing = [each for each in own if own[each].state != "removed" or own[each].barred]
        return min(standing or own, key=lambda each: own[each].created_s or 0, default=None)

    async def _new_name(self, name: str, templates: list[str]) -> str:
        """Choose the name to store a new tenant under.

        If somebody else has or had the name, the tenant gets an alias and is served as usual.
        A refusal would let a key find out the names of others' tenants.
        """
        was_used = await (directory := self.registry.directory).has_records(name)
        await directory.refresh()  # it may be this very key's, through another ingress
        is_anothers = was_used or self._followed.tenant(name) or name in self.registry.spec.tenants
        return self._own_name(name, templates) or (
            alias(name, templates[0]) if is_anothers else name
        )


def _tenant_named(headers: Mapping[str, str]) -> str:
    try:  # HTTP's headers come as Latin-1, which gives the bytes back
        name = unquote_to_bytes(headers[TENANT_HEADER].encode("latin-1")).decode()
    except UnicodeError:
        raise invalid(TENANT_HEADER, "must be UTF-8, percent-encoded") from None
    check_name(name, TENANT_HEADER)
    if public_name(name) != name:
        raise invalid(TENANT_HEADER, "ends as the names that Sordino makes up do")
    return name


def _bad_key() -> ApiError:
    message = "The API key is not valid, or has expired or been revoked."
    return ApiError(Kind.UNAUTHENTICATED, "invalid_api_key", message)


def _forbidden(reason: str, message: str) -> ApiError:
    return ApiError(Kind.FORBIDDEN, reason, message)
