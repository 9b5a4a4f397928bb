"""What a tenant is told about itself. Neither report reads anything from a replica."""

import json
from dataclasses import asdict
from typing import Any

from sordino.app.admission.modes import SCORING_WORK
from sordino.app.config.schema import Adapters, Pool
from sordino.app.tenancy.policy import PoolPolicy, TenantPolicy
from sordino.metering.bound.budget import Amounts
from sordino.metering.bound.look import EARLY_MICROBITS, GROUP_LOOK, MICROBITS_PER_BIT
from sordino.metering.bound.schedule import LEVELS, MAX_SLOWDOWN, Schedule, Tier
from sordino.metering.names import public_name
from sordino.replicas.protocol.request import BLOCK_TOKENS

_CACHES = {
    "salted": (
        "upstream_salted",
        "Your requests carry a secret cache salt, which the upstream honoured in a check at "
        "start-up. None of its cache is guaranteed to you.",
    ),
    "none": ("none", "An embedding model keeps no cache."),
    "off": ("upstream_off", "In a check at start-up, the upstream cached no prefix."),
    "shared": (
        "upstream_shared",
        "The upstream did not show that it honours a cache salt. Other tenants may hit your "
        "cached prefixes.",
    ),
}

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
_UNPRICED_GROUP = (
    "The spending of your budget group's other members, which its refusals show, and their use of "
    "the thread that reads its requests."
)
_PRICED_GROUP = (
    "What members of your budget group learn of each other. Each pays for the group's answers from "
    "its own bits, but neither the group's bits nor a ceiling caps the sum, a member in an unpaced "
    "pool pays nothing, and all share the thread that reads their requests."
)


def isolation_report(
    tenant: TenantPolicy,
    pool: PoolPolicy,
    ceiling_bits: float | None = None,
    granted_microbits: int | None = 0,
    level: int | None = None,
) -> dict[str, Any]:
    """Has the shape of `sordino.v1.Isolation`."""
    layers = {
        "cache_scope": _CACHES.get(pool.capabilities.prefix_cache) or _cache_scope(tenant),
        "prefix_sharing": _prefix_sharing(tenant, pool),
        "batch_isolation": _batch_isolation(tenant, pool),
        "ordering": _ordering(pool),
        "pacing": _pacing(tenant, pool),
        "speculation": _speculation(tenant, pool),
        "frames": _frames(tenant, pool.config),
        "quota": _quota(tenant, pool),
        "bit_budget": _bit_budget(tenant, pool),
        "ceiling": _ceiling(pool, ceiling_bits, granted_microbits),
    }
    if pool.adapters:
        layers["adapters"] = _adapters(pool.config, pool.adapters)
    return {
        "tenant": public_name(tenant.name),
        "pool": tenant.pool,
        "models": [*tenant.seat.names, *(a.name for a in tenant.adapters if a.pool == tenant.pool)],
        "bounded": pool.is_bounded,
        "pace": asdict(pool.pace) if pool.pace and pool.config.is_gated else None,
        **{name: {"mode": mode, "detail": detail} for name, (mode, detail) in layers.items()},
        "outside_the_bound": _gaps(tenant, pool),
        "max_exposure_bits": ceiling_bits,
        "granted_bits": tenant.granted_microbits / MICROBITS_PER_BIT,
        "all_granted_bits": (granted_microbits or 0) / MICROBITS_PER_BIT,
        "queries_per_hour": _queries_per_hour(tenant, pool),
        "levels": _levels(pool, level),
        "frame_tokens": pool.config.frame_tokens,
        "tiers": [_tier(each, tenant, pool, level) for each in tenant.tiers],
    }


def recorded_isolation(tenant: TenantPolicy, pool: PoolPolicy, ceiling_bits: float | None) -> str:
    """What a request's record vouches for, as JSON. It changes only when this tenant's terms do."""
    report = isolation_report(tenant, pool, ceiling_bits, granted_microbits=None)
    del report["tenant"], report["models"], report["all_granted_bits"]
    bits = tenant.account.limits.microbits / MICROBITS_PER_BIT
    budget = {"bits": bits, "per_s": tenant.account.per_s}
    return json.dumps(report | {"budget": budget, "unmet": pool.bound.unmet_assumptions})


def level_terms(pool: Pool) -> dict[str, float] | None:
    return {"adapt_bits": pool.adapt_bits, "bits": pool.level_bits} if pool.level_bits else None


def _levels(pool: PoolPolicy, level: int | None) -> dict[str, float] | None:
    if (terms := level_terms(pool.config)) is None or level is None:
        return terms
    names = "first_factor", "gap_factor", "refusal_chance"
    return terms | {"level": level, **dict(zip(names, LEVELS[level], strict=True))}


