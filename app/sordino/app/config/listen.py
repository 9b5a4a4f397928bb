"""The config's section `listen`."""

import sys
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, model_validator

from sordino.app.config.section import Name, Section, Variable

Port = Annotated[int, Field(ge=0, le=65_535)]


class Tls(Section):
    cert_file: Path
    key_file: Path
    client_ca_file: Path | None = None


class Listen(Section):
    host: Name = "127.0.0.1"
    grpc_port: Port = 9000
    http_port: Port = 8000
    tls: Tls | None = None
    plaintext: bool = False
    processes: int = Field(default=1, ge=1, le=64)
    max_connections: int = Field(default=2048, ge=1, le=10**6)
    metrics_host: Name = "127.0.0.1"
    metrics_port: Port | None = None
    metrics_token_env: Variable | None = None

    _metrics_token_sha256: str = ""

    @model_validator(mode="after")
    def _ports_differ(self) -> Self:
        if self.processes > 1 and sys.platform != "linux":
            raise ValueError("processes: only Linux deals a port's connections among several")
        if self.grpc_port == self.http_port != 0:
            raise ValueError("grpc_port and http_port must differ")
        if self.metrics_port and self.metrics_port in (self.grpc_port, self.http_port):
            raise ValueError("metrics_port must differ from the ports that tenants reach")
        return self

    @model_validator(mode="after")
    def _nothing_is_open_by_accident(self) -> Self:
        if self.tls and self.plaintext:
            raise ValueError("give `tls` or `plaintext: true`, not both")
        if self._metrics_leave_loopback and not self.metrics_token_env:
            raise ValueError(
                f"metrics on {self.metrics_host} would show every tenant's load to whoever reaches "
                "them. Write `metrics_token_env: METRICS_TOKEN`, and set that variable"
            )
        if (self._metrics_leave_loopback or not _is_loopback(self.host)) and not (
            self.tls or self.plaintext
        ):
            raise ValueError(
                "keys would cross the network in clear, since it listens beyond loopback. Write "
                "`tls: {cert_file: FILE, key_file: FILE}`, or `plaintext: true` if a proxy or a "
                "mesh encrypts for it"
            )
        return self

    @property
    def _metrics_leave_loopback(self) -> bool:
        return self.metrics_port is not None and not _is_loopback(self.metrics_host)

    @property
    def metrics_use_tls(self) -> bool:
        return self.tls is not None and self._metrics_leave_loopback

    @property
    def metrics_token_sha256(self) -> str:
        """The token's hash. Until `with_metrics_token` it is empty, which no token matches."""
        return self._metrics_token_sha256

    def with_metrics_token(self, sha256: str) -> Self:
        """Return a copy that holds the hash, so that no node needs the variable."""
        copy = self.model_copy()
        copy._metrics_token_sha256 = sha256
        return copy


def _is_loopback(host: str) -> bool:
    """Say whether a host is loopback.

    No name but `localhost` counts, since each node may resolve a name otherwise.
    """
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
