"""Everything that can be refused before a process is started."""

import os
from dataclasses import dataclass
from pathlib import Path

from sordino.app.config import Config
from sordino.app.model_files import Model, find_model
from sordino.app.policy import TenantPolicy, resolve_tenants
from sordino.app.ports import free_ports
from sordino.replicas.job import BLOCK_TOKENS


@dataclass(frozen=True)
class Prepared:
    config: Config
    tenants: dict[str, TenantPolicy]
    model: Model

    def context_tokens(self, pool: str) -> int:
        return context_tokens(self.model, self.config.pools[pool].engine.kv_cache_tokens)


def context_tokens(model: Model, kv_cache_tokens: int) -> int:
    return min(model.context_tokens, kv_cache_tokens // BLOCK_TOKENS * BLOCK_TOKENS)


def prepare(config: Config, base: Path) -> Prepared:
    """`base` is the folder that a relative model folder is counted from."""
    tenants = resolve_tenants(config, os.environ)
    config = config.model_copy(update={"listen": free_ports(config.listen)})
    return Prepared(config, tenants, find_model(config.model, base))
