"""Reaches Redis, checks the format of what it holds, and runs the scripts in `lua/`."""

import asyncio
import json
import os
import re
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.resources import files
from typing import Any
from urllib.parse import quote, urlsplit

from redis.asyncio import BlockingConnectionPool, Connection, ConnectionPool, Redis, SSLConnection
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import Sentinel, SentinelConnectionPool
from redis.backoff import NoBackoff
from redis.commands.core import AsyncScript
from redis.exceptions import NoScriptError, ReadOnlyError, RedisError

from sordino.metering.bound.budget import LedgerUnavailableError

FORMAT = "1"
KEY_PREFIX = f"sordino:{FORMAT}:"
REDIS_CLOCK_US = "local time = redis.call('TIME'); local now = time[1] * 1000000 + time[2]"

_TIMEOUT_S = 1.5
_SENTINEL_TIMEOUT_S = 0.4  # so that one dead sentinel leaves time to ask the next
_SENTINEL_PORT = 26379
_BATCH = 64
_PRELUDE = "buckets", "common", "looks", "holds"  # the files with which every script begins
_INCLUDE = re.compile(r"^--include (\w+)$", re.MULTILINE)


class _BlockingSentinelPool(SentinelConnectionPool, BlockingConnectionPool):  # type: ignore[misc]
    _lookup: asyncio.Task[tuple[str, int]] | None = None

    async def get_master_address(self) -> tuple[str, int]:
        # Shared, since a burst of connections that each dialled a sentinel would time them all out.
        if self._lookup is None or self._lookup.done():
            self._lookup = asyncio.create_task(super().get_master_address())  # type: ignore[no-untyped-call]
        return await asyncio.shield(self._lookup)


def connect(url: str) -> Redis:
    """Make a client that connects on first use. docs/configuration.md has the URL's forms."""
    options, sentinels, service = read_url(url)
    for name in ("password", "sentinel_password"):
        if variable := options.pop(f"{name}_env", None):
            if not (password := os.environ.get(variable, "").strip()):
                raise LedgerUnavailableError(f"the variable that {name}_env names is not set here")
            options[name] = password
    common = {
        "max_connections": 64,
        "timeout": _TIMEOUT_S,
        "socket_timeout": _TIMEOUT_S,
        "socket_connect_timeout": _TIMEOUT_S,
        # One immediate retry gets past a connection that went stale; scripts are safe to repeat.
        "retry": Retry(NoBackoff(), 1),
        "retry_on_error": [ReadOnlyError],  # a demoted master keeps its connections open
        "decode_responses": True,
    }
    if not sentinels:
        return Redis.from_pool(BlockingConnectionPool(**common | options))  # type: ignore[arg-type]
    watchers = {name: value for name, value in options.items() if name.startswith("ssl")} | {
        "password": options.pop("sentinel_password", None),
        "socket_timeout": _SENTINEL_TIMEOUT_S,
        "socket_connect_timeout": _SENTINEL_TIMEOUT_S,
    }
    manager = Sentinel(sentinels, sentinel_kwargs=watchers)
    pool = _BlockingSentinelPool(service, manager, **common | options)  # type: ignore[no-untyped-call]
    return Redis.from_pool(pool)


async def sentinel_replicas(redis: Redis) -> dict[str, Redis]:
    """Return a client for each replica that Sentinel takes to be up, by its address."""
    if not isinstance(pool := redis.connection_pool, _BlockingSentinelPool):
        return {}
    with unavailable_on_error():
        addresses = await pool.sentinel_manager.discover_slaves(pool.service_name)
    kind = SSLConnection if issubclass(pool.connection_class, SSLConnection) else Connection
    options = {name: v for name, v in pool.connection_kwargs.items() if name != "connection_pool"}
    return {
        f"{host}:{port}": Redis.from_pool(ConnectionPool(kind, host=host, port=port, **options))
        for host, port in addresses
    }


def read_url(url: str) -> tuple[dict[str, Any], list[tuple[str, int]], str]:
    """Return the connection's options, and with Sentinel its addresses and the service's name."""
    parts = urlsplit(url)
    if not parts.scheme.endswith("+sentinel"):
        return dict(parse_url(url)), [], ""
    credentials, at, hosts = parts.netloc.rpartition("@")
    service, _, database = parts.path.strip("/").partition("/")
    scheme = parts.scheme.removesuffix("+sentinel")
    options: dict[str, Any] = dict(
        parse_url(f"{scheme}://{credentials}{at}master/{database}?{parts.query}")
    )
    addresses = [urlsplit(f"//{host}") for host in hosts.split(",")]
    if not (service and options.pop("host", None) and all(each.hostname for each in addresses)):
        raise ValueError("a Sentinel URL needs hosts and a service's name")
    options["ssl"] = options.pop("connection_class", None) is not None
    return options, [(str(a.hostname), a.port or _SENTINEL_PORT) for a in addresses], service


