"""What an ingress process has from its start, before any config reaches it."""

import asyncio
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from redis.asyncio import Redis

from sordino.app.config.listen import Listen
from sordino.app.hosting.pool_clients import PoolClients
from sordino.app.hosting.scrapes import SharedScrapes
from sordino.metering.client import MeterClient
from sordino.metering.log.keyring import Keyring


@dataclass(frozen=True, kw_only=True)
class IngressProcess:
    """The settings and connections that stay the same for as long as the process runs."""

    listen: Listen  # with its ports chosen, and without certificates, which come with a config
    drain_s: float
    secrets_file: Path
    keyring: Keyring
    redis: Redis
    meter: MeterClient
    pool_clients: PoolClients
    scrapes: SharedScrapes | None  # only if a machine runs several ingress processes
    # Everything that runs in the background. Draining cancels them all.
    tasks: set[asyncio.Task[Any]] = field(default_factory=set)
