"""The checks of `reserved_share`. A reservation that could not hide its party is refused."""

import math

from sordino.app.config.pools import DEFAULT_FRONT_MS, Pool
from sordino.app.config.top_level import ConfigSections
from sordino.metering.bound.look import MICROBITS_PER_BIT
from sordino.metering.bound.reserved.allowances import all_allowances_microbits
from sordino.replicas.protocol.request import BLOCK_TOKENS
from sordino.replicas.reservations.terms import Reservation, unreserved_part

_MOST_RESERVED_SHARE = 0.9
_LEAST_SLICE_TOKENS = 8 * BLOCK_TOKENS
_BUCKET_IN_PURSES = 1.5  # so that a replica can stall a few times as soon as it has started


def check_reservations(config: ConfigSections) -> None:
    for name, tenant in config.tenants.items():
        if tenant.reserved_share and tenant.budget_group:
            raise ValueError(
                f"tenants.{name}.reserved_share: a budget group's members see each other, so "
                f"reserve for all of {tenant.budget_group}, or take this tenant out of it"
            )
    _check_cache_groups(config)
    for where, (_, pools) in config.members.items():
        if config.reserved_party(where) and not any(
            config.pools[pool].task == "generate" for pool in pools
        ):
            raise ValueError(f"{where}: has a reserved_share, which an embedding pool cannot keep")
    for name, pool in config.pools.items():
        if reservations := config.reservations(name):
            _check_pool(config, name, pool)
            _check_sizes(config, name, pool, reservations)


def with_front_clock(pool: Pool) -> Pool:
    """Turn on the front's clock, from which a model clock takes the times of its inputs."""
    if pool.front_ms is not None:
        return pool
    return pool.model_copy(update={"front_ms": DEFAULT_FRONT_MS})


def least_stall_bits(ingresses: int) -> int:
    return math.ceil(_BUCKET_IN_PURSES * all_allowances_microbits(ingresses) / MICROBITS_PER_BIT)


def _check_cache_groups(config: ConfigSections) -> None:
    parties: dict[str, dict[str, str]] = {}  # of each cache group, with a member of each party
    for where, (settings, _) in config.members.items():
        if settings.cache_group:
            parties.setdefault(settings.cache_group, {})[config.reserved_party(where)] = where
    for group, members in parties.items():
        if len(members) > 1:
            reserved = next(where for party, where in members.items() if party)
            other = next(where for where in members.values() if where != reserved)
            raise ValueError(
                f"{reserved}.cache_group: {other} is in {group} too, and could see what this "
                "reserved tenant has cached"
            )


def _check_pool(config: ConfigSections, name: str, pool: Pool) -> None:
    why = "since it holds a reservation"
    if pool.upstream:
        raise ValueError(
            f"pools.{name}: has a tenant with a reserved_share, and an upstream cannot keep one. "
            "Use the built-in engine, or a vLLM that Sordino starts"
        )
    if pool.is_queued:
        raise ValueError(
            f"pools.{name}.engine.args: Sordino's scheduler class cannot run with "
            f"{pool.engine.queue_flag}, and is needed for a reserved_share"
        )
    if pool.backend == "vllm" and name in config.adapter_terms:
        raise ValueError(
            f"pools.{name}: on vLLM, cannot have both adapters and a reserved_share, since vLLM "
            "stops every stream while it loads an adapter"
        )
    if pool.replicas.min == 0:
        raise ValueError(f"pools.{name}.replicas.min: must be at least 1, {why}")
    if pool.front_ms is not None and pool.front_ms < DEFAULT_FRONT_MS:
        raise ValueError(f"pools.{name}.front_ms: must be at least {DEFAULT_FRONT_MS}, {why}")
    if pool.stall_bits < (least := least_stall_bits(config.ingress_processes)):
        raise ValueError(
            f"pools.{name}.stall_bits: must be at least {least}, to cover the links of "
            f"{config.ingress_processes} ingress processes"
        )


def _check_sizes(
    config: ConfigSections, name: str, pool: Pool, reservations: tuple[Reservation, ...]
) -> None:
    if (share := round(sum(each.share for each in reservations), 9)) > _MOST_RESERVED_SHARE:
        raise ValueError(
            f"pools.{name}: its tenants' reserved shares add up to {share:g}, and may take "
            f"{_MOST_RESERVED_SHARE:g} at most"
        )
    engine, adapters = pool.engine, config.adapter_terms.get(name)
    wholes = {"engine.max_rows": engine.max_rows, "engine.max_step_tokens": engine.max_step_tokens}
    if adapters:
        wholes["adapters.slots"] = adapters.slots
    for setting, whole in wholes.items():
        if unreserved_part(reservations, whole) < 1:
            raise ValueError(
                f"pools.{name}.{setting}: each of its {len(reservations)} reservations takes at "
                "least one, which leaves none for anyone else"
            )
    smallest = min(reservations, key=lambda each: each.share)
    if (tokens := smallest.part_of(engine.kv_cache_tokens)) < _LEAST_SLICE_TOKENS:
        raise ValueError(
            f"pools.{name}.engine.kv_cache_tokens: a reserved_share of {smallest.share:g} gets "
            f"{tokens} of them, and needs {_LEAST_SLICE_TOKENS}"
        )
