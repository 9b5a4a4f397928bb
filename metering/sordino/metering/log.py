"""The signed log in Redis.

A script queues each record in the same step as its charge or change. Redis has no key, so a Meter
then chains and signs the queue. Any number may try: the one that has read the latest head wins.
A tenant's record is signed twice: in the operator's chain, and in that tenant's own.
"""

import json
import secrets
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from typing import Any, NamedTuple

from redis import Redis as BlockingRedis
from redis.asyncio import Redis

from sordino.evidence.records import Record, line_hash
from sordino.metering import store
from sordino.metering.budget import MICROBITS_PER_BIT
from sordino.metering.keyring import LogKey
from sordino.metering.records import signed_line, tenants_line
from sordino.metering.store import KEY_PREFIX, Scripts, redis_key, unavailable_on_error
from sordino.metering.usage import UsageKey

_LOG, _HEAD, _TENANT_HEADS, _UNSEALED, _COUNTS = (
    f"{KEY_PREFIX}log{part}" for part in ("", ":head", ":heads", ":unsealed", ":counts")
)
_RECORDS = (
    "local head = cjson.decode(redis.call('GET', KEYS[1]) or '{}') "
    "return (head.seq or 0) + redis.call('LLEN', KEYS[2])",
    2,
    _HEAD,
    _UNSEALED,
)
_SEAL_BATCH = 32  # signing these holds up the Meter's other work for a few milliseconds
_READ_BATCH = 500


@dataclass(frozen=True)
class Retention:
    retain_s: float
    max_records: int


# For a command, whose config's retention may not be the server's.
KEEP_ALL = Retention(retain_s=10**10, max_records=2**40)


@dataclass(frozen=True)
class Head:
    """The last record of a chain."""

    seq: int = 0
    sha256: str = ""
    ms: int = 0  # never goes back, since a stream's ids cannot
    signer: str | None = None

    @property
    def id(self) -> str:
        return f"{self.ms}-{self.seq}"


class Entry(NamedTuple):
    ms: int
    line: str
    tenants_line: str | None  # this and the next are missing if version 0.1 wrote it
    previous_ms: int | None  # of its tenant's record before it


