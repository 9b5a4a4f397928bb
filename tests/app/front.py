"""The production request path on a virtual clock, between a scripted engine and a recording client.

The ledger here is the model that tests/metering holds the Lua scripts to.
"""

import asyncio
import contextlib
from dataclasses import dataclass, field
from functools import partial

from prometheus_client.parser import text_string_to_metric_families

from sordino.app.api.grpc.admin import admin_methods
from sordino.app.api.listeners import Listeners
from sordino.app.api.ports import Addresses, free_ports
from sordino.app.config.listen import Listen
from sordino.app.config.placement import meets_unpaced_tenants
from sordino.app.config.schema import Config, PaceConfig
from sordino.app.config.unpaced import paced_share
from sordino.app.inputs.structured_output import StructuredOutput
from sordino.app.protocol.errors import ApiError
from sordino.app.protocol.frames import Collector
from sordino.app.protocol.request import Request
from sordino.app.serving.choices import generate_choices
from sordino.app.serving.enquiries import enquiry
from sordino.app.serving.path import RequestPath
from sordino.app.telemetry.recorder import Recorder
from sordino.app.telemetry.tracing import Tracing
from sordino.app.tenancy.access import Access
from sordino.app.tenancy.policy import PoolPolicy, TenancySpec
from sordino.app.tenancy.registry import Registry
from sordino.metering.bound.clock import TOLERANCE_S, sleep_until
from sordino.metering.bound.schedule import Pace
from sordino.metering.directory.directory import Directory
from sordino.metering.directory.keys import hash_key
from sordino.metering.ledger import Ledger
from sordino.metering.log.keyring import LogKey
from sordino.metering.store import Scripts
from sordino.replicas.backends.base import Capabilities
from sordino.replicas.protocol.outputs import EngineOutput
from sordino.replicas.protocol.tokens import Token
from tests.metering.ledger_model import LedgerModel
from tests.virtual_clock import now

PACE = {"first_ms": 2000, "prompt_token_ms": 0, "token_ms": 1000}
UPSTREAM = dict.fromkeys(("grammars", "logprobs", "reproducible", "managed"), False)
LOG_KEY = LogKey.new()


@dataclass(frozen=True)
class Plan:
    pools: dict
    tenancy: TenancySpec
    longest_token_bytes: int

    @property
    def tenants(self):
        return self.tenancy.tenants


def make_config(pool=None, tenants=None, **sections):
    """Each tenant's key is its name."""
    return {
        "model": "m",
        "pools": {"shared": {"pace": PACE, "dither_ms": 0, "front_ms": 0} | (pool or {})},
        "tenants": {
            name: {"key_sha256": hash_key(name)} | settings
            for name, settings in (tenants or {"a": {}}).items()
        },
        **sections,
    }


def make_plan(pool=None, tenants=None, invariant=True, longest_token_bytes=1, **sections):
    config = Config.model_validate(make_config(pool, tenants, **sections))
    tenancy = TenancySpec.of(config, {}, {})

    def policy(name, pool):
        pace = Pace(**pool.pace.model_dump()) if isinstance(pool.pace, PaceConfig) else None
        more = {"prefix_cache": "salted", **UPSTREAM} if pool.upstream else {}
        return PoolPolicy(
            pool,
            pace,
            Capabilities(invariant, **more),
            4096,
            public_prefixes=tuple(tuple(text.encode()) for text in pool.public_prefixes),
            has_neighbours=len(tenancy.meeting[name]) > 1,
            model=config.model_name(name),
            deployment=name,
            adapters=config.adapter_terms.get(name),
            has_unpaced_tenants=meets_unpaced_tenants(config, {}, name),
            paced_share=paced_share(config, name),
        )

    pools = {name: policy(name, pool) for name, pool in config.pools.items()}
    return Plan(pools, tenancy, longest_token_bytes)


async def at_once(_executor, _party, work):
    return work()


class ByteEncoder:
    takes_s = 0

    async def encode(self, request, party, context_tokens):
        if self.takes_s:
            await asyncio.sleep(self.takes_s)
        return list((request.prompt or request.messages[0].content).encode())

    async def structure(self, *_):
        return StructuredOutput()


class ScriptedEngine:
    """Token n is ready `ready_s(n)` after the request arrives. `ready_s` may raise."""

    def __init__(self, ready_s=lambda n: 0, cached_tokens=0, cancel_takes_s=0):
        self.requests = []
        self.running = 0
        self._ready_s = ready_s
        self._cached_tokens = cached_tokens
        self._cancel_takes_s = cancel_takes_s

    async def generate(self, request):
        self.requests.append(request)
        self.running += 1
        started = now()
        try:
            for n in range(request.sampling.max_tokens):
                if (wait := started + self._ready_s(n) - now()) > 0:
                    await asyncio.sleep(wait)
                finish = "length" if n + 1 == request.sampling.max_tokens else None
                yield EngineOutput(Token(ord("x"), "x" * (n % 2), finish), self._cached_tokens)
        finally:
            self.running -= 1
            if self._cancel_takes_s:
                await asyncio.sleep(self._cancel_takes_s)


