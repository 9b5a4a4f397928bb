"""What the operator's commands share: a config, and its ledger."""

import asyncio
import os
import socket
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TypeVar

import psutil
import typer
from redis.asyncio import Redis

from sordino.app.config.loading import load_config
from sordino.app.config.schema import Config, Pool, seconds
from sordino.app.launch.console import warn
from sordino.app.launch.ledger_store import any_ledger_store
from sordino.app.protocol.errors import ApiError, SetupError
from sordino.app.tenancy.adapters import AdapterAdmin
from sordino.app.tenancy.keys import KeyAdmin
from sordino.app.tenancy.policy import TenancySpec
from sordino.app.tenancy.registry import Registry
from sordino.app.tenancy.running import RunningConfig, running_config
from sordino.metering.bound.budget import LedgerUnavailableError
from sordino.metering.directory.directory import Directory
from sordino.metering.store import Scripts, connect

_T = TypeVar("_T")

ConfigOption = Annotated[Path, typer.Option("--config", help="The YAML config file.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@dataclass(frozen=True)
class AdminSession:
    config: Config  # the file's, for its paths
    redis: Redis
    registry: Registry
    pools: Mapping[str, Pool]

    @property
    def keys(self) -> KeyAdmin:
        return KeyAdmin(self.registry, self.actor)

    @property
    def adapters(self) -> AdapterAdmin:
        return AdapterAdmin(self.registry, self.actor)

    @property
    def actor(self) -> str:
        return f"command line, {psutil.Process().username()}@{socket.gethostname()}"


def with_session(
    path: Path,
    work: Callable[[AdminSession], Awaitable[_T]],
    accepts_loss: bool = False,
    only_reads: bool = False,
) -> _T:
    async def run(url: str) -> _T:
        async with connect(url) as redis:
            await (directory := Directory(Scripts(redis))).refresh()
            running = await _in_force(config, redis)
            registry = Registry(running.tenancy, directory)
            return await work(AdminSession(config, redis, registry, running.pools))

    config = load_config(path)
    with any_ledger_store(config, accepts_loss, only_reads) as url:
        try:
            return asyncio.run(run(url))
        except ApiError as error:
            raise SetupError(error.message) from None
        except LedgerUnavailableError as error:
            raise SetupError(
                f"The ledger failed, perhaps after making the change: {error}"
            ) from None


async def _in_force(config: Config, redis: Redis) -> RunningConfig:
    def terms(each: TenancySpec) -> object:
        budgets = {name: (t.account, t.group, t.pools) for name, t in each.tenants.items()}
        return budgets, each.templates, each.ceilings, each.services

    # Without a Redis of the operator's it can only run on one machine.
    placed = config if config.redis else config.on_one_machine()
    in_the_file = TenancySpec.of(placed, os.environ, {}, keys_required=False)
    if (running := await running_config(redis)) is None:
        return RunningConfig(in_the_file, config.pools)
    if terms(running.tenancy) != terms(in_the_file):
        warn(
            "the file differs from the running config, which this command uses. To apply the "
            "file, run `sordino reload`, or on a cluster `sordino deploy`."
        )
    return running


def duration(option: str, text: str | None) -> float | None:
    try:
        return None if text is None else seconds(text)
    except ValueError as error:
        raise SetupError(f"{option}: {error}.") from None
