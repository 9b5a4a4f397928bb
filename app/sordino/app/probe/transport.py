"""Times what TCP, TLS and HTTP/2 answer by themselves, on a connection of its own."""

import asyncio
import contextlib
import ssl
from pathlib import Path
from urllib.parse import urlsplit

from sordino.app.probe.errors import ProbeError

_TIMEOUT_S = 30
# RFC 9113: a frame is a length, a type, flags and a stream, in nine bytes, and then its payload.
_HEAD_BYTES, _SETTINGS, _PING, _ACK = 9, 4, 6, 1
_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"


class Transport:
    def __init__(self, url: str, ca_file: Path | None) -> None:
        parts = urlsplit(url)
        has_tls, self._is_http2 = parts.scheme in ("https", "grpcs"), "grpc" in parts.scheme
        self._host, self._port = parts.hostname, parts.port or (443 if has_tls else 80)
        self._tls = ssl.create_default_context(cafile=ca_file) if has_tls else None
        if self._tls and self._is_http2:
            self._tls.set_alpn_protocols(["h2"])

    async def times(self) -> dict[str, float | None]:
        """Time each step of a new connection. A step that this address lacks is None."""
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                return await self._times()
        except (OSError, asyncio.IncompleteReadError) as error:
            cause = type(error).__name__
            raise ProbeError(
                f"A connection to {self._host}:{self._port} failed: {cause}."
            ) from None

    async def _times(self) -> dict[str, float | None]:
        now = asyncio.get_running_loop().time
        started_s = now()
        reader, writer = await asyncio.open_connection(self._host, self._port)
        times: dict[str, float | None] = {"connect_s": now() - started_s}
        with contextlib.closing(writer):
            if self._tls:
                started_s = now()
                await writer.start_tls(self._tls, server_hostname=self._host)
                times["tls_s"] = now() - started_s
            if self._is_http2:
                writer.write(_PREFACE + _frame(_SETTINGS))
                await _until(reader, _SETTINGS, _ACK)
                started_s = now()
                writer.write(_frame(_SETTINGS, _ACK) + _frame(_PING, payload=bytes(8)))
                await _until(reader, _PING, _ACK)
                times["ping_s"] = now() - started_s
        return {"tls_s": None, "ping_s": None} | times


def _frame(kind: int, flags: int = 0, payload: bytes = b"") -> bytes:
    return len(payload).to_bytes(3) + bytes([kind, flags]) + bytes(4) + payload


async def _until(reader: asyncio.StreamReader, kind: int, flags: int) -> None:
    """Read HTTP/2 frames until one of this kind and with these flags has come."""
    while True:
        head = await reader.readexactly(_HEAD_BYTES)
        await reader.readexactly(int.from_bytes(head[:3]))
        if head[3:5] == bytes([kind, flags]):
            return
