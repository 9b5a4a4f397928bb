"""Where an upstream pool's isolation report differs: it says only what was checked or declared."""

from sordino.app.policy import PoolPolicy

Layers = dict[str, tuple[str, str]]

_CACHES = {
    "salted": (
        "upstream_salted",
        "Your requests carry a secret cache salt, which the upstream honoured in a check at "
        "start-up. None of its cache is guaranteed to you.",
    ),
    "off": ("upstream_off", "In a check at start-up, the upstream cached no prefix."),
    "shared": (
        "upstream_shared",
        "The upstream did not show that it honours a cache salt. Other tenants may hit your "
        "cached prefixes.",
    ),
}


def upstream_layers(pool: PoolPolicy) -> Layers:
    verdict = "were" if pool.invariant else "were not shown to be"
    layers = {
        "cache_scope": _CACHES[pool.upstream_cache or "shared"],
        "batch_isolation": (
            "upstream",
            f"The upstream makes the batches. In one check at start-up, its outputs {verdict} "
            "independent of them. No logprobs are given.",
        ),
        "speculation": ("unknown", "Whether tokens are drafted is the upstream's affair."),
    }
    if pool.upstream_cache == "shared":
        layers["prefix_sharing"] = "everyone", "Any tenant may be able to test for your prompts."
    if pool.config.is_gated and not pool.config.is_bounded:
        layers["bit_budget"] = (
            "not_exclusive",
            "Your bits are charged as usual, but they bound nothing: the operator has not declared "
            "that only Sordino reaches the upstream.",
        )
    return layers


def upstream_gaps(pool: PoolPolicy) -> list[str]:
    if (upstream := pool.config.upstream) is None:
        return []
    gaps = [
        "Whatever else runs on the upstream's machines, which Sordino cannot see.",
        "The text of an answer, which can show which upstream made it, and where one failed.",
    ]
    if not upstream.exclusive:
        gaps.append("Anyone who reaches the upstream directly, and so is not metered.")
    if pool.upstream_cache == "shared":
        gaps.append("Your prompts, which other tenants may be able to test for in its cache.")
    return gaps
