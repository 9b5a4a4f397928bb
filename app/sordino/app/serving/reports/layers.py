"""The layers of an isolation report, but for those that follow from the pool's mode alone."""

from sordino.app.config.schema import Pool
from sordino.app.serving.reports.wording import Layer, Wording
from sordino.app.tenancy.policy import PoolPolicy, TenantPolicy
from sordino.metering.bound.look import GROUP_LOOK, MICROBITS_PER_BIT
from sordino.replicas.protocol.request import BLOCK_TOKENS
from sordino.replicas.reservations.terms import Reservation

_CACHES = {
    "salted": Layer(
        "upstream_salted",
        "Your requests carry a secret cache salt, which the upstream honoured in a check at "
        "start-up. None of its cache is guaranteed to you.",
    ),
    "none": Layer("none", "An embedding model keeps no cache."),
    "off": Layer("upstream_off", "In a check at start-up, the upstream cached no prefix."),
    "shared": Layer(
        "upstream_shared",
        "The upstream did not show that it honours a cache salt. Other tenants may hit your "
        "cached prefixes.",
    ),
}

_OWN_HITS = "Only your own requests can hit your cached prefixes; cache_salt divides them further."
_EVICTABLE = "You have no guaranteed share, so others can evict them."


def cache_scope(tenant: TenantPolicy, pool: PoolPolicy) -> Layer:
    if layer := _CACHES.get(pool.capabilities.prefix_cache):
        return layer
    layer = _own_cache(tenant)
    if not (share := tenant.seat.reserved_share):
        return layer
    blocks = Reservation(tenant.party, share).part_of(
        pool.config.engine.kv_cache_tokens // BLOCK_TOKENS
    )
    reserved = (
        f"The reservation has a slice of each replica's cache, of at least {blocks * BLOCK_TOKENS} "
        "tokens, in which no outsider can evict anything."
    )
    if tenant.group:
        return Layer(layer.mode, f"{reserved} Within your budget group: {layer.detail}")
    return Layer(layer.mode, f"{_OWN_HITS} {reserved}")


def _own_cache(tenant: TenantPolicy) -> Layer:
    kept = f"below {tenant.seat.cache_share_blocks * BLOCK_TOKENS} cached tokens on a replica."
    if tenant.cache_group:
        return Layer(
            "cache_group",
            "Only your cache group can hit your cached prefixes; cache_salt divides them further. "
            f"Its members can evict each other, but outsiders cannot evict the group {kept}",
        )
    eviction = f"Others cannot evict you {kept}" if tenant.seat.cache_share_blocks else _EVICTABLE
    return Layer("tenant", f"{_OWN_HITS} {eviction}")


def prefix_sharing(tenant: TenantPolicy, pool: PoolPolicy, wording: Wording) -> Layer:
    if pool.config.task == "embed":
        return Layer("none", "No prefix is shared with another tenant.")
    if pool.capabilities.prefix_cache == "shared":
        return Layer("everyone", "Any tenant may be able to test for your prompts.")
    public = "The operator's public prefixes are always cached for everyone, so a hit says nothing."
    if not tenant.cache_group:
        if pool.config.public_prefixes:
            return Layer("public", public)
        return Layer("none", "No prefix is shared with another tenant.")
    if pool.config.public_prefixes:
        return Layer("public_and_group", f"{public} {wording.cache_group}")
    return Layer("group", wording.cache_group)


