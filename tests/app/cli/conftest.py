import asyncio

import pytest
from typer.testing import CliRunner

from sordino.app.cli.commands import cli
from sordino.app.protocol.errors import SetupError
from sordino.app.protocol.request import Message
from sordino.evidence.files import EvidenceError
from sordino.metering.log.keyring import Keyring, KeyringError, save_keyring
from sordino.metering.log.signed_log import Log
from sordino.metering.presence import flag_board
from sordino.metering.store import connect
from tests.app.front import LOG_KEY, Front, make_config, make_plan
from tests.server import write_config

TENANTS = {"a": {"budget": {"queries": 3, "per": "366d"}}, "b": {}}
PROMPT = "My canary is\r\nyellow"


@pytest.fixture
def sordino(tmp_path, redis_url):
    def run(*args, config=True):
        result = CliRunner().invoke(cli, [*map(str, args), *(["--config", path] if config else [])])
        if isinstance(result.exception, SetupError | KeyringError | EvidenceError):
            return f"Error: {result.exception}"
        assert not isinstance(result.exception, Exception), result.exception
        return result.stdout

    path = str(write_config(tmp_path, make_config({"pace": "none"}, TENANTS, redis=redis_url)))
    save_keyring(tmp_path / ".sordino/secrets.json", Keyring(b"c", (LOG_KEY,)), overwrite=False)
    return run


@pytest.fixture
def traffic(redis_url):
    async def send():
        async with connect(redis_url) as redis:
            front = Front(make_plan({"pace": "none"}, TENANTS), redis=redis)
            for tenant in "abababa":
                await front.call(4, tenant, PROMPT)
            await front.call(4, "b", None, messages=[Message(role="user", content=PROMPT)])
            await front.recorder.journal.flush(Log(redis), flag_board(redis))

    asyncio.run(send())
