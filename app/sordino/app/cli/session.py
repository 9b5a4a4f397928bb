"""What the operator's commands share: a config, and its ledger."""

import asyncio
import os
import socket
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TypeVar

import psutil
import typer
from redis.asyncio import Redis

from sordino.app.config.loading import load_config
from sordino.app.config.schema import Config, seconds
from sordino.app.launch.ledger_store import any_ledger_store
from sordino.app.protocol.errors import ApiError, SetupError
from sordino.app.tenancy.adapters import AdapterAdmin
from sordino.app.tenancy.exposure import with_published_meeting
from sordino.app.tenancy.keys import KeyAdmin
from sordino.app.tenancy.policy import TenancySpec
from sordino.app.tenancy.registry import Registry
from sordino.metering.budget import LedgerUnavailableError
from sordino.metering.directory import Directory
from sordino.metering.store import Scripts, connect

_T = TypeVar("_T")

ConfigOption = Annotated[Path, typer.Option("--config", help="The YAML config file.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@dataclass(frozen=True)
class AdminSession:
    config: Config
    redis: Redis
    registry: Registry

    @property
    def keys(self) -> KeyAdmin:
        return KeyAdmin(self.registry, self.actor)

    @property
    def adapters(self) -> AdapterAdmin:
        return AdapterAdmin(self.registry, self.actor)

    @property
    def actor(self) -> str:
        return f"command line, {psutil.Process().username()}@{socket.gethostname()}"


def with_session(path: Path, work: Callable[[AdminSession], Awaitable[_T]]) -> _T:
    async def run(url: str) -> _T:
        async with connect(url) as redis:
            await (directory := Directory(Scripts(redis))).refresh()
            registry = Registry(await with_published_meeting(redis, tenancy), directory)
            return await work(AdminSession(config, redis, registry))

    config = load_config(path)
    # Without a Redis of the operator's it can only run on one machine.
    placed = config if config.redis else config.on_one_machine()
    tenancy = TenancySpec.of(placed, os.environ, {}, keys_required=False)
    with any_ledger_store(config) as url:
        try:
            return asyncio.run(run(url))
        except ApiError as error:
            raise SetupError(error.message) from None
        except LedgerUnavailableError as error:
            raise SetupError(
                f"The ledger failed, perhaps after making the change: {error}"
            ) from None


def duration(option: str, text: str | None) -> float | None:
    try:
        return None if text is None else seconds(text)
    except ValueError as error:
        raise SetupError(f"{option}: {error}.") from None
