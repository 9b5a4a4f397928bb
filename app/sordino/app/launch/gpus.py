"""How much of a GPU each pool's replicas reserve."""

import math

from sordino.app.config.schema import Config, Pool
from sordino.app.protocol.errors import SetupError

_WHOLE = 100  # shares are whole hundredths


def cluster_gpu_share(pool: Pool, its_nodes_have_gpus: bool) -> float:
    """Return the GPUs, or the part of one, that each replica of a pool gets on a cluster.

    It does not follow the cluster's size, which would restart the pool whenever that changed.
    """
    if pool.engine.is_on_cpu or pool.upstream:
        return 0.0
    return pool.engine.gpus or float(pool.engine.device == "cuda" or its_nodes_have_gpus)


def gpu_shares(config: Config, gpus: float) -> dict[str, float]:
    """Divide one machine's GPUs, and return what a replica of each pool gets. 0 means the CPU."""
    shares = dict.fromkeys(config.pools, 0.0)
    free = [_WHOLE] * int(gpus)
    pools = {
        name: pool
        for name, pool in config.pools.items()
        if not (pool.engine.is_on_cpu or pool.upstream)
    }
    stated = {name: pool.engine.gpus for name, pool in pools.items() if pool.engine.gpus}
    for name, share in sorted(stated.items(), key=lambda pair: pair[1] < 1):  # whole ones first
        shares[name], wanted = share, math.ceil(round(min(share, 1) * _WHOLE, 6))
        for _ in range(pools[name].replicas.most * math.ceil(share)):
            roomy = [index for index, left in enumerate(free) if left >= wanted]
            if not roomy:
                raise SetupError(f"pools.{name}.engine.gpus: the machine's {gpus:g} are too few.")
            free[roomy[0]] -= wanted
    rest = {name: pool.replicas.most for name, pool in pools.items() if pool.engine.gpus is None}
    if not (free and rest):
        return shares
    # The largest share with which every other replica finds a place.
    for share in range(_WHOLE, 0, -1):
        if sum(left // share for left in free) >= sum(rest.values()):
            return shares | dict.fromkeys(rest, share / _WHOLE)
    raise SetupError(f"pools.{next(iter(rest))}: no GPU is left. Lower other pools' engine.gpus.")
