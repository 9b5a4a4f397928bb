"""Released frames on their way to a client. Looks never wait for it."""

import asyncio
from collections import deque

from sordino.app.protocol.errors import ApiError, Kind
from sordino.app.protocol.frames import Frame, Writer
from sordino.app.protocol.limits import BLOCKED_READER_S


class Outbox:
    def __init__(self) -> None:
        self.sent_tokens = 0
        self._items: deque[Frame | ApiError] = deque()  # bounded by the request's max_tokens
        self._filled: asyncio.Future[None] | None = None

    def put(self, item: Frame | ApiError) -> None:
        self._items.append(item)
        if self._filled and not self._filled.done():
            self._filled.set_result(None)

    def count_as_unsent(self, tokens: int) -> None:
        """Take off tokens that the writer kept back. The last may be those of a failed write."""
        self.sent_tokens = max(0, self.sent_tokens - tokens)

    async def deliver(self, writer: Writer) -> None:
        """Write in order up to the last frame, or raise the error that ends the stream."""
        loop = asyncio.get_running_loop()
        writing_since_s: float | None = None
        watching: asyncio.TimerHandle

        def watch() -> None:
            """End a write that has taken too long. A timer for each would cost a tenth more."""
            nonlocal watching
            since_s = loop.time() if writing_since_s is None else writing_since_s
            blocked_s = since_s + BLOCKED_READER_S
            if blocked_s <= loop.time():
                patience.reschedule(blocked_s)
            else:
                watching = loop.call_at(blocked_s, watch)

        watching = loop.call_later(BLOCKED_READER_S, watch)
        try:
            async with asyncio.timeout(None) as patience:
                while True:
                    if not self._items:
                        writing_since_s, self._filled = None, loop.create_future()
                        await self._filled
                    if isinstance(item := self._items.popleft(), ApiError):
                        raise item
                    writing_since_s = loop.time()
                    await self._write(writer, item)
                    if item.finish_reason:
                        return
        except TimeoutError:
            raise ReaderBlockedError from None
        finally:
            watching.cancel()

    async def _write(self, writer: Writer, frame: Frame) -> None:
        """Count the frame before its write ends, since a client may read it and leave at once."""
        self.sent_tokens += len(frame.tokens)
        try:
            await writer.write(frame)
        except Exception:
            self.sent_tokens -= len(frame.tokens)
            raise


class ReaderBlockedError(ApiError):
    def __init__(self) -> None:
        message = f"The client read nothing for {BLOCKED_READER_S} s."
        super().__init__(Kind.UNAVAILABLE, "reader_blocked", message, may_retry=False)