@dataclass
class Transcript:
    """Everything that a client can observe of one call."""

    began_at: float | None = None
    times: list = field(default_factory=list)
    frames: list = field(default_factory=list)
    error: dict | None = None
    ended_at: float | None = None
    remaining: object = None

    async def begin(self):
        self.began_at = now()

    async def write(self, frame):
        self.times.append(now())
        self.frames.append(frame)

    @property
    def usage(self):
        return self.error["usage"] if self.error else self.frames[-1].usage


class UnaryTranscript(Transcript, Collector):
    pass


class EmptyDirectory:
    """Answers as the scripts do on an empty Redis."""

    async def run(self, script, args):
        await asyncio.sleep(0)
        if script == "entries":
            return [[name, 0, "", ""] for name in args["names"]]
        answers = {"changes": [0, 1, 0, [], [], 0], "totals": [0, [], [], [], []], "roster": []}
        return answers[script]


class Front:
    """With `redis`, it has the real ledger and directory, and needs the real clock."""

    def __init__(
        self,
        plan=None,
        engine=None,
        ledger_class=LedgerModel,
        redis=None,
        exporter=None,
        encoder=None,
        scripts=None,
    ):
        self.plan = plan or make_plan()
        self.engine = engine or ScriptedEngine()
        self.ledger = Ledger(redis) if redis else ledger_class(now)
        self.encoder = encoder or ByteEncoder()
        scripts = scripts or (Scripts(redis) if redis else EmptyDirectory())
        self.registry = Registry(self.plan.tenancy, Directory(scripts))
        self.recorder = Recorder(LOG_KEY, Tracing("ingress", exporter))
        self.encoder.longest_token_bytes = self.plan.longest_token_bytes
        self.path = path = RequestPath(
            access=Access(self.registry),
            meter=self.ledger,
            recorder=self.recorder,
            scope_secret=b"secret",
            sleep_until=sleep_until,
        )
        path.pools.policies = self.plan.pools
        path.pools.replicas = dict.fromkeys(self.plan.pools, self.engine)
        path.pools.encoders = dict.fromkeys(self.plan.pools, self.encoder)
        path.ledger.offset_s = None if redis else TOLERANCE_S

    async def call(
        self, max_tokens, tenant="a", prompt="hello", into=None, headers=(), size_bytes=0, **fields
    ):
        transcript = into or Transcript()
        request = fields.get("request") or Request(prompt=prompt, max_tokens=max_tokens, **fields)
        intake, headers = self.path.intake, {"authorization": f"Bearer {tenant}", **dict(headers)}
        try:
            async with intake.open(headers, call := intake.new_call()) as ctx:
                call.size_bytes = size_bytes
                await intake.read(ctx, lambda _: None)
                intake.choose_pool(ctx, request)
                await generate_choices(self.path, ctx, request, transcript)
                transcript.remaining = ctx.remaining
        except ApiError as error:
            await intake.refuse(call, error, headers=())
            transcript.error = vars(error)
        transcript.ended_at = now()
        return transcript

    async def report(self, kind, tenant="a", **asked_for):
        async with enquiry(
            self.path, {"authorization": f"Bearer {tenant}"}, self.path.intake.new_call()
        ) as asked:
            return await getattr(asked, kind)(**asked_for)

    async def usage(self, tenant="a", **asked_for):
        return await self.report("usage", tenant, write=lambda _, rows: rows, **asked_for)

    @contextlib.asynccontextmanager
    async def listening(self, **settings):
        listen = free_ports(Listen(grpc_port=0, http_port=0, **settings))
        admin = admin_methods(self.path.access, self.ledger)
        scrape = partial(asyncio.to_thread, self.recorder.metrics.scrape)
        self.listeners = listeners = Listeners(self.path, admin, scrape, listen, drain_s=1)
        await self.registry.ready()  # as the ingress does
        await listeners.start()
        try:
            yield Addresses.of(listen)
        finally:
            await listeners.drain()

    async def call_and_leave(self, after_s, max_tokens, **fields):
        transcript = Transcript()
        try:
            async with asyncio.timeout(after_s):
                await self.call(max_tokens, into=transcript, **fields)
        except TimeoutError:
            pass
        return transcript

    def late(self):
        """How often the front has missed its clock, by kind."""
        families = text_string_to_metric_families(self.recorder.metrics.scrape().decode())
        samples = next(each.samples for each in families if each.name == "sordino_late")
        return {each.labels["kind"]: each.value for each in samples if each.value}

    def charged(self, tenant="a"):
        return self.ledger.charged["tenant", tenant]
