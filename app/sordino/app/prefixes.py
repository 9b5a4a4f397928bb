"""Cache scopes, and the digests under which the ledger remembers a tenant's prefixes."""

import hashlib
import hmac
import json
from array import array
from collections.abc import Sequence

from sordino.replicas.job import BLOCK_TOKENS


def cache_scope(secret: bytes, tenant: str, cache_salt: str) -> bytes:
    """The authenticated tenant is always part of it, so a salt can only narrow it."""
    return hmac.digest(secret, json.dumps([tenant, cache_salt]).encode(), "sha256")


def block_digests(scope: bytes, tokens: Sequence[int], max_blocks: int) -> tuple[str, ...]:
    """One keyed digest for each whole block, covering all the tokens up to its end.

    The last token is left out: a prompt's is always computed afresh, and an answer's never is.
    """
    running = hashlib.blake2b(key=scope, digest_size=16)
    digests = []
    for block in range(min((len(tokens) - 1) // BLOCK_TOKENS, max_blocks)):
        running.update(array("I", tokens[block * BLOCK_TOKENS : (block + 1) * BLOCK_TOKENS]))
        digests.append(running.hexdigest())
    return tuple(digests)
