"""What the deployments are made from. Serve pickles these."""

import base64
import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from sordino.app.config.engines import Upstream
from sordino.app.config.placement import Hosts
from sordino.app.config.schema import Config, Pool
from sordino.app.inputs.model_files import Model
from sordino.app.tenancy.policy import TenancySpec
from sordino.replicas.protocol.adapters import AdapterLimits
from sordino.replicas.reservations.terms import Reservation


@dataclass(frozen=True)
class ServiceSpec:
    """A config, and all that is worked out from it. A running ingress can take on a new one."""

    config: Config
    tenancy: TenancySpec
    models: dict[str, Model]  # by pool
    public_prefixes: dict[str, tuple[tuple[int, ...], ...]] = field(repr=False)  # by pool
    hosts: Hosts = field(default_factory=dict)
    id: str = ""  # this and the next are set by `assemble`
    deployments: dict[str, tuple[str, str]] = field(default_factory=dict)  # each pool's, and its id

    @property
    def deployment_names(self) -> set[str]:
        return {name for name, _ in self.deployments.values()}

    def context_tokens(self, pool: str) -> int:
        return self.models[pool].context_in(self.config.pools[pool])

    def pack(self) -> str:
        """Pickle it into text, since Serve takes only JSON.

        Whoever can set that text can already run code on the cluster.
        """
        return base64.b64encode(pickle.dumps(self)).decode()

    @classmethod
    def unpack(cls, packed: str) -> Self:
        spec: Self = pickle.loads(base64.b64decode(packed))
        return spec


@dataclass(frozen=True)
class ClusterSpec:
    """Where the application is to run."""

    redis_url: str
    epoch: str  # part of every deployment's version, so a new one replaces every replica
    gpus: Mapping[str, float]  # for one replica of each pool
    environment: Mapping[str, str]  # for the replicas, beyond their node's
    start_attempts: int = 1
    # How often each deployment has been found failed. Serve tries again only with a new version.
    failures: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class PoolSpec:
    """All that a pool's replicas are made from. They restart only if it changes."""

    name: str
    pool: Pool
    model: Model
    gpus: float
    public_prefixes: tuple[tuple[int, ...], ...]
    context_tokens: int
    passes: int
    redis_url: str = field(repr=False)
    adapters: AdapterLimits | None = None
    reservations: tuple[Reservation, ...] = ()
    class_needs: tuple[str, ...] = ()  # what it has that vLLM gives only with our scheduler class


def upstream_of(config: Config, pool: str) -> Upstream | None:
    """Return a pool's upstream as its replicas see it, which is with the name of its model."""
    if not (upstream := config.pools[pool].upstream):
        return None
    model = upstream.model or config.model_name(pool)
    return upstream.model_copy(update={"model": model, "exclusive": False})
