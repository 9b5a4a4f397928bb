"""Released frames on their way to a client. Looks never wait for it."""

import asyncio

from sordino.app.protocol.errors import ApiError, Kind
from sordino.app.protocol.frames import Frame, Writer
from sordino.app.protocol.limits import BLOCKED_READER_S


class Outbox:
    def __init__(self) -> None:
        # Bounded by the request's max_tokens.
        self._queue: asyncio.Queue[Frame | ApiError] = asyncio.Queue()

    def put(self, item: Frame | ApiError) -> None:
        self._queue.put_nowait(item)

    async def deliver(self, writer: Writer) -> None:
        """Writes in order up to the last frame, or raises the error that ends the stream."""
        while True:
            item = await self._queue.get()
            if isinstance(item, ApiError):
                raise item
            try:
                async with asyncio.timeout(BLOCKED_READER_S):
                    await writer.write(item)
            except TimeoutError:
                raise ReaderBlockedError from None
            if item.finish_reason:
                return


class ReaderBlockedError(ApiError):
    def __init__(self) -> None:
        message = f"The client read nothing for {BLOCKED_READER_S} s."
        super().__init__(Kind.UNAVAILABLE, "reader_blocked", message, may_retry=False)
