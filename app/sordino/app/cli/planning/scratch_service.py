"""Runs a private copy of the whole service, to time synthetic requests through it.

The copy has a ledger, ports and a tenant of its own, so the real service keeps no trace of it.
"""

import asyncio
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from sordino.app.cli.planning.other_programs import warning_of_other_programs
from sordino.app.cli.planning.slowdown import Round
from sordino.app.config.schema import Config
from sordino.app.hosting.quiet import undisturbed
from sordino.app.hosting.specs import PoolSpec
from sordino.app.launch.console import progress
from sordino.app.launch.local import local_service
from sordino.app.protocol.errors import SetupError
from sordino.client import AsyncClient, SordinoError
from sordino.metering.directory.keys import hash_key
from sordino.metering.store import connect

_NAME = "calibration"  # of its pool and its tenant
# More than the rounds can use. A slot may be freed a little after its answer has come.
_BUDGET = {"queries": 10**6, "tokens": 10**9, "concurrent": 64}


def slowdown_in_service(spec: PoolSpec, requests: Round, redis_url: str) -> float:
    """Return how many times longer than predicted a pool's engine takes beside the front.

    `redis_url` is the real ledger, which says whether any tenant used this machine meanwhile.
    """
    progress("Starting a private copy of the service, since the front shares the engine's cores")
    key = secrets.token_urlsafe(24)
    with (
        _without_tracing(),
        tempfile.TemporaryDirectory(prefix="sordino-") as state_dir,
        local_service(_config(spec, state_dir, key), Path(), progress) as service,
    ):
        progress("Timing requests through it")
        try:
            with warning_of_other_programs():
                return asyncio.run(_time(requests, spec, service.grpc_address, key, redis_url))
        except SordinoError as error:
            raise SetupError(f"A request to the private copy failed: {error}") from None
        finally:
            progress("Stopping the private copy")


@contextmanager
def _without_tracing() -> Iterator[None]:
    """Keep the synthetic requests out of the operator's collector."""
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("OTEL_")}
    try:
        yield
    finally:
        os.environ.update(hidden)


def _config(spec: PoolSpec, state_dir: str, key: str) -> Config:
    """Make a config with the pool's engine. It has no pace, which would hide the engine's speed."""
    return Config.model_validate(
        {
            "model": spec.model.folder,
            "state_dir": state_dir,
            "drain_s": 0,
            "listen": {"grpc_port": 0, "http_port": 0},
            "pools": {_NAME: {"pace": "none", "query_bits": 0, "engine": spec.pool.engine}},
            "tenants": {_NAME: {"key_sha256": hash_key(key), "pool": _NAME, "budget": _BUDGET}},
        }
    )


async def _time(requests: Round, spec: PoolSpec, address: str, key: str, redis_url: str) -> float:
    async def send(prompt: list[int], tokens: int) -> None:
        # Streamed, and sampled as the passes were.
        async for _ in client.generate(prompt, max_tokens=tokens, top_p=0.9, ignore_eos=True):
            pass

    async with AsyncClient(address, key) as client, connect(redis_url) as redis:
        once = partial(requests.slowdown, send, spec.model.vocab_size)
        return await undisturbed(once, redis, None)
