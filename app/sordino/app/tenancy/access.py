"""From a call's headers to the tenant that it may act as."""

import asyncio
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from urllib.parse import unquote_to_bytes

from sordino.app.protocol.errors import ApiError, Kind, invalid, ledger_errors
from sordino.app.tenancy.credentials import Holder
from sordino.app.tenancy.policy import TenantPolicy
from sordino.app.tenancy.registry import Registry
from sordino.app.tenancy.tenants import TenantAdmin, check_name
from sordino.metering.keys import ISSUED_PREFIX, hash_key, key_id
from sordino.metering.names import alias, public_name

TENANT_HEADER = "sordino-tenant"

_STALE_S = 1.5  # so that no change is ignored for 2 s, even while Redis is away


@dataclass(frozen=True)
class Caller:
    key_id: str
    holder: Holder


class SuspendedError(ApiError):
    def __init__(self, tenant: str) -> None:
        message = "The tenant has been suspended or removed."
        super().__init__(Kind.FORBIDDEN, "tenant_suspended", message)
        self.tenant = tenant


def single_headers(headers: Iterable[tuple[str, str]]) -> dict[str, str]:
    """A proxy in front might believe the other of two."""
    found: dict[str, str] = {}
    for name, value in headers:
        if name in found and name in ("authorization", TENANT_HEADER):
            raise invalid(name, "was sent twice")
        found[name] = value
    return found


def credentials_of(headers: Iterable[tuple[str, str]]) -> str:
    """Names a caller by what it showed, good or not. Empty if it showed nothing."""
    shown = [value for name, value in headers if name in ("authorization", TENANT_HEADER)]
    return hash_key(repr(shown)) if shown else ""


class Access:
    def __init__(self, registry: Registry) -> None:
        self.registry = registry

    async def identify(self, headers: Mapping[str, str]) -> Caller:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not (key := key.strip()):
            message = "No API key was sent. Send `authorization: Bearer KEY`."
            raise ApiError(Kind.UNAUTHENTICATED, "missing_api_key", message)
        # A look-up's timing can tell of a hash at most, which does not help to find a key.
        sha256, directory = hash_key(key), self.registry.directory
        may_be_new = key.startswith(ISSUED_PREFIX) and key_id(sha256) not in directory.keys
        if may_be_new or asyncio.get_running_loop().time() - directory.read_at_s > _STALE_S:
            with ledger_errors():
                await directory.refresh()
        if (holder := self.registry.holder(sha256)) is None:
            message = "The API key is not valid, or has expired or been revoked."
            raise ApiError(Kind.UNAUTHENTICATED, "invalid_api_key", message)
        return Caller(key_id(sha256), holder)

    async def tenant(self, caller: Caller, headers: Mapping[str, str]) -> TenantPolicy:
        name = caller.holder.name
        if caller.holder.role == "admin":
            raise _forbidden("admin_key", "The admin key opens only the admin service.")
        if caller.holder.role == "service":
            name = await self._acted_for(caller, headers)
        elif TENANT_HEADER in headers:
            message = "A tenant's key names its tenant, and may not be sent with `sordino-tenant`."
            raise _forbidden("tenant_header_refused", message)
        entry = self.registry.entry(name)
        policy = self.registry.policy(name, entry) if entry else None
        if not (entry and policy and entry.state == "active"):
            raise SuspendedError(name)
        return policy

    def models(self, caller: Caller, headers: Mapping[str, str]) -> list[str]:
        """The names that it may ask for. A key that acts for nobody gets all that it reaches."""
        spec, name = self.registry.spec, caller.holder.name
        templates = (
            list(spec.templates) if caller.holder.role == "admin" else spec.services.get(name, [])
        )
        reached = list(spec.tenants.values()) if caller.holder.role == "admin" else []
        if caller.holder.role == "service" and TENANT_HEADER in headers:
            name = self._own_name(_tenant_named(headers), templates) or ""
            entry = self.registry.entry(name)
            is_own = entry and entry.template in templates
            policy = self.registry.policy(name, entry) if entry and is_own else None
            reached, templates = ([policy], []) if policy else ([], templates[:1])
        elif caller.holder.role == "tenant":
            entry, templates = self.registry.entry(name), []
            policy = self.registry.policy(name, entry) if entry else None
            reached = [policy] if policy else []
        reached += [spec.templates[each].tenant("") for each in templates]
        return list(dict.fromkeys(model for tenant in reached for model in tenant.models))

    def is_current(self, tenant: TenantPolicy) -> bool:
        entry = self.registry.entry(tenant.name)
        return bool(entry and entry.state == "active" and entry.generation == tenant.generation)

    async def _acted_for(self, caller: Caller, headers: Mapping[str, str]) -> str:
        if TENANT_HEADER not in headers:
            raise invalid(TENANT_HEADER, "is required with a service key")
        name = _tenant_named(headers)
        templates = self.registry.spec.services[caller.holder.name]
        for _ in range(2):  # another key may take the name first
            stored = self._own_name(name, templates)
            if stored is None or self.registry.entry(stored) is None:
                with ledger_errors():
                    stored = stored or await self._new_name(name, templates)
                    admin = TenantAdmin(self.registry, f"key {caller.key_id}")
                    await admin.ensure(stored, templates)
            entry = self.registry.entry(stored)
            if entry and entry.template in templates and stored not in self.registry.spec.tenants:
                return stored
        raise _forbidden("tenant_not_allowed", "This key may not act for that tenant.")

    def _own_name(self, name: str, templates: list[str]) -> str | None:
        """The oldest that the key reaches, so that a later sign-up takes over nobody's place."""
        known, aliases = self.registry.directory.tenants, [alias(name, each) for each in templates]
        own = {each: known[each] for each in aliases if each in known}
        entry = known.get(name)
        if entry and entry.template in templates and name not in self.registry.spec.tenants:
            own[name] = entry
        standing = [each for each in own if own[each].state != "removed" or own[each].barred]
        return min(standing or own, key=lambda each: own[each].created_s or 0, default=None)

    async def _new_name(self, name: str, templates: list[str]) -> str:
        """One that is or was another's is served like an unused one, or a key could list them."""
        was_used = await (directory := self.registry.directory).has_records(name)
        await directory.refresh()  # it may be this very key's, through another ingress
        is_anothers = was_used or name in directory.tenants or name in self.registry.spec.tenants
        return self._own_name(name, templates) or (
            alias(name, templates[0]) if is_anothers else name
        )

    def key_of(self, authorization: str) -> str | None:
        """The id of a key that is known to be good, without asking Redis."""
        sha256 = hash_key(authorization.partition(" ")[2].strip())
        return key_id(sha256) if self.registry.holder(sha256) else None


def _tenant_named(headers: Mapping[str, str]) -> str:
    try:  # HTTP's headers come as Latin-1, which gives the bytes back
        name = unquote_to_bytes(headers[TENANT_HEADER].encode("latin-1")).decode()
    except UnicodeError:
        raise invalid(TENANT_HEADER, "must be UTF-8, percent-encoded") from None
    check_name(name, TENANT_HEADER)
    if public_name(name) != name:
        raise invalid(TENANT_HEADER, "ends as the names that Sordino makes up do")
    return name


def _forbidden(reason: str, message: str) -> ApiError:
    return ApiError(Kind.FORBIDDEN, reason, message)
