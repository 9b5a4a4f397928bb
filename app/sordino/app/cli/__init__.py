"""The `sordino` command, with a module for each subcommand, grouped by what it works on."""

from sordino.app.cli.commands import main

__all__ = ["main"]
