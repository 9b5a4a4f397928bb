"""The signed log in Redis.

A script queues each record in the same step as its charge or change. Redis has no key, so a Meter
then chains and signs the queue. Any number may try: the one that has read the latest head wins.
"""

import json
import secrets
from collections.abc import AsyncIterator, Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from typing import Any

from redis.asyncio import Redis

from sordino.metering import store
from sordino.metering.budget import MICROBITS_PER_BIT
from sordino.metering.keyring import Keyring, LogKey
from sordino.metering.records import (
    BrokenLogError,
    Export,
    Record,
    authentic,
    line_hash,
    signed_line,
)
from sordino.metering.store import KEY_PREFIX, Scripts, unavailable_on_error

_LOG, _HEAD, _UNSEALED = (f"{KEY_PREFIX}log{part}" for part in ("", ":head", ":unsealed"))
_SEAL_BATCH = 64  # signing these holds up the Meter's other work for a few milliseconds
_READ_BATCH = 500


@dataclass(frozen=True)
class Retention:
    retain_s: float
    max_records: int


@dataclass(frozen=True)
class _Head:
    seq: int = 0
    sha256: str = ""
    ms: int = 0  # never goes back, since a stream's ids cannot
    signer: str | None = None

    @property
    def id(self) -> str:
        return f"{self.ms}-{self.seq}"


class Log:
    def __init__(self, redis: Redis, clock: str = store.REDIS_CLOCK_US) -> None:
        self._redis = redis
        self._run = Scripts(redis, clock).run

    async def note(self, records: Sequence[Record], batch_id: str | None = None) -> None:
        """Queues records that come with no charge. A batch that is sent again counts once."""
        entries = [
            {"record": json.dumps(record)}
            | (
                {"tenant": store.redis_key("tenant", name)}
                if (name := record.get("tenant"))
                else {}
            )
            for record in records
        ]
        await self._run("note", {"id": batch_id or secrets.token_hex(16), "records": entries})

    async def unsealed(self) -> int:
        with unavailable_on_error():
            return int(await self._redis.llen(_UNSEALED))

    async def seal(self, key: LogKey, retention: Retention) -> None:
        """Signs what is queued, and drops what is past retention."""
        while True:
            with unavailable_on_error():
                # No MULTI, which a full Redis may refuse. The script notices a head that has moved.
                async with self._redis.pipeline(transaction=False) as together:
                    together.get(_HEAD)
                    together.lrange(_UNSEALED, 0, _SEAL_BATCH - 1)
                    stored_head, queued = await together.execute()
            head, sealed = _Head(**json.loads(stored_head or "{}")), []
            for entry in queued:
                line, head = _seal(entry, head, key)
                sealed.append({"id": head.id, "line": line})
            args = {
                "head": stored_head or "",
                "new_head": json.dumps(asdict(head)),
                "head_ms": head.ms,
            }
            limits = {"retain_ms": 1000 * retention.retain_s, "max_records": retention.max_records}
            if await self._run("seal", args | limits | {"sealed": sealed}) and (
                len(queued) < _SEAL_BATCH
            ):
                return

    async def export(
        self, keyring: Keyring, tenant: str | None = None, since: datetime | None = None
    ) -> AsyncIterator[str]:
        """The lines up to the present head, and a signed last line that vouches for them.

        The chain is checked through the lines left out as well, so that none is hidden among them.
        """
        head, export, last = await self._head(), Export(), ""
        since_ms = max(0, round(since.timestamp() * 1000)) if since else 0
        async for at_ms, line in self._lines(since_ms, head):
            try:
                record = json.loads(line)
                if last and record["previous"] != line_hash(last):
                    raise BrokenLogError(f"the chain breaks before record {record['seq']}")
                is_wanted = at_ms >= since_ms and tenant in (None, record["tenant"])
            except (ValueError, LookupError, TypeError):
                raise BrokenLogError("the ledger holds a damaged record") from None
            last = line
            if is_wanted:
                export.add(line, record)
                yield line
        if head.seq:
            if line_hash(last) != head.sha256:
                raise BrokenLogError(f"the chain does not reach record {head.seq}")
            authentic(last, {each.id: each.public_key for each in keyring.log_keys})
        scope = {"tenant": tenant, "since": since and _time(since), "head_seq": head.seq}
        yield signed_line(
            export.summary | scope | {"at": _time(datetime.now(UTC))}, keyring.current
        )

    async def last_signer(self) -> str | None:
        return (await self._head()).signer

    async def _head(self) -> _Head:
        with unavailable_on_error():
            return _Head(**json.loads(await self._redis.get(_HEAD) or "{}"))

    async def _lines(self, from_ms: int, head: _Head) -> AsyncIterator[tuple[int, str]]:
        """From the last one before that time, if there is one."""
        with unavailable_on_error():
            before: Any = await self._redis.xrevrange(
                _LOG, f"{min(from_ms, head.ms + 1)}-0", "-", 1
            )
        start = before[0][0] if before else "-"
        while True:
            with unavailable_on_error():
                entries: Any = await self._redis.xrange(_LOG, start, head.id, _READ_BATCH)
            for entry_id, fields in entries:
                start = f"({entry_id}"
                yield int(entry_id.partition("-")[0]), fields["line"]
            if len(entries) < _READ_BATCH:
                return


def _seal(queued: str, head: _Head, key: LogKey) -> tuple[str, _Head]:
    at_us, tenant_seq, *parts = json.loads(queued)
    record: Record = {"tenant": None}
    for part in parts:
        record |= part
    if charged := record.get("charged"):
        charged["bits"] = charged.pop("microbits") / MICROBITS_PER_BIT
    record |= {
        "at": _time(datetime.fromtimestamp(at_us / 1e6, UTC)),
        "seq": head.seq + 1,
        "tenant_seq": tenant_seq,
        "previous": head.sha256,
    }
    line = signed_line(record, key)
    return line, _Head(head.seq + 1, line_hash(line), max(head.ms, at_us // 1000), key.id)


def _time(moment: datetime) -> str:
    return moment.isoformat(timespec="milliseconds")
