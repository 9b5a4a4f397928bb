"""`sordino key`."""

from typing import Annotated

import typer

from sordino.app.cli.session import AdminSession, ConfigOption, JsonOption, duration, with_session
from sordino.app.launch.console import err, out, print_json, print_table
from sordino.app.tenancy.keys import View

cli = typer.Typer(help="Make, rotate and revoke API keys.", no_args_is_help=True)

KeyId = Annotated[str, typer.Argument(metavar="ID", help="As `sordino key list` shows it.")]
Tenant = Annotated[str, typer.Argument(metavar="[TENANT]", show_default=False)]
ExpiresIn = Annotated[str | None, typer.Option(help="Such as 30d. By default it never expires.")]


@cli.command()
def create(
    config: ConfigOption,
    tenant: Tenant = "",
    service: Annotated[str, typer.Option(help="Make it for one of the service_keys.")] = "",
    expires_in: ExpiresIn = None,
    json: JsonOption = False,
) -> None:
    """Make a key, and show it this once."""
    lifetime_s = duration("--expires-in", expires_in)
    _print_new(with_session(config, lambda s: s.keys.create(tenant, service, lifetime_s)), json)


@cli.command("list")
def list_(config: ConfigOption, tenant: Tenant = "", json: JsonOption = False) -> None:
    """List keys by their ids. One from `key_env` shows only if its variable is set."""

    async def read(session: AdminSession) -> list[View]:
        return [view async for view in session.keys.listing(tenant)]

    views = with_session(config, read, only_reads=True)
    if json:
        print_json(views)
    else:
        print_table(views, "id", "tenant", "service", "state", "source", "created", "expires")


@cli.command()
def rotate(
    key_id: KeyId,
    config: ConfigOption,
    grace: Annotated[str, typer.Option(help="How long the old key goes on working.")] = "1h",
    expires_in: ExpiresIn = None,
    json: JsonOption = False,
) -> None:
    """Make a new key in place of an old one, and show it this once."""
    grace_s, lifetime_s = duration("--grace", grace) or 0, duration("--expires-in", expires_in)
    _print_new(with_session(config, lambda s: s.keys.rotate(key_id, grace_s, lifetime_s)), json)


@cli.command()
def revoke(key_id: KeyId, config: ConfigOption, json: JsonOption = False) -> None:
    """End a key for good, even one that the config names."""
    view = with_session(config, lambda s: s.keys.revoke(key_id))
    if json:
        print_json(view)
    else:
        out.print(f"Key {key_id} is revoked.")


def _print_new(view: View, json: bool) -> None:
    if json:
        print_json(view)
    else:
        err.print(f"Key {view['id']}, which will not be shown again:")
        out.print(view["key"])
