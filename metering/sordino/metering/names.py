"""Tells apart the tenants who have one name, at the same time or one after another.

A service key's tenant is stored under an alias when somebody else has its name. A name's holders
are numbered from 0, and each holder's generation starts with its number.
"""

import hashlib
import secrets

_TAG_DIGITS, _CHECK_DIGITS = 6, 10
_SUFFIX = 1 + _TAG_DIGITS + _CHECK_DIGITS


def alias(name: str, template: str) -> str:
    tagged = f"{name}~{_digits(template, _TAG_DIGITS)}"
    return tagged + _digits(tagged, _CHECK_DIGITS)


def public_name(stored: str) -> str:
    """As the tenant knows it. An alias would tell that the name is somebody else's too."""
    tagged, check = stored[:-_CHECK_DIGITS], stored[-_CHECK_DIGITS:]
    return stored[:-_SUFFIX] if check == _digits(tagged, _CHECK_DIGITS) else stored


def new_generation(holder: int) -> str:
    """Makes a generation for the name's holder with that number."""
    return f"{holder}.{secrets.token_hex(8)}" if holder else secrets.token_hex(8)


def holder_of(generation: str) -> int:
    """The holder's number. lua/common.lua reads it too."""
    number, dot, _ = generation.partition(".")
    return int(number) if dot else 0


def former_name(name: str, holder: int) -> str:
    """What the operator calls a holder once the name has passed to another."""
    return alias(name, f"\0holder {holder}")


def _digits(text: str, count: int) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:count]
