"""Tells a tenant, in words, what others can learn of it."""

from typing import Any, NamedTuple

from sordino.app.tenancy.policy import PoolPolicy, TenantPolicy
from sordino.app.tenancy.visibility import STALL_BUCKETS_AT_ONCE, Cause, Visibility


class Opening(NamedTuple):
    """A way in which a tenant can be watched without a bound."""

    why: str
    remedy: str


_OWN_NODES = "To hide this tenant, give its pool nodes that no other tenant's pool has."
OPENINGS: dict[Cause, Opening] = {
    "unpaced_pool": Opening(
        "The pool has no enforced pace.",
        "Give this tenant a reserved_share, or the pool an enforced pace.",
    ),
    "unpaced_tenants": Opening(
        "Others in the pool have no pace.",
        "Give this tenant a reserved_share, or pace every tenant of the pool.",
    ),
    "batch": Opening(
        "The pool's outputs were not shown to be independent of the batch.",
        "Give this tenant a reserved_share, or use an engine that passes that check.",
    ),
    "unpaced_neighbour": Opening(
        "A pool that may share the machine has tenants with no pace.",
        "Give the pools different nodes, or pace all their tenants.",
    ),
    "neighbours_batch": Opening(
        "A pool that may share the machine has outputs that may follow its load.",
        "Give the pools different nodes, or give that one an engine that passes its check.",
    ),
    "reservations_neighbour": Opening(
        "A tenant of another pool on the machine is outside the reservation's claim, and may have "
        "an account with no bound.",
        _OWN_NODES,
    ),
    "open_upstream": Opening(
        "Others may reach the upstream directly.",
        "Use an engine that Sordino runs. An exclusive upstream is metered, but has no bound.",
    ),
    "upstream": Opening(
        "Sordino cannot see what an upstream's outputs follow, or what shares its machines.",
        "Use an engine that Sordino runs.",
    ),
    "removed_pool": Opening(
        "A new config has removed the pool.", "Ask again, for a pool of the new config."
    ),
}

_FRONT = (
    "Contention in the front, which all tenants share: the network, the ingress, the Meter and "
    "Redis."
)
_CONNECTIONS = "How many connections you hold, to whoever takes an ingress to its limit."
_WIRE = "The number, times and sizes of your requests and frames, to an observer on the wire."
_OF_RESERVATIONS = (
    "When a replica starts or stops, or an ingress connects to one.",
    "A calibration that runs beside one of your replicas.",
)
_NOT_HIDDEN = "A bound in bits limits a rate. It does not hide whether you are active."


def visibility_report(tenant: TenantPolicy, pool: PoolPolicy, seen: Visibility) -> dict[str, Any]:
    """Build that part of the report, in the shape of `sordino.v1.Isolation.Visibility`."""
    has_bound = seen.verdict != "neither"
    return {
        "verdict": seen.verdict,
        "detail": " ".join(_sentences(tenant, seen)),
        "bits": seen.bits if has_bound else None,
        "hourly_bits": seen.hourly_bits if has_bound else None,
        "outside": _outside(tenant, pool, seen),
        "remedies": remedies(seen),
    }


def remedies(seen: Visibility) -> list[str]:
    """List what the operator would have to change, for the next better verdict."""
    if seen.verdict != "bounded":
        return [OPENINGS[cause].remedy for cause in seen.causes]
    if seen.stall_bits:
        return [_OWN_NODES]
    return ["To hide this tenant, give it a reserved_share, or a pool on nodes of its own."]


def _sentences(tenant: TenantPolicy, seen: Visibility) -> list[str]:
    if seen.verdict == "hidden" and not seen.stall_bits:
        return ["No other tenant has this pool, or any pool that may share its machines."]
    sentences = [_reservation(tenant, seen)] if seen.stall_bits else []
    if seen.stall_bits and seen.verdict != "hidden":
        sentences.append(
            "But that leaves out whoever has an account in another pool, and one may share the "
            "machine. Dummy work masks your load from them, which is not proven."
        )
    if seen.verdict == "bounded":
        sentences += [_budgets(seen), _NOT_HIDDEN]
    if seen.verdict == "neither":
        sentences.append("Nothing bounds what others can learn of when you send, and how much.")
        sentences += [OPENINGS[cause].why for cause in seen.causes]
    return sentences


def _reservation(tenant: TenantPolicy, seen: Visibility) -> str:
    whose, others = "You own", "the pool's other tenants"
    if tenant.group:
        whose, others = "Your budget group owns", "the pool's tenants outside that group"
    return (
        f"{whose} {tenant.seat.reserved_share:g} of each replica, used or not. Whether you are "
        f"idle or busy, {others} get the same answers at the same times, unless the engine "
        "stalls. However many watch, stalls can tell them at most "
        f"{STALL_BUCKETS_AT_ONCE * seen.stall_bits:.12g} bits at once, and "
        f"{seen.stall_bits:.12g} more each hour."
    )


def _budgets(seen: Visibility) -> str:
    observers = "Every other tenant that can watch you is paced."
    total = (
        f"Together they can learn at most {seen.bits:.12g} bits at once, and "
        f"{seen.hourly_bits:.12g} more each hour"
    )
    if seen.is_capped:
        counted = (
            "the ceiling on their budgets and any pace levels. The operator's grants come on top."
        )
    else:
        counted = (
            "the budgets in the config, with each template full, and any pace levels. No ceiling "
            "is set, so the operator's grants, and the tenants and budgets that it adds by "
            "command, come on top."
        )
    return f"{observers} {total}: {counted}"


def _outside(tenant: TenantPolicy, pool: PoolPolicy, seen: Visibility) -> list[str]:
    """List the channels that the claim leaves out. With no claim there are none."""
    if seen.verdict == "neither" and not seen.stall_bits:
        return []
    outside = [_FRONT]
    if pool.shares_machine_with_front:
        outside.append("Load that the engine puts on the front, with which it may share a machine.")
    outside += [_CONNECTIONS, _WIRE, "That a ceiling on the tenants' budgets is full."]
    if seen.stall_bits:
        outside += _OF_RESERVATIONS
    if tenant.group:
        outside.append("The other members of your budget group, who can see your use of it.")
    if tenant.cache_group:
        outside.append("The other members of your cache group, who can test for your prompts.")
    if others := [name for name in tenant.pools if name != tenant.pool]:
        outside.append(f"Your calls to {', '.join(others)}. Each pool has a report of its own.")
    return outside
