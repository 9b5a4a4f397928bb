"""Tells apart the tenants who have one name, at the same time or one after another.

A service key's tenant is stored under an alias when somebody else has its name. A name's holders
are numbered from 0, and each holder's generation starts with its number.
"""

import hashlib
import re
import secrets

_TAG_DIGITS, _CHECK_DIGITS = 6, 10
_SUFFIX = 1 + _TAG_DIGITS + _CHECK_DIGITS
_FORMER = re.compile(r"(.+)~former-(\d{1,9})", re.ASCII)

EARLIER_HOLDERS = -1  # all who had a name before its holder 0, under a release that numbered none


def alias(name: str, template: str) -> str:
    tagged = f"{name}~{_digits(template, _TAG_DIGITS)}"
    return tagged + _digits(tagged, _CHECK_DIGITS)


def public_name(stored: str) -> str:
    """Return a name as its tenant knows it. An alias would tell that another has it too."""
    tagged, check = stored[:-_CHECK_DIGITS], stored[-_CHECK_DIGITS:]
    return stored[:-_SUFFIX] if check == _digits(tagged, _CHECK_DIGITS) else stored


def new_generation(holder: int) -> str:
    """Make a generation for the name's holder with that number."""
    return f"{holder}.{secrets.token_hex(8)}" if holder else secrets.token_hex(8)


def holder_of(generation: str) -> int:
    """Return the holder's number. lua/common.lua reads it too."""
    number, dot, _ = generation.partition(".")
    return int(number) if dot else 0


def former_name(name: str, holder: int) -> str:
    """Return what the operator calls a holder once the name has passed to another."""
    return f"{name}~former-{holder + 1}"


def split_former(name: str) -> tuple[str, int | None]:
    """Undo `former_name`. The holder is None for any other name."""
    match = _FORMER.fullmatch(name)
    return (match[1], int(match[2]) - 1) if match else (name, None)


def _digits(text: str, count: int) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:count]
