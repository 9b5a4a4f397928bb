"""The signed log in Redis.

A script queues each record in the same step as its charge or change. Redis has no key, so a Meter
then chains and signs the queue, in the order of the records' public times. Any number of Meters may
try: the one that has read the latest head wins.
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
from sordino.metering.bound.look import MICROBITS_PER_BIT
from sordino.metering.log.keyring import LogKey
from sordino.metering.log.records import signed_line, tenants_line
from sordino.metering.log.retention import Retention, Share, trim
from sordino.metering.names import holder_of, split_former
from sordino.metering.store import KEY_PREFIX, Scripts, redis_key, unavailable_on_error
from sordino.metering.usage import UsageKey

__all__ = ["KEEP_ALL", "ORDER_S", "Entry", "Head", "Log", "Retention", "iso_time", "records_in"]

# How long a record has to reach Redis and still take its place. lua/common.lua has it too.
ORDER_S = 3

_Chain = tuple[str, int]  # a name, and the number of its holder

_LOG, _HEAD, _TENANT_HEADS, _UNSEALED, _WAITING = (
    f"{KEY_PREFIX}log{part}" for part in ("", ":head", ":heads", ":unsealed", ":waiting")
)
_RECORDS = (
    "local head = cjson.decode(redis.call('GET', KEYS[1]) or '{}') "
    "return (head.seq or 0) + redis.call('LLEN', KEYS[2]) + redis.call('ZCARD', KEYS[3])",
    3,
    _HEAD,
    _UNSEALED,
    _WAITING,
)
_SEAL_BATCH = 32  # signing these holds up the Meter's other work for a few milliseconds
_ORDER_BATCH = 256
_READ_BATCH = 500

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
    gaps: list[str]  # signed lines, for the records before it that retention has removed


class Log:
    def __init__(self, redis: Redis, clock: str = store.REDIS_CLOCK_US) -> None:
        self._redis = redis
        self._scripts = Scripts(redis, clock)
        self._run = self._scripts.run

    async def note(
        self,
        records: Sequence[Record],
        batch_id: str | None = None,
        refusals: Mapping[tuple[UsageKey, int], int] | None = None,  # by slot of time
    ) -> None:
        """Queue records that come with no charge. A batch that is sent again counts once.

        A record's `ended_s`, on the ledger's clock, gives its place in the log.
        """
        entries = [_noted(record) for record in records]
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
        """Count the records that could have been signed by now."""
        due_us = round(1e6 * (await self.now_s() - ORDER_S))
        with unavailable_on_error():
            due = await self._redis.zcount(_WAITING, 0, due_us)
            return int(await self._redis.llen(_UNSEALED) + due)

    async def now_s(self) -> float:
        """Return the time on the ledger's clock."""
        with unavailable_on_error():
            seconds, microseconds = await self._redis.time()
        return float(seconds + microseconds / 1e6)

    async def records(self) -> int:
        """Count all that the log has ever taken. A ledger in which this falls has lost writes."""
        with unavailable_on_error():
            return int(await self._redis.eval(*_RECORDS))

    async def seal(self, key: LogKey, retention: Retention, in_order: bool = False) -> None:
        """Sign what is queued, and drop what is past retention.

        While an ingress runs it needs `in_order`, which leaves the last `ORDER_S` of records,
        since earlier ones may still be on their way.
        """
        ordering = {"age_us": 10**6 * ORDER_S if in_order else 0, "batch": _ORDER_BATCH}
        moved = _ORDER_BATCH
        while moved == _ORDER_BATCH:
            moved = await self._run("order", ordering)
            await self._sign_queue(key)
            if retention is not KEEP_ALL:
                await trim(self._scripts, key, retention)

    async def _sign_queue(self, key: LogKey) -> None:
        while True:
            with unavailable_on_error():
                # No MULTI, which a full Redis may refuse. The script notices a head that has moved.
                async with self._redis.pipeline(transaction=False) as together:
                    together.get(_HEAD)
                    together.lrange(_UNSEALED, 0, _SEAL_BATCH - 1)
                    stored_head, queued = await together.execute()
            if not queued:
                return
            head, records = _head(stored_head), [_record(entry) for entry in queued]
            heads = await self.tenant_heads({_chain(r) for _, r in records if r["tenant_seq"]})
            sealed = []
            for at_ms, record in records:
                line = signed_line(record | {"seq": head.seq + 1, "previous": head.sha256}, key)
                head = Head(head.seq + 1, line_hash(line), max(head.ms, at_ms), key.id)
                own = _seal_for_tenant(record, heads, head.ms, key) if record["tenant_seq"] else []
                sealed.append({"id": head.id, "fields": ["line", line, *own]})
            args = {
                "head": stored_head or "",
                "new_head": json.dumps(asdict(head)),
                "heads": {_field(c): json.dumps(asdict(each)) for c, each in heads.items()},
                "sealed": sealed,
            }
            if await self._run("seal", args) and len(queued) < _SEAL_BATCH:
                return

    async def head(self) -> Head:
        with unavailable_on_error():
            return _head(await self._redis.get(_HEAD))

    async def tenant_heads(self, chains: Iterable[_Chain]) -> dict[_Chain, Head]:
        if not (chains := list(chains)):
            return {}
        with unavailable_on_error():
            stored = await self._redis.hmget(_TENANT_HEADS, list(map(_field, chains)))
        return dict(zip(chains, map(_head, stored), strict=True))

    async def share(self, tenant: str) -> Share:
        """Return the share of a name's latest holder, or of the former holder that it names."""
        name, holder = split_former(tenant)
        args = {"step": "share", "tenant": name, "holder": holder}
        return Share._make(await self._run("room", args))

    async def past_levels(self, members: Iterable[str], since_s: float) -> list[tuple[str, Record]]:
        """List each pool, with its levels' terms, that these saw since then but see no longer."""
        with unavailable_on_error():
            found = [
                await self._redis.zrangebyscore(
                    f"{KEY_PREFIX}past-levels:{member}", round(1e6 * since_s), "+inf"
                )
                for member in members
            ]
        return [tuple(json.loads(str(terms))) for each in found for terms in each]

    async def entries(self, from_ms: int) -> AsyncIterator[Entry]:
        """Yield the log's entries, starting with the last one before that time if there is one."""
        with unavailable_on_error():
            before: Any = await self._redis.xrevrange(_LOG, f"{from_ms}-0", "-", 1)
        start = before[0][0] if before else "-"
        while page := await self._run("records", {"start": start, "batch": _READ_BATCH}):
            for entry_id, flat, gaps in page:
                fields = dict(zip(flat[::2], flat[1::2], strict=True))
                start, previous_ms = f"({entry_id}", fields.get("previous_ms")
                yield Entry(
                    ms=int(entry_id.partition("-")[0]),
                    line=fields["line"],
                    tenants_line=fields.get("own"),
                    previous_ms=previous_ms and int(previous_ms),
                    gaps=gaps.splitlines(),
                )


