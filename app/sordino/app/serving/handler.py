"""The one handler of every route that takes a request. A route gives it a parser and a writer."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

from sordino.app.protocol.errors import ApiError
from sordino.app.protocol.frames import Collector, Frame, Writer
from sordino.app.protocol.request import Request
from sordino.app.serving.choices import generate_choices
from sordino.app.serving.context import RequestContext
from sordino.app.serving.path import RequestPath
from sordino.metering.bound.call import Call


class Exchange(ABC):
    """A transport's side of one call. Each of its ways to write has passed `Call.guard`."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.ctx: RequestContext | None = None  # once it has a permit, for the reply's headers

    @property
    @abstractmethod
    def headers(self) -> Mapping[str, str]: ...

    @abstractmethod
    async def receive(self) -> bytes:
        """Wait for the body, and count its size against the call."""

    async def while_connected(self, work: Coroutine[Any, Any, None]) -> None:
        """Do the work, and cancel it if the client leaves."""
        await work

    def kept_waiting(self, most_s: float) -> AbstractContextManager[object]:
        """Note that the call only waits for its turn, for so long at most."""
        return nullcontext()


class ReplyWriter(Writer, Protocol):
    async def fail(self, failure: Exception) -> bool:
        """Tell of a failure within the reply, if that has begun. Return whether it did."""

    async def end(self) -> None:
        """Send whatever is left, now that the request has ended."""


_E = TypeVar("_E", bound=Exchange)
_T = TypeVar("_T")


class Route(ABC, Generic[_E]):
    """One route's way of reading a request and answering it. Each call gets its own."""

    id_prefix = ""

    def __init__(self, path: RequestPath, ctx: RequestContext, exchange: _E) -> None:
        self.path, self.ctx, self.exchange = path, ctx, exchange

    @abstractmethod
    def parse(self, body: bytes, most_values: int) -> Request:
        """Read a body, which may hold that many values. A large one is read on a thread."""

    @abstractmethod
    def writer(self, request: Request) -> ReplyWriter:
        """Make the writer of the answer, now that the request's pool is known."""

    def rename_fields(self, error: ApiError) -> None:
        """Make an error name fields as this route's callers do."""

    async def answer(self, request: Request, writer: Writer) -> None:
        await self.exchange.while_connected(generate_choices(self.path, self.ctx, request, writer))

    @property
    def model_name(self) -> str:
        return self.path.pools.policies[self.ctx.tenant.pool].model


async def handle(kind: type[Route[_E]], path: RequestPath, exchange: _E) -> None:
    """Take one call from its headers to its last byte. The transport sends what this raises."""
    async with path.intake.open(exchange.headers, exchange.call, kind.id_prefix) as ctx:
        exchange.ctx, ctx.kept_waiting = ctx, exchange.kept_waiting
        route, writer = kind(path, ctx, exchange), None
        try:
            request = await path.intake.read(ctx, partial(route.parse, await exchange.receive()))
            path.intake.choose_pool(ctx, request)
            writer = route.writer(request)
            await route.answer(request, writer)
        except Exception as failure:
            if isinstance(failure, ApiError):
                route.rename_fields(failure)
            if not (writer and await writer.fail(failure)):
                raise
    await writer.end()


class WholeReply(Collector, Generic[_T]):
    """Writes a reply that is not streamed. A large one gets its own time, on a thread."""

    def __init__(
        self,
        route: Route[Any],
        *,
        work_bytes: Callable[[Sequence[Frame]], int],
        render: Callable[[Sequence[Frame]], _T],
        send: Callable[[_T], Awaitable[None]],
        send_headers: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """Take the reply's steps. `work_bytes` gives the size of a reply as slow as `render`."""
        super().__init__()
        self._ctx, self._offload = route.ctx, route.path.offload
        self._work_bytes, self._render = work_bytes, render
        self._send, self._send_headers = send, send_headers

    async def begin(self) -> None:
        if self._send_headers:
            await self._send_headers()

    async def fail(self, failure: Exception) -> bool:
        return False

    async def end(self) -> None:
        size_bytes, render = self._work_bytes(self.frames), partial(self._render, self.frames)
        self._ctx.call.allow_for_reply(size_bytes)
        await self._send(await self._offload.answer(self._ctx, size_bytes, render))
