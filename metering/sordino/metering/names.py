"""The name under which a service key's tenant is stored, when somebody else has its own."""

import hashlib

_TAG_DIGITS, _CHECK_DIGITS = 6, 10
_SUFFIX = 1 + _TAG_DIGITS + _CHECK_DIGITS


def alias(name: str, template: str) -> str:
    tagged = f"{name}~{_digits(template, _TAG_DIGITS)}"
    return tagged + _digits(tagged, _CHECK_DIGITS)


def public_name(stored: str) -> str:
    """As the tenant knows it. An alias would tell that the name is somebody else's too."""
    tagged, check = stored[:-_CHECK_DIGITS], stored[-_CHECK_DIGITS:]
    return stored[:-_SUFFIX] if check == _digits(tagged, _CHECK_DIGITS) else stored


def _digits(text: str, count: int) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:count]
