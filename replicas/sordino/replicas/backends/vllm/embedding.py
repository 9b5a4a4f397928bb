"""The replica's own vLLM in pooling mode, as a backend. It is called as an upstream is."""

import json
from dataclasses import replace

from sordino.replicas.backends.base import Capabilities
from sordino.replicas.backends.upstream.embedding import UpstreamEmbedding
from sordino.replicas.backends.upstream.server import UpstreamError
from sordino.replicas.backends.upstream.watch import Watch
from sordino.replicas.backends.vllm.launch import Launch
from sordino.replicas.backends.vllm.supervision import Supervisor, private_address
from sordino.replicas.model.embedder import SERVERS_POOLINGS, Embedder


class VllmEmbedding(UpstreamEmbedding):
    def __init__(self, launch: Launch, model: Embedder) -> None:
        settings = launch.settings
        super().__init__(private_address(), settings.model_dir, model, settings.max_step_tokens)
        self._watch = Watch(self._calls, self, settings.hung_s)
        self._vllm = Supervisor(_for_pooling(launch, model), self._server, self._watch)

    async def capabilities(self) -> Capabilities:
        """Start vLLM, and check it as any upstream server is checked."""
        async with self._vllm.starting():
            found = await super().capabilities()
        self.hardware = await self._vllm.hardware()
        return found

    def fault(self) -> str:
        return self._vllm.fault()

    def check_health(self) -> None:
        self._vllm.check_health()

    async def stop(self) -> None:
        await super().stop()
        await self._vllm.stop()

    def _vouched(self, found: Capabilities, fingerprint: str) -> Capabilities:
        """Mark the vectors as reproducible if they are invariant."""
        return replace(found, reproducible=found.invariant, managed=True, fingerprint=fingerprint)

    async def _keep_watch(self) -> None:
        await self._vllm.keep_running(self._check_again)

    async def _check_again(self) -> None:
        """Check that a new process makes the same vectors. This also warms it up."""
        fingerprint = await self._fingerprint()
        if self._own.fingerprint not in ("", fingerprint):
            raise UpstreamError("its outputs have changed")


def _for_pooling(launch: Launch, model: Embedder) -> Launch:
    """Make a launch embed with the model's own pooling, and keep no cache.

    vLLM's context is one input. It cannot cut an encoder's into chunks, so a step must hold it.
    """
    pooler = json.dumps({"pooling_type": SERVERS_POOLINGS[model.pooling]})
    flags = "--runner", "pooling", "--pooler-config", pooler, "--no-enable-prefix-caching"
    step_tokens = max(launch.settings.max_step_tokens, model.input_tokens)
    return replace(
        launch,
        args=(*launch.args, *flags),
        context_tokens=model.input_tokens,
        settings=replace(launch.settings, max_step_tokens=step_tokens),
    )
