"""The signed log's lines, and checking an export. docs/log.md has the format."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

FORMAT = 1
END_OF_EXPORT = "end_of_export"
GAP = "removed"  # stands for the records from `seq` to `last_seq`, which retention has taken
TENANT_CHAIN = "tenant"

Record = dict[str, Any]


class BrokenLogError(Exception):
    pass


def signer_id(public_key: Ed25519PublicKey) -> str:
    return hashlib.sha256(public_key.public_bytes_raw()).hexdigest()[:16]


def line_hash(line: str) -> str:
    return hashlib.sha256(line.encode()).hexdigest()


class Export:
    """Sums up the lines of an export, so that its last line can vouch for all of them."""

    def __init__(self) -> None:
        self._sha256 = hashlib.sha256()
        self._records = 0
        self._first_seq: int | None = None

    def add(self, line: str, record: Record) -> None:
        self._sha256.update(f"{line}\n".encode())
        if record["event"] != GAP:
            self._records += 1
        self._first_seq = self._first_seq or record["seq"]

    @property
    def summary(self) -> Record:
        return {
            "event": END_OF_EXPORT,
            "records": self._records,
            "first_seq": self._first_seq,
            "sha256": self._sha256.hexdigest(),
        }


@dataclass(frozen=True)
class Link:
    """The last line of a chain so far, which may be a gap."""

    line: str
    record: Record
    seq: int
    sha256: str

    @classmethod
    def of(cls, line: str, record: Record) -> Self:
        if record.get("event") == GAP:
            return cls(line, record, record["last_seq"], record["last_sha256"])
        return cls(line, record, record["seq"], line_hash(line))

    def leads_to(self, record: Record) -> bool:
        """Say whether `record` is the next one in this chain."""
        if record.get("event") == GAP and record["seq"] <= self.seq < record["last_seq"]:
            return True  # this line was removed too, after the export had read it
        return bool(record["seq"] == self.seq + 1 and record["previous"] == self.sha256)


def verify(lines: Iterable[str], public_keys: Iterable[Ed25519PublicKey]) -> Record:
    """Check an export's signatures, order and completeness, and return its last record.

    It holds two lines in memory, however many there are.
    """
    keys = {signer_id(key): key for key in public_keys}
    export, number = Export(), 0
    previous: Link | None = None
    end: Record | None = None
    first_gap: int | None = None
    for number, text in enumerate(lines, 1):
        if not (line := text.rstrip("\r\n")):
            continue
        try:
            if end:
                raise BrokenLogError("follows the end of the export")
            record = authentic(line, keys)
            if "seq" not in record and record["event"] != END_OF_EXPORT:
                raise BrokenLogError("is no record of the log")
            if record["event"] == END_OF_EXPORT:
                end = record
                continue
            if previous and _leaves_a_gap(previous, record):
                first_gap = first_gap or number
        except BrokenLogError as error:
            raise BrokenLogError(f"line {number}: {error}") from None
        export.add(line, record)
        previous = Link.of(line, record)
    if end is None:
        if previous is None:
            raise BrokenLogError("line 1: the file is empty")
        raise BrokenLogError(f"line {number + 1}: the file is cut off before the end of the export")
    if first_gap and end["tenant"] is None:
        raise BrokenLogError(f"line {first_gap}: records are missing before it")
    if export.summary["first_seq"] != end["first_seq"]:
        raise BrokenLogError(f"line 1: the export began with record {end['first_seq']}")
    if not export.summary.items() <= end.items():
        raise BrokenLogError(f"line {number}: records are missing before it, or were replaced")
    return end


def authentic(line: str, keys: Mapping[str, Ed25519PublicKey]) -> Record:
    """Parse one line, and return its record if one of `keys` signed exactly this text."""
    try:
        record: Record = json.loads(line)
        if record["format"] != FORMAT:
            raise BrokenLogError(f"is in format {record['format']!r:.20}, not {FORMAT}")
        # Only one spelling is accepted, so that no reader can find other fields in the line.
        if canonical(record) != line:
            raise BrokenLogError("was edited or reformatted")
        if (key := keys.get(record["signer"])) is None:
            raise BrokenLogError("was signed by none of these public keys")
        unsigned = {name: value for name, value in record.items() if name != "signature"}
        key.verify(bytes.fromhex(record["signature"]), canonical(unsigned).encode())
    except InvalidSignature:
        raise BrokenLogError("does not match its signature: it was edited or forged") from None
    except (ValueError, LookupError, TypeError, RecursionError):
        raise BrokenLogError("is not a whole record") from None
    return record


def _leaves_a_gap(previous: Link, record: Record) -> bool:
    """Say whether records are left out before `record`, and raise if that is not allowed.

    Only an export of one tenant that version 0.1 made has gaps. In it, that tenant's own count of
    records must go on without a break.
    """
    before = previous.record
    if previous.leads_to(record):
        return False
    if record["seq"] == previous.seq + 1:
        # A tenant's own chain has no link where a release that kept none wrote the line before.
        if record.get("chain") == TENANT_CHAIN and record["previous"] == "":
            return False
        raise BrokenLogError("belongs to another chain than the line before it")
    is_own = record["tenant"] is not None and record["tenant"] == before["tenant"]
    if is_own and record["tenant_seq"] == before["tenant_seq"] + 1:
        return True
    raise BrokenLogError(
        f"record {record['seq']} follows {previous.seq}: one is missing or out of order"
    )


def canonical(record: Mapping[str, Any]) -> str:
    """Write a record in the one spelling that is signed and hashed."""
    return json.dumps(record, sort_keys=True, separators=(",", ":"))


def describe_export(end: Record) -> str:
    whose = "" if end["tenant"] is None else f" of tenant {end['tenant']!r}"
    span = "".join(f" {word} {end[word]}" for word in ("since", "until") if end.get(word))
    cut = ""
    if end.get("trimmed"):
        cut = " Retention had already removed records, which may be of that time."
    return f"{end['records']} records{whose}{span}, as exported at {end['at']}.{cut}"
