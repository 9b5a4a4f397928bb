"""One certificate, for both transports."""

import ssl
from typing import Any

import grpc

from sordino.app.config.schema import Tls
from sordino.app.protocol.errors import SetupError


def check_certificates(tls: Tls | None) -> None:
    if tls is None:
        return
    for setting, path in tls:
        if path and not path.is_file():
            raise SetupError(f"listen.tls.{setting}: there is no file {path}.")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(tls.cert_file, tls.key_file, password="")
        if tls.client_ca_file:
            context.load_verify_locations(tls.client_ca_file)
    except OSError as error:
        raise SetupError(
            "listen.tls: needs PEM files, and a key that has no passphrase and belongs to the "
            f"certificate: {error.strerror}."
        ) from None


def grpc_credentials(tls: Tls) -> grpc.ServerCredentials:
    pair = tls.key_file.read_bytes(), tls.cert_file.read_bytes()
    clients = tls.client_ca_file.read_bytes() if tls.client_ca_file else None
    return grpc.ssl_server_credentials([pair], clients, require_client_auth=bool(clients))


def uvicorn_options(tls: Tls | None) -> dict[str, Any]:
    if tls is None:
        return {}
    options: dict[str, Any] = {"ssl_certfile": tls.cert_file, "ssl_keyfile": tls.key_file}
    if tls.client_ca_file:
        options |= {"ssl_ca_certs": str(tls.client_ca_file), "ssl_cert_reqs": ssl.CERT_REQUIRED}
    return options
