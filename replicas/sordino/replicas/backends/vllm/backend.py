"""A vLLM that keeps its own scheduler. It is called as an upstream is, from behind a queue."""

import asyncio
import logging
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from sordino.replicas.backends.base import Capabilities
from sordino.replicas.backends.upstream import checks
from sordino.replicas.backends.upstream.backend import ServedModel, UpstreamBackend
from sordino.replicas.backends.upstream.server import Address, UpstreamError
from sordino.replicas.backends.upstream.watch import Watch
from sordino.replicas.backends.vllm.adapters import TRIAL, VllmAdapters
from sordino.replicas.backends.vllm.launch import MODEL_NAME, Launch
from sordino.replicas.backends.vllm.process import VllmProcess
from sordino.replicas.model.adapter import Pairs
from sordino.replicas.scheduler.server_queue import ServerLimits

_log = logging.getLogger(__name__)

_CALL_STALL_S = 600  # long enough for a long prompt; the watch finds a hang sooner
_POLL_EVERY_S = 0.2


class VllmBackend(UpstreamBackend):
    def __init__(self, launch: Launch, model: ServedModel) -> None:
        # Only this user can enter it. Its path is short, as a socket's must be.
        self._private = Path(tempfile.mkdtemp(prefix="sordino-"))
        self._socket, settings = self._private / "api", launch.settings
        address = Address("http://vllm/v1", MODEL_NAME, _CALL_STALL_S, socket=str(self._socket))
        super().__init__(address, model, ServerLimits(settings.max_rows, settings.max_step_tokens))
        self._watch = Watch(self._calls, self._queue, settings.hung_s)
        self._launch, self._restarting, self._failure = launch, "", ""
        self._process: VllmProcess | None = None
        self._adapters = VllmAdapters(self._server, self._private)

    async def capabilities(self) -> Capabilities:
        """Start vLLM, and check it as any upstream server is checked."""
        process = await self._start()
        try:
            if limits := self._launch.settings.adapters:
                await self._adapters.start(limits)
                self._trial_adapter = TRIAL
            found = await super().capabilities()
        except UpstreamError as error:
            _log.error("vLLM failed its checks:\n%s", process.last_words())
            raise UpstreamError(f"{error}, in a check") from None
        self.hardware = self._launch.hardware(await self._server.page("/version"))
        process.begin_serving()
        return found

    async def add_adapter(self, adapter_id: str, pairs: Pairs) -> None:
        await self._adapters.add(adapter_id, pairs)

    async def remove_adapter(self, adapter_id: str) -> None:
        await self._adapters.remove(adapter_id)

    def fault(self) -> str:
        has_ended = self._process and self._process.status is not None
        cause = self._restarting or ("it ended" if has_ended else self._watch.fault)
        return cause and f"Its vLLM is being started again, since {cause}"

    def check_health(self) -> None:
        if self._failure:
            raise UpstreamError(f"vLLM could not be started again: {self._failure}")

    async def stop(self) -> None:
        await super().stop()
        if self._process:
            await self._process.end()
        shutil.rmtree(self._private, ignore_errors=True)

    async def _check_tokenizer(self) -> None:
        """Check nothing: this vLLM reads the same tokenizer files as the front."""

    def _vouched(self, found: Capabilities, fingerprint: str) -> Capabilities:
        """Mark the outputs as reproducible if they are invariant and have logprobs."""
        is_reproducible = found.invariant and found.logprobs
        if not is_reproducible:
            fingerprint = ""
        return replace(found, reproducible=is_reproducible, fingerprint=fingerprint)

    async def _keep_watch(self) -> None:
        """Watch vLLM, and restart it after each fault, until a restart fails."""
        try:
            while True:
                watching = asyncio.create_task(super()._keep_watch())
                try:
                    while not self.fault():  # noqa: ASYNC110
                        await asyncio.sleep(_POLL_EVERY_S)
                finally:
                    watching.cancel()
                await self._restart()
        except (UpstreamError, OSError) as error:
            self._failure = str(error)

    async def _restart(self) -> None:
        """Replace the vLLM process, and check that its outputs have not changed.

        Meanwhile the backend declines requests, so they go to another replica or keep asking.
        """
        self._restarting = self._watch.fault or "it ended"
        if ended := self._process:
            await ended.end()
            _log.error("%s (status %s)\n%s", self.fault(), ended.status, ended.last_words())
        process = await self._start()
        await self._adapters.add_all_again()
        # This also warms it up: its first requests are several times slower.
        fingerprint = await checks.invariant_fingerprint(self._calls, self._trial_adapter)
        if self._own.fingerprint not in ("", fingerprint):
            raise UpstreamError("its outputs have changed")
        process.begin_serving()
        self._restarting = self._watch.fault = ""

    async def _start(self) -> VllmProcess:
        """Start a vLLM process, and wait until it answers."""
        self._process = process = VllmProcess(self._launch, self._private, self._socket)
        await process.wait_until_it_answers(self._server)
        return process
