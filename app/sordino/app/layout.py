"""Which parts of the service may share a machine.

It follows the config, and the nodes as they were at deployment. Where replicas run now would tell a
tenant when a neighbour's pool grows.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from sordino.app.config import Config
from sordino.app.errors import SetupError

NODE_LABEL = "sordino/nodes"


@dataclass(frozen=True)
class Layout:
    config: Config
    hosts: Mapping[str, frozenset[str]] = field(default_factory=dict)  # of each label's nodes

    def exposed_neighbours(self, name: str) -> tuple[str, ...]:
        """The pools that can watch this one unmetered, or be watched by it."""
        pool = self.config.pools[name]
        return tuple(
            other_name
            for other_name, other in self.config.pools.items()
            if other_name != name
            and not (other.is_gated and pool.is_gated)
            and self._may_meet(pool.nodes, other.nodes)
        )

    def is_beside_the_front(self, name: str) -> bool:
        return self._may_meet(self.config.pools[name].nodes, self.config.front_nodes)

    def refuse_exposed_sensitive_tenants(self) -> None:
        for name in self.config.pools:
            pools = self.config.pools
            unpaced = [each for each in self.exposed_neighbours(name) if not pools[each].is_gated]
            residents = self.config.residents(name).items() if unpaced else ()
            if sensitive := [where for where, settings in residents if settings.sensitive]:
                raise SetupError(
                    f"{sensitive[0]}.sensitive: pool {unpaced[0]} has no enforced pace and may run "
                    "on the same machine, so its tenants could watch this one without a bound. "
                    "On a cluster, give the two pools different `nodes`."
                )

    def _may_meet(self, nodes: str | None, other: str | None) -> bool:
        if nodes is None or other is None or nodes == other:
            return True
        return bool(self.hosts.get(nodes, frozenset()) & self.hosts.get(other, frozenset()))
