"""`sordino adapter`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from sordino.app.cli.session import AdminSession, ConfigOption, JsonOption, with_session
from sordino.app.cli.tenancy.tenant import Name as Tenant
from sordino.app.launch.console import out, print_json, print_table

cli = typer.Typer(help="Add and remove tenants' LoRA adapters.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(metavar="NAME", help="What the tenant gives as `model`.")]


@cli.command()
def add(
    tenant: Tenant,
    name: Name,
    path: Annotated[Path, typer.Argument(metavar="FOLDER", help="As PEFT saves it.")],
    config: ConfigOption,
    pool: Annotated[str, typer.Option(help="Needed if several of its pools take adapters.")] = "",
    json: JsonOption = False,
) -> None:
    """Check an adapter, and give it to a tenant. Every replica must see the folder at that path."""
    from sordino.app.launch.preflight import find_models, with_layers

    async def work(session: AdminSession) -> dict[str, Any]:
        chosen, registry = await session.adapters.pool_for(tenant, name, pool), session.registry
        if not registry.spec.adapter_pools[chosen].tokenizer:  # no service runs
            models = find_models(
                session.config, [chosen], config.absolute().parent, on_cluster=True
            )
            registry.spec = with_layers(registry.spec, models)
        return await session.adapters.add(tenant, name, str(path.absolute()), chosen)

    view = with_session(config, work)
    if json:
        print_json(view)
    else:
        out.print(f"Tenant {tenant} has the adapter {name}, of rank {view['rank']}.")


@cli.command("list")
def list_(tenant: Tenant, config: ConfigOption, json: JsonOption = False) -> None:
    """List a tenant's adapters."""
    views = with_session(config, lambda session: session.adapters.listing(tenant), only_reads=True)
    if json:
        print_json(views)
    else:
        print_table(views, "name", "state", "source", "pool", "path")


@cli.command()
def remove(tenant: Tenant, name: Name, config: ConfigOption, json: JsonOption = False) -> None:
    """Take an adapter away. Running requests finish, and its files are left."""
    view = with_session(config, lambda session: session.adapters.remove(tenant, name))
    if json:
        print_json(view)
    else:
        out.print(f"Adapter {name} is removed.")