async def check_format(redis: Redis) -> None:
    """Mark an empty store with this release's format, and refuse any other."""
    with unavailable_on_error():
        await redis.set("sordino:format", FORMAT, nx=True)
        stored = await redis.get("sordino:format")
    if stored != FORMAT:
        raise LedgerUnavailableError(
            f"it holds format {stored!r}, and this release reads only format {FORMAT}. "
            "Run the release that wrote it"
        )


def redis_key(kind: str, name: str) -> str:
    return f"{KEY_PREFIX}{kind}:{quote(name, safe='')}"


@contextmanager
def unavailable_on_error() -> Iterator[None]:
    try:
        yield
    except (RedisError, OSError) as error:
        raise LedgerUnavailableError(str(error)) from None


class Scripts:
    """Runs the Lua scripts by name. `clock` is the Lua that defines `now`, in microseconds."""

    def __init__(self, redis: Redis, clock: str = REDIS_CLOCK_US) -> None:
        self.redis = redis
        sources = _lua_sources()
        names = f"local FORMAT, PREFIX, args = '{FORMAT}', '{KEY_PREFIX}', cjson.decode(ARGV[1])"
        prelude = "\n".join([clock, names, *(sources[name] for name in _PRELUDE)])
        self._scripts: dict[str, AsyncScript] = {
            name: redis.register_script(prelude + _INCLUDE.sub(lambda m: sources[m[1]], source))
            for name, source in sources.items()
        }

    async def run(self, script: str, args: dict[str, Any]) -> Any:
        with unavailable_on_error():
            return await self._scripts[script](args=[_encoded(args)])


class OrderedScripts(Scripts):
    """Runs scripts in the order of the calls. Those that wait share a round trip and a sync."""

    def __init__(self, redis: Redis, clock: str = REDIS_CLOCK_US) -> None:
        super().__init__(redis, clock)
        self._waiting: deque[tuple[AsyncScript, str, asyncio.Future[Any]]] = deque()
        self._sending: asyncio.Task[None] | None = None

    async def run(self, script: str, args: dict[str, Any]) -> Any:
        answered = asyncio.get_running_loop().create_future()
        self._waiting.append((self._scripts[script], _encoded(args), answered))
        if self._sending is None or self._sending.done():
            self._sending = asyncio.create_task(self._send_all())
        with unavailable_on_error():
            return await answered

    async def _send_all(self) -> None:
        while self._waiting:
            taken = [self._waiting.popleft() for _ in range(min(len(self._waiting), _BATCH))]
            batch = [call for call in taken if not call[2].cancelled()]
            try:
                answers = await self._send([call[:2] for call in batch])
            except Exception as error:
                answers = [error] * len(batch)
            for (*_, answered), answer in zip(batch, answers, strict=True):
                if answered.cancelled():
                    continue
                if isinstance(answer, Exception):
                    answered.set_exception(answer)
                else:
                    answered.set_result(answer)

    async def _send(self, calls: list[tuple[AsyncScript, str]]) -> list[Any]:
        async with self.redis.pipeline(transaction=False) as together:
            for script, args in calls:
                together.evalsha(script.sha, 0, args)
            answers: list[Any] = await together.execute(raise_on_error=False)
        for n, (script, args) in enumerate(calls):
            # Alone, a script loads itself, and leaves a master that has been demoted.
            if isinstance(answers[n], NoScriptError | ReadOnlyError):
                answers[n] = await script(args=[args])
        return answers


@cache
def _lua_sources() -> dict[str, str]:
    folders = files(__package__) / "bound" / "lua", files(__package__) / "lua"
    paths = (path for folder in folders for path in folder.iterdir())
    return {path.name.removesuffix(".lua"): path.read_text() for path in paths}


def _encoded(args: dict[str, Any]) -> str:
    # Lua takes JSON's null for a value, and only a missing field for nil.
    return json.dumps({name: value for name, value in args.items() if value is not None})