def _tier(tier: Tier, tenant: TenantPolicy, pool: PoolPolicy, level: int | None) -> dict[str, Any]:
    terms: dict[str, Any] = {"name": tier, "pace": None, "slots": tenant.account.slots}
    if tier == "flex":
        terms |= {"waiting_places": tenant.flex_places, "most_wait_s": pool.config.flex_wait_s}
    if pool.tariff and pool.config.is_gated:
        schedule = Schedule(pool.tariff.pace, tier, pool.config.adapts)
        terms["pace"] = asdict(schedule.pace) | {"first_ms": round(1000 * schedule.first_s(), 3)}
        if level is not None:
            terms |= {
                "first_ms": round(1000 * schedule.first_s(level), 3),
                "token_ms": round(1000 * schedule.gap_s(0, level), 3),
                "refusal_chance": schedule.ladder[level].refusal,
            }
    return terms


def _queries_per_hour(tenant: TenantPolicy, pool: PoolPolicy) -> float:
    accounts = [account for account in (tenant.account, tenant.group) if account]
    rates = [account.limits.queries / account.per_s for account in accounts]
    if price := pool.query_microbits:
        rates += [account.limits.microbits / price / account.per_s for account in accounts]
    return 3600 * min(rates)


_EVICTABLE = "You have no guaranteed share, so others can evict them."


def _cache_scope(tenant: TenantPolicy) -> tuple[str, str]:
    kept = f"below {tenant.seat.cache_share_blocks * BLOCK_TOKENS} cached tokens on a replica."
    if tenant.cache_group:
        return "cache_group", (
            "Only your cache group can hit your cached prefixes; cache_salt divides them further. "
            f"Its members can evict each other, but outsiders cannot evict the group {kept}"
        )
    return "tenant", (
        "Only your own requests can hit your cached prefixes; cache_salt divides them further. "
        + (f"Others cannot evict you {kept}" if tenant.seat.cache_share_blocks else _EVICTABLE)
    )


def _prefix_sharing(tenant: TenantPolicy, pool: PoolPolicy) -> tuple[str, str]:
    if pool.config.task == "embed":
        return "none", "No prefix is shared with another tenant."
    if pool.capabilities.prefix_cache == "shared":
        return "everyone", "Any tenant may be able to test for your prompts."
    public = "The operator's public prefixes are always cached for everyone, so a hit says nothing."
    if not tenant.cache_group:
        if pool.config.public_prefixes:
            return "public", public
        return "none", "No prefix is shared with another tenant."
    group = "Members of your cache group reuse each other's prefixes, and can test for them"
    group += ": a miss can be made to slip, and is then charged." if pool.config.is_gated else "."
    if pool.config.public_prefixes:
        return "public_and_group", f"{public} {group}"
    return "group", group


def _batch_isolation(tenant: TenantPolicy, pool: PoolPolicy) -> tuple[str, str]:
    if not pool.capabilities.is_builtin:
        has_logprobs = pool.capabilities.invariant and pool.capabilities.logprobs
        verdict = "were" if pool.capabilities.invariant else "were not shown to be"
        return "upstream", (
            f"The upstream makes the batches. In one check at start-up, its outputs {verdict} "
            f"independent of them.{'' if has_logprobs else ' No logprobs are given.'}"
        )
    mode, passes = "shared", "Your requests share forward passes with other tenants'."
    if tenant.sensitive:
        mode, passes = "own", "Your forward passes hold no other tenant's rows."
    check = "the start-up check that outputs do not depend on the batch or its chunking"
    cost = ": no logprobs" * (pool.config.task == "generate")
    if pool.capabilities.invariant:
        return f"{mode}_invariant", f"{passes} The pool has passed {check}."
    return f"{mode}_variant", f"{passes} The pool has not passed {check}{cost}."


def _speculation(tenant: TenantPolicy, pool: PoolPolicy) -> tuple[str, str]:
    if not pool.capabilities.is_builtin:
        return "unknown", "Whether tokens are drafted is the upstream's affair."
    if tenant.sensitive or pool.config.speculation == "none":
        return "none", "No tokens are drafted for you."
    drafted = "Tokens are drafted from your request's own text, and verified."
    if pool.config.is_gated:
        return "ngram_masked", f"{drafted} The gate hides the bursts."
    return "ngram_visible", f"{drafted} They come in bursts, which show where the text repeats."


def _adapters(pool: Pool, terms: Adapters) -> tuple[str, str]:
    own = (
        "Only you can use your adapters. Each has a cache of its own, with no public prefix and "
        "nothing from a cache group. Others can evict them"
    )
    if not pool.is_gated:
        return "visible", f"{own}, which shows in the time of your next request."
    return "masked", (
        f"{own}. Loaded or not, one adds {terms.load_ms_per_mb:g} ms to the first token for each "
        "MB that it has in float32. A longer wait for it is a slip."
    )