def batch_isolation(tenant: TenantPolicy, pool: PoolPolicy) -> Layer:
    if not pool.capabilities.is_builtin:
        has_logprobs = pool.capabilities.invariant and pool.capabilities.logprobs
        note = "" if has_logprobs or pool.config.task == "embed" else " No logprobs are given."
        verdict = "were" if pool.capabilities.invariant else "were not shown to be"
        return Layer(
            "upstream",
            f"The upstream makes the batches. In one check at start-up, its outputs {verdict} "
            f"independent of them.{note}",
        )
    mode, passes = "shared", "Your requests share forward passes with other tenants'."
    own_slice = pool.clock and pool.clock.slice_of(tenant.party)
    if tenant.sensitive or (own_slice and own_slice.reservation.has_own_pass):
        mode = "own"
        passes = "Your forward passes hold no other tenant's rows. That alone hides no timing."
    check = "the start-up check that outputs do not depend on the batch or its chunking"
    cost = ": no logprobs" if pool.config.task == "generate" else ""
    if pool.capabilities.invariant:
        return Layer(f"{mode}_invariant", f"{passes} The pool has passed {check}.")
    return Layer(f"{mode}_variant", f"{passes} The pool has not passed {check}{cost}.")


def speculation(tenant: TenantPolicy, pool: PoolPolicy, wording: Wording) -> Layer:
    if not pool.capabilities.is_builtin:
        return Layer("unknown", "Whether tokens are drafted is the upstream's affair.")
    if tenant.sensitive or tenant.seat.reserved_share or pool.config.speculation == "none":
        return Layer("none", "No tokens are drafted for you.")
    return wording.drafting


def frames(tenant: TenantPolicy, pool: Pool) -> Layer:
    if pool.task == "embed":
        return Layer(
            "fixed", "The reply is one frame, whose size follows from the number of inputs."
        )
    tokens = pool.frame_tokens
    size = "the length of its token" if tokens == 1 else f"the joint length of its {tokens} tokens"
    if tenant.sensitive:
        return Layer(
            "padded",
            "The frames of a response are padded to one size. Only a frame that echoes the prompt, "
            "and the last frame of a Responses stream or of a request with tools, are larger, by "
            "an amount that follows the number of tokens. Behind a proxy that drops the padding, a "
            f"frame's size follows {size}.",
        )
    return Layer(
        "padded_by_default",
        "Frames are padded to one size, apart from those that start or end an answer, a tool call "
        "or an item, and those whose logprobs name very long tokens. If a call turns that off, or "
        f"behind a proxy that drops the padding, a frame's size follows {size}.",
    )


def quota(tenant: TenantPolicy, pool: PoolPolicy) -> Layer:
    account = tenant.account
    in_each_tier = " in each tier" if len(tenant.tiers) > 1 else ""
    detail = (
        f"{account.limits.queries} queries and {account.limits.tokens} tokens, refilled over "
        f"{account.per_s:.0f} s; {account.slots} requests at once{in_each_tier}."
    )
    if tenant.pays_for_group_looks(pool):
        return Layer(
            "tenant_and_group",
            f"{detail} You also draw on a budget group. Its refusal tells of its other members, so "
            f"it costs you {GROUP_LOOK.dearest // MICROBITS_PER_BIT} bits, and then stands "
            "for a minute.",
        )
    if tenant.group:
        return Layer("tenant_and_group", f"{detail} You also draw on a budget group.")
    return Layer("tenant", detail)


def ceiling(
    tenant: TenantPolicy, pool: PoolPolicy, bits: float | None, granted_microbits: int | None
) -> Layer:
    whose = "this pool's tenants"
    if pool.has_neighbours:
        whose += ", and those of other pools that may run on its machines,"
    if bits is None:
        return Layer("none", f"Nothing caps the sum of the budgets of {whose.rstrip(',')}.")
    so_far = (
        ""
        if granted_microbits is None
        else f": {granted_microbits / MICROBITS_PER_BIT:.12g} so far"
    )
    uncounted = ""
    if pool.has_unpaced_tenants:
        uncounted = " Any tenant that skips its pool's pace is not counted, and has no bound."
    return Layer(
        "bound" if pool.is_bounded_for(tenant) and not pool.has_unpaced_tenants else "estimate",
        f"All of {whose} together can be charged {bits:.12g} bits at once for their tokens and "
        "for any pace levels, and "
        f"{bits:.12g} more each hour, plus the operator's grants{so_far}.{uncounted}",
    )
