"""The key and certificate with which a process proves itself on its links.

Each process makes its own when it starts. The key never leaves it, so only certificates, which are
public, cross the network. There is no authority: each side trusts the very certificates that Ray
lists for the other.
"""

import secrets
import ssl
import tempfile
from datetime import UTC, datetime
from functools import cache

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import (
    BestAvailableEncryption,
    Encoding,
    PrivateFormat,
)

# A key ends with its process. These dates keep a node's wrong clock from breaking its links.
_VALID_FROM, _VALID_UNTIL = datetime(1970, 1, 1, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)


class Identity:
    certificate: str  # in PEM

    def __init__(self) -> None:
        key = Ed25519PrivateKey.generate()
        # OpenSSL looks a trusted certificate up by its name, so no two may share one.
        name = x509.Name.from_rfc4514_string(f"CN=sordino-{secrets.token_hex(16)}")
        certificate = (
            x509.CertificateBuilder()
            .subject_name(name)
            .issuer_name(name)
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(_VALID_FROM)
            .not_valid_after(_VALID_UNTIL)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .sign(key, None)
        )
        self.certificate = certificate.public_bytes(Encoding.PEM).decode()
        self._password = secrets.token_hex(32).encode()
        self._encrypted_key = key.private_bytes(
            Encoding.PEM, PrivateFormat.PKCS8, BestAvailableEncryption(self._password)
        )

    def server_context(self) -> ssl.SSLContext:
        """Make a context that admits nobody until callers' certificates are loaded into it."""
        context = self._context(ssl.PROTOCOL_TLS_SERVER)
        context.num_tickets = 0  # no session is ever resumed
        return context

    def caller_context(self, server_certificate: str) -> ssl.SSLContext:
        """Make a context that accepts only the holder of this certificate's key."""
        context = self._context(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.load_verify_locations(cadata=server_certificate)
        return context

    def _context(self, protocol: ssl._SSLMethod) -> ssl.SSLContext:
        context = ssl.SSLContext(protocol)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.verify_mode = ssl.CERT_REQUIRED
        # Python reads a key only from a file, so it is encrypted for its moment there.
        with tempfile.NamedTemporaryFile(prefix="sordino-") as file:
            file.write(self._encrypted_key + self.certificate.encode())
            file.flush()
            context.load_cert_chain(file.name, password=self._password)
        return context


@cache
def own_identity() -> Identity:
    return Identity()
