"""Notices names that come into the config or leave it, so that a next holder inherits nothing.

Redis keeps the roster: the names of the config that was last in force. A tenant that leaves it is
removed, as by the command. Whatever arrives under a name that has been used gets a new generation.
"""

import json
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial

from sordino.app.protocol.errors import SetupError
from sordino.app.tenancy.policy import TenancySpec
from sordino.metering.directory.directory import Change, Directory
from sordino.metering.directory.entries import TenantEntry

_ACTOR = "config"


async def take_on(directory: Directory, spec: TenancySpec, cluster: str) -> None:
    """Make this config's names the roster.

    A cluster changes it only when its config changes. So while two clusters share a Redis, an
    ingress that restarts in the old one neither removes the new one's tenants nor takes names back.
    """
    await _follow(directory, spec, _members(spec), is_whole=True, cluster=cluster)


async def enrol(directory: Directory, spec: TenancySpec, member: str) -> None:
    """Let one name arrive ahead of its config, for a command that runs before the service does."""
    members = {member: _members(spec)[member]}
    await check_names(directory, spec, members)
    await _follow(directory, spec, members, is_whole=False)


async def check_names(
    directory: Directory, spec: TenancySpec, members: Iterable[str] | None = None
) -> None:
    """Refuse a config that would take the name of a tenant made at run time, and so end it."""
    if not await directory.has_roster():
        return  # an earlier release let the config take such a tenant over, and it stays
    names = spec.tenants if members is None else _tenants_among(members)
    for name, entry in (await directory.tenants(names)).items():
        if entry.stands_on_template:
            raise SetupError(
                f"tenants.{name}: a tenant that was made at run time has this name. Give this one "
                f"another, or first run `sordino tenant remove {name}` with a config that lacks it."
            )


async def _follow(
    directory: Directory,
    spec: TenancySpec,
    members: Mapping[str, str],
    is_whole: bool,
    cluster: str = "",
) -> None:
    tenants = _tenants_among(members)
    while pending := await directory.update_roster(members, tenants, is_whole, cluster):
        for kind, name in pending:
            await directory.commit(partial(_change, directory, spec, kind, name))


async def _change(directory: Directory, spec: TenancySpec, kind: str, name: str) -> Change | None:
    """Work out what a tenant's entry becomes. Return None if another ingress has seen to it."""

    def change(action: str, entry: TenantEntry, is_on_roster: bool) -> Change:
        record = {"action": action, "actor": _ACTOR, "details": {"template": None, "settings": {}}}
        return Change(record, name, {name: entry}, is_on_roster=is_on_roster)

    last = await directory.tenant(name) or TenantEntry()
    is_configs = last.template is None and last.state != "removed"
    is_listed = is_configs and await directory.is_on_roster(f"tenant:{name}")
    if kind == "stays" and not is_configs:
        state = "active" if last.state == "removed" else last.state
        return change("tenant_set", replace(last, template=None, overrides="{}", state=state), True)
    if kind == "leaves" and is_listed:
        removal = change("tenant_remove", last.vacated(), False)
        return replace(removal, forget_history=tuple(spec.meeting))
    if kind == "arrives" and not is_listed:
        new = last.succeeded(None, created_s=time.time())
        if last.barred:  # the config may have brought the suspended tenant's own key back
            new = replace(new, state="suspended")
        return change("tenant_add", new, True).succeeding(last, spec.meeting)
    return None


def _members(spec: TenancySpec) -> dict[str, str]:
    """Map each name in the config, with its kind, to the terms of the levels that it can see."""

    def levels(pools: Iterable[str]) -> str:
        seen = [pool for pool in pools if pool in spec.level_terms]
        return json.dumps([json.dumps([pool, spec.level_terms[pool]]) for pool in seen])

    templates = {name: template.tenant("") for name, template in spec.templates.items()}
    groups = {each.cache_group for each in (*spec.tenants.values(), *templates.values())}
    return {
        **{f"tenant:{name}": levels(each.pools) for name, each in spec.tenants.items()},
        **{f"template:{name}": levels(each.pools) for name, each in templates.items()},
        **{f"service:{name}": "[]" for name in spec.services},
        **{f"cache_group:{name}": "[]" for name in groups if name},
    }


def _tenants_among(members: Iterable[str]) -> list[str]:
    return [each.removeprefix("tenant:") for each in members if each.startswith("tenant:")]
