"""`sordino tenant`."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from sordino.app.cli.session import AdminSession, ConfigOption, JsonOption, duration, with_session
from sordino.app.launch.console import out, print_json, print_table
from sordino.app.protocol.request import parse
from sordino.app.tenancy.tenants import Overrides, TenantAdmin
from sordino.app.tenancy.views import tenant_details, tenant_summary
from sordino.metering.bound.budget import NO_LIMIT
from sordino.metering.bound.look import MICROBITS_PER_BIT
from sordino.metering.ledger import Ledger

cli = typer.Typer(help="Add and change tenants while the service runs.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(metavar="TENANT")]
Template = Annotated[str | None, typer.Option(help="One of the config's templates.")]
Amount = Annotated[int | None, typer.Option(help="In place of the template's.")]
Bits = Annotated[float | None, typer.Option(help="In place of the template's.")]
Per = Annotated[str | None, typer.Option(help="How long a bucket takes to refill, such as 1h.")]
_Change = Callable[[TenantAdmin], Awaitable[None]]

_CAUSES = {
    "overload": "slips while the pool was overloaded",
    "replica_failure": "slips while a replica had failed",
    "late_level": "slips because Redis was slow to give the pace level",
    "cold_cache": "slips on a prompt that was no longer cached",
    "punctual": "punctual tokens",
    "early_look": "early looks for prefixes that might be cached",
    "group": "its budget group's answers, refusals above all",
    "flat": "the flat charge of an unpaced pool",
    "expired": "holds that a failed ingress or ledger left open",
}


def _settings_command(action: Callable[..., Awaitable[None]]) -> Callable[..., None]:
    def command(
        name: Name,
        config: ConfigOption,
        template: Template = None,
        queries: Amount = None,
        tokens: Amount = None,
        bits: Bits = None,
        per: Per = None,
        concurrent: Amount = None,
        prompt_lanes: Amount = None,
        weight: Amount = None,
        json: JsonOption = False,
    ) -> None:
        fields = {"queries": queries, "tokens": tokens, "bits": bits, "per": duration("--per", per)}
        fields |= {"concurrent": concurrent, "prompt_lanes": prompt_lanes, "weight": weight}
        _show(config, name, json, lambda a: action(a, name, template, parse(Overrides, fields)))

    return command


_add, _set = _settings_command(TenantAdmin.add), _settings_command(TenantAdmin.set)
cli.command("add", help="Add a tenant. `sordino key create` gives it a key.")(_add)
cli.command("set", help="Change a tenant's budget, or move it to another template.")(_set)


@cli.command("list")
def list_(config: ConfigOption, json: JsonOption = False) -> None:
    """List every tenant."""

    async def read(session: AdminSession) -> list[dict[str, Any]]:
        registry = session.registry
        return [tenant_summary(registry, name, entry) async for name, entry in registry.listing()]

    views = with_session(config, read, only_reads=True)
    if json:
        print_json(views)
    else:
        print_table(views, "name", "state", "source", "template", "pool", "budget_group")


@cli.command()
def show(name: Name, config: ConfigOption, json: JsonOption = False) -> None:
    """Show a tenant's budget, and what its bits went to."""
    _show(config, name, json)


@cli.command()
def suspend(name: Name, config: ConfigOption, json: JsonOption = False) -> None:
    """Refuse a tenant's calls, and end those that are running."""
    _show(config, name, json, after=lambda admin: admin.switch(name, "suspended"))


@cli.command()
def resume(name: Name, config: ConfigOption, json: JsonOption = False) -> None:
    """Serve a suspended tenant again."""
    _show(config, name, json, after=lambda admin: admin.switch(name, "active"))


@cli.command()
def grant(
    name: Name,
    config: ConfigOption,
    bits: Annotated[float, typer.Option(help="They add to the bound.")],
    reason: Annotated[str, typer.Option(help="For the signed log.")],
    json: JsonOption = False,
) -> None:
    """Give a tenant, and its budget group, more bits once."""
    _show(config, name, json, after=lambda admin: admin.grant(name, bits, reason))


@cli.command()
def remove(name: Name, config: ConfigOption, json: JsonOption = False) -> None:
    """Remove a tenant with its keys, cache and prefix history. Its spending is remembered."""
    with_session(config, lambda session: TenantAdmin(session.registry, session.actor).remove(name))
    if json:
        print_json({"name": name, "state": "removed"})
    else:
        out.print(f"Tenant {name} is removed.")


def _show(config: Path, name: str, json: bool, after: _Change | None = None) -> None:
    async def work(session: AdminSession) -> dict[str, Any]:
        if after:
            await after(TenantAdmin(session.registry, session.actor))
        return await tenant_details(session.registry, Ledger(session.redis), name)

    view = with_session(config, work, only_reads=after is None)
    if json:
        print_json(view)
    else:
        _print(view)


def _print(view: dict[str, Any]) -> None:
    source = f"template {view['template']}" if view["template"] else view["source"]
    out.print(f"Tenant {view['name']}: {view['state']} ({source})", style="bold")
    if settings := view.get("settings"):
        out.print(f"  pool          {view['pool']}")
        for bucket, left in view["remaining"].items():
            out.print(f"  {bucket:<14}{left:.12g} of {settings[bucket]:.12g} left")
        out.print(f"  refill        over {settings['per_s']:.12g} s")
        out.print(f"  concurrent    {settings['concurrent']}")
        out.print(f"  prompt lanes  {settings['prompt_lanes']}")
        if weight := settings.get("weight"):
            out.print(f"  weight        {weight}")
    if group := view.get("group_remaining"):
        limited = {name: n for name, n in group.items() if n < NO_LIMIT / MICROBITS_PER_BIT / 2}
        left = ", ".join(f"{n:.12g} {name}" for name, n in limited.items())
        balance = f": {left} left" if left else ""
        out.print(f"  budget group  {view['budget_group']}{balance}")
    if view["granted_bits"]:
        out.print(f"  granted       {view['granted_bits']:.12g} bits so far")
    if view["bits_by_cause"]:
        out.print("In the last 24 hours its bits went to:")
    for cause, bits in view["bits_by_cause"].items():
        out.print(f"  {bits:>12.6g} bits  {cause:<16}{_CAUSES[cause]}")