def _frames(tenant: TenantPolicy, pool: Pool) -> tuple[str, str]:
    if pool.task == "embed":
        return "fixed", "The reply is one frame, whose size follows from the number of inputs."
    tokens = pool.frame_tokens
    size = "the length of its token" if tokens == 1 else f"the joint length of its {tokens} tokens"
    if tenant.sensitive:
        return "padded", (
            "The frames of a response are padded to one size. Behind a proxy that drops the "
            f"padding, a frame's size follows {size}."
        )
    return "padded_by_default", (
        "Frames are padded to one size, apart from those that start or end an answer, a tool call "
        "or an item, and those whose logprobs name very long tokens. If a call turns that off, or "
        f"behind a proxy that drops the padding, a frame's size follows {size}."
    )


def _ordering(pool: PoolPolicy) -> tuple[str, str]:
    if pool.config.is_gated:
        return "masked", "The engine's order of work shows only as slips, which are charged."
    return "visible", "The engine's order of work, and so other tenants' load, shows in timing."


def _pacing(tenant: TenantPolicy, pool: PoolPolicy) -> tuple[str, str]:
    if not (pool.pace and pool.config.is_gated):
        return "shadow" if pool.pace else "none", "Tokens are sent as soon as they are ready."
    pace, is_cached = pool.pace, pool.capabilities.caches
    detail = (
        f"The first token is due {pace.first_ms:g} ms after your prompt's turn, plus "
        f"{pace.prompt_token_ms:g} ms for each prompt token not in a public prefix"
        f"{' or your recent history' if tenant.seat.guaranteed_blocks and is_cached else ''}; "
        f"then one every {pace.token_ms:g} ms, and up to {MAX_SLOWDOWN} times slower for a "
        f"while after a slip. Your prompt lanes: {tenant.prompt_lanes}. "
        f"Each write is delayed at random by up to {pool.config.dither_ms:g} ms."
    )
    if pool.config.frame_tokens > 1:
        detail += f" Tokens leave {pool.config.frame_tokens} at a time, when the last is due."
    if pool.config.front_s:
        detail += (
            f" Headers, refusals and reports leave {1000 * pool.config.front_s:g} ms after your "
            "call, later for a large one, and with a wider delay at random."
        )
        if len(tenant.seats) > 1:
            detail += (
                " Reports, and refusals before a pool is picked, keep your slowest pool's time."
            )
    if pool.capabilities.is_builtin and pool.config.task == "generate":
        detail += f" For its logprobs, a prompt takes {SCORING_WORK} times as long, uncached."
    if pool.config.task == "embed":
        detail += " An embedding reply is one token."
    if pace.prompt_pair_us or pace.context_token_us:
        detail += (
            f" Each earlier token adds {pace.prompt_pair_us:g} microseconds to a prompt token's "
            f"time, and {pace.context_token_us:g} to a gap."
        )
    if is_cached:
        detail += (
            " A prefix of your own that may still be cached can bring the first token sooner, for "
            f"at most {EARLY_MICROBITS // MICROBITS_PER_BIT} bits."
        )
    if pool.config.adapts:
        detail += (
            f" That is level 0. Under load the pool moves to one of {len(LEVELS) - 1} slower "
            "levels, the same for all its tenants. The last few refuse requests at random."
        )
    if tenant.tiers != ("default",):
        detail += " That is the default tier. Each other has a pace and a prompt clock of its own."
    return "paced", detail


def _quota(tenant: TenantPolicy, pool: PoolPolicy) -> tuple[str, str]:
    account = tenant.account
    detail = (
        f"{account.limits.queries} queries and {account.limits.tokens} tokens, refilled over "
        f"{account.per_s:.0f} s; {account.slots} requests at once"
        f"{' in each tier' * (len(tenant.tiers) > 1)}."
    )
    if tenant.pays_for_group_looks(pool):
        return "tenant_and_group", (
            f"{detail} You also draw on a budget group. Its refusal tells of its other members, so "
            f"it costs you {GROUP_LOOK.dearest // MICROBITS_PER_BIT} bits, and then stands "
            "for a minute."
        )
    if tenant.group:
        return "tenant_and_group", f"{detail} You also draw on a budget group."
    return "tenant", detail


