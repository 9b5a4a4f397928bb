"""Which parts of the service may share a machine.

It follows the config, and the nodes as they were at deployment. Where replicas run now would tell a
tenant when a neighbour's pool grows.
"""

from collections.abc import Mapping

from sordino.app.config.schema import Config
from sordino.app.protocol.errors import SetupError

NODE_LABEL = "sordino/nodes"

Hosts = Mapping[str, frozenset[str]]  # of each label's nodes


def may_meet(nodes: str | None, other: str | None, hosts: Hosts) -> bool:
    if nodes is None or other is None or nodes == other:
        return True
    return bool(hosts.get(nodes, frozenset()) & hosts.get(other, frozenset()))


def exposed_neighbours(config: Config, hosts: Hosts, name: str) -> tuple[str, ...]:
    """Return the pools that can watch this one unmetered, or be watched by it."""
    pool = config.pools[name]
    return tuple(
        other_name
        for other_name, other in config.pools.items()
        if other_name != name
        and not (other.is_gated and pool.is_gated)
        and may_meet(pool.nodes, other.nodes, hosts)
    )


def refuse_exposed_sensitive_tenants(config: Config, hosts: Hosts) -> None:
    pools = config.pools
    for name in pools:
        unpaced = [n for n in exposed_neighbours(config, hosts, name) if not pools[n].is_gated]
        residents = config.residents(name).items() if unpaced else ()
        if sensitive := [where for where, settings in residents if settings.sensitive]:
            raise SetupError(
                f"{sensitive[0]}.sensitive: pool {unpaced[0]} has no enforced pace and may run "
                "on the same machine, so its tenants could watch this one without a bound. "
                "On a cluster, give the two pools different `nodes`."
            )
