"""One certificate for both transports, which can be renewed while they serve."""

import ssl
from typing import Any, NamedTuple

import grpc

from sordino.app.config.listen import Tls
from sordino.app.protocol.errors import SetupError


class _Loaded(NamedTuple):
    files: dict[str, bytes]  # by setting
    context: ssl.SSLContext
    operators_context: ssl.SSLContext  # asks for no client's certificate


def check_certificates(tls: Tls | None) -> None:
    """Raise `SetupError` if TLS is configured and its files cannot be loaded."""
    if tls:
        _load(tls)


class Certificates:
    """The current certificate. Open connections keep the one that they began with."""

    def __init__(self, tls: Tls) -> None:
        self.loaded = self._given_to_grpc = _load(tls)

    def renew(self, tls: Tls) -> None:
        """Load the files again if they have changed. If this raises, the old ones stay in use."""
        files = _read(tls)
        # Only a new listener can begin or cease to ask for clients' certificates.
        if files != self.loaded.files and files.keys() == self.loaded.files.keys():
            self.loaded = _load(tls)

    def grpc_credentials(self) -> grpc.ServerCredentials:
        """Build gRPC credentials that pick up each renewal."""

        def renewed() -> grpc.ServerCertificateConfiguration | None:
            last, self._given_to_grpc = self._given_to_grpc, self.loaded
            return None if last is self._given_to_grpc else _for_grpc(self._given_to_grpc.files)

        files = self._given_to_grpc.files
        return grpc.dynamic_ssl_server_credentials(
            _for_grpc(files),
            renewed,  # type: ignore[arg-type]  # None keeps the last
            require_client_authentication="client_ca_file" in files,
        )

    def http_context(self, for_operator: bool = False) -> ssl.SSLContext:
        """Build an SSL context that picks up each renewal."""
        certificates = self

        class Current(ssl.SSLContext):
            """Hands each connection to the latest context.

            A renewal makes a whole new context, so that no session can resume under an authority
            that has been removed.
            """

            def wrap_bio(self, *args: Any, **options: Any) -> ssl.SSLObject:
                loaded = certificates.loaded
                context = loaded.operators_context if for_operator else loaded.context
                return context.wrap_bio(*args, **options)

        return Current(ssl.PROTOCOL_TLS_SERVER)


def _read(tls: Tls) -> dict[str, bytes]:
    files: dict[str, bytes] = {}
    for setting, path in tls:
        try:
            files |= {setting: path.read_bytes()} if path else {}
        except FileNotFoundError:
            raise SetupError(f"listen.tls.{setting}: there is no file {path}.") from None
        except OSError as error:
            raise SetupError(
                f"listen.tls.{setting}: cannot read {path}: {error.strerror}."
            ) from None
    return files


def _load(tls: Tls) -> _Loaded:
    files, context = _read(tls), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    operators_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        for each in (context, operators_context):
            each.load_cert_chain(tls.cert_file, tls.key_file, password="")
        if tls.client_ca_file:
            context.load_verify_locations(tls.client_ca_file)
            context.verify_mode = ssl.CERT_REQUIRED
    except OSError as error:
        raise SetupError(
            "listen.tls: needs PEM files, and a key that has no passphrase and belongs to the "
            f"certificate: {error.strerror}."
        ) from None
    # gRPC takes the bytes, so they must be those that were checked.
    return _Loaded(files, context, operators_context) if _read(tls) == files else _load(tls)


def _for_grpc(files: dict[str, bytes]) -> grpc.ServerCertificateConfiguration:
    pair = files["key_file"], files["cert_file"]
    return grpc.ssl_server_certificate_configuration([pair], files.get("client_ca_file"))