def _bit_budget(tenant: TenantPolicy, pool: PoolPolicy) -> tuple[str, str]:
    bits = tenant.account.limits.microbits / MICROBITS_PER_BIT
    budget = f"{bits:.12g} bits, refilled over {tenant.account.per_s:.0f} s"
    if tenant.granted_microbits:
        budget += f", plus {tenant.granted_microbits / MICROBITS_PER_BIT:.12g} granted so far"
    if pool.config.is_gated and not pool.config.is_exclusive:
        return "not_exclusive", (
            "Your bits are charged as usual, but they bound nothing: the operator has not declared "
            "that only Sordino reaches the upstream."
        )
    if pool.config.is_gated and not pool.bound.has_independent_outputs:
        return "not_invariant", (
            f"{budget}. The times of your tokens are gated and charged as usual, but there is no "
            "bound: this pool's outputs were not shown to be independent of other tenants' inputs."
        )
    if pool.config.is_gated and not pool.is_bounded:
        return "shared_machine", (
            f"{budget}. The times of your tokens are gated and charged as usual, but there is no "
            "bound: an unpaced pool may share this pool's machine."
        )
    if pool.config.is_gated:
        if level_bits := pool.config.level_bits:
            budget += (
                f". With the pool's levels, which add {level_bits} at once and "
                f"{pool.config.adapt_bits:.12g} an hour, that is {bits + level_bits:.12g} at once"
            )
        if len(tenant.seats) > 1:
            budget += ". Your other pools draw on the same bits, and each adds its own levels"
        return "bound", (
            f"{budget}. It bounds what the times of your tokens tell you about other tenants, "
            "apart from the gaps listed. The same holds for each tenant of this pool, and those "
            "who collude add their budgets. It limits a rate, and does not hide a one-bit fact "
            f"such as whether a neighbour is busy. A slip costs {pool.config.late_bits} bits, and "
            "one for each further look."
        )
    if pool.pace:
        return "not_enforced", f"{budget}. This pool charges none."
    return "estimate", f"{budget}. Each query costs {pool.config.query_bits:g}, an estimate."


def _ceiling(pool: PoolPolicy, bits: float | None, granted: int | None) -> tuple[str, str]:
    whose = "this pool's tenants"
    if pool.has_neighbours:
        whose += ", and those of other pools that may run on its machines,"
    if bits is None:
        return "none", f"Nothing caps the sum of the budgets of {whose.rstrip(',')}."
    so_far = "" if granted is None else f": {granted / MICROBITS_PER_BIT:.12g} so far"
    return "bound" if pool.is_bounded else "estimate", (
        f"All of {whose} together can be charged {bits:.12g} bits at once for their tokens and "
        "for any pace levels, and "
        f"{bits:.12g} more each hour, plus the operator's grants{so_far}."
    )


def _gaps(tenant: TenantPolicy, pool: PoolPolicy) -> list[str]:
    gaps = [
        _FRONT_ON_THE_CLOCK if pool.config.is_gated and pool.config.front_s else _OPEN_FRONT,
        "How many connections others hold, to whoever takes an ingress to its limit: any caller "
        "over gRPC; over HTTP a flood, several keys, or one key once others hold half the limit.",
        "What the operator does: the total of its grants, when a new config takes effect, and "
        "roughly how many tenants it has, from your share of its log.",
        "While a new config is rolled out, replicas that run under the other one's speculation, "
        "public prefixes and nodes; and which config's replicas are alive, which the pace, this "
        "report and the last digits of their arithmetic follow. In a stream that moves between "
        "them, those digits show how far the first had run ahead of the gate.",
    ]
    if pool.shares_machine_with_front:
        gaps.append("Load that the engine puts on the front, with which it may share a machine.")
    on_the_wire = "number and times" if tenant.sensitive else "number, times and kinds"
    gaps.append(f"The {on_the_wire} of frames, and each request's size, as seen on the wire.")
    if tenant.cache_group and not pool.config.is_gated:
        gaps.append("Your prompts, which members of your cache group can test for.")
    if not pool.config.is_gated:
        gaps.append("All timing, and cache eviction as seen in cached_tokens: no gate is applied.")
    if len(tenant.seats) > 1:
        gaps.append(
            "What the reports of your other pools list here, since all share your balances."
        )
    gaps += pool.bound.unmet_assumptions
    if tenant.group:
        gaps.append(_PRICED_GROUP if tenant.pays_for_group_looks(pool) else _UNPRICED_GROUP)
    if not pool.capabilities.managed:
        gaps.append("Whatever else runs on the upstream's machines, which Sordino cannot see.")
    if not pool.capabilities.reproducible:
        gaps.append(
            "The text of an answer, which can show which upstream made it, and where one failed."
        )
    if pool.capabilities.prefix_cache == "shared":
        gaps.append("Your prompts, which other tenants may be able to test for in its cache.")
    return gaps


def budget_report(tenant: TenantPolicy, remaining: Amounts) -> dict[str, Any]:
    """Has the shape of `sordino.v1.Budget`."""
    limits = tenant.account.limits
    return {
        "queries": {"limit": limits.queries, "remaining": remaining.queries},
        "tokens": {"limit": limits.tokens, "remaining": remaining.tokens},
        "bits": {
            "limit": limits.microbits / MICROBITS_PER_BIT,
            "remaining": remaining.microbits / MICROBITS_PER_BIT,
        },
    }
