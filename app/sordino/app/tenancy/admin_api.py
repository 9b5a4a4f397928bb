"""`sordino.v1.AdminService`, as an adapter over the operator's changes."""

from bisect import bisect_right
from functools import partial

from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from sordino.app.errors import ApiError, Kind, ledger_errors
from sordino.app.grpc_errors import Context
from sordino.app.grpc_intake import Headers, Method, receive
from sordino.app.proto_input import read_proto
from sordino.app.request import parse
from sordino.app.tenancy.access import Access
from sordino.app.tenancy.keys import DEFAULT_GRACE_S, KeyAdmin
from sordino.app.tenancy.tenants import Overrides, TenantAdmin
from sordino.app.tenancy.views import tenant_details, tenant_summary
from sordino.metering.ledger import Ledger
from sordino.v1 import admin_pb2 as pb

_SERVICE = pb.DESCRIPTOR.services_by_name["AdminService"]
ADMIN_SERVICE_NAME = _SERVICE.full_name

_PAGE = 1000


class AdminService:
    def __init__(self, access: Access, ledger: Ledger) -> None:
        self._access = access
        self._roster = access.roster
        self._ledger = ledger
        self.methods: dict[str, Method] = {
            name: partial(self._call, name) for name in _SERVICE.methods_by_name
        }

    async def AddTenant(self, request: pb.AddTenantRequest, actor: str) -> pb.Tenant:
        await TenantAdmin(self._roster, actor).add(
            request.name, request.template, _overrides(request.settings)
        )
        return await self._tenant(request.name)

    async def SetTenant(self, request: pb.SetTenantRequest, actor: str) -> pb.Tenant:
        await TenantAdmin(self._roster, actor).set(
            request.name, request.template, _overrides(request.settings)
        )
        return await self._tenant(request.name)

    async def ListTenants(self, request: pb.ListTenantsRequest, actor: str) -> pb.TenantList:
        names = self._roster.names()
        page = names[bisect_right(names, request.after) :][: _page_size(request.page_size)]
        views = (tenant_summary(self._roster, name) for name in page)
        return pb.TenantList(tenants=[pb.Tenant(**view) for view in views])

    async def GetTenant(self, request: pb.TenantName, actor: str) -> pb.Tenant:
        return await self._tenant(request.name)

    async def SuspendTenant(self, request: pb.TenantName, actor: str) -> pb.Tenant:
        await TenantAdmin(self._roster, actor).switch(request.name, "suspended")
        return await self._tenant(request.name)

    async def ResumeTenant(self, request: pb.TenantName, actor: str) -> pb.Tenant:
        await TenantAdmin(self._roster, actor).switch(request.name, "active")
        return await self._tenant(request.name)

    async def RemoveTenant(self, request: pb.TenantName, actor: str) -> pb.Tenant:
        await TenantAdmin(self._roster, actor).remove(request.name)
        return pb.Tenant(name=request.name, state="removed")

    async def GrantBits(self, request: pb.GrantBitsRequest, actor: str) -> pb.Tenant:
        await TenantAdmin(self._roster, actor).grant(request.name, request.bits, request.reason)
        return await self._tenant(request.name)

    async def CreateKey(self, request: pb.CreateKeyRequest, actor: str) -> pb.Key:
        lifetime_s = request.expires_in_s if request.HasField("expires_in_s") else None
        return pb.Key(
            **await KeyAdmin(self._roster, actor).create(
                request.tenant, request.service, lifetime_s
            )
        )

    async def ListKeys(self, request: pb.ListKeysRequest, actor: str) -> pb.KeyList:
        views = KeyAdmin(self._roster, actor).listing(
            request.tenant, request.after, _page_size(request.page_size)
        )
        return pb.KeyList(keys=[pb.Key(**view) for view in views])

    async def RotateKey(self, request: pb.RotateKeyRequest, actor: str) -> pb.Key:
        grace_s = request.grace_s if request.HasField("grace_s") else DEFAULT_GRACE_S
        lifetime_s = request.expires_in_s if request.HasField("expires_in_s") else None
        return pb.Key(**await KeyAdmin(self._roster, actor).rotate(request.id, grace_s, lifetime_s))

    async def RevokeKey(self, request: pb.KeyId, actor: str) -> pb.Key:
        return pb.Key(**await KeyAdmin(self._roster, actor).revoke(request.id))

    async def _call(self, name: str, headers: Headers, context: Context) -> Message:
        caller = await self._access.identify(headers)
        if caller.holder.role != "admin":
            raise ApiError(Kind.FORBIDDEN, "not_admin", "This call needs the admin key.")
        kind = GetMessageClass(_SERVICE.methods_by_name[name].input_type)
        request = read_proto(kind, await receive(context))
        with ledger_errors():
            await self._roster.directory.refresh()
            response: Message = await getattr(self, name)(request, f"key {caller.key_id}")
        return response

    async def _tenant(self, name: str) -> pb.Tenant:
        return pb.Tenant(**await tenant_details(self._roster, self._ledger, name))


def _overrides(settings: pb.TenantSettings) -> Overrides:
    fields = {field.name.removesuffix("_s"): value for field, value in settings.ListFields()}
    return parse(Overrides, fields, {"per": "per_s"})


def _page_size(asked: int) -> int:
    return asked if 0 < asked < _PAGE else _PAGE
