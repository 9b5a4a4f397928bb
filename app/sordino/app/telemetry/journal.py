"""Records that come with no charge, on their way to the signed log."""

import asyncio
import math
import secrets
from collections import Counter

from sordino.metering.log import Log
from sordino.metering.presence import Board
from sordino.metering.records import Record

# Past these in one window, like refusals share a record. Otherwise a flood of free calls could push
# everyone's records out of retention.
_ALONE_FOR_A_KEY, _ALONE_IN_ALL, _WINDOW_S = 200, 2000, 600
_SHARED_FOR_S = 60
_MOST_SHARED = 1000


class Journal:
    def __init__(self) -> None:
        self._records: list[Record] = []
        self._alone: Counter[str] = Counter()  # by key, and in all under ""
        self._shared: dict[tuple[object, ...], Record] = {}
        self._batch: tuple[str, list[Record]] | None = None  # sent, and not yet confirmed
        self._window_s = self._shared_since_s = -math.inf

    def add(self, record: Record) -> None:
        if (key := record.get("key_id")) is None:
            self._records.append(record)
        elif self._alone[key] < _ALONE_FOR_A_KEY and self._alone[""] < _ALONE_IN_ALL:
            self._alone.update([key, ""])
            self._records.append(record)
        else:
            kind = {name: record.get(name) for name in ("event", "reason", "tenant", "key_id")}
            if len(self._shared) >= _MOST_SHARED and tuple(kind.values()) not in self._shared:
                kind |= {"tenant": None, "key_id": None}
            self._shared.setdefault(tuple(kind.values()), kind | {"count": 0})["count"] += 1

    async def flush(self, log: Log, flags: Board, is_last: bool = False) -> None:
        """If it raises, the next call sends the same batch again."""
        self._batch = self._batch or (secrets.token_hex(16), self._take(is_last))
        batch_id, records = self._batch
        if records:
            await log.note(records, batch_id)
        for record in records:
            if record["event"] == "flagged":
                await flags.post(f"{record['flag']}:{record['tenant']}", record)
        self._batch = None

    def _take(self, is_last: bool) -> list[Record]:
        records, self._records, now_s = self._records, [], asyncio.get_running_loop().time()
        if now_s - self._window_s >= _WINDOW_S:
            self._alone, self._window_s = Counter(), now_s
        if is_last or now_s - self._shared_since_s >= _SHARED_FOR_S:
            records += self._shared.values()
            self._shared, self._shared_since_s = {}, now_s
        return records
