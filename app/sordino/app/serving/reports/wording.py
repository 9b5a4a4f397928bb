"""All that an isolation report says differently for each mode in which a tenant is served.

The text is hashed into each request's signed record, so a change of wording changes that digest.
"""

from typing import NamedTuple

from sordino.app.config.schema import Adapters
from sordino.app.serving.reports.due_times import describe_due_times, describe_front
from sordino.app.tenancy.policy import PoolPolicy, TenantPolicy
from sordino.metering.bound.look import MICROBITS_PER_BIT
from sordino.metering.bound.schedule import Pace
from sordino.replicas.reservations.terms import Reservation

_OPEN_FRONT = (
    "Contention in the front: the network, the ingress, the Meter and Redis. The ingress receives "
    "tokens in the engine's rhythm, which may show in how quickly it answers other calls."
)
_FRONT_ON_THE_CLOCK = (
    "Contention in the front, which its clock masks but does not bound: the lag before a call is "
    "noticed and before each write; answers, writes and looks that are late, which the operator "
    "counts; the order of your calls across ingresses; and what TCP, TLS and HTTP answer by "
    "themselves."
)
_OWN_ADAPTERS = (
    "Only you can use your adapters. Each has a cache of its own, with no public prefix and "
    "nothing from a cache group."
)
_DRAFTED = "Tokens are drafted from your request's own text, and verified."
_GROUP_TESTS = "Members of your cache group reuse each other's prefixes, and can test for them"
_SENT_AT_ONCE = "Tokens are sent as soon as they are ready."
_ON_THE_MODEL_CLOCK = (
    "Tokens have no pace. They leave a fixed time after the end of their step on the replica's "
    "model clock, which follows the work of the tenants who have no reservation."
)


class Layer(NamedTuple):
    """What one of the protections does for a tenant: a word for programs, and text for people."""

    mode: str
    detail: str


def wording_of(pool: PoolPolicy, tenant: TenantPolicy) -> "Wording":
    """Choose the wording that suits a tenant's mode. `pool` has the terms that apply to it."""
    if pool.config.is_gated:
        kind = ReservedWording if tenant.seat.reserved_share else GatedWording
        return kind(pool, tenant)
    return ShadowWording(pool, tenant) if pool.pace else Wording(pool, tenant)


class Wording:
    """That of an unpaced pool, where timing hides nothing."""

    cache_group = f"{_GROUP_TESTS}."
    drafting = Layer(
        "ngram_visible", f"{_DRAFTED} They come in bursts, which show where the text repeats."
    )
    ordering = Layer(
        "visible", "The engine's order of work, and so other tenants' load, shows in timing."
    )

    def __init__(self, pool: PoolPolicy, tenant: TenantPolicy) -> None:
        self.pool, self.tenant = pool, tenant

    @property
    def enforced_pace(self) -> Pace | None:
        """The pace that a tenant's tokens keep to, if they keep to any."""
        return None

    @property
    def has_levels(self) -> bool:
        """Whether that pace follows the pool's level."""
        return False

    def pacing(self) -> Layer:
        if self.tenant.seat.has_model_clock:
            return Layer("none", _ON_THE_MODEL_CLOCK + describe_front(self.tenant, self.pool))
        return Layer("none", _SENT_AT_ONCE)

    def bit_budget(self) -> Layer:
        price = f"Each query costs {self.pool.config.query_bits:g}, an estimate."
        return Layer("estimate", f"{_bits(self.tenant)}. {price}")

    def adapters(self, terms: Adapters) -> Layer:
        shows = "which shows in the time of your next request"
        return Layer("visible", f"{_OWN_ADAPTERS} {self._eviction(terms)}, {shows}.")

    def front_gap(self) -> str:
        return _FRONT_ON_THE_CLOCK if self.tenant.seat.has_model_clock else _OPEN_FRONT

    def timing_gaps(self) -> list[str]:
        """List the channels that a gate would close."""
        gaps = []
        if self.tenant.cache_group:
            gaps.append("Your prompts, which members of your cache group can test for.")
        gaps.append("All timing, and cache eviction as seen in cached_tokens: no gate is applied.")
        return gaps

    def _eviction(self, terms: Adapters) -> str:
        if not (share := self.tenant.seat.reserved_share):
            return "Others can evict them"
        slots = Reservation(self.tenant.party, share).part_of(terms.slots)
        whose = "your budget group's" if self.tenant.group else "your own"
        return (
            f"The reservation has {slots} of a replica's slots, so only {whose} adapters can evict "
            "them"
        )


