"""Everything that can be refused before a process is started."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from sordino.app.config import Config
from sordino.app.errors import ApiError, SetupError
from sordino.app.layout import Layout
from sordino.app.model_files import Model, find_model
from sordino.app.ports import free_ports
from sordino.app.prompts import PromptEncoder
from sordino.app.tenancy.exposure import check_ceilings
from sordino.app.tenancy.roster import Rules
from sordino.app.tls import check_certificates
from sordino.replicas.job import BLOCK_TOKENS


@dataclass(frozen=True)
class Prepared:
    layout: Layout
    rules: Rules
    model: Model
    public_prefixes: dict[str, tuple[tuple[int, ...], ...]] = field(repr=False)  # by pool

    @property
    def config(self) -> Config:
        return self.layout.config

    def context_tokens(self, pool: str) -> int:
        settings = self.config.pools[pool]
        most = context_tokens(self.model, settings.engine.kv_cache_tokens)
        return min(most, (settings.upstream and settings.upstream.context_tokens) or most)


def context_tokens(model: Model, kv_cache_tokens: int) -> int:
    return min(model.context_tokens, kv_cache_tokens // BLOCK_TOKENS * BLOCK_TOKENS)


def prepare(config: Config, base: Path) -> Prepared:
    """For this machine alone. `base` is the folder that a relative model folder is counted from."""
    layout = Layout(config.on_one_machine())
    rules = checked_rules(layout)
    check_certificates(config.listen.tls)
    config = layout.config.model_copy(update={"listen": free_ports(config.listen)})
    model = find_model(config.model, base, is_run_here=config.runs_an_engine)
    return Prepared(Layout(config), rules, model, tokenised_prefixes(config, model))


def prepare_for_cluster(layout: Layout, base: Path) -> Prepared:
    rules, model = (
        checked_rules(layout),
        find_model(layout.config.model, base, True, layout.config.runs_an_engine),
    )
    prefixes = tokenised_prefixes(layout.config, model)
    # Where this user's copy of a hub model lies is nothing to the nodes.
    return Prepared(layout, rules, replace(model, folder="") if model.hub_name else model, prefixes)


def checked_rules(layout: Layout) -> Rules:
    rules = Rules.of(layout.config, os.environ)
    layout.refuse_exposed_sensitive_tenants()
    check_ceilings(rules)
    return rules


def tokenised_prefixes(config: Config, model: Model) -> dict[str, tuple[tuple[int, ...], ...]]:
    prefixes: dict[str, tuple[tuple[int, ...], ...]] = dict.fromkeys(config.pools, ())
    if not any(pool.public_prefixes for pool in config.pools.values()):
        return prefixes
    encoder = PromptEncoder(model.folder, model.vocab_size)
    for name, pool in config.pools.items():
        context = context_tokens(model, pool.engine.kv_cache_tokens)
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
