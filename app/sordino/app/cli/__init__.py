"""The `sordino` command, with a module for each subcommand."""

from sordino.app.cli.commands import main

__all__ = ["main"]
