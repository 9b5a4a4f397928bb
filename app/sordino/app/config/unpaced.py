"""The checks of `pace: none` on a tenant or a template, and the share that paced work then has."""

from sordino.app.config.tenants import Template
from sordino.app.config.top_level import ConfigSections

# A paced share is a whole number of these, and never none or all. It sets the calibrated pace,
# which should not move, or show the others' weights, whenever a tenant is added.
_SHARE_PARTS = 4


def check_unpaced(config: ConfigSections) -> None:
    _check_groups(config)
    for name, pool in config.pools.items():
        if pool.upstream and not pool.upstream.prefix_cache and paced_share(config, name) < 1:
            raise ValueError(
                f"{config.unpaced_residents(name)[0]}.pace: the upstream of {name!r} has "
                "`prefix_cache: false`, so a long prompt cannot go in slices, and would make "
                "paced tenants' tokens late. Give unpaced tenants another pool"
            )


def _check_groups(config: ConfigSections) -> None:
    """Refuse a group in which an unpaced member could tell a paced one what it has not paid for."""
    for setting in ("budget_group", "cache_group"):
        groups: dict[str, dict[bool, str]] = {}  # a member of each kind, by whether it is unpaced
        for where, (settings, pools) in config.members.items():
            group = getattr(settings, setting)
            if group and any(config.pools[pool].is_paced for pool in pools):
                groups.setdefault(group, {}).setdefault(settings.pace == "none", where)
        for group, members in groups.items():
            if len(members) > 1:
                raise ValueError(
                    f"{members[True]}.{setting}: has `pace: none`, and {members[False]}, which is "
                    f"in {group} too, is paced. A group's members must be all paced or all unpaced"
                )


def paced_share(config: ConfigSections, pool: str) -> float:
    """Return the part of a pool's unreserved engine time that unpaced work can never take.

    It is the paced parties' part of all the weights. A template counts as one party.
    """
    if not (config.pools[pool].is_paced and config.unpaced_residents(pool)):
        return 1
    parties: dict[str, Template] = {}
    for where, settings in config.residents(pool).items():
        if not config.has_slice(where, pool):
            parties[f"group:{settings.budget_group}" if settings.budget_group else where] = settings
    paced = sum(_weight(config, each) for each in parties.values() if each.pace != "none")
    unpaced = sum(_weight(config, each) for each in parties.values() if each.pace == "none")
    if not unpaced:  # only reserved parties are unpaced, and they never borrow
        return 1
    parts = round(_SHARE_PARTS * paced / (paced + unpaced))
    return min(max(parts, 1), _SHARE_PARTS - 1) / _SHARE_PARTS


def _weight(config: ConfigSections, settings: Template) -> int:
    party = config.budget_groups[settings.budget_group] if settings.budget_group else settings
    return party.weight or party.prompt_lanes
