"""Exports of the signed log: all of it for the operator, or one tenant's own chain."""

import json
import math
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import pairwise
from typing import NamedTuple

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from sordino.evidence.records import GAP, BrokenLogError, Export, Link, Record, authentic, line_hash
from sordino.metering.log.keyring import Keyring
from sordino.metering.log.records import is_copy_of, signed_line, tenants_line
from sordino.metering.log.signed_log import Entry, Head, Log, iso_time
from sordino.metering.names import EARLIER_HOLDERS, holder_of, public_name, split_former

_Keys = Mapping[str, Ed25519PublicKey]


@dataclass(frozen=True)
class _Span:
    since_ms: int
    until_ms: float
    at_ms: float  # later records are left out, as if they had not been made yet

    def __contains__(self, ms: int) -> bool:
        return self.since_ms <= ms < min(self.until_ms, self.at_ms)


class _Own(NamedTuple):
    """One of a tenant's records."""

    entry: Entry
    seq: int
    is_sign_up: bool


async def export(
    log: Log,
    keyring: Keyring,
    tenant: str | None = None,
    since: datetime | None = None,
    until: datetime | None = None,
    at: datetime | None = None,
    beyond_share: bool = False,
) -> AsyncIterator[str]:
    """Yield the lines from `since` to before `until`, and a signed line that vouches for them.

    With `at`, the log is given as it stood then. A tenant's export has only what its share of the
    log is sure to keep, since whether more is left follows the others' traffic.
    """
    made = at or datetime.now(UTC)  # first, since the time that reading takes follows all traffic
    span = _Span(
        since_ms=max(0, _ms(since)) if since else 0,
        until_ms=_ms(until) if until else math.inf,
        at_ms=_ms(at) if at else math.inf,
    )
    summary = Export()
    end: Record = {}
    if tenant is None:
        lines = _operators_lines(log, keyring, span, end)
    else:
        lines = _tenants_lines(log, keyring, span, end, tenant, beyond_share)
    async for line, record in lines:
        summary.add(line, record)
        yield line
    times = {"since": since, "until": until and min(until, made), "at": made}
    end |= {name: moment and iso_time(moment) for name, moment in times.items()}
    yield signed_line(summary.summary | end, keyring.current)


async def _operators_lines(
    log: Log, keyring: Keyring, span: _Span, end: Record
) -> AsyncIterator[tuple[str, Record]]:
    """Yield everyone's records and the gaps between them, and then fill in `end`."""
    head, has_begun, is_trimmed = await log.head(), False, False
    last_ms: int | None = None
    async for entry, record, gaps in _chain(log, _keys(keyring), head, span.since_ms, False):
        follows_a_loss = record["seq"] > 1 if last_ms is None else bool(gaps)
        if follows_a_loss and entry.ms >= span.since_ms and (last_ms or 0) < span.until_ms:
            is_trimmed = True
        if entry.ms in span:
            for gap in gaps if has_begun else ():
                yield gap
            yield entry.line, record
            has_begun = True
        last_ms = entry.ms
    end |= {"tenant": None, "head_seq": head.seq, "trimmed": is_trimmed}


async def _tenants_lines(
    log: Log, keyring: Keyring, span: _Span, end: Record, tenant: str, beyond_share: bool
) -> AsyncIterator[tuple[str, Record]]:
    """Yield one holder's own chain, and then fill in `end` from that chain alone."""
    name, keys, share = split_former(tenant)[0], _keys(keyring), await log.share(tenant)
    chain = name, max(0, share.holder)
    own_head, found = (await log.tenant_heads([chain]))[chain], list[_Own]()
    starts_inside = None  # the oldest record of all lies inside the span
    async for entry, record, _ in _chain(log, keys, await log.head(), span.since_ms, True):
        if starts_inside is None:
            starts_inside = entry.ms >= span.since_ms
        holder = holder_of(record.get("generation", ""))
        if (record["tenant"], holder) == chain and record["tenant_seq"]:
            found.append(_Own(entry, record["tenant_seq"], record.get("action") == "tenant_add"))
    kept = [
        each
        for each in found
        if beyond_share or (each.seq > share.beyond_seq and each.entry.ms >= share.oldest_ms)
    ]
    _check_whole(kept, own_head.seq)
    if kept:
        first_seq, previous_ms = kept[0].seq, kept[0].entry.previous_ms
    else:
        first_seq = share.total + 1
        previous_ms = own_head.ms if own_head.seq == share.total else None
    # Version 0.1 stored no `previous_ms`.
    is_lost_inside = bool(starts_inside) if previous_ms is None else previous_ms >= span.since_ms
    is_trimmed = first_seq > 1 and is_lost_inside
    # Earlier releases kept one chain for all of a name's holders.
    sign_ups = [n for n, each in enumerate(kept) if each.is_sign_up and each.seq > 1]
    if share.holder == EARLIER_HOLDERS:
        kept = kept[: max(sign_ups, default=0)]
    elif sign_ups:
        kept, is_trimmed = kept[sign_ups[-1] :], False
    for each in kept:
        if each.entry.ms in span:
            yield _own_line(each.entry, keys, keyring)
    head_seq = max((each.seq for each in kept if each.entry.ms < span.at_ms), default=first_seq - 1)
    end |= {"tenant": public_name(name), "head_seq": head_seq, "trimmed": is_trimmed}


