"""Decides what others can learn of a tenant: it is hidden, bounded, or neither.

Isolation reports, the records behind a customer's page and `sordino check` all ask here. The
verdict is that of the worst observer that the config allows. It follows the config and the pools'
start-up checks, and never who has signed up, or what anybody has sent.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self, get_args

from sordino.app.config.schema import Pool
from sordino.app.tenancy.exposure import exposure_bits, own_bits
from sordino.app.tenancy.policy import DEFAULT_TEMPLATE, PoolPolicy, TenancySpec, TenantPolicy
from sordino.app.tenancy.registry import Registry

# What stalls can tell at once: a full bucket, and the purses that were bought from it earlier.
# A config whose purses could hold as much as their bucket is refused.
STALL_BUCKETS_AT_ONCE = 2

Verdict = Literal["hidden", "bounded", "neither"]
Cause = Literal[
    "unpaced_pool",
    "unpaced_tenants",
    "batch",
    "unpaced_neighbour",
    "neighbours_batch",
    "reservations_neighbour",
    "open_upstream",
    "upstream",
    "removed_pool",
]

# Up to two of some tenants' names, which is enough to tell whether any is not a given tenant's.
_Sample = frozenset[str]
_MADE_AT_RUN_TIME = ""  # stands in a sample for a template's tenants, who watch each other too


@dataclass(frozen=True)
class Visibility:
    """What others can learn of one tenant's calls to one pool."""

    verdict: Verdict
    causes: tuple[Cause, ...] = ()  # why it is neither
    budget_bits: float = 0  # of paced observers and levels: so many at once, and again each hour
    is_capped: bool = False  # by a ceiling, so that no new tenant can raise `budget_bits`
    stall_bits: float = 0  # an hour. Above zero only if the replicas keep its reservation

    @property
    def bits(self) -> float:
        """The most that all observers together can learn at once, unless it is neither."""
        if self.verdict == "hidden":
            return STALL_BUCKETS_AT_ONCE * self.stall_bits
        return self.budget_bits

    @property
    def hourly_bits(self) -> float:
        """What each hour adds to `bits`."""
        return self.stall_bits if self.verdict == "hidden" else self.budget_bits


class PoolFacts(NamedTuple):
    """What a verdict needs to know of a pool."""

    config: Pool
    has_independent_outputs: bool
    reserved_parties: frozenset[str]  # whose reservations its replicas keep

    @classmethod
    def of(cls, pool: PoolPolicy) -> Self:
        reservations = pool.clock.reservations if pool.clock else []
        parties = frozenset(each.party for each in reservations)
        return cls(pool.config, pool.bound.has_independent_outputs, parties)


class _Watchers(NamedTuple):
    """All who may watch one pool."""

    anyone: _Sample
    in_other_pools: _Sample
    unbounded: dict[Cause, _Sample]
    meeting: frozenset[str]  # their pools