def records_in(redis: BlockingRedis) -> int:
    """Count the records as `Log.records` does, over a blocking connection."""
    return int(redis.eval(*_RECORDS))


def iso_time(moment: datetime) -> str:
    return moment.isoformat(timespec="milliseconds")


def _noted(record: Record) -> dict[str, Any]:
    """Return a record as lua/note.lua takes it."""
    fields = {name: value for name, value in record.items() if name != "ended_s"}
    noted: dict[str, Any] = {"record": json.dumps(fields)}
    if "request_id" in record:
        noted["request_id"] = record["request_id"]
    if "ended_s" in record:
        noted["at_us"] = round(1e6 * record["ended_s"])
    # A flag stays out of its tenant's chain: whether it is raised can follow others' traffic.
    if record.get("tenant") and record["event"] != "flagged":
        noted["tenant"] = redis_key("tenant", record["tenant"])
        noted["generation"] = record.get("generation", "")
    return noted


def _chain(record: Record) -> _Chain:
    return record["tenant"], holder_of(record.get("generation", ""))


def _field(chain: _Chain) -> str:
    name, holder = chain
    return f"{name}\0{holder}" if holder else name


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


def _seal_for_tenant(
    record: Record, heads: dict[_Chain, Head], at_ms: int, key: LogKey
) -> list[str]:
    last, seq = heads[_chain(record)], record["tenant_seq"]
    is_linked = last.seq == seq - 1
    line = tenants_line(record, last.sha256 if is_linked else "", key)
    heads[_chain(record)] = Head(seq, line_hash(line), at_ms)
    return ["own", line, *(["previous_ms", str(last.ms)] if is_linked else [])]
