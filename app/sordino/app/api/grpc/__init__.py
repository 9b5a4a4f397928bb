"""The services of `sordino.v1`."""
