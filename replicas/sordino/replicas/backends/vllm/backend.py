"""A vLLM that keeps its own scheduler. It is called as an upstream is, from behind a queue."""

from dataclasses import replace
from pathlib import Path

from sordino.replicas.backends.base import Capabilities
from sordino.replicas.backends.upstream import checks
from sordino.replicas.backends.upstream.backend import ServedModel, UpstreamBackend
from sordino.replicas.backends.upstream.server import UpstreamError
from sordino.replicas.backends.upstream.watch import Watch
from sordino.replicas.backends.vllm.adapters import TRIAL, VllmAdapters
from sordino.replicas.backends.vllm.launch import Launch
from sordino.replicas.backends.vllm.supervision import Supervisor, private_address
from sordino.replicas.model.adapter import Pairs
from sordino.replicas.scheduler.server_queue import ServerLimits


class VllmBackend(UpstreamBackend):
    def __init__(self, launch: Launch, model: ServedModel) -> None:
        address, settings = private_address(), launch.settings
        super().__init__(address, model, ServerLimits(settings.max_rows, settings.max_step_tokens))
        self._watch = Watch(self._calls, self._queue, settings.hung_s)
        self._vllm = Supervisor(launch, self._server, self._watch)
        self._adapter_limits = settings.adapters
        self._adapters = VllmAdapters(self._server, Path(address.socket or "").parent)

    async def capabilities(self) -> Capabilities:
        """Start vLLM, and check it as any upstream server is checked."""
        async with self._vllm.starting():
            if self._adapter_limits:
                await self._adapters.start(self._adapter_limits)
                self._trial_adapter = TRIAL
            found = await super().capabilities()
        self.hardware = await self._vllm.hardware()
        return found

    async def add_adapter(self, adapter_id: str, pairs: Pairs) -> None:
        await self._adapters.add(adapter_id, pairs)

    async def remove_adapter(self, adapter_id: str) -> None:
        await self._adapters.remove(adapter_id)

    def fault(self) -> str:
        return self._vllm.fault()

    def check_health(self) -> None:
        self._vllm.check_health()

    async def stop(self) -> None:
        await super().stop()
        await self._vllm.stop()

    async def _check_tokenizer(self) -> None:
        """Check nothing: this vLLM reads the same tokenizer files as the front."""

    def _vouched(self, found: Capabilities, fingerprint: str) -> Capabilities:
        """Mark the outputs as reproducible if they are invariant and have logprobs."""
        is_reproducible = found.invariant and found.logprobs
        if not is_reproducible:
            fingerprint = ""
        return replace(found, reproducible=is_reproducible, fingerprint=fingerprint)

    async def _keep_watch(self) -> None:
        await self._vllm.keep_running(self._prepare_again)

    async def _prepare_again(self) -> None:
        """Give a new process the adapters, and check that its outputs have not changed."""
        await self._adapters.add_all_again()
        # This also warms it up: its first requests are several times slower.
        fingerprint = await checks.invariant_fingerprint(self._calls, self._trial_adapter)
        if self._own.fingerprint not in ("", fingerprint):
            raise UpstreamError("its outputs have changed")
