"""A small client of `sordino.v1.InferenceService`, in a blocking and an asyncio form."""

from sordino.client.clients import AsyncClient, Client
from sordino.client.errors import SordinoError

__all__ = ["AsyncClient", "Client", "SordinoError"]
