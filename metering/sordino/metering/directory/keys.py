"""API keys, which the server knows by their hashes alone."""

import hashlib
import secrets

ISSUED_PREFIX = "sk-sordino-"


def new_key() -> str:
    return ISSUED_PREFIX + secrets.token_hex(32)


def hash_key(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def key_id(key_sha256: str) -> str:
    """Return what names a key in commands and in the log."""
    return key_sha256[:16]
