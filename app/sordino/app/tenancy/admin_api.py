"""`sordino.v1.AdminService`, as an adapter over the operator's changes."""

from bisect import bisect_right
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from sordino.app.errors import ApiError, Kind, ledger_errors
from sordino.app.grpc_errors import Context, answering
from sordino.app.request import parse
from sordino.app.tenancy.access import Access
from sordino.app.tenancy.keys import DEFAULT_GRACE_S, KeyAdmin
from sordino.app.tenancy.tenants import Overrides, TenantAdmin
from sordino.app.tenancy.views import tenant_details, tenant_summary
from sordino.metering.ledger import Ledger
from sordino.v1 import admin_pb2 as pb

ADMIN_SERVICE_NAME = pb.DESCRIPTOR.services_by_name["AdminService"].full_name

_PAGE = 1000


class AdminService:
    def __init__(self, access: Access, ledger: Ledger) -> None:
        self._access = access
        self._roster = access.roster
        self._ledger = ledger

    async def AddTenant(self, request: pb.AddTenantRequest, context: Context) -> pb.Tenant:
        async with self._call(context) as (tenants, _):
            await tenants.add(request.name, request.template, _overrides(request.settings))
            return await self._tenant(request.name)

    async def SetTenant(self, request: pb.SetTenantRequest, context: Context) -> pb.Tenant:
        async with self._call(context) as (tenants, _):
            await tenants.set(request.name, request.template, _overrides(request.settings))
            return await self._tenant(request.name)

    async def ListTenants(self, request: pb.ListTenantsRequest, context: Context) -> pb.TenantList:
        async with self._call(context):
            names = self._roster.names()
            page = names[bisect_right(names, request.after) :][: _page_size(request.page_size)]
            views = (tenant_summary(self._roster, name) for name in page)
            return pb.TenantList(tenants=[pb.Tenant(**view) for view in views])

    async def GetTenant(self, request: pb.TenantName, context: Context) -> pb.Tenant:
        async with self._call(context):
            return await self._tenant(request.name)

    async def SuspendTenant(self, request: pb.TenantName, context: Context) -> pb.Tenant:
        async with self._call(context) as (tenants, _):
            await tenants.switch(request.name, "suspended")
            return await self._tenant(request.name)

    async def ResumeTenant(self, request: pb.TenantName, context: Context) -> pb.Tenant:
        async with self._call(context) as (tenants, _):
            await tenants.switch(request.name, "active")
            return await self._tenant(request.name)

    async def RemoveTenant(self, request: pb.TenantName, context: Context) -> pb.Tenant:
        async with self._call(context) as (tenants, _):
            await tenants.remove(request.name)
            return pb.Tenant(name=request.name, state="removed")

    async def GrantBits(self, request: pb.GrantBitsRequest, context: Context) -> pb.Tenant:
        async with self._call(context) as (tenants, _):
            await tenants.grant(request.name, request.bits, request.reason)
            return await self._tenant(request.name)

    async def CreateKey(self, request: pb.CreateKeyRequest, context: Context) -> pb.Key:
        async with self._call(context) as (_, keys):
            lifetime_s = request.expires_in_s if request.HasField("expires_in_s") else None
            return pb.Key(**await keys.create(request.tenant, request.service, lifetime_s))

    async def ListKeys(self, request: pb.ListKeysRequest, context: Context) -> pb.KeyList:
        async with self._call(context) as (_, keys):
            views = keys.listing(request.tenant, request.after, _page_size(request.page_size))
            return pb.KeyList(keys=[pb.Key(**view) for view in views])

    async def RotateKey(self, request: pb.RotateKeyRequest, context: Context) -> pb.Key:
        async with self._call(context) as (_, keys):
            grace_s = request.grace_s if request.HasField("grace_s") else DEFAULT_GRACE_S
            lifetime_s = request.expires_in_s if request.HasField("expires_in_s") else None
            return pb.Key(**await keys.rotate(request.id, grace_s, lifetime_s))

    async def RevokeKey(self, request: pb.KeyId, context: Context) -> pb.Key:
        async with self._call(context) as (_, keys):
            return pb.Key(**await keys.revoke(request.id))

    @asynccontextmanager
    async def _call(self, context: Context) -> AsyncIterator[tuple[TenantAdmin, KeyAdmin]]:
        async with answering(context) as headers:
            caller = await self._access.identify(headers)
            if caller.holder.role != "admin":
                raise ApiError(Kind.FORBIDDEN, "not_admin", "This call needs the admin key.")
            actor = f"key {caller.key_id}"
            with ledger_errors():
                await self._roster.directory.refresh()
                yield TenantAdmin(self._roster, actor), KeyAdmin(self._roster, actor)

    async def _tenant(self, name: str) -> pb.Tenant:
        return pb.Tenant(**await tenant_details(self._roster, self._ledger, name))


def _overrides(settings: pb.TenantSettings) -> Overrides:
    fields = {field.name.removesuffix("_s"): value for field, value in settings.ListFields()}
    return parse(Overrides, fields, {"per": "per_s"})


def _page_size(asked: int) -> int:
    return asked if 0 < asked < _PAGE else _PAGE