class ShadowWording(Wording):
    """That of a pool whose pace is only tried out."""

    def pacing(self) -> Layer:
        return Layer("shadow", super().pacing().detail)

    def bit_budget(self) -> Layer:
        return Layer("not_enforced", f"{_bits(self.tenant)}. This pool charges none.")


class GatedWording(Wording):
    """That of a pool whose tokens leave through a gate."""

    cache_group = f"{_GROUP_TESTS}: a miss can be made to slip, and is then charged."
    drafting = Layer("ngram_masked", f"{_DRAFTED} The gate hides the bursts.")
    ordering = Layer("masked", "The engine's order of work shows only as slips, which are charged.")

    @property
    def enforced_pace(self) -> Pace | None:
        return self.pool.pace

    @property
    def has_levels(self) -> bool:
        return self.pool.config.adapts

    def pacing(self) -> Layer:
        if (pace := self.enforced_pace) is None:
            return super().pacing()
        due_times = describe_due_times(self.tenant, self.pool, pace, has_levels=self.has_levels)
        return Layer("paced", due_times)

    def bit_budget(self) -> Layer:
        pool, tenant, budget = self.pool, self.tenant, _bits(self.tenant)
        if not pool.config.is_exclusive:
            return Layer(
                "not_exclusive",
                "Your bits are charged as usual, but they bound nothing: the operator has not "
                "declared that only Sordino reaches the upstream.",
            )
        no_bound = (
            f"{budget}. The times of your tokens are gated and charged as usual, but there is no "
            "bound: "
        )
        if not pool.bound.has_independent_outputs:
            why = "this pool's outputs were not shown to be independent of other tenants' inputs."
            return Layer("not_invariant", no_bound + why)
        if not pool.is_bounded:
            why = "an unpaced pool may share this pool's machine."
            return Layer("shared_machine", no_bound + why)
        if not pool.is_bounded_for(tenant):
            why = "a service key that can act for you can also act for tenants with no pace."
            return Layer("unpaced_caller", no_bound + why)
        if self.has_levels:
            level_bits = pool.config.level_bits
            at_once = tenant.account.limits.microbits / MICROBITS_PER_BIT + level_bits
            budget += (
                f". With the pool's levels, which add {level_bits} at once and "
                f"{pool.config.adapt_bits:.12g} an hour, that is {at_once:.12g} at once"
            )
        if len(tenant.seats) > 1:
            budget += ". Your other pools draw on the same bits, and each adds its own levels"
        return Layer(
            "bound",
            f"{budget}. It bounds what the times of your tokens tell you about other tenants, "
            "apart from the gaps listed. The same holds for each paced tenant of this pool, and "
            "those who collude add their budgets. It limits a rate, and does not hide a one-bit "
            f"fact such as whether a neighbour is busy. A slip costs {pool.config.late_bits} bits, "
            "and one for each further look.",
        )

    def adapters(self, terms: Adapters) -> Layer:
        return Layer(
            "masked",
            f"{_OWN_ADAPTERS} {self._eviction(terms)}. Loaded or not, one adds "
            f"{terms.load_ms_per_mb:g} ms to the first token for each MB that it has in float32. "
            "A longer wait for it is a slip.",
        )

    def front_gap(self) -> str:
        return _FRONT_ON_THE_CLOCK if self.pool.config.front_s else _OPEN_FRONT

    def timing_gaps(self) -> list[str]:
        if self.tenant.has_unpaced_caller or self.pool.has_unpaced_tenants:
            return ["Any account with no pace that you, or a service key of yours, can use."]
        return []


class ReservedWording(GatedWording):
    """That of a reserved party behind a gate, whose pace is its own and has no levels."""

    @property
    def enforced_pace(self) -> Pace | None:
        return self.pool.reserved_pace(self.tenant) or self.pool.pace

    @property
    def has_levels(self) -> bool:
        return False


def _bits(tenant: TenantPolicy) -> str:
    bits = tenant.account.limits.microbits / MICROBITS_PER_BIT
    budget = f"{bits:.12g} bits, refilled over {tenant.account.per_s:.0f} s"
    if tenant.granted_microbits:
        budget += f", plus {tenant.granted_microbits / MICROBITS_PER_BIT:.12g} granted so far"
    return budget
