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


def neighbours(config: Config, hosts: Hosts, name: str) -> list[str]:
    """Return the other pools that may run on this one's machines."""
    nodes = config.pools[name].nodes
    return [
        other
        for other, pool in config.pools.items()
        if other != name and may_meet(nodes, pool.nodes, hosts)
    ]


def exposed_neighbours(config: Config, hosts: Hosts, name: str) -> tuple[str, ...]:
    """Return the pools that can watch this one unmetered, or be watched by it."""
    is_gated = config.pools[name].is_gated
    others = neighbours(config, hosts, name)
    return tuple(each for each in others if not (is_gated and config.pools[each].is_gated))


def meets_unpaced_tenants(config: Config, hosts: Hosts, name: str) -> bool:
    """Say whether anyone skips the pace of this pool, or of one that may share its machines."""
    return any(map(config.unpaced_residents, (name, *neighbours(config, hosts, name))))


def refuse_exposed_sensitive_tenants(config: Config, hosts: Hosts) -> None:
    for name in config.pools:
        for where, settings in config.residents(name).items():
            if settings.sensitive and (how := _unbounded_watchers(config, hosts, name, where)):
                raise SetupError(
                    f"{where}.sensitive: {how} and may run on the same machine, so its tenants "
                    "could watch this one without a bound. "
                    "On a cluster, give the two pools different `nodes`."
                )


def _unbounded_watchers(config: Config, hosts: Hosts, name: str, where: str) -> str | None:
    """Say which other pool could watch the resident `where` of this one without a bound."""
    for other_name in neighbours(config, hosts, name):
        if not config.pools[other_name].is_gated:
            return f"pool {other_name} has no enforced pace"
        for each in config.unpaced_residents(other_name):
            if each != where or each.startswith("templates."):
                return f"pool {other_name} has {each} with `pace: none`"
    return None
