"""Starts a replica's vLLM with the scheduler class if it can, and otherwise behind a queue."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from sordino.replicas.backends.base import Backend
from sordino.replicas.backends.upstream.backend import ServedModel
from sordino.replicas.backends.upstream.server import UpstreamError
from sordino.replicas.backends.vllm.backend import VllmBackend
from sordino.replicas.backends.vllm.launch import Launch
from sordino.replicas.backends.vllm.scheduled import ScheduledVllmBackend

_log = logging.getLogger(__name__)


async def start_vllm(launch: Launch, model: ServedModel, needs_class: Sequence[str]) -> Backend:
    """Return the backend. `needs_class` names what the pool has that a queue cannot give."""
    if launch.has_class:
        try:
            return await ScheduledVllmBackend.start(launch, model)
        except UpstreamError as error:
            failure = f"Sordino's scheduler class failed its check, since {error}"
            if needs_class:
                raise UpstreamError(
                    f"{failure}. The class is needed for {needs_class[0]}"
                ) from None
            _log.warning("%s. vLLM is started again, and requests will wait in a queue.", failure)
    return VllmBackend(replace(launch, has_class=False), model)
