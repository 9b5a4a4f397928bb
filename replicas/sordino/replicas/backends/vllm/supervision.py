"""Starts a replica's vLLM, and starts it again whenever it ends or hangs."""

import asyncio
import logging
import shutil
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path

from sordino.replicas.backends.upstream.server import Address, Server, UpstreamError
from sordino.replicas.backends.upstream.watch import Watch
from sordino.replicas.backends.vllm.launch import MODEL_NAME, Launch
from sordino.replicas.backends.vllm.process import VllmProcess

_log = logging.getLogger(__name__)

_CALL_STALL_S = 600  # long enough for a long prompt; the watch finds a hang sooner
_POLL_EVERY_S = 0.2


def private_address() -> Address:
    """Make a folder that only this user can enter, and return the address of a socket in it."""
    private = Path(tempfile.mkdtemp(prefix="sordino-"))  # its path is short, as a socket's must be
    return Address("http://vllm/v1", MODEL_NAME, _CALL_STALL_S, socket=str(private / "api"))


class Supervisor:
    """Keeps a vLLM running behind a server whose address came from `private_address`."""

    def __init__(self, launch: Launch, server: Server, watch: Watch) -> None:
        self._launch, self._server, self._watch = launch, server, watch
        self._socket = Path(server.address.socket or "")
        self._process: VllmProcess | None = None
        self._restarting = self._failure = ""

    @asynccontextmanager
    async def starting(self) -> AsyncIterator[None]:
        """Start vLLM for a block of checks. Its log is kept only until that block has passed."""
        process = await self._start()
        try:
            yield
        except UpstreamError as error:
            _log.error("vLLM failed its checks:\n%s", process.last_words())
            raise UpstreamError(f"{error}, in a check") from None
        process.begin_serving()

    async def hardware(self) -> str:
        return self._launch.hardware(await self._server.page("/version"))

    async def keep_running(self, prepare: Callable[[], Awaitable[None]]) -> None:
        """Restart vLLM after each fault, until a restart fails. `prepare` checks each new one."""
        try:
            while True:
                watching = asyncio.create_task(self._keep_watch())
                try:
                    while not self.fault():  # noqa: ASYNC110
                        await asyncio.sleep(_POLL_EVERY_S)
                finally:
                    watching.cancel()
                await self._restart(prepare)
        except (UpstreamError, OSError) as error:
            self._failure = str(error)

    def fault(self) -> str:
        has_ended = self._process and self._process.status is not None
        cause = self._restarting or ("it ended" if has_ended else self._watch.fault)
        return cause and f"Its vLLM is being started again, since {cause}"

    def check_health(self) -> None:
        if self._failure:
            raise UpstreamError(f"vLLM could not be started again: {self._failure}")

    async def stop(self) -> None:
        if self._process:
            await self._process.end()
        if self._server.address.socket:
            shutil.rmtree(self._socket.parent, ignore_errors=True)

    async def _keep_watch(self) -> None:
        while True:
            await self._watch.look()

    async def _restart(self, prepare: Callable[[], Awaitable[None]]) -> None:
        """Replace the process. Until then there is a fault, so its backend declines requests."""
        self._restarting = self._watch.fault or "it ended"
        if ended := self._process:
            await ended.end()
            _log.error("%s (status %s)\n%s", self.fault(), ended.status, ended.last_words())
        async with self.starting():
            await prepare()
        self._restarting = self._watch.fault = ""

    async def _start(self) -> VllmProcess:
        """Start a vLLM process, and wait until it answers."""
        self._process = process = VllmProcess(self._launch, self._socket.parent, self._socket)
        await process.wait_until_it_answers(self._server)
        return process
