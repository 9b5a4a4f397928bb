"""Cache scopes, public prefixes, and the digests by which the ledger knows a tenant's own."""

import hashlib
import hmac
import json
from array import array
from collections.abc import Iterable, Sequence

from sordino.app.protocol.request import Request
from sordino.app.tenancy.policy import TenantPolicy
from sordino.replicas.protocol.request import BLOCK_TOKENS

_OPENING_TOKENS = 2 * BLOCK_TOKENS
_END_CHARACTERS = 2048


def cache_scope(secret: bytes, tenant: TenantPolicy, cache_salt: str) -> bytes:
    """Derive the secret that says whose cached prefixes a request may reuse.

    The authenticated tenant, or its group, is always part of it, so a salt can only narrow it.
    """
    own = ["tenant", tenant.name, tenant.generation]
    owner = ["group", tenant.cache_group] if tenant.cache_group else own
    adapter = [adapter_id(tenant)] if tenant.adapter else []
    return hmac.digest(secret, json.dumps([*owner, cache_salt, *adapter]).encode(), "sha256")


def adapter_id(tenant: TenantPolicy) -> str:
    """Derive the id by which replicas know this tenant's adapter.

    Two tenants with the same file share nothing, not even in a cache group.
    """
    own = tenant.name, tenant.generation, tenant.adapter and tenant.adapter.digest
    return hashlib.sha256(json.dumps(own).encode()).hexdigest()[:32]


def conversation(scope: bytes, request: Request, own_tokens: Sequence[int]) -> str:
    """Derive a conversation's id from its opening, which its later requests repeat."""
    opening: object = own_tokens[:_OPENING_TOKENS]
    if request.messages:
        roles = [message.role for message in request.messages]
        opening_messages = roles.index("user") + 1 if "user" in roles else 1
        opening = [_ends(message.content) for message in request.messages[:opening_messages]]
    return hmac.digest(scope, json.dumps(opening).encode(), "sha256").hex()


def _ends(text: str) -> str:
    """Keep only the two ends of a long text, since hashing it all would hold up the loop."""
    return (
        text
        if len(text) <= 2 * _END_CHARACTERS
        else text[:_END_CHARACTERS] + text[-_END_CHARACTERS:]
    )


def public_blocks(prefixes: Iterable[Sequence[int]], prompt: Sequence[int]) -> int:
    """Count the whole blocks at the prompt's start that every replica has pinned."""
    longest = max((common_length(prefix, prompt) for prefix in prefixes), default=0)
    return min(longest, len(prompt) - 1) // BLOCK_TOKENS


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    """Count the tokens with which both sequences begin."""
    differences = (n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differences, min(len(a), len(b)))


def block_digests(
    scope: bytes, tokens: Sequence[int], max_blocks: int, skipped_blocks: int = 0
) -> tuple[str, ...]:
    """Compute one keyed digest for each whole block, of all the tokens up to its end.

    The last token is left out: a prompt's is always computed afresh, and an answer's never is.
    """
    running = hashlib.blake2b(key=scope, digest_size=16)
    digests = []
    for block in range(min((len(tokens) - 1) // BLOCK_TOKENS, skipped_blocks + max_blocks)):
        running.update(array("I", tokens[block * BLOCK_TOKENS : (block + 1) * BLOCK_TOKENS]))
        digests.append(running.hexdigest())
    return tuple(digests[skipped_blocks:])
