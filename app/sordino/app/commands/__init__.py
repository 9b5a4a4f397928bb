"""What each subcommand of `sordino` does."""
