"""The `sordino` command. Each subcommand is imported on use, so that the others start quickly."""

import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from sordino.app.calibration import Target
from sordino.app.console import err
from sordino.app.errors import SetupError

cli = typer.Typer(
    help="A multi-tenant LLM server that bounds what tenants learn about each other from timing.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

ConfigPath = Annotated[Path, typer.Argument(metavar="CONFIG", help="The YAML config file.")]


@cli.command()
def demo(
    model: Annotated[
        str, typer.Option(help="A chat model's hub name or folder.")
    ] = "HuggingFaceTB/SmolLM2-135M-Instruct",
) -> None:
    """Show two tenants sharing one engine, unpaced and then paced. Needs no config."""
    from sordino.app.commands import demo

    demo.demo(model)


@cli.command()
def serve(config: ConfigPath) -> None:
    """Run the service on this machine. Ctrl-C or SIGTERM drains it."""
    from sordino.app.commands import serve

    serve.serve(config)


@cli.command()
def check(config: ConfigPath) -> None:
    """Validate a config offline, and print each tenant's effective policy."""
    from sordino.app.commands import check

    check.check(config)


@cli.command()
def calibrate(
    config: ConfigPath,
    pool: Annotated[str | None, typer.Option(help="Needed if there are several.")] = None,
    concurrency: Annotated[
        int, typer.Option(min=1, help="Streams that one replica must keep punctual.")
    ] = Target.concurrency,
    context: Annotated[
        int, typer.Option(min=16, help="Tokens in each of those streams.")
    ] = Target.context_tokens,
    headroom: Annotated[
        float, typer.Option(min=0.1, max=100, help="The token gap, in measured steps.")
    ] = Target.headroom,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Store nothing.")] = False,
) -> None:
    """Measure the engine on this idle machine, and store a pace for `pace: auto`."""
    from sordino.app.commands import calibrate

    calibrate.calibrate(config, pool, Target(concurrency, context, headroom), dry_run)


def main() -> None:
    # Also SIGINT, which a shell's background jobs start out ignoring.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    try:
        cli()
    except SetupError as error:
        err.print(f"Error: {error}", style="red")
        sys.exit(1)
