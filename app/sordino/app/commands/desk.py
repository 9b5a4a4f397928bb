"""What the operator's commands share: a config, and its ledger."""

import asyncio
import json
import os
import socket
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TypeVar

import psutil
import typer
from redis.asyncio import Redis

from sordino.app.config import Config, seconds
from sordino.app.config_file import load_config
from sordino.app.errors import ApiError, SetupError
from sordino.app.ledger_store import any_ledger_store
from sordino.app.tenancy.roster import Roster, Rules
from sordino.metering.budget import LedgerUnavailableError
from sordino.metering.directory import Directory
from sordino.metering.store import Scripts, connect

_T = TypeVar("_T")

ConfigOption = Annotated[Path, typer.Option("--config", help="The YAML config file.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@dataclass(frozen=True)
class Desk:
    config: Config
    redis: Redis
    roster: Roster

    @property
    def actor(self) -> str:
        return f"command line, {psutil.Process().username()}@{socket.gethostname()}"


def at_desk(path: Path, work: Callable[[Desk], Awaitable[_T]]) -> _T:
    async def run(url: str) -> _T:
        async with connect(url) as redis:
            await (directory := Directory(Scripts(redis))).refresh()
            return await work(Desk(config, redis, Roster(rules, directory)))

    config = load_config(path)
    rules = Rules.of(config, os.environ, keys_required=False)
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


def print_json(value: object) -> None:
    print(json.dumps(value, indent=1))
