"""The one place that chooses a backend."""

import asyncio
import math
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import cast

from sordino.app.config.schema import Pool
from sordino.app.hosting.specs import PoolSpec
from sordino.app.protocol.errors import SetupError
from sordino.app.tenancy.credentials import key_from_env
from sordino.replicas.backends.base import Backend, Capabilities
from sordino.replicas.backends.upstream.backend import ServedModel, UpstreamBackend
from sordino.replicas.backends.upstream.embedding import UpstreamEmbedding
from sordino.replicas.backends.upstream.server import Address, UpstreamError
from sordino.replicas.backends.vllm.embedding import VllmEmbedding
from sordino.replicas.backends.vllm.launch import Launch
from sordino.replicas.protocol.adapters import AdapterLimits
from sordino.replicas.protocol.outputs import Outputs
from sordino.replicas.protocol.request import EngineRequest
from sordino.replicas.protocol.settings import EngineSettings
from sordino.replicas.scheduler.server_queue import ServerLimits


@asynccontextmanager
async def starting(
    spec: PoolSpec, settings: EngineSettings, rank: int, promised: Capabilities | None = None
) -> AsyncIterator[Backend]:
    """Start a backend for its checks. It is stopped if the block fails, and otherwise goes on."""
    backend, name = await _backend(spec, settings, rank, promised)
    try:
        yield backend
    except BaseException as error:
        await backend.stop()
        if isinstance(error, UpstreamError):
            raise SetupError(f"pools.{spec.name}.{name} cannot be used: {error}") from None
        raise


def generator_of(
    backend: Backend, adapters: AdapterLimits | None
) -> Callable[[EngineRequest], Outputs]:
    if not adapters:
        return backend.generate
    from sordino.replicas.backends.adapter_cache import AdapterCache, TakesAdapters  # loads torch

    return AdapterCache(cast(TakesAdapters, backend), adapters).generate


async def _backend(
    spec: PoolSpec, settings: EngineSettings, rank: int, promised: Capabilities | None
) -> tuple[Backend, str]:
    """Make the backend that a pool asks for. Return it, and what an error should call it."""
    engine, upstream, embedder = spec.pool.engine, spec.pool.upstream, spec.model.embedder
    model = ServedModel(
        folder=settings.model_dir,
        vocab_size=spec.model.vocab_size,
        eos_ids=spec.model.eos_ids,
        context_tokens=spec.context_tokens,
    )
    if upstream:
        url, variable = upstream.urls[rank % len(upstream.urls)], upstream.api_key_env
        setting = f"pools.{spec.name}.upstream.api_key_env"
        key = key_from_env(variable, setting, os.environ) if variable else None
        address = Address(
            url=url,
            model=upstream.model or "",
            stall_s=upstream.stall_s,
            prefix_cache=upstream.prefix_cache,
            key=key,
        )
        limits, name = _upstream_limits(spec.pool), f"upstream: {url}"
        if embedder:
            return UpstreamEmbedding(address, model.folder, embedder, limits.max_step_tokens), name
        return UpstreamBackend(address, model, limits), name
    if engine.backend == "vllm":
        launch = Launch(
            command=tuple(engine.command),
            args=tuple(engine.args),
            gpus=spec.gpus,
            context_tokens=spec.context_tokens,
            settings=settings,
        )
        if embedder:
            return VllmEmbedding(launch, embedder), "engine: vLLM"
        return await _vllm(spec, launch, model, promised), "engine: vLLM"
    if spec.pool.task == "embed":
        from sordino.replicas.backends.embedding import EmbeddingBackend  # loads torch

        return await EmbeddingBackend.load_model(settings), "model"
    from sordino.replicas.backends.builtin import BuiltinBackend  # loads torch

    return await asyncio.to_thread(BuiltinBackend, settings), "engine"


async def _vllm(
    spec: PoolSpec, launch: Launch, model: ServedModel, promised: Capabilities | None
) -> Backend:
    """Start a vLLM that generates. It has the scheduler class only if the pool's first one did."""
    from sordino.replicas.backends.vllm.start import start_vllm  # loads torch

    has_class = promised.is_builtin if promised else not spec.pool.is_queued
    shares = tuple(each.share for each in spec.reservations)
    needs = spec.class_needs or (["what its other replicas have promised"] if promised else [])
    try:
        launch = replace(launch, has_class=has_class, reserved_shares=shares)
        return await start_vllm(launch, model, needs)
    except UpstreamError as error:
        raise SetupError(f"pools.{spec.name}.engine: vLLM cannot be used: {error}") from None


def _upstream_limits(pool: Pool) -> ServerLimits:
    """Return what an upstream is given at once. Its cache counts only if its size is stated."""
    engine = pool.engine.on_gpus()
    cache = engine.kv_cache_tokens if "kv_cache_tokens" in engine.model_fields_set else math.inf
    return ServerLimits(engine.max_rows, engine.max_step_tokens, cache)
