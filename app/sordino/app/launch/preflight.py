"""Everything that can be refused before a process is started."""

import os
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from sordino.app.api.ports import free_ports
from sordino.app.api.tls import check_certificates
from sordino.app.config.placement import Hosts, refuse_exposed_sensitive_tenants
from sordino.app.config.schema import Config
from sordino.app.hosting.specs import ServiceSpec
from sordino.app.inputs.model_files import ALL_INPUTS, Model, find_model
from sordino.app.inputs.prompts import PromptEncoder
from sordino.app.protocol.errors import ApiError, SetupError
from sordino.app.tenancy.adapters import inspected
from sordino.app.tenancy.base_tokenizer import BaseTokenizer
from sordino.app.tenancy.credentials import key_from_env
from sordino.app.tenancy.exposure import check_ceilings
from sordino.app.tenancy.policy import TenancySpec
from sordino.metering.directory.entries import AdapterEntry
from sordino.metering.directory.keys import hash_key
from sordino.replicas.model.checkpoint import UnsupportedModelError
from sordino.replicas.model.embedder import inspect_embedder, on_a_server


class _Wanted(NamedTuple):
    """All in a pool's config that decides what is found of its model."""

    model: str
    backend: str
    embeds_on_a_server: bool
    input_tokens: int | None  # the most that this server is said to take

    @classmethod
    def of(cls, config: Config, name: str) -> "_Wanted":
        pool = config.pools[name]
        is_on_a_server = pool.task == "embed" and pool.backend != "embedder"
        input_tokens = pool.stated_context_tokens if is_on_a_server else None
        return cls(config.model_of(name), pool.backend, is_on_a_server, input_tokens)


def prepare(config: Config, base: Path) -> ServiceSpec:
    """Check a config for this machine alone, pick its ports and find its models.

    `base` is the folder that a relative model folder is counted from.
    """
    tenancy = checked_tenancy(config := _with_metrics_token(config).on_one_machine(), {})
    check_certificates(config.listen.tls)
    _check_commands(config)
    # As one process, so that it cannot join another server whose processes share their ports.
    alone = free_ports(config.listen.model_copy(update={"processes": 1}))
    listen = alone.model_copy(update={"processes": config.listen.processes})
    config = config.model_copy(update={"listen": listen})
    models = find_models(config, config.pools, base)
    tenancy = with_adapters(tenancy, models)
    return ServiceSpec(config, tenancy, models, tokenised_prefixes(config, models))


def prepare_again(
    config: Config, base: Path, environ: Mapping[str, str], running: ServiceSpec
) -> ServiceSpec:
    """Check a config for a reload. It keeps the ports and the models of the running one."""
    tenancy = checked_tenancy(config := config.on_one_machine(), {}, environ)
    check_certificates(config.listen.tls)
    _check_commands(config)
    listen = running.config.listen.model_copy(update={"tls": config.listen.tls})
    config = config.model_copy(update={"listen": listen})
    known = {_Wanted.of(running.config, name): each for name, each in running.models.items()}
    models = find_models(config, config.pools, base, known=known)
    return ServiceSpec(
        config, with_adapters(tenancy, models), models, tokenised_prefixes(config, models)
    )


def prepare_for_cluster(config: Config, hosts: Hosts, base: Path) -> ServiceSpec:
    """Check a config for a cluster with these hosts, and find its models."""
    tenancy = checked_tenancy(config := _with_metrics_token(config), hosts)
    models = find_models(config, config.pools, base, on_cluster=True)
    prefixes, tenancy = tokenised_prefixes(config, models), with_adapters(tenancy, models)
    # Where this user's copy of a hub model lies is nothing to the nodes.
    models = {n: replace(each, folder="") if each.hub_name else each for n, each in models.items()}
    return ServiceSpec(config, tenancy, models, prefixes, hosts)


def find_models(
    config: Config,
    pools: Iterable[str],
    base: Path,
    on_cluster: bool = False,
    known: Mapping[_Wanted, Model] | None = None,
) -> dict[str, Model]:
    found, models = dict(known or {}), {}
    for name in pools:
        try:
            if (wanted := _Wanted.of(config, name)) not in found:
                found[wanted] = _find(wanted, base, on_cluster)
            adapters = config.pools[name].adapters
            base_models = tuple(adapters.base_models) if adapters else ()
            models[name] = replace(found[wanted], defaults=(), base_models=base_models)
            if config.pools[name].sampling_defaults == "model":
                models[name] = replace(models[name], defaults=models[name].sampling_defaults())
        except SetupError as error:
            section = f"pools.{name}." if config.pools[name].model else ""
            raise SetupError(f"{section}{error}") from None
    return models


