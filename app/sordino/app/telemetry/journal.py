"""Records that come with no charge, on their way to the signed log."""

import asyncio
import math
import secrets
import time
from collections import Counter, defaultdict

from sordino.evidence.records import Record
from sordino.metering.log.signed_log import Log
from sordino.metering.presence import Board
from sordino.metering.usage import REFUSAL_SLOT_S, UsageKey

# Past these in one window, like refusals share a record. Otherwise a flood of free calls would keep
# the Meters signing, and push the caller's charges out of its share of the log. A tenant reads its
# records, so only its own are counted, and windows follow the ledger's clock and not the flushes.
_ALONE, _WINDOW_S = 200, 600
_ALONE_FOR_A_SIGN_UP = 10  # since there may be any number of those
_SHARED_FOR_S = 60
_STRAGGLERS_S = 0.5  # the wait for a minute's last refusals
_SHARED_FIELDS = ("event", "reason", "tenant", "generation", "key_id")

_Refusals = Counter[tuple[UsageKey, int]]


class Journal:
    def __init__(self) -> None:
        self._records: list[Record] = []
        self.retain_s: float = 30 * 86_400
        self._alone: defaultdict[int, Counter[object]] = defaultdict(Counter)  # by window
        self._isolations: dict[str, str] = {}  # by digest, and empty once it is stored
        self._shared: dict[tuple[object, ...], tuple[Record, float]] = {}  # and when it is due
        self._refusals: _Refusals = Counter()
        self._batch: tuple[str, list[Record], _Refusals] | None = None  # sent, and unconfirmed
        self._isolations_since_s = -math.inf

    def add(self, record: Record, is_sign_up: bool = False) -> None:
        """Queue a record. A call's has its public end as `ended_s`, on the ledger's clock."""
        if (key := record.get("key_id")) is None:
            self._records.append(record)
            return
        ended_s = record.get("ended_s", time.time())
        whose = (record["tenant"], record.get("generation")) if record.get("tenant") else key
        counts = self._alone[int(ended_s // _WINDOW_S)]
        counts[whose] += 1
        if counts[whose] <= (_ALONE_FOR_A_SIGN_UP if is_sign_up else _ALONE):
            self._records.append(record)
        else:
            self._count_in_shared(record, ended_s)

    def _count_in_shared(self, record: Record, ended_s: float) -> None:
        """Count a refusal in the one record that its kind gets at the end of the minute."""
        until_s = (ended_s // _SHARED_FOR_S + 1) * _SHARED_FOR_S
        kind = {name: record[name] for name in _SHARED_FIELDS if name in record}
        due_s = asyncio.get_running_loop().time() + until_s - ended_s + _STRAGGLERS_S
        first = kind | {"count": 0, "ended_s": until_s - 0.001}, due_s
        shared, _ = self._shared.setdefault((until_s, *kind.items()), first)
        shared["count"] += 1

    def count_refusal(self, key: UsageKey, ledger_time_s: float) -> None:
        self._refusals[key, int(ledger_time_s // REFUSAL_SLOT_S)] += 1

    def keep_isolation(self, digest: str, text: str) -> None:
        self._isolations.setdefault(digest, text)

    async def flush(self, log: Log, flags: Board, is_last: bool = False) -> None:
        """Send what is queued to the log. If this raises, the next call sends the same batch."""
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
        for window in sorted(self._alone)[:-2]:
            del self._alone[window]
        if now_s - self._isolations_since_s >= _WINDOW_S:
            # Forgotten, so that those still in use are stored anew and outlive their records.
            self._isolations = {digest: text for digest, text in self._isolations.items() if text}
            self._isolations_since_s = now_s
        due = [kind for kind, (_, due_s) in self._shared.items() if is_last or due_s <= now_s]
        return records + [self._shared.pop(kind)[0] for kind in due]