def _check_whole(records: list[_Own], head_seq: int) -> None:
    """Raise if a record is missing. Retention takes only the oldest, so that is tampering."""
    for earlier, later in pairwise(each.seq for each in records):
        if later != earlier + 1:
            raise BrokenLogError(f"the tenant's record {earlier + 1} is missing")
    if records and records[-1].seq < head_seq:
        raise BrokenLogError(f"the tenant's chain does not reach its record {head_seq}")


def _own_line(entry: Entry, keys: _Keys, keyring: Keyring) -> tuple[str, Record]:
    if entry.tenants_line is None:  # only what was signed already is signed anew
        line = tenants_line(authentic(entry.line, keys), "", keyring.current)
        return line, json.loads(line)
    own, record = authentic(entry.tenants_line, keys), json.loads(entry.line)
    if not is_copy_of(own, record):
        raise BrokenLogError(f"record {record['seq']} is stored with another's copy")
    return entry.tenants_line, own


async def _chain(
    log: Log, keys: _Keys, head: Head, since_ms: int, needs_every_key: bool
) -> AsyncIterator[tuple[Entry, Record, list[tuple[str, Record]]]]:
    """Yield each entry with its record and the gaps before it, which are checked to be one chain.

    It goes through everyone's lines, so that none of a tenant's is hidden among them.
    """
    if not head.seq:
        return
    last: Link | None = None
    async for entry in log.entries(since_ms):
        record, gaps = _parsed(entry.line, "seq", "previous", "tenant", "tenant_seq"), []
        for line in entry.gaps if last else ():
            gap = _parsed(line, "seq", "previous", "last_seq", "last_sha256", "event", "signer")
            # `verify` checks the gaps of a lost key, with a copy that the operator saved.
            if needs_every_key or gap["signer"] in keys:
                authentic(line, keys)
            if last and gap["event"] == GAP and gap["last_seq"] > last.seq:
                if gap["seq"] <= last.seq:  # no hash leads to a record that went while this read
                    authentic(last.line, keys)
                last = _linked(last, line, gap)
                gaps.append((line, gap))
        last = _linked(last, entry.line, record)
        if record["seq"] <= head.seq:
            yield entry, record, gaps
        if record["seq"] >= head.seq:  # it is past the head only if that went while this read
            if record["seq"] == head.seq and line_hash(entry.line) != head.sha256:
                break
            authentic(entry.line, keys)
            return
    raise BrokenLogError(f"the chain does not reach record {head.seq}")


def _linked(last: Link | None, line: str, record: Record) -> Link:
    if last and not last.leads_to(record):
        raise BrokenLogError(f"the chain breaks before record {record['seq']}")
    return Link.of(line, record)


def _parsed(line: str, *fields: str) -> Record:
    try:
        record: Record = json.loads(line)
        numbers = [record[name] for name in fields if name.endswith("seq")]
        if record.keys() >= {*fields} and all(isinstance(each, int) for each in numbers):
            return record
    except (ValueError, LookupError, TypeError):
        pass
    raise BrokenLogError("the ledger holds a damaged record")


def _keys(keyring: Keyring) -> _Keys:
    return {each.id: each.public_key for each in keyring.log_keys}


def _ms(moment: datetime) -> int:
    return round(moment.timestamp() * 1000)
