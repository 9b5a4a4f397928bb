"""Makes the signed log's lines. `sordino.evidence` checks them."""

from collections.abc import Mapping
from typing import Any

from sordino.evidence.records import FORMAT, TENANT_CHAIN, Record, canonical
from sordino.metering.log.keyring import LogKey
from sordino.metering.names import public_name

# What a tenant may see of its record. A field that is not listed stays the operator's.
_TENANTS_FIELDS = {
    *("event", "reason", "count", "action", "request_id", "choice_of", "key_id", "service"),
    *("arrived", "policy", "isolation", "prompt_tokens", "max_tokens", "completion_tokens"),
    *("slips", "charged", "group_bits", "prompt_digest", "output_digest", "tenant_seq"),
    *("tier", "waited_ms", "adapter"),
}
_TO_THE_MINUTE, _TO_THE_SECOND = len("2026-01-31T09:00"), len("2026-01-31T09:00:00")


def signed_line(record: Mapping[str, Any], key: LogKey) -> str:
    unsigned = {**record, "format": FORMAT, "signer": key.id}
    signature = key.private_key.sign(canonical(unsigned).encode())
    return canonical(unsigned | {"signature": signature.hex()})


def tenants_line(record: Record, previous: str, key: LogKey) -> str:
    return signed_line(tenants_record(record) | {"previous": previous}, key)


def tenants_record(record: Record) -> Record:
    """Return a record as it stands in its tenant's own chain, which counts nobody else's.

    It has no exact time, which would show the front's lag or Redis's.
    """
    own = {name: value for name, value in record.items() if name in _TENANTS_FIELDS}
    if arrived := record.get("arrived"):
        own["arrived"] = _whole_second(arrived)
    if details := record.get("details"):  # a grant's reason may name the neighbour who caused it
        own["details"] = {name: value for name, value in details.items() if name != "reason"}
    if record["event"] == "flagged":  # version 0.1 counted these among a tenant's
        own["event"] = "withheld"
    return own | {
        "chain": TENANT_CHAIN,
        "tenant": public_name(record["tenant"]),
        "seq": record["tenant_seq"],
        "at": own.get("arrived") or f"{record['at'][:_TO_THE_MINUTE]}:00.000+00:00",
    }


def is_copy_of(own: Record, record: Record) -> bool:
    """Say whether a tenant's line was made from this record, by any release."""
    own = own | {name: _whole_second(own[name]) for name in ("at", "arrived") if name in own}
    return all(own.get(name, value) == value for name, value in tenants_record(record).items())


def _whole_second(time: str) -> str:
    return f"{time[:_TO_THE_SECOND]}.000+00:00"
