"""Tells a tenant of a gated pool, in words, when its tokens are due."""

from sordino.app.admission.modes import SCORING_WORK
from sordino.app.tenancy.policy import PoolPolicy, TenantPolicy
from sordino.metering.bound.look import EARLY_MICROBITS, MICROBITS_PER_BIT
from sordino.metering.bound.schedule import LEVELS, MAX_SLOWDOWN, Pace


def describe_due_times(
    tenant: TenantPolicy, pool: PoolPolicy, pace: Pace, *, has_levels: bool
) -> str:
    is_cached = pool.capabilities.caches
    lanes = 1 if tenant.seat.reserved_share else tenant.prompt_lanes
    detail = (
        f"The first token is due {pace.first_ms:g} ms after your prompt's turn, plus "
        f"{pace.prompt_token_ms:g} ms for each prompt token not in a public prefix"
        f"{' or your recent history' if tenant.seat.guaranteed_blocks and is_cached else ''}; "
        f"then one every {pace.token_ms:g} ms, and up to {MAX_SLOWDOWN} times slower for a "
        f"while after a slip. Your prompt lanes: {lanes}. "
        f"Each write is delayed at random by up to {pool.config.dither_ms:g} ms."
    )
    if pool.config.frame_tokens > 1:
        detail += f" Tokens leave {pool.config.frame_tokens} at a time, when the last is due."
    detail += describe_front(tenant, pool)
    can_score = pool.capabilities.is_builtin and pool.capabilities.scores_prompts
    if can_score and pool.config.task == "generate":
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
    if tenant.seat.reserved_share:
        detail += " That pace follows from your reservation. It has no levels, and is never shed."
    if has_levels:
        detail += (
            f" That is level 0. Under load the pool moves to one of {len(LEVELS) - 1} slower "
            "levels, the same for all who follow them. The last few refuse requests at random."
        )
    if tenant.tiers != ("default",):
        detail += " That is the default tier. Each other has a pace and a prompt clock of its own."
    return detail


def describe_front(tenant: TenantPolicy, pool: PoolPolicy) -> str:
    """Return the sentences about the front's clock, each after a space."""
    if not pool.config.front_s:
        return ""
    detail = (
        f" Headers, refusals and reports leave {1000 * pool.config.front_s:g} ms after your "
        "call, later for a large one, and with a wider delay at random."
    )
    if len(tenant.seats) > 1:
        detail += " Reports, and refusals before a pool is picked, keep your slowest pool's time."
    return detail
