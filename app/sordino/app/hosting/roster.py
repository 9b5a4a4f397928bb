"""The certificates of the processes that may open links, kept in Ray's own store.

Only a holder of Ray's token can add one. Serve's list of replicas would not do, since an ingress
calls the Meter before it is listed.
"""

from contextlib import suppress

from ray.exceptions import RayError

from sordino.app.hosting.ray_internals import list_keys, put_key

_NAMESPACE = b"sordino-callers"
# While Ray's head is away, those who know each other already can still connect.
_PATIENCE_S = 1


class RayRoster:
    """The callers' certificates. Each is a key of its own, so that one call reads them all."""

    async def add(self, certificate: str) -> None:
        with suppress(RayError):
            await put_key(certificate.encode(), namespace=_NAMESPACE, timeout_s=_PATIENCE_S)

    async def read(self) -> list[str]:
        with suppress(RayError):
            keys = await list_keys(namespace=_NAMESPACE, timeout_s=_PATIENCE_S)
            return [key.decode() for key in keys]
        return []
