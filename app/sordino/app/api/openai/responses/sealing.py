"""Encrypts text that a client is to send back, so that the server need store none."""

import base64
import hmac
import json
from typing import Any, Literal

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

Purpose = Literal["reasoning", "items"]

# Begins the id of an item that is there only to carry other items' text, sealed, in that id.
CARRIER_PREFIX = "rs_sealed_"


class Seal:
    """One tenant's key. Every ingress derives the same, and no other tenant's opens its text.

    Equal values are sealed alike, so that a reply is still a function of its request. Nothing is
    compressed, so a size shows the value's length and no more.
    """

    def __init__(self, secret: bytes, tenant: str, generation: str) -> None:
        holder = json.dumps([tenant, generation]).encode()
        self._cipher = AESSIV(hmac.digest(secret, holder, "sha512"))

    def close(self, value: object, purpose: Purpose) -> str:
        """Return a JSON value as opaque text, which is a third longer."""
        plain = json.dumps(value, ensure_ascii=False).encode(errors="surrogatepass")
        return base64.urlsafe_b64encode(self._cipher.encrypt(plain, [purpose.encode()])).decode()

    def open(self, sealed: str, purpose: Purpose) -> Any:
        """Return the value that this tenant was given for that purpose, or else None."""
        try:
            plain = self._cipher.decrypt(base64.urlsafe_b64decode(sealed), [purpose.encode()])
        except (InvalidTag, ValueError):
            return None
        return json.loads(plain.decode(errors="surrogatepass"))
