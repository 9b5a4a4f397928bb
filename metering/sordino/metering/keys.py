"""API keys, which the server knows by their hashes alone."""

import hashlib
from collections.abc import Mapping


def hash_key(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


class KeyRing:
    def __init__(self, tenant_by_hash: Mapping[str, str]) -> None:
        self._tenant_by_hash = dict(tenant_by_hash)

    def tenant_of(self, key: str) -> str | None:
        # The look-up's timing can tell of a hash at most, which does not help to find a key.
        return self._tenant_by_hash.get(hash_key(key))