class Observers:
    """Who may watch each pool, under one config. A verdict's time does not grow with them."""

    def __init__(self, tenancy: TenancySpec, pools: Mapping[str, PoolFacts]) -> None:
        self._tenancy, self._pools = tenancy, pools
        self._residents: defaultdict[str, _Sample] = defaultdict(frozenset)  # by pool
        self._ungated: defaultdict[str, _Sample] = defaultdict(frozenset)
        members = [(name, each.seats) for name, each in tenancy.tenants.items()]
        members += [(_MADE_AT_RUN_TIME, each.seats) for each in tenancy.templates.values()]
        for name, seats in members:
            for seat in seats:
                self._residents[seat.pool] = _joined(self._residents[seat.pool], [name])
                if not seat.is_gated:
                    self._ungated[seat.pool] = _joined(self._ungated[seat.pool], [name])
        self._watchers: dict[str, _Watchers] = {}
        self._sums: dict[frozenset[str], float] = {}

    def visibility(self, tenant: TenantPolicy, ceiling_bits: float | None) -> Visibility:
        """Decide what others can learn of a tenant in the pool that it is asking for."""
        if tenant.pool not in self._tenancy.meeting:  # its call has outlived the config
            return Visibility("neither", ("removed_pool",))
        pool, watchers = self._pools[tenant.pool].config, self._watchers_of(tenant.pool)
        own = {tenant.name} if tenant.template is None else set()
        stall_bits = self._stall_bits(tenant)
        if stall_bits and not watchers.in_other_pools - own:
            return Visibility("hidden", stall_bits=stall_bits)
        # A reservation's proof leaves out whoever has another pool, so only budgets can bound them.
        causes = {cause for cause, names in watchers.unbounded.items() if names - own}
        if pool.upstream:
            causes.discard("batch")
            causes.add("upstream" if pool.is_exclusive else "open_upstream")
        if causes and stall_bits:
            return Visibility("neither", ("reservations_neighbour",), stall_bits=stall_bits)
        if causes:
            return Visibility("neither", tuple(each for each in get_args(Cause) if each in causes))
        if not watchers.anyone - own:
            return Visibility("hidden")
        return Visibility(
            "bounded",
            budget_bits=self._sum(tenant.pool) if ceiling_bits is None else ceiling_bits,
            is_capped=ceiling_bits is not None,
            stall_bits=stall_bits,
        )

    def _stall_bits(self, tenant: TenantPolicy) -> float:
        """Add up the buckets that a tenant can affect: the pool's, and each other party's.

        It is zero unless the config reserves for the tenant, and the replicas do so too.
        """
        pool, _, parties = self._pools[tenant.pool]
        is_kept = tenant.seat.reserved_share and tenant.party in parties
        return pool.all_stall_bits * len(parties) if is_kept else 0

    def _watchers_of(self, pool: str) -> _Watchers:
        if pool not in self._watchers:
            meeting = self._tenancy.meeting[pool]
            others: _Sample = frozenset()
            unbounded: dict[Cause, _Sample] = {}
            for name in meeting:
                if name != pool:
                    others = _joined(others, self._residents[name])
                for cause, names in self._unbounded_in(name, is_own=name == pool):
                    unbounded[cause] = _joined(unbounded.get(cause, frozenset()), names)
            self._watchers[pool] = _Watchers(
                anyone=_joined(others, self._residents[pool]),
                in_other_pools=others,
                unbounded=unbounded,
                meeting=frozenset(meeting),
            )
        return self._watchers[pool]

    def _unbounded_in(self, name: str, *, is_own: bool) -> Iterator[tuple[Cause, _Sample]]:
        """Yield those of a pool's tenants whom no budget bounds, each kind with its cause."""
        pool, has_independent_outputs, _ = self._pools[name]
        if is_own:
            yield "unpaced_tenants" if pool.is_gated else "unpaced_pool", self._ungated[name]
            if not has_independent_outputs:
                yield "batch", self._residents[name]
            return
        yield "unpaced_neighbour", self._ungated[name]
        # The machine's load moves a neighbour's batches, and so any outputs that follow those.
        if pool.is_gated and not has_independent_outputs:
            yield "neighbours_batch", self._residents[name]

    def _sum(self, pool: str) -> float:
        """Add up the config's budgets and levels, with every template at its `max_tenants`."""
        meeting = self._watchers_of(pool).meeting
        if meeting not in self._sums:
            bits = exposure_bits(self._tenancy, pool)
            for name, template in self._tenancy.templates.items():
                if name != DEFAULT_TEMPLATE and any(s.pool in meeting for s in template.seats):
                    bits += template.settings.max_tenants * own_bits(template.tenant(""))
            self._sums[meeting] = bits
        return self._sums[meeting]


def visibility_now(
    registry: Registry, pools: Mapping[str, PoolPolicy], tenant: TenantPolicy, ceiling: float | None
) -> Visibility:
    """Decide a tenant's visibility under the config and the pools that an ingress has in force."""
    spec, known = registry.spec, registry.observers
    if known is None or known[0] is not spec or known[1] is not pools:
        facts = {name: PoolFacts.of(each) for name, each in pools.items()}
        known = registry.observers = spec, pools, Observers(spec, facts)
    observers: Observers = known[2]
    return observers.visibility(tenant, ceiling)


def _joined(sample: _Sample, more: Iterable[str]) -> _Sample:
    return frozenset(sorted(sample.union(more))[:2])
