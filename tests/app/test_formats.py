"""format_1/ is what that format looks like on disk and in Redis. Never write it again.

Its secrets were made for this test, and guard nothing.
"""

import json
from pathlib import Path

from sordino.app.config_file import load_config
from sordino.app.tenancy.roster import Roster, Rules
from sordino.app.tenancy.views import tenant_details
from sordino.metering.directory import Directory
from sordino.metering.keyring import load_keyring
from sordino.metering.keys import hash_key
from sordino.metering.ledger import Ledger
from sordino.metering.log import Log, Retention
from sordino.metering.records import verify
from sordino.metering.store import Scripts, check_format, connect

SAMPLE = Path(__file__).with_name("format_1")
THEN = "local now = tonumber(redis.call('GET', 'test:now_us'))"


async def test_what_format_1_stored_opens_whole(redis_url):
    config = load_config(SAMPLE / "sordino.yaml")
    keyring = load_keyring(config.secrets_path)
    public = [keyring.current.public_key]
    assert verify((SAMPLE / "export.jsonl").read_text().splitlines(), public)["records"] == 5
    async with connect(redis_url) as redis:
        for line in (SAMPLE / "redis.jsonl").read_text().splitlines():
            await redis.execute_command(*json.loads(line))
        await check_format(redis)
        await (directory := Directory(Scripts(redis))).refresh()
        roster, ledger, log = (
            Roster(Rules.of(config, {}), directory),
            Ledger(redis, THEN),
            Log(redis, THEN),
        )
        assert (roster.holder(hash_key("a")), roster.entry("a").state) == (None, "suspended")
        name = roster.holder(hash_key("sk-sordino-sample")).name
        view = await tenant_details(roster, ledger, name)
        assert (name, view["granted_bits"], view["group_remaining"]["queries"]) == ("東京:1", 7, 49)
        assert (view["remaining"]["queries"], round(view["remaining"]["bits"])) == (
            1,
            1024 + 7 - 10,
        )
        await redis.incrby("test:now_us", 60 * 10**6)
        await ledger.expire()
        await log.seal(keyring.current, Retention(10**9, 99))
        assert verify([line async for line in log.export(keyring)], public)["records"] == 7
