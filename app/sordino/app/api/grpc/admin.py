"""`sordino.v1.AdminService`, as an adapter over the operator's changes."""

from collections.abc import AsyncIterator
from functools import partial
from typing import TypeVar

from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from sordino.app.api.grpc.intake import GrpcExchange, Method
from sordino.app.api.grpc.proto_input import read_proto
from sordino.app.protocol.errors import ApiError, Kind, ledger_errors
from sordino.app.protocol.request import parse
from sordino.app.tenancy.access import Access
from sordino.app.tenancy.adapters import AdapterAdmin
from sordino.app.tenancy.keys import DEFAULT_GRACE_S, KeyAdmin
from sordino.app.tenancy.registry import Registry
from sordino.app.tenancy.tenants import Overrides, TenantAdmin
from sordino.app.tenancy.views import tenant_details, tenant_summary
from sordino.metering.ledger import Ledger
from sordino.metering.replication import NotReplicatedError
from sordino.v1 import admin_pb2 as pb

_SERVICE = pb.DESCRIPTOR.services_by_name["AdminService"]
ADMIN_SERVICE_NAME = _SERVICE.full_name

_MOST_PAGE_ENTRIES = 1000

_T = TypeVar("_T")


def admin_methods(access: Access, ledger: Ledger) -> dict[str, Method]:
    """Build the service's methods, by name. Each checks the admin key before it reads."""

    async def call(name: str, exchange: GrpcExchange) -> Message:
        caller = await access.identify(exchange.headers)
        if caller.holder.role != "admin":
            raise ApiError(Kind.FORBIDDEN, "not_admin", "This call needs the admin key.")
        exchange.call.trust()
        kind = GetMessageClass(_SERVICE.methods_by_name[name].input_type)
        request = read_proto(kind, await exchange.read())
        with ledger_errors():
            await access.registry.directory.refresh()
            service = _AdminService(access.registry, ledger, f"key {caller.key_id}")
            try:
                response: Message = await getattr(service, name)(request)
            except NotReplicatedError as error:
                raise ApiError(Kind.UNAVAILABLE, "not_replicated", f"Not safe: {error}") from None
        return response

    return {name: partial(call, name) for name in _SERVICE.methods_by_name}


class _AdminService:
    """The admin calls, under their names in the proto file. `actor` is who makes them."""

    def __init__(self, registry: Registry, ledger: Ledger, actor: str) -> None:
        self._registry, self._ledger = registry, ledger
        self._tenants, self._keys = TenantAdmin(registry, actor), KeyAdmin(registry, actor)
        self._adapters = AdapterAdmin(registry, actor)

    async def AddTenant(self, request: pb.AddTenantRequest) -> pb.Tenant:
        await self._tenants.add(request.name, request.template, _overrides(request.settings))
        return await self._tenant(request.name)

    async def SetTenant(self, request: pb.SetTenantRequest) -> pb.Tenant:
        await self._tenants.set(request.name, request.template, _overrides(request.settings))
        return await self._tenant(request.name)

    async def ListTenants(self, request: pb.ListTenantsRequest) -> pb.TenantList:
        answer = pb.TenantList()
        async for name, entry in _page(self._registry.listing(request.after), request.page_size):
            answer.tenants.add(**tenant_summary(self._registry, name, entry))
        return answer

    async def GetTenant(self, request: pb.TenantName) -> pb.Tenant:
        return await self._tenant(request.name)

    async def SuspendTenant(self, request: pb.TenantName) -> pb.Tenant:
        await self._tenants.switch(request.name, "suspended")
        return await self._tenant(request.name)

    async def ResumeTenant(self, request: pb.TenantName) -> pb.Tenant:
        await self._tenants.switch(request.name, "active")
        return await self._tenant(request.name)

    async def RemoveTenant(self, request: pb.TenantName) -> pb.Tenant:
        await self._tenants.remove(request.name)
        return pb.Tenant(name=request.name, state="removed")

    async def GrantBits(self, request: pb.GrantBitsRequest) -> pb.Tenant:
        await self._tenants.grant(request.name, request.bits, request.reason)
        return await self._tenant(request.name)

    async def CreateKey(self, request: pb.CreateKeyRequest) -> pb.Key:
        lifetime_s = request.expires_in_s if request.HasField("expires_in_s") else None
        return pb.Key(**await self._keys.create(request.tenant, request.service, lifetime_s))

    async def ListKeys(self, request: pb.ListKeysRequest) -> pb.KeyList:
        answer, views = pb.KeyList(), self._keys.listing(request.tenant, request.after)
        async for view in _page(views, request.page_size):
            answer.keys.add(**view)
        return answer

    async def RotateKey(self, request: pb.RotateKeyRequest) -> pb.Key:
        grace_s = request.grace_s if request.HasField("grace_s") else DEFAULT_GRACE_S
        lifetime_s = request.expires_in_s if request.HasField("expires_in_s") else None
        return pb.Key(**await self._keys.rotate(request.id, grace_s, lifetime_s))

    async def RevokeKey(self, request: pb.KeyId) -> pb.Key:
        return pb.Key(**await self._keys.revoke(request.id))

    async def AddAdapter(self, request: pb.AddAdapterRequest) -> pb.Adapter:
        view = await self._adapters.add(request.tenant, request.name, request.path, request.pool)
        return pb.Adapter(**view)

    async def ListAdapters(self, request: pb.TenantName) -> pb.AdapterList:
        views = await self._adapters.listing(request.name)
        return pb.AdapterList(adapters=[pb.Adapter(**view) for view in views])

    async def RemoveAdapter(self, request: pb.AdapterName) -> pb.Adapter:
        return pb.Adapter(**await self._adapters.remove(request.tenant, request.name))

    async def _tenant(self, name: str) -> pb.Tenant:
        return pb.Tenant(**await tenant_details(self._registry, self._ledger, name))


def _overrides(settings: pb.TenantSettings) -> Overrides:
    fields = {field.name.removesuffix("_s"): value for field, value in settings.ListFields()}
    return parse(Overrides, fields, {"per": "per_s"})


async def _page(listing: AsyncIterator[_T], asked: int) -> AsyncIterator[_T]:
    """Yield one page of a listing. A size that is missing or too large gets the largest page."""
    left = asked if 0 < asked < _MOST_PAGE_ENTRIES else _MOST_PAGE_ENTRIES
    async for each in listing:
        yield each
        if not (left := left - 1):
            return
