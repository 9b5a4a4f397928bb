"""The soak's callers: both transports, every tier, bad requests, and a tenth who leave."""

import asyncio
import contextlib
import json
import random
import time
from collections import Counter

import grpc

from sordino.client import AsyncClient, SordinoError
from sordino.v1 import inference_pb2 as pb
from sordino.v1.inference_pb2_grpc import InferenceServiceStub
from tests.app.api.test_agents import SCHEMA, TOOLS
from tests.server import key_of

TIERS = ["priority", "default", "flex"]
BAD_BODIES = [b"{", b"[" * 99, b'{"prompt": 1}', json.dumps({"prompt": "x " * 10**5}).encode()]
LONG = pb.GenerateRequest(prompt="Hi", sampling={"max_tokens": 100, "ignore_eos": True})
USERS, SIGN_UP_EVERY_S, ACTIVE_SIGN_UPS = 12, 5, 20


class Traffic:
    def __init__(self, server, session, tenants):
        self.outcomes, self.sign_ups = Counter(), []
        self._address, self._url = server.grpc_address, server.http_url
        self._session, self._tenants = session, tenants

    async def run(self, ends_s):
        async with contextlib.AsyncExitStack() as stack:
            self._clients = {
                name: await stack.enter_async_context(AsyncClient(self._address, key_of(name)))
                for name in (*self._tenants, "b")
            }
            await asyncio.gather(self._sign_up(ends_s), *(self._user(ends_s) for _ in range(USERS)))

    async def _sign_up(self, ends_s):
        while time.monotonic() < ends_s:
            self.sign_ups.append(name := f"trial-{len(self.sign_ups)}")
            self._clients[name] = self._clients["b"].for_tenant(name)
            await asyncio.sleep(SIGN_UP_EVERY_S)

    async def _user(self, ends_s):
        while time.monotonic() < ends_s:
            is_trial = random.random() < 0.2
            tenant = random.choice(self.sign_ups[-ACTIVE_SIGN_UPS:] if is_trial else self._tenants)
            # Some who mean to leave are answered first, so the share is steered.
            if 10 * self.outcomes["left"] < self.outcomes.total() and random.random() < 0.5:
                outcome = await self._leave(tenant)
            else:
                call = random.choices(
                    [self._stream, self._unary, self._http, self._bad], [4, 1, 4, 1]
                )
                outcome = await call[0](tenant)
            self.outcomes[outcome] += 1
            await asyncio.sleep(random.uniform(0, 0.5))

    async def _leave(self, tenant):
        """Before it is admitted, around its headers, or in its answer."""
        after_s = random.uniform(0, random.choice([0.005, 0.1, 1]))
        if random.random() < 0.1:
            return await self._unary(tenant, timeout_s=after_s)
        calls = [
            self._stream,
            self._unary,
            self._dropped,
            self._unsent,
            self._http,
            self._half_sent,
        ]
        try:
            call = random.choices(calls, [3, 1, 1, 1, 4, 1])[0]
            return await asyncio.wait_for(call(tenant), after_s)
        except TimeoutError:
            return "left"

    async def _stream(self, tenant, client=None):
        extra = random.choice([{}, {}, {"n": 2}, {"json_schema": SCHEMA}, {"tools": TOOLS}])
        client = client or self._clients[tenant]
        try:
            async for _ in client.generate(**ask(tenant, "prompt"), **extra):
                pass
        except SordinoError as error:
            return error.code.name
        return "OK"

    async def _unary(self, tenant, timeout_s=None):
        try:
            await self._clients[tenant].complete(**ask(tenant, "prompt"), timeout_s=timeout_s)
        except SordinoError as error:
            return "left" if error.code == grpc.StatusCode.DEADLINE_EXCEEDED else error.code.name
        return "OK"

    async def _dropped(self, tenant):
        """A channel with options of its own shares no connection, so closing it closes one."""
        options = [("grpc.use_local_subchannel_pool", 1)]
        async with grpc.aio.insecure_channel(self._address, options) as channel:
            call = InferenceServiceStub(channel).Complete(LONG, metadata=self._headers(tenant))
            return (await call.code()).name

    async def _unsent(self, tenant):
        async with grpc.aio.insecure_channel(self._address) as channel:
            generate = channel.stream_stream("/sordino.v1.InferenceService/Generate")
            return (await generate(metadata=self._headers(tenant)).code()).name

    async def _http(self, tenant):
        body = ask(tenant, "messages") | {"stream": random.random() < 0.5}
        return await self._post("chat/completions", tenant, json.dumps(body))

    async def _half_sent(self, tenant):
        async def body():
            yield b'{"prompt": '
            await asyncio.Future()

        return await self._post("completions", tenant, body())

    async def _bad(self, tenant):
        return await self._post(
            "completions", random.choice([tenant, "nobody"]), random.choice(BAD_BODIES)
        )

    async def _post(self, route, tenant, body):
        url, headers = f"{self._url}/v1/{route}", self._headers(tenant)
        async with self._session.post(url, data=body, headers=headers) as response:
            await response.read()
        return str(response.status)

    def _headers(self, tenant):
        if tenant.startswith("trial"):
            return [("authorization", f"Bearer {key_of('b')}"), ("sordino-tenant", tenant)]
        return [("authorization", f"Bearer {key_of(tenant)}")]


def ask(tenant, field):
    text = tenant * 8 + random.randbytes(random.randrange(60)).hex()
    return {
        field: [{"role": "user", "content": text}],
        "max_tokens": random.randint(1, 24),
        "service_tier": random.choices(TIERS, [2, 7, 1])[0],
    }
