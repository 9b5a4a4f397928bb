"""The checks that span several sections of a config."""

from sordino.app.config.top_level import ConfigSections


def check_references(config: ConfigSections) -> None:
    if not (config.tenants or config.templates):
        raise ValueError("tenants: needs at least one, or a template")
    for where, (settings, pools) in config.members.items():
        setting = f"{where}.{'pools' if settings.pools else 'pool'}"
        for stated, pool in zip(settings.stated_pools or pools, pools, strict=True):
            if where.startswith("templates.") and stated.partition(":")[0] == "dedicated":
                raise ValueError(f"{setting}: only a tenant in this file can be dedicated")
            if pool not in config.pools or stated.startswith("dedicated:"):
                known = ", ".join(config.pools)
                raise ValueError(f"{setting}: no pool is named {pool!r}; the pools are {known}")
        if (group := settings.budget_group) and group not in config.budget_groups:
            raise ValueError(f"{where}.budget_group: no budget group is named {group!r}")
    for name, key in config.service_keys.items():
        if missing := [t for t in key.templates if t not in config.templates]:
            raise ValueError(f"service_keys.{name}.templates: no template is named {missing[0]!r}")
    for name, each in config.pools.items():
        if each.replicas.min == 0 and each.pace != "none":
            raise ValueError(
                f"pools.{name}.replicas.min: may be 0 only with `pace: none`, since a paced "
                "request would slip while a replica starts"
            )
        if each.shadow and each.pace == "none":
            raise ValueError(f"pools.{name}: shadow tries out a pace, so pace cannot be none")


def check_models(config: ConfigSections) -> None:
    if bare := [name for name in config.pools if not config.model_of(name)]:
        raise ValueError(f"model: is required, since pool {bare[0]} names none")
    for where, (_, pools) in config.members.items():
        names = config.names_among(pools)
        for pool in pools:
            if taken := [each for each in config.pools[pool].aliases if names[each] != pool]:
                other = names[taken[0]]
                raise ValueError(
                    f"{where}.pools: {other} and {pool} both have the alias {taken[0]}"
                )
            if pool not in (pools[0], *names.values()):
                raise ValueError(
                    f"{where}.pools: no request could pick {pool}, since its model's name picks "
                    f"{names[config.model_name(pool)]}. Give it `aliases`"
                )


def check_adapters(config: ConfigSections) -> None:
    for name, tenant in config.tenants.items():
        pools = config.pools_of(tenant, name)
        for adapter, settings in tenant.adapters.items():
            where = f"tenants.{name}.adapters.{adapter}"
            if config.adapter_pool(name, adapter) not in pools or not (
                settings.pool or len(pools) == 1
            ):
                raise ValueError(f"{where}.pool: must be one of the tenant's: {', '.join(pools)}")
            if adapter in config.names_among(pools):
                raise ValueError(f"{where}: one of the tenant's models has that name")
    for name in config.adapter_terms:
        if config.pools[name].upstream or config.pools[name].task == "embed":
            raise ValueError(f"pools.{name}: an embedder or an upstream takes no adapters")


def check_sensitive(config: ConfigSections) -> None:
    """Refuse a sensitive tenant that others in its pool could watch without a bound."""
    for name, pool in config.pools.items():
        residents = config.residents(name)
        ungated = config.unpaced_residents(name) if pool.is_gated else list(residents)
        reserve = ". Or give it a reserved_share" if pool.task == "generate" else ""
        for where, settings in residents.items():
            if not settings.sensitive or config.has_slice(where, name):
                continue
            # A template's tenants can watch each other.
            watchers = [each for each in ungated if each != where or each.startswith("templates.")]
            if watchers and pool.is_gated:
                raise ValueError(
                    f"{where}.sensitive: {watchers[0]} has `pace: none` in {name!r}, and could "
                    f"watch it without a bound. Give it a pool of its own{reserve}"
                )
            if watchers:
                raise ValueError(
                    f"{where}.sensitive: needs a paced pool, or one of its own; "
                    f"{name!r} has other tenants and no enforced pace{reserve}"
                )


def check_servers(config: ConfigSections) -> None:
    """Refuse what a pool cannot have if another program makes its tokens."""
    owners: dict[str, str] = {}
    for name, pool in config.pools.items():
        if pool.backend not in ("vllm", "upstream"):
            continue
        stated, server = pool.model_fields_set & {"speculation"}, "vLLM"
        if pool.upstream:
            stated |= pool.model_fields_set & {"public_prefixes"}
            sizes, server = {"kv_cache_tokens", "max_rows", "max_step_tokens"}, "an upstream"
            stated |= {f"replicas.{n}" for n in pool.replicas.model_fields_set - {"target_streams"}}
            stated |= {f"engine.{each}" for each in pool.engine.model_fields_set - sizes}
        if stated:
            raise ValueError(f"pools.{name}.{min(stated)}: does not apply to {server}")
        for url in pool.upstream.urls if pool.upstream else ():
            if (owner := owners.setdefault(url, name)) != name:
                raise ValueError(f"pools.{name}.upstream.urls: pool {owner} has one of them too")
        if pool.is_queued and (needs := config.class_needs(name)):
            raise ValueError(
                f"pools.{name}.engine.args: Sordino's scheduler class cannot run with "
                f"{pool.engine.queue_flag}, and is needed for {needs[0]}"
            )
        has_company = config.has_sensitive_company(name) or not pool.is_exclusive
        for where, settings in config.residents(name).items():
            if settings.sensitive and pool.is_queued and has_company:
                how = ", with `exclusive: true`" if pool.upstream else ""
                raise ValueError(
                    f"{where}.sensitive: {server} mixes tenants in its passes, so this one needs a "
                    f"pool to itself{how}"
                )