class Log:
    def __init__(self, redis: Redis, clock: str = store.REDIS_CLOCK_US) -> None:
        self._redis = redis
        self._run = Scripts(redis, clock).run

    async def note(
        self,
        records: Sequence[Record],
        batch_id: str | None = None,
        refusals: Mapping[tuple[UsageKey, int], int] | None = None,  # by slot of time
    ) -> None:
        """Queues records that come with no charge. A batch that is sent again counts once."""
        entries = [{"record": json.dumps(record)} | _chain_of(record) for record in records]
        counts = [
            {"tenant": redis_key("tenant", key.tenant), "whose": key, "slot": slot, "count": count}
            for (key, slot), count in (refusals or {}).items()
        ]
        batch_id = batch_id or secrets.token_hex(16)
        await self._run("note", {"id": batch_id, "records": entries, "refusals": counts})

    async def keep_isolation(self, digest: str, text: str, lifetime_s: float) -> None:
        with unavailable_on_error():
            await self._redis.set(redis_key("isolation", digest), text, ex=round(lifetime_s))

    async def isolations(self, digests: Iterable[str]) -> dict[str, str]:
        with unavailable_on_error():
            found = {each: await self._redis.get(redis_key("isolation", each)) for each in digests}
        return {digest: str(text) for digest, text in found.items() if text}

    async def unsealed(self) -> int:
        with unavailable_on_error():
            return int(await self._redis.llen(_UNSEALED))

    async def records(self) -> int:
        """All that it has ever taken. A ledger in which this falls has lost writes."""
        with unavailable_on_error():
            return int(await self._redis.eval(*_RECORDS))

    async def seal(self, key: LogKey, retention: Retention) -> None:
        """Signs what is queued, and drops what is past retention."""
        limits = {"retain_ms": 1000 * retention.retain_s, "max_records": retention.max_records}
        while True:
            with unavailable_on_error():
                # No MULTI, which a full Redis may refuse. The script notices a head that has moved.
                async with self._redis.pipeline(transaction=False) as together:
                    together.get(_HEAD)
                    together.lrange(_UNSEALED, 0, _SEAL_BATCH - 1)
                    stored_head, queued = await together.execute()
            head, records = _head(stored_head), [_record(entry) for entry in queued]
            heads = await self.tenant_heads({r["tenant"] for _, r in records if r["tenant_seq"]})
            sealed = []
            for at_ms, record in records:
                line = signed_line(record | {"seq": head.seq + 1, "previous": head.sha256}, key)
                head = Head(head.seq + 1, line_hash(line), max(head.ms, at_ms), key.id)
                own = _seal_for_tenant(record, heads, head.ms, key) if record["tenant_seq"] else []
                sealed.append({"id": head.id, "fields": ["line", line, *own]})
            args = {
                "head": stored_head or "",
                "new_head": json.dumps(asdict(head)),
                "head_ms": head.ms,
                "heads": {name: json.dumps(asdict(each)) for name, each in heads.items()},
                "sealed": sealed,
            }
            if await self._run("seal", args | limits) and len(queued) < _SEAL_BATCH:
                return

    async def head(self) -> Head:
        with unavailable_on_error():
            return _head(await self._redis.get(_HEAD))

    async def tenant_heads(self, tenants: Iterable[str]) -> dict[str, Head]:
        with unavailable_on_error():
            stored = await self._redis.hmget(_TENANT_HEADS, n) if (n := list(tenants)) else []
        return dict(zip(n, map(_head, stored), strict=True))

    async def count(self, tenant: str) -> int:
        """Of its records so far, kept or not."""
        with unavailable_on_error():
            return int(await self._redis.hget(_COUNTS, redis_key("tenant", tenant)) or 0)

    async def entries(self, from_ms: int, head: Head) -> AsyncIterator[Entry]:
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
                start, previous_ms = f"({entry_id}", fields.get("previous_ms")
                at_ms = int(entry_id.partition("-")[0])
                yield Entry(
                    at_ms, fields["line"], fields.get("own"), previous_ms and int(previous_ms)
                )
            if len(entries) < _READ_BATCH:
                return


def records_in(redis: BlockingRedis) -> int:
    """As `Log.records`."""
    return int(redis.eval(*_RECORDS))


def iso_time(moment: datetime) -> str:
    return moment.isoformat(timespec="milliseconds")


def _chain_of(record: Record) -> dict[str, str]:
    """A flag stays out of its tenant's chain: whether it is raised can follow others' traffic."""
    is_own = record.get("tenant") and record["event"] != "flagged"
    return {"tenant": redis_key("tenant", record["tenant"])} if is_own else {}


def _head(stored: str | bytes | None) -> Head:
    return Head(**json.loads(stored or "{}"))


def _record(queued: str) -> tuple[int, Record]:
    at_us, tenant_seq, *parts = json.loads(queued)
    record: Record = {"tenant": None}
    for part in parts:
        record |= part
    if charged := record.get("charged"):
        charged["bits"] = charged.pop("microbits") / MICROBITS_PER_BIT
    at = iso_time(datetime.fromtimestamp(at_us / 1e6, UTC))
    return at_us // 1000, record | {"at": at, "tenant_seq": tenant_seq if record["tenant"] else 0}


def _seal_for_tenant(record: Record, heads: dict[str, Head], at_ms: int, key: LogKey) -> list[str]:
    last, seq = heads[record["tenant"]], record["tenant_seq"]
    is_linked = last.seq == seq - 1
    line = tenants_line(record, last.sha256 if is_linked else "", key)
    heads[record["tenant"]] = Head(seq, line_hash(line), at_ms)
    return ["own", line, *(["previous_ms", str(last.ms)] if is_linked else [])]
