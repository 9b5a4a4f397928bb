"""Records that come with no charge, on their way to the signed log."""

import asyncio
import math
import secrets
from collections import Counter

from sordino.evidence.records import Record
from sordino.metering.log import Log
from sordino.metering.presence import Board
from sordino.metering.usage import REFUSAL_SLOT_S, UsageKey

# Past these in one window, like refusals share a record. Otherwise a flood of free calls could push
# everyone's records out of retention. A tenant reads its records, so only its own are counted.
_ALONE, _WINDOW_S = 200, 600
_ALONE_FOR_A_SIGN_UP = 10  # since there may be any number of those
_SHARED_FOR_S = 60

_Refusals = Counter[tuple[UsageKey, int]]


class Journal:
    def __init__(self) -> None:
        self._records: list[Record] = []
        self.retain_s: float = 30 * 86_400
        self._alone: Counter[tuple[str, str]] = Counter()
        self._isolations: dict[str, str] = {}  # by digest, and empty once it is stored
        self._shared: dict[tuple[object, ...], Record] = {}
        self._refusals: _Refusals = Counter()
        self._batch: tuple[str, list[Record], _Refusals] | None = (
            None  # sent, and not yet confirmed
        )
        self._window_s = self._shared_since_s = -math.inf

    def add(self, record: Record, is_sign_up: bool = False) -> None:
        if (key := record.get("key_id")) is None:
            self._records.append(record)
            return
        whose = ("tenant", record["tenant"]) if record.get("tenant") else ("key", key)
        self._alone[whose] += 1
        if self._alone[whose] <= (_ALONE_FOR_A_SIGN_UP if is_sign_up else _ALONE):
            self._records.append(record)
        else:
            kind = {name: record.get(name) for name in ("event", "reason", "tenant", "key_id")}
            self._shared.setdefault(tuple(kind.values()), kind | {"count": 0})["count"] += 1

    def count_refusal(self, key: UsageKey, ledger_time_s: float) -> None:
        self._refusals[key, int(ledger_time_s // REFUSAL_SLOT_S)] += 1

    def keep_isolation(self, digest: str, text: str) -> None:
        self._isolations.setdefault(digest, text)

    async def flush(self, log: Log, flags: Board, is_last: bool = False) -> None:
        """If it raises, the next call sends the same batch again."""
        for digest, text in list(self._isolations.items()):
            if text:
                await log.keep_isolation(digest, text, self.retain_s + 86_400)
                self._isolations[digest] = ""
        if self._batch is None:
            self._batch = secrets.token_hex(16), self._take(is_last), self._refusals
            self._refusals = Counter()
        batch_id, records, refusals = self._batch
        if records or refusals:
            await log.note(records, batch_id, refusals)
        for record in records:
            if record["event"] == "flagged":
                await flags.post(f"{record['flag']}:{record['tenant']}", record)
        self._batch = None

    def _take(self, is_last: bool) -> list[Record]:
        records, self._records, now_s = self._records, [], asyncio.get_running_loop().time()
        if now_s - self._window_s >= _WINDOW_S:
            self._alone, self._window_s = Counter(), now_s
            # Forgotten, so that those still in use are stored anew and outlive their records.
            self._isolations = {digest: text for digest, text in self._isolations.items() if text}
        if is_last or now_s - self._shared_since_s >= _SHARED_FOR_S:
            records += self._shared.values()
            self._shared, self._shared_since_s = {}, now_s
        return records