def _find(wanted: _Wanted, base: Path, on_cluster: bool) -> Model:
    if not wanted.embeds_on_a_server:
        return find_model(wanted.model, base, on_cluster, wanted.backend)
    # vLLM reads the files that the built-in embedder does. An upstream has its own weights.
    files_of = "upstream" if wanted.backend == "upstream" else "embedder"
    model = find_model(wanted.model, base, on_cluster, files_of)
    try:
        own = model.embedder or inspect_embedder(Path(model.folder))
        embedder = on_a_server(own, wanted.input_tokens)
    except UnsupportedModelError as error:
        raise SetupError(f"model: {wanted.model} cannot be served: {error}") from None
    return replace(model, embedder=embedder, context_tokens=ALL_INPUTS)


def with_layers(tenancy: TenancySpec, models: Mapping[str, Model]) -> TenancySpec:
    """Learn what an adapter may change in each of these pools, and what its tokenizer must be."""
    pools = dict(tenancy.adapter_pools)
    for name in pools.keys() & models.keys():
        from sordino.replicas.model.transformers_config import adaptable_layers  # loads torch

        model = models[name]
        try:
            layers = adaptable_layers(Path(model.folder))
        except UnsupportedModelError as error:
            raise SetupError(f"pools.{name}.adapters: {error}") from None
        pools[name] = pools[name]._replace(
            limits=replace(pools[name].limits, layers=layers),
            base_models=(pools[name].model, *model.adapter_bases),
            tokenizer=BaseTokenizer.of(model.folder, model.eos_ids, model.vocab_size),
        )
    return replace(tenancy, adapter_pools=pools)


def with_adapters(tenancy: TenancySpec, models: Mapping[str, Model]) -> TenancySpec:
    """Learn these pools' layers, and read and check the config's adapters in them."""

    def checked(tenant: str, adapter: AdapterEntry) -> AdapterEntry:
        if adapter.pool not in models:
            return adapter
        try:
            return inspected(adapter, tenancy.adapter_pools[adapter.pool])
        except ApiError as error:
            raise SetupError(f"tenants.{tenant}.adapters.{adapter.name}.{error.message}") from None

    tenancy = with_layers(tenancy, models)
    tenants = {
        name: replace(each, adapters=tuple(checked(name, adapter) for adapter in each.adapters))
        for name, each in tenancy.tenants.items()
    }
    return replace(tenancy, tenants=tenants)


def _with_metrics_token(config: Config) -> Config:
    if (variable := config.listen.metrics_token_env) is None:
        return config
    token = key_from_env(variable, "listen.metrics_token_env", os.environ)
    return config.model_copy(update={"listen": config.listen.with_metrics_token(hash_key(token))})


def _check_commands(config: Config) -> None:
    for name, pool in config.pools.items():
        if pool.backend == "vllm" and not shutil.which(program := pool.engine.command[0]):
            raise SetupError(
                f"pools.{name}.engine.command: there is no program {program}. Install vLLM in an "
                "environment of its own, and name its `vllm` here."
            )


def checked_tenancy(
    config: Config, hosts: Hosts, environ: Mapping[str, str] = os.environ
) -> TenancySpec:
    tenancy = TenancySpec.of(config, environ, hosts)
    refuse_exposed_sensitive_tenants(config, hosts)
    check_ceilings(tenancy)
    return tenancy


def tokenised_prefixes(
    config: Config, models: Mapping[str, Model]
) -> dict[str, tuple[tuple[int, ...], ...]]:
    prefixes: dict[str, tuple[tuple[int, ...], ...]] = dict.fromkeys(models, ())
    for name, model in models.items():
        if not (pool := config.pools[name]).public_prefixes:
            continue
        encoder = PromptEncoder(model.folder, model.vocab_size)
        context = model.context_within(pool.engine.kv_cache_tokens)
        for index, text in enumerate(pool.public_prefixes):
            where = f"pools.{name}.public_prefixes.{index}"
            try:
                forms = encoder.public_forms(text)
            except ApiError as error:
                raise SetupError(f"{where}: {error.message.removeprefix('prompt: ')}") from None
            if (longest := max(map(len, forms))) >= context:
                raise SetupError(f"{where}: has {longest} tokens, and the context holds {context}.")
            prefixes[name] += tuple(map(tuple, forms))
    return prefixes
