"""Exports of the signed log: all of it for the operator, or one tenant's own chain."""

import json
import math
from collections.abc import AsyncIterator, Mapping
from datetime import UTC, datetime

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from sordino.evidence.records import BrokenLogError, Export, Record, authentic, line_hash
from sordino.metering.keyring import Keyring, LogKey
from sordino.metering.log import Entry, Head, Log, iso_time
from sordino.metering.names import public_name
from sordino.metering.records import signed_line, tenants_line, tenants_record


async def export(
    log: Log,
    keyring: Keyring,
    tenant: str | None = None,
    since: datetime | None = None,
    until: datetime | None = None,
) -> AsyncIterator[str]:
    """The lines from `since` to before `until`, and a signed last line that vouches for them."""
    keys = {each.id: each.public_key for each in keyring.log_keys}
    since_ms = max(0, round(since.timestamp() * 1000)) if since else 0
    until_ms = until.timestamp() * 1000 if until else math.inf
    head, summary = await log.head(), Export()
    is_cut: bool | None = None  # the oldest record that is kept lies inside the span
    first: tuple[int, int | None] | None = None  # of the tenant's: its count, and its previous_ms
    last_seq = 0
    async for entry, record in _chain(log, keyring, head, since_ms):
        if is_cut is None:
            is_cut = record["seq"] > 1 and entry.ms >= since_ms
        is_own = tenant is not None and record["tenant"] == tenant and record["tenant_seq"]
        if is_own:
            first, last_seq = (
                first or (record["tenant_seq"], entry.previous_ms),
                record["tenant_seq"],
            )
        if (is_own or tenant is None) and since_ms <= entry.ms < until_ms:
            line = entry.line
            if is_own:
                line, record = _own_line(entry, keys, keyring.current)
            summary.add(line, record)
            yield line
    end: Record = {"tenant": None, "head_seq": head.seq, "trimmed": bool(is_cut)}
    if tenant is not None:
        count, own_head = await log.count(tenant), (await log.tenant_heads([tenant]))[tenant]
        seq, previous_ms = first or (count + 1, own_head.ms if own_head.seq == count else None)
        # From its own records alone, where they say: the oldest of all is a fact about others.
        lost = bool(is_cut) and (previous_ms is None or previous_ms >= since_ms)
        end = {"tenant": public_name(tenant), "head_seq": last_seq or count}
        end["trimmed"] = seq > 1 and lost
    now = datetime.now(UTC)
    times = {"since": since, "until": until and min(until, now), "at": now}
    end |= {name: moment and iso_time(moment) for name, moment in times.items()}
    yield signed_line(summary.summary | end, keyring.current)


def _own_line(
    entry: Entry, keys: Mapping[str, Ed25519PublicKey], key: LogKey
) -> tuple[str, Record]:
    if entry.tenants_line is None:  # only what was signed already is signed anew
        line = tenants_line(authentic(entry.line, keys), "", key)
        return line, json.loads(line)
    own, record = authentic(entry.tenants_line, keys), json.loads(entry.line)
    if any(own.get(name, value) != value for name, value in tenants_record(record).items()):
        raise BrokenLogError(f"record {record['seq']} is stored with another's copy")
    return entry.tenants_line, own


async def _chain(
    log: Log, keyring: Keyring, head: Head, since_ms: int
) -> AsyncIterator[tuple[Entry, Record]]:
    """Checked through everyone's lines, so that none of a tenant's is hidden among them."""
    last = ""
    async for entry in log.entries(since_ms, head):
        try:
            record = json.loads(entry.line)
            if last and record["previous"] != line_hash(last):
                raise BrokenLogError(f"the chain breaks before record {record['seq']}")
            if not record.keys() >= {"seq", "tenant", "tenant_seq"}:
                raise LookupError
        except (ValueError, LookupError, TypeError, AttributeError):
            raise BrokenLogError("the ledger holds a damaged record") from None
        last = entry.line
        yield entry, record
    if head.seq:
        if line_hash(last) != head.sha256:
            raise BrokenLogError(f"the chain does not reach record {head.seq}")
        authentic(last, {each.id: each.public_key for each in keyring.log_keys})
